"""Exact streaming.

A stream lives in a slot: a fixed piece of device memory with its position and its history, which is the last few rows
that each layer has read. A step advances any number of slots at once. All that it decides, it decides on the device
from each row's position, so a stream's first step is the same launches as its hundredth, and a CUDA graph can hold it.

The step's graph (passes/streaming.py) moves in quanta, the fewest frames that add whole rows to every layer:

    frames     start ...... 0 ............................. position ..... frames
               |- pre-roll -|--------- consumed, in quanta --------|-- held --|
    samples                 0 ................. emitted ...................... the end
                            |------ by steps ---------|------- by flush -------|

slots      the public class for a server, which checks its arguments
streams    `stream()` and `streams()`, on slots from a pool
streamer   what all of those share for one model, with check, which compares a stream with the full decode
table      so many slots, and their steps
step       one step at one size, with positions, which works out where each row stands, and noise
state      the slots' memory
plan       whether a model can stream; timeline has the arithmetic of the diagram
"""
