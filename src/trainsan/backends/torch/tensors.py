"""Small questions about tensors, answered for every layout and subclass."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from trainsan.backends.torch import private

PLAIN = (torch.Tensor, torch.nn.Parameter)


def dense(tensor: Any) -> Any:
    """The elements that a tensor holds here: its shard, its stored values, or itself."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local().detach()
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.layout is torch.sparse_coo:
        return tensor._values()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor if tensor.layout is torch.strided else tensor.values()


def real(tensor: Any) -> Any:
    tensor = dense(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def to_host(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array; floats narrower than 32 bits are widened, since NumPy lacks most of them."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = dense(value)
    if value.is_floating_point() and value.element_size() < 4:
        value = value.float()
    elif value.is_cpu:
        value = value.clone()  # memory that NumPy has seen can never be resized again
    array: np.ndarray[Any, Any] = value.numpy(force=True)
    return array


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_readable(tensor: Any) -> bool:
    """False for the tensors that have no values: meta, fake and not yet initialised ones."""
    name = type(tensor).__name__
    return not (tensor.is_meta or name.startswith(("Fake", "Functional", "Uninitialized")))


def is_capturing() -> bool:
    """While a CUDA graph is captured, reading any value would break the capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-any-return]


def are_stand_ins() -> bool:
    """Inside `vmap`, a tracer or a CUDA graph capture, tensors are not what they seem."""
    return bool(private.in_transform() or private.tracing_state() or is_capturing())


def storage_key(tensor: Any) -> int:
    """Equal for tensors that share memory."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError, ValueError):
        return id(tensor)


def version(tensor: Any) -> int:
    try:
        return int(tensor._version)
    except RuntimeError:  # made in inference mode
        return 0


def nbytes(tensor: Any) -> int:
    try:
        return int(tensor.nbytes)
    except (RuntimeError, ValueError):  # sparse or not yet initialised
        return 0


def describe(tensor: Any) -> str:
    shape = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{shape}]"


def is_finite(tensor: Any) -> bool:
    if not is_float(tensor) or not is_readable(tensor):
        return True
    values = real(tensor)
    values = values.float() if values.element_size() < 4 else values
    return math.isfinite(values.sum()) or bool(values.isfinite().all())
