"""`fast.save` and `load`. A saved model is its graph as the front end made it, before any pass has chosen a precision.

description  all that a file says beside the graph and its weights, and how that is taken from a torch model
trees        the containers of its arguments and results
file         those three as one safetensors file
vetting      the limits that a file must keep to before any of it reaches a kernel
model        a saved model as a function, and its plan
"""
