"""Prints an epilogue as C++ for the user's own CUTLASS kernel. It launches nothing, so it is not among `BACKENDS`.

epilogue   what is to be printed, and what CUTLASS cannot take
names      which of the user's names can stand in C++
functors   the arithmetic
source     the header: functors, visitor tree and arguments

The printed header builds on include/snakefuse/evt.hpp.
"""
