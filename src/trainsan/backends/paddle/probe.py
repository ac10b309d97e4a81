"""Paddle's answers for `trainsan doctor`. It stands alone, for Python 3.6 and Paddle 1.x."""

from contextlib import suppress
from typing import Any


def build() -> "dict[str, Any]":
    import paddle

    facts = {"version": paddle.__version__}
    # Older releases lack these. A CPU build answers with the string "False".
    for fact, name in (("cuda", "cuda"), ("cudnn", "cudnn"), ("archs", "cuda_archs")):
        with suppress(Exception):
            facts[fact] = getattr(paddle.version, name)()
    facts["other_gpu"] = _core().is_compiled_with_cuda()
    return facts


def cards() -> "list[dict[str, Any]]":
    import paddle

    found = []
    for index in range(_core().get_cuda_device_count() if _core().is_compiled_with_cuda() else 0):
        card = {}
        with suppress(AttributeError):
            card["capability"] = paddle.device.cuda.get_device_capability(index)
            card["name"] = paddle.device.cuda.get_device_name(index)
        found.append(card)
    return found


def run(kernel: Any, device: "int | None", numbers: Any, labels: Any) -> "list[float]":
    import numpy
    import paddle

    arrays = numpy.array(numbers, "float32"), numpy.array(labels, "int64")
    if hasattr(paddle, "to_tensor"):
        paddle.set_device("cpu" if device is None else f"gpu:{device}")
        result = kernel(paddle, *map(paddle.to_tensor, arrays)).numpy()
    else:
        from paddle import fluid

        with fluid.dygraph.guard(fluid.CPUPlace() if device is None else fluid.CUDAPlace(device)):
            result = kernel(fluid.layers, *map(fluid.dygraph.to_variable, arrays)).numpy()
    return [float(value) for value in result.flat]


def _core() -> Any:
    try:
        from paddle.base import core
    except ImportError:
        from paddle.fluid import core
    return core


# `ops` is `paddle` from 2.0 on, and `fluid.layers` before.
def _extremes(ops: Any, x: Any, y: Any) -> Any:
    low, high = (getattr(ops, "reduce_" + end, None) or getattr(ops, end) for end in ("min", "max"))
    return ops.stack([low(y), high(y)])


def _convolution(ops: Any, x: Any, y: Any) -> Any:
    image = ops.reshape(x, [1, 4, 8, 8])
    if hasattr(ops, "to_tensor"):
        return ops.nn.functional.conv2d(image, ops.reshape(x, [4, 4, 4, 4]))
    from paddle import fluid

    constant = fluid.ParamAttr(initializer=fluid.initializer.Constant(0.5))
    return fluid.dygraph.Conv2D(4, 4, 4, param_attr=constant, bias_attr=False)(image)


def _gradient(ops: Any, x: Any, y: Any) -> Any:
    x.stop_gradient = False
    if hasattr(ops, "to_tensor"):
        ops.nn.functional.cross_entropy(x, y).backward()
        return ops.to_tensor(x.grad)
    ops.mean(ops.softmax_with_cross_entropy(x, ops.reshape(y, [16, 1]))).backward()
    return ops.assign(x.gradient())


KERNELS = {
    "min and max": _extremes,
    "matmul": lambda ops, x, y: ops.matmul(x, x),
    "conv2d": _convolution,
    "gather": lambda ops, x, y: ops.gather(x, y),
    "cross_entropy backward": _gradient,
}
