"""Runs a captured model.

accelerate  the public function, and the module that it returns, with pickling
model       one capture, and the ways to run it, with calling and ragged
verify      checks a plan against the original, and picks the precision
report      what `report()` returns
plan        a model's stages at one precision, at no length in particular
runner      runs the stages: torch's calls, and the kernels between them
repeats     CUDA graphs of torch's calls, for a size that keeps coming
workspace   the arena, and the cache of what is bound to it
binding     a plan's kernels for one batch size and capacity, with problems
units       joins a residual unit's two convolutions, where a back end takes them as one
replay      a binding on an arena, and its graphs, with cuda_graphs
memory      where each buffer lies in the arena
streaming/  streams, on a plan derived from the model's
"""
