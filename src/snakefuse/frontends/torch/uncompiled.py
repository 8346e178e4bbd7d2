"""Lets one thread run a model's own Python where it has been through `torch.compile`.

The compiler cannot work beneath a dispatch mode. If it met one, it would never compile those functions again.
"""

import sys
import threading
from functools import cache
from typing import Any


class _Here(threading.local):
    depth = 0


_here = _Here()


def begin() -> None:
    if frames := sys.modules.get("torch._dynamo.eval_frame"):  # or else nothing has been compiled
        _give_each_thread_a_stance(frames.DynamoStance)
    _here.depth += 1


def end() -> None:
    _here.depth -= 1


@cache
def _give_each_thread_a_stance(kind: Any) -> None:
    """`torch.compiler.set_stance` would hold for all."""
    kind.stance = property(
        lambda self: "force_eager" if _here.depth else vars(self)["stance"],
        lambda self, stance: vars(self).update(stance=stance),
    )
