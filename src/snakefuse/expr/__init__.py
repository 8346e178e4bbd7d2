"""Prologues and epilogues as programs.

trace        a Python function  ->  canonical text and a list of tensors
functions    what torch's arithmetic means in primitives
activations  the same for torch's activations, and Snake
program      the text  ->  a checked, straight-line DAG
derivative   a program  ->  the program of its backward pass
evaluate     runs a program with torch
render       prints a program with a back end's table
"""

# Importing these two fills the tracer's table of torch functions.
from snakefuse.expr import activations, functions

__all__ = ["activations", "functions"]
