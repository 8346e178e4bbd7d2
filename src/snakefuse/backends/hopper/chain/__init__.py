"""Several layers of a narrow stage as one kernel, kernels/chain.cu.

operator   what a chain computes
claims     how a graph's nodes become chains
tiles      its tiles, their registers and shared memory, and what they cost
kernel     a problem's plan, bound to compiled code
"""
