"""Storing a PyTorch kernel's arguments and running it again: `bundle.call.Rerun` for torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from trainsan.backends.torch import guard_table
from trainsan.backends.torch.rerun_kernels import ON_CPU, find
from trainsan.backends.torch.tensors import is_float, to_host
from trainsan.bundle.call import Call, Result, Symbol, Tensor, leaves
from trainsan.rules.violations import Violation

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_IN_NUMPY = (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)


def allows(kernel: str) -> bool:
    return find(kernel) is not None


def describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        size = value.numel() * _numpy_dtype(value.dtype).itemsize
        return Tensor(_name(value.dtype), tuple(value.shape), size, lambda: _to_numpy(value))
    if isinstance(value, _CONSTANTS):
        return Symbol(_name(value))
    if isinstance(value, torch.device):
        return Symbol("cpu")
    return None if isinstance(value, torch.Generator) else value


def restore(value: Any) -> Any:
    if isinstance(value, Tensor):
        dtype = _constant(value.dtype)
        if value.read is None:
            return torch.zeros((), dtype=dtype, device="cpu").expand(value.shape)
        return torch.from_numpy(value.read().copy()).to(dtype)
    if isinstance(value, Symbol):
        return torch.device("cpu") if value.name == "cpu" else _constant(value.name)
    return value


def run(call: Call) -> Result:
    violation = guard_table.inspect(call.kernel, call.args)
    if call.expect == "violation":
        return violation or []
    # Some kernels would read or write out of bounds.
    if (violation := violation or _backward_violation(call)) and violation.fatal:
        return violation
    kernel = ON_CPU.get(call.kernel.split(".")[1]) or find(call.kernel)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            results = _results(kernel, call.map(_on_cpu))
        except RuntimeError as error:
            halves = _half_dtypes(call)
            if not halves or not any(word in str(error) for word in ("Half", "BFloat16")):
                raise
            # The CPU has no kernel for this dtype. Rounding the result shows an overflow again.
            wide = _results(kernel, call.map(_on_cpu).map(_widened))
            results = [t if t.is_complex() else t.to(halves[0]) for t in wide]
    return [_to_numpy(result) for result in results]


def _backward_violation(call: Call) -> Violation | None:
    rule = guard_table.BACKWARD.get(call.kernel)
    demands = guard_table.demands(rule, call.args) if rule else []
    return next(filter(None, (demand.check(to_host) for demand in demands)), None)


def _results(kernel: Callable[..., Any], call: Call) -> list[Any]:
    """What the kernel returns, and the arguments that it spoils, such as running statistics."""
    sound = [t for t in _floats(call.values()) if _is_finite(t)]
    returned = kernel(*call.args, **{k: v for k, v in call.kwargs.items() if k != "pin_memory"})
    if "ctc_loss." in call.kernel:
        returned = returned[0]  # the rest is a table of logarithms in which -inf is usual
    results = _floats(returned)
    return results + [t for t in sound if not _is_finite(t) and all(t is not r for r in results)]


def _floats(tree: Any) -> list[Any]:
    return [value for value in leaves(tree) if isinstance(value, torch.Tensor) and is_float(value)]


def _is_finite(tensor: Any) -> bool:
    return bool(tensor.to(_numpy_dtype(tensor.dtype)).isfinite().all())


def _half_dtypes(call: Call) -> list[Any]:
    return [t.dtype for t in _floats(call.values()) if t.dtype in (torch.float16, torch.bfloat16)]


def _widened(value: Any) -> Any:
    narrow = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if narrow else value


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _dense(value).to("cpu", copy=True)
    return restore(describe(value))


def _dense(tensor: Any) -> Any:
    tensor = tensor.detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _numpy_dtype(dtype: Any) -> Any:
    """The narrowest dtype that NumPy has and that holds every value of `dtype`."""
    if dtype in _IN_NUMPY or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def _to_numpy(tensor: Any) -> NDArray[Any]:
    array: NDArray[Any] = _dense(tensor).to("cpu", _numpy_dtype(tensor.dtype)).numpy(force=True)
    return array


def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _constant(name: str) -> Any:
    # `vars`, since `getattr` would import any of torch's lazy modules that a bundle named.
    if not isinstance(constant := vars(torch).get(name), _CONSTANTS):
        raise ValueError(name)
    return constant
