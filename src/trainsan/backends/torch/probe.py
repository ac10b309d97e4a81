"""PyTorch's answers for `trainsan doctor`. It stands alone, for Python 3.6 and torch 1.x."""

from contextlib import suppress
from typing import Any


def build() -> "dict[str, Any]":
    import torch

    facts = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    facts["other_gpu"] = bool(getattr(torch.version, "hip", None))
    with suppress(Exception):
        facts["archs"] = torch.cuda.get_arch_list()
    with suppress(Exception):
        # Before 2.13 the public list is empty when the driver is too old, just when it is needed.
        facts["archs"] = facts.get("archs") or torch._C._cuda_getArchFlags().split()
    with suppress(Exception):
        facts["cudnn"] = torch.backends.cudnn.version()
    return facts


def cards() -> "list[dict[str, Any]]":
    from torch import cuda

    return [
        {"name": cuda.get_device_name(index), "capability": cuda.get_device_capability(index)}
        for index in range(cuda.device_count() if cuda.is_available() else 0)
    ]


def run(kernel: Any, device: "int | None", numbers: Any, labels: Any) -> "list[float]":
    import torch

    place = "cpu" if device is None else f"cuda:{device}"
    x, y = torch.tensor(numbers, device=place), torch.tensor(labels, device=place)
    return [float(value) for value in kernel(torch, x, y).reshape(-1).tolist()]


def _gradient(torch: Any, x: Any, y: Any) -> Any:
    torch.nn.functional.cross_entropy(x.requires_grad_(), y).backward()
    return x.grad


KERNELS = {
    "min and max": lambda torch, x, y: torch.stack([y.min(), y.max()]),
    "matmul": lambda torch, x, y: torch.matmul(x, x),
    "conv2d": lambda torch, x, y: torch.nn.functional.conv2d(
        x.reshape(1, 4, 8, 8), x.reshape(4, 4, 4, 4)
    ),
    "embedding": lambda torch, x, y: torch.nn.functional.embedding(y, x),
    "cross_entropy backward": _gradient,
}
