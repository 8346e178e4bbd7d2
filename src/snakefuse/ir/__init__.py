"""The typed graph that front ends make, passes rewrite and back ends run.

graph        values, nodes and graphs; how one is built and rewritten
types        a value's dtype, channels and length
length       lengths as exact functions of the input's frames
operator     the questions that every operator answers
ops/         one file for each operator, with its answers
step         what an operator may ask for while it adds itself to a stream's step
problem      one operator on tensors of known sizes: what a back end is asked for a kernel
composition  what the operators' torch compositions share
interpret    runs a graph by those compositions alone
verify       checks a graph
text         prints a graph, and reads it back
"""
