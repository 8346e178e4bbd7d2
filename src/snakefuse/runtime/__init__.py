"""Runs a captured model.

A graph on a device, whichever front end made it:
    executable  a fused graph on its back ends, at no size in particular
    binding     its kernels and buffers for one batch size and capacity, with shapes
    replay      a binding in the device's memory, recorded; it also carries a stream's state
    workspace   that memory, and the cache of bindings and replays

A torch model around such a graph:
    accelerate  the public function, with time_axes
    accelerated the module that it returns, with stand_in, methods, nesting, pickling and compiling
    following   finds a capture of the model as it is now, or runs the original, with departures
    building    makes a capture, with verify, which checks it against the original and picks the precision
                by agreement's floors
    model       one capture, and the ways to run it, with calling, ragged and noise
    checks      what every call checks, with quiet and codes
    plan        the graph at one precision, and torch's calls around it, which meet at ports
    runner      runs those in turn; repeats makes CUDA graphs of the calls, for a size that keeps coming
    streaming/  streams
    report      what `report()` returns
    inside/     the parts of a whole pipeline

Other models around such a graph:
    saving/     a saved one, which loading opens
    onnx/       an ONNX file
"""
