"""Runs an ONNX model part by part. `snakefuse.onnx` is its public face.

engines  where a session's providers put its regions, and onnxruntime's sessions for its parts
region   one region on the kernels, with its check
model    all the parts in order
"""
