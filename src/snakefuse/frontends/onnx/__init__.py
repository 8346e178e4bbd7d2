"""Finds the regions of an ONNX model that the kernels can run, with no example input.

A region starts at a convolution, whose input sets its batch and its frames. It grows through each node that a rule
knows. Whatever else such a node reads is imported, and must broadcast to the signal that it meets.

file       a model's nodes, shapes and constants, and a part of it as a model of its own
lower      grows the regions
site       one node, as a rule sees it
layers, layout, pointwise      the rules
partition  which regions pay, and the order in which they and onnxruntime's parts run
"""
