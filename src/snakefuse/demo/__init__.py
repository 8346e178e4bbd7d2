"""Real speech through the fused operators: Piper's trained vocoder.

voice     a vocoder's weights, its input and onnxruntime's output; fetched, saved and loaded
vocoder   the same network in eager torch and on snakefuse
"""
