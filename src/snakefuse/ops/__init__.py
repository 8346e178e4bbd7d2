"""The public operators, from Python call to kernel.

convolution, matmul   torch's arguments, checked and made uniform
fusion                traces the prologue and epilogue
route                 through the torch.library op, or straight to the kernel, as `watchers` allows
library, schemas      those ops, and how one is defined
dispatch              binds a kernel to each new problem, and runs it
contraction_backward  their gradients

audio                 the same steps for the operators with no weight:
pointwise, padding, antialias, spectral

shapes                what an op's tensors must satisfy, and what it returns
gradients             what every backward pass shares
activation, packing, layout, context, cutlass
"""
