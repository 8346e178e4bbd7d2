"""Real speech through the fused operators: Piper's and Kokoro's trained vocoders.

vocoder   each voice's network as one of `snakefuse.models`
eager     the same networks in eager torch, to time them against
voice     a vocoder's weights, its inputs and onnxruntime's output; saved and loaded
fetch     makes a voice from its published ONNX model
"""
