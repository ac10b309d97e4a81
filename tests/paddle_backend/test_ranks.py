"""Real gloo ranks. Paddle's store binds every interface, so they get a network of their own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("ranks.py")
# Brings up the loopback device, as `ip link set lo up` does, and then runs its arguments.
LOOPBACK = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)
ISOLATED = ["unshare", "--net", "--map-root-user", sys.executable, "-c", LOOPBACK]


@pytest.fixture(scope="module", autouse=True)
def isolation():
    if find_spec("paddle") is None:
        pytest.skip("no paddle")
    try:
        subprocess.run([*ISOLATED, "-c", ""], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no network namespace can be made here")


@pytest.mark.parametrize(
    ("fault", "policy", "kind", "status"),
    [("nan", "stop", "nonfinite-forward", 3), ("label", "skip", "label-out-of-range", 0)],
)
def test_ranks_act_together_and_the_guilty_one_is_named(tmp_path, fault, policy, kind, status):
    command = ["-m", "trainsan", "run", "--out", "out", "--on-fault", policy, SCRIPT, fault]
    done = subprocess.run(
        [*ISOLATED, *command],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == status, done.stderr
    assert "switched off" not in done.stderr
    (finding,) = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert (finding["kind"], finding["rank"], finding["samples"][0]["index"]) == (kind, 1, 19)
    first, second = ((tmp_path / f"weights-{rank}").read_text() for rank in (0, 1))
    assert first == second
    assert first.startswith("True")
