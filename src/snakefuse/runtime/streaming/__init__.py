"""Exact streaming.

Away from a signal's two ends, padding plays no part, and each layer needs only the last few rows of its input. The
step graph (passes/streaming.py) keeps those as its history. At the two ends, the model's own graph decodes a few
frames, so that every kind of padding is exactly what it is in a full decode.

    frames   0 ....... inputs_from ....... frames_consumed ....... frames
                       |-- inputs, kept for the end of the stream --|
                                           |-- less than a quantum -|
    samples  0 ....... first_steady_row ....... samples_emitted ....... the end
             |-- model's graph --|------ step graph ------|-- flush: model's graph --|

streams   the public classes
streamer  one batched step, and the ends
plan      whether a model can stream, and its step graph
"""
