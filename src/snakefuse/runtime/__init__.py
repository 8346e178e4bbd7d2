"""Runs a captured model.

accelerate  the public function, and the module that it returns, with stand_in and pickling
following   finds a capture of the model as it is now, or runs the original, with departures
building    makes a capture, with verify, which checks it against the original and picks the precision
model       one capture, and the ways to run it, with calling, ragged and noise
checks      what every call checks, with alarm; overflow and quiet are the two ends of fp16's range
report      what `report()` returns
plan        a model's stages at one precision, at no length in particular
runner      runs the stages: torch's calls, and the kernels between them
repeats     CUDA graphs of torch's calls, for a size that keeps coming
workspace   the arena, and the cache of what is bound to it
binding     a plan's kernels for one batch size and capacity, with problems
units       joins a residual unit's two convolutions, where a back end takes them as one
replay      a binding on an arena, and its graphs, with cuda_graphs and cuda_driver
memory      where each buffer lies in the arena
streaming/  streams, on a plan derived from the model's
"""
