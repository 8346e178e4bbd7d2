"""The kernels, as Python that writes LLVM IR when it runs. Nothing here touches a tensor.

Kernels meet in panels: fp32 blocks in a thread's scratch memory, whose rows are time steps, `pitch` floats apart.
A driver takes one block after another through small functions, which are compiled apart and so are widely shared.

    ir, storage, numbers   values and control flow; pointers and dtypes; the primitives
    stage                  a program over a block of any strided tensors, into a panel or out of one
    worker, panels         a driver's arguments and its share of the work; padding and transposing
    multiply, transforms   the arithmetic on panels: register tiles; Winograd's transforms and resampling filters
    levels, repair         which rows Winograd would get wrong; computing those directly
    convolution, packing, antialias, elementwise   the drivers
"""
