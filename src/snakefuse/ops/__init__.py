"""The public operators, from Python call to kernel.

convolution, matmul  torch's arguments, checked and made uniform
fusion               traces the prologue and epilogue
route                through the torch.library op, or straight to the kernel
library              the ops' schemas, fakes and gradients
shapes               what an op's tensors must satisfy, and what it returns
dispatch             binds a kernel to each new problem, and runs it
activation, packing, layout, context
"""
