"""Real speech from Piper's and Kokoro's trained voices.

voice    a published ONNX model and what it is to say
vocoder  what a file of format 1 holds instead: a vocoder's weights and its inputs
files    either of those as a file
"""
