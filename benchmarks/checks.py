"""`detect_nan_parameters` against an `isfinite` loop: python -m benchmarks.checks"""

import statistics
import timeit
from functools import partial

import torch
from torch import nn

from trainsan.checks import detect_nan_parameters

ROUNDS, CALLS = 31, 20


def loop(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not torch.isfinite(parameter).all():
            raise ValueError(name)


def main() -> None:
    torch.set_num_threads(1)
    print(f"4-layer transformer, one thread, median of {ROUNDS} interleaved rounds")
    for width in (32, 128, 512):
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        model = nn.TransformerEncoder(layer, 4)
        calls = [partial(check, model) for check in (loop, detect_nan_parameters)]
        rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(ROUNDS)]
        slow, fast = (statistics.median(times) / CALLS * 1e6 for times in zip(*rounds, strict=True))
        ratio = statistics.median(first / second for first, second in rounds)
        print(f"width {width}: loop {slow:.0f} us, fused {fast:.0f} us, {ratio:.1f} times as fast")


if __name__ == "__main__":
    main()
