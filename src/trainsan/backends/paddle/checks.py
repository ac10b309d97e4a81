"""What `trainsan.checks` needs from Paddle."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle

TENSOR, MODULE, CHILDREN = paddle.Tensor, paddle.nn.Layer, "_sub_layers"


def to_host(tensor: Any) -> np.ndarray[Any, Any]:
    return np.asarray(_widened(tensor).numpy())


def surely_finite(items: list[Any]) -> bool:
    """False for NaN and infinity, and also where finite values overflow the check."""
    with paddle.no_grad():
        wide = (_widened(item) for item in items if item._is_initialized())
        sums = [item.sum().abs().astype("float32") for item in wide]
        return not sums or math.isfinite(float(paddle.add_n(sums)))


def _widened(tensor: Any) -> Any:
    """Sparse gradients and floats of 16 bits lack most kernels on the CPU."""
    if tensor.is_selected_rows():
        tensor = paddle.to_tensor(tensor.numpy())
    narrow = tensor.dtype in (paddle.float16, paddle.bfloat16)
    return tensor.astype("float32") if narrow else tensor
