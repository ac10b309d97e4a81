"""Time and peak memory of `trainsan explain` on huge logs: python -m benchmarks.explain [MB]"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ASSERT = (
    "../aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: block: "
    "[0,0,0], thread: [{step},0,0] Assertion `t >= 0 && t < n_classes` failed."
)
STEP = "2025-01-01 10:00:00 \x1b[32mINFO\x1b[0m step {step} lr 0.001 loss 0.{step} grad_norm 1.3"
BAR = "epoch 0: 25%|██        | {step}/9000 [00:40<02:04, 21.40it/s, loss=0.{step}]"
# Name: the line that is repeated, what ends it, the encoding, and whether it is gzipped.
SHAPES = {
    "training steps": (STEP, "\n", "utf-8", False),
    "one line": (STEP, " ", "utf-8", False),
    "one line, no spaces": ("x", "", "utf-8", False),
    "progress bar": (BAR, "\r", "utf-8", False),
    "kernel asserts": (ASSERT, "\n", "utf-8", False),
    "UTF-16": (STEP, "\r\n", "utf-16-le", False),
    "gzip": (STEP, "\n", "utf-8", True),
}


def chunks(form: str, end: str, encoding: str, size: int) -> Iterator[bytes]:
    """The log. Its one fault is in the middle, where neither head nor tail would find it."""
    filler = "".join(form.format(step=step) + end for step in range(1000, 9000)).encode(encoding)
    repeats = max(size // len(filler), 2)
    for index in range(repeats):
        if index == repeats // 2:
            yield f" {ASSERT.format(step=0)} {end}".encode(encoding)
        yield filler


def measure(log: Path) -> tuple[float, float, str]:
    """Seconds, peak resident MB, and the first finding's kind."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "trainsan", "explain", "--json", str(log)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        findings = json.load(process.stdout)["findings"]
        usage = os.wait4(process.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - start, peak, findings[0]["kind"] if findings else "none"


def main() -> None:
    size = int(float(sys.argv[1]) * 1e6) if sys.argv[1:] else 10**9
    print(f"{size / 1e6:g} MB each\n{'log':<22}{'seconds':>8}{'peak MB':>9}  finding")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "train.log"
        for name, (form, end, encoding, packed) in SHAPES.items():
            with gzip.open(log, "wb", compresslevel=1) if packed else log.open("wb") as stream:
                stream.writelines(chunks(form, end, encoding, size))
            seconds, peak, kind = measure(log)
            print(f"{name:<22}{seconds:>8.1f}{peak:>9.0f}  {kind}", flush=True)


if __name__ == "__main__":
    main()
