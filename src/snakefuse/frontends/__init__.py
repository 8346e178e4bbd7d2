"""Front ends, each of which turns one kind of model into a graph. Nothing after them knows which did.

statistics and filters are what their rules share.
"""
