"""From a front end's graph to one whose nodes are kernels. Passes ask the operators, and know of no back end.

While a front end builds:
    fold       simplifies as nodes are added, with antialias, which finds that activation by its structure,
               and phases, which finds oscillators
For each precision, in the order that `pipeline` has:
    prepare    decomposes operators, copies inputs and shares sums
    lookups    merges a sum of code lookups into one
    norms      makes one node of each layer norm or RMS norm
    linear_maps  folds a linear layer into its neighbour
    siblings   merges the linear layers that read one vector
    norm_gains  folds the gains and biases after a norm over time
    fuse       gathers pointwise work into kernels, with programs, and picks each value's dtype
    schedule   orders the kernels so that fewer values are alive at once
    overflow   makes an overflow in fp16 reach the output
For a stream:
    streaming  derives the graph of one step, from timing
    widen      the same graph in fp32, for a stream that fp16 cannot hold
For a back end, and then for each size:
    claims     replaces the subgraphs that it runs as one kernel
    storage    which values have buffers, and where the others lie in those
    overlap    assigns kernels to CUDA streams
    memory     places the buffers
"""
