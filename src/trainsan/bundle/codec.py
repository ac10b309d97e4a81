"""A bundle's values as strict JSON, with their arrays set aside for safetensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainsan.bundle.call import Symbol, Tensor

FORMAT = 1
MANIFEST, TENSORS = "bundle.json", "tensors.safetensors"
Arrays = dict[str, NDArray[Any]]


def from_numpy(array: NDArray[Any], dtype: str | None = None) -> Tensor:
    return Tensor(dtype or array.dtype.name, array.shape, array.nbytes, lambda: array)


def encode(value: Any, arrays: Arrays) -> Any:
    """Every JSON object in the result is a tagged value, so a user's dict can't pose as one."""
    match value:
        case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return encode(value.item(), arrays)
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | int() | float() | str():
            return value
        case complex():
            return {"complex": encode([value.real, value.imag], arrays)}
        case list() | tuple():
            return [encode(item, arrays) for item in value]
        case dict():
            return {"dict": {str(key): encode(item, arrays) for key, item in value.items()}}
        case Symbol():
            return {"symbol": value.name}
        case Tensor():
            key = _put(value.read(), arrays) if value.read else None
            return {"tensor": key, "dtype": value.dtype, "shape": list(value.shape)}
    raise TypeError(type(value).__name__)


def _put(array: NDArray[Any], arrays: Arrays) -> str:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    key = str(len(arrays))
    arrays[key] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return key


def decode(stored: Any, arrays: Arrays) -> Any:
    match stored:
        case list():
            return [decode(item, arrays) for item in stored]
        case {"float": "nan" | "inf" | "-inf" as word}:
            return float(word)
        case {"complex": [real, imaginary]}:
            return complex(decode(real, arrays), decode(imaginary, arrays))
        case {"dict": dict(items)}:
            return {key: decode(item, arrays) for key, item in items.items()}
        case {"symbol": str(name)}:
            return Symbol(name)
        case {"tensor": None, "dtype": str(dtype), "shape": list(shape)}:
            return Tensor(dtype, np.broadcast_to(0, shape).shape, 0, None)
        case {"tensor": str(key), "dtype": str(dtype), "shape": list(shape)}:
            array = arrays[key]
            if dtype.startswith("complex"):
                array = array.view(f"c{2 * array.itemsize}")
            return from_numpy(array.reshape(shape), dtype)
        case dict():
            raise ValueError(sorted(stored))
    return stored
