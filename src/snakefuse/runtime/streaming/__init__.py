"""Exact streaming, derived from a model's plan.

Away from a signal's two ends, padding plays no part, and each layer needs only the last few rows of its input. The
running plan carries those from push to push. At the two ends, the ordinary plan decodes a few frames, so that every
kind of padding is exactly what it is in a full decode.

streams   the public classes
streamer  one batched step, and the ends
running   the running plan, and its replay
timing    whether a plan can stream, and when each row of each buffer is determined
"""
