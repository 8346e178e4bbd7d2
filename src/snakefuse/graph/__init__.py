"""From someone else's model to a list of fused steps. Nothing here knows of a back end.

analyse     the next four, in turn
arguments   which axes of the model's arguments are batch and time
capture     the model  ->  a trace that holds at other sizes, with recorder, replayable, symbols and trace
lower       the trace  ->  signals (ir), by rules/ and sizes, through views, builder and antialias
partition   which calls stay in torch, and in which stage
fuse        signals  ->  steps, after siblings and before schedule
length      lengths as exact functions of the input's
programs    pointwise signals to programs, and back
"""
