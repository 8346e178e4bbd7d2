"""From someone else's model to a list of fused steps. Nothing here knows of a back end.

analyse     arguments, capture, lower and partition, in turn
arguments   which axes of the model's arguments are batch and time
capture     the model  ->  a trace that holds at other sizes, by recording
recording   one call: recorder notes its torch calls, with storages, symbols, replayable and trace
            interception and reads note all else that it uses, in places and generators
            sandbox keeps it from the rest of the process
snapshot    whether the model is still as it was recorded; watching tells if a real call changes it
lower       the trace  ->  signals (ir), by rules/, sizes and rounding, through views, builder and antialias
partition   which calls stay in torch, and in which stage
fuse        signals  ->  steps, after siblings and before schedule
length      lengths as exact functions of the input's
programs    pointwise signals to programs, and back
"""
