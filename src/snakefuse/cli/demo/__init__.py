"""Real speech through `accelerate`: Piper's and Kokoro's trained vocoders.

eager     the two networks in eager torch: what is accelerated, and what that is timed against
vocoder   each voice's network, with its shapes and arguments
voice     a vocoder's weights, its inputs and onnxruntime's output; saved and loaded
fetch     makes a voice from its published ONNX model
"""
