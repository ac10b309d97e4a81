"""Storing a Paddle kernel's arguments and running it again: `bundle.call.Rerun` for Paddle."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from trainsan.backends.paddle import guard_table, private, tensors
from trainsan.backends.paddle.kernels import METHODS
from trainsan.bundle.call import Call, Result, Symbol, Tensor, leaves

# A bundle may come from anyone, and some kernels read or write files, so these are listed.
_ARITHMETIC = """
abs acos acosh add add_n addmm amax amin angle asin asinh atan atan2 atanh batch_norm bmm cast celu
cholesky clip conv2d conv2d_transpose conv3d cos cosh cross cumprod cumsum depthwise_conv2d det
digamma dist divide dot elementwise_pow elu erfinv exp expm1 floor_divide fmax fmin frobenius_norm
full full_like gelu group_norm huber_loss instance_norm inverse kldiv_loss layer_norm leaky_relu
lerp lgamma linear log log10 log1p log2 log_softmax logcumsumexp logit logsigmoid logsumexp matmul
max maximum mean mean_all min minimum mish multiply mv p_norm pow prod reciprocal remainder rsqrt
scale sigmoid silu sin sinh slogdet softmax softplus solve sqrt square squared_l2_norm subtract sum
tan tanh
"""
_OPERATORS = {f"{name}.{method}" for method, name in METHODS.items() if method.startswith("__")}
_ALLOWED = frozenset({*_ARITHMETIC.split(), *guard_table.GUARDED, *_OPERATORS})
_DTYPES = {
    tensors.dtype_name(value): value
    for value in vars(paddle).values()
    if isinstance(value, paddle.dtype)
}
_SYMBOLS = {"cpu": paddle.CPUPlace(), "slice": slice(None), "ellipsis": Ellipsis, **_DTYPES}


def allows(kernel: str) -> bool:
    return kernel in _ALLOWED


def describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return Tensor(value.dtype.name, value.shape, value.nbytes, lambda: value)
    if isinstance(value, paddle.Tensor):
        width = max(value.element_size(), 4 * tensors.is_float(value))
        shape, name = tuple(value.shape), tensors.dtype_name(value.dtype)
        return Tensor(name, shape, math.prod(shape) * width, lambda: tensors.to_host(value))
    if isinstance(value, paddle.dtype):
        return Symbol(tensors.dtype_name(value))
    if isinstance(value, slice) or value is Ellipsis:  # only its place in a subscript matters
        return Symbol(type(value).__name__)
    if type(value).__name__ == "Size":
        return list(value)
    return Symbol("cpu") if type(value).__name__.endswith("Place") else value


def restore(value: Any) -> Any:
    if isinstance(value, Tensor):
        dtype = _DTYPES[value.dtype]
        if value.read is None:
            one = paddle.to_tensor(np.zeros(1), place=paddle.CPUPlace()).astype(dtype)
            return (
                one.as_strided(list(value.shape), [0] * len(value.shape)) if value.shape else one[0]
            )
        return paddle.to_tensor(value.read(), place=paddle.CPUPlace()).astype(dtype)
    return _SYMBOLS[value.name] if isinstance(value, Symbol) else value


def run(call: Call) -> Result:
    violation = guard_table.inspect(call.kernel, call.args)
    if call.expect == "violation":
        return violation or []
    if violation and violation.fatal:  # some kernels would read or write out of bounds
        return violation
    if call.kernel in guard_table.BY_COLUMNS or (
        "." in call.kernel and call.kernel not in _OPERATORS
    ):
        raise ValueError(call.kernel)
    generator, device = private.cpu_generator(), paddle.get_device()
    state = generator.get_state()
    try:
        paddle.set_device("cpu")
        generator.manual_seed(0)
        return _results(_kernel(call.kernel), call)
    finally:
        generator.set_state(state)
        paddle.set_device(device)


def _kernel(key: str) -> Callable[..., Any]:
    name, _, method = key.partition(".")
    return getattr(paddle.Tensor, method) if method else getattr(private.kernels, name)  # type: ignore[no-any-return]


def _results(kernel: Callable[..., Any], call: Call) -> Result:
    """The CPU lacks most kernels for narrow floats. Rounding the result shows an overflow again."""
    halves = [t.dtype for t in _floats(call.values()) if t.element_size() < 4]

    def on_cpu(value: Any) -> Any:
        if not isinstance(value, paddle.Tensor):
            return restore(describe(value))
        made = paddle.to_tensor(tensors.to_host(value), place=paddle.CPUPlace())
        made.stop_gradient = call.upstream is None or not tensors.is_float(made)
        return made

    given = call.map(on_cpu)
    with paddle.set_grad_enabled(call.upstream is not None):
        results = _floats(kernel(*given.args, **given.kwargs))
        if call.upstream is not None:
            inputs, output = _floats([given.args, given.kwargs]), results[0]
            seed = given.upstream.detach().astype(output.dtype)
            results = _floats(paddle.grad([output], inputs, [seed], allow_unused=True))
    return [tensors.to_host(t.astype(halves[0]) if halves else t) for t in results]


def _floats(tree: Any) -> list[Any]:
    return [value for value in leaves(tree) if tensors.is_plain(value) and tensors.is_float(value)]
