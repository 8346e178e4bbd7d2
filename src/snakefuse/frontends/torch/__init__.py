"""From someone else's torch model to a graph, and the calls that stay in torch.

analyse     arguments, capture, lower and partition, in turn
arguments   which axes of the model's arguments are batch and time
capture     the model  ->  a trace that holds at other sizes, by recording
recording   one call: recorder notes its torch calls, with storages, symbols, replayable and trace
            interception and reads note all else that it uses, in places and generators
            memos and bytecode follow sizes into dicts, `int` and `len`; results takes apart what it returns
            closures lets it take `vmap` as one call
            aten and script spell exported programs and TorchScript as torch's calls; uncompiled keeps dynamo out
            sandbox keeps it from the rest of the process
snapshot    whether the model is still as it was recorded; watching tells if a real call changes it
lower       the trace  ->  nodes, by rules/, sizes and rounding; views says how a tensor shows a signal
            extents knows the tensors' sizes, and fills which of them hold one value throughout
            regions/ finds the operators that take many calls, and facts what holds of sizes, both with excerpts
paths       joins the paths through a model that compute the same thing
partition   which calls stay in torch, and the graph of the others; work says how much that is
"""
