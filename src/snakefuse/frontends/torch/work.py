"""Roughly how many multiplications one of torch's operators takes. Only products count, which most time goes to."""

from typing import Any

from snakefuse.frontends.torch.trace import tensors_in

_PRODUCTS = {"mm": 0, "bmm": 0, "matmul": 0, "linear": 0, "addmm": 1, "baddbmm": 1}  # with their left side's place


def work_of(name: str, args: Any, result: Any) -> int:
    given, made = tensors_in(args), tensors_in(result)
    if len(given) < 2 or not (made and made[0].numel() and given[0].numel() and given[1].dim()):
        return 0
    if name in _PRODUCTS and given[_PRODUCTS[name]].dim():
        return made[0].numel() * given[_PRODUCTS[name]].shape[-1]
    if name in ("convolution", "conv1d", "conv_transpose1d"):
        is_transposed = args[6] if name == "convolution" else name == "conv_transpose1d"
        return (given[0] if is_transposed else made[0]).numel() * given[1].shape[1:].numel()
    if "scaled_dot_product" in name:
        return 2 * given[0].numel() * given[1].shape[-2]
    if name in ("lstm", "gru", "mkldnn_rnn_layer", "_cudnn_rnn"):
        return given[0].shape[:-1].numel() * sum(each.numel() for each in given[1:] if each.dim() == 2)
    return 0
