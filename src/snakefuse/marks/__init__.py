"""Marks: functions whose result stays equal only while none of many objects is changed. It may also move for no reason.

A large model has thousands of dicts and tensors, and asking each takes longer than a GPU takes to decode a second. A
mark takes microseconds, so they are asked only when it has moved. Marks rest on how Python and torch are built. Each
kind is therefore tried out before it is trusted, and if it fails, its marks move every time.

words    reads many places in memory at once
dicts    writes to dicts
tensors  counted writes to tensors, and changes of their memory or layout
"""

from snakefuse.marks.dicts import dicts_mark
from snakefuse.marks.tensors import tensors_mark
from snakefuse.marks.words import Mark, words_at

__all__ = ["Mark", "dicts_mark", "tensors_mark", "words_at"]
