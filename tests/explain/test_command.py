import gzip
import json
import random
import subprocess
import sys

import pytest

from trainsan.cli import main

LOG = """\
[rank0]: RuntimeError: Connection closed by peer
[rank1]: Traceback (most recent call last):
[rank1]:   File "fit.py", line 9, in <module>
[rank1]:     loss = criterion(out, y)
[rank1]: IndexError: Target 12 is out of bounds.
[rank2]: RuntimeError: Connection closed by peer
"""
TOLD = """
error[label-out-of-range]: label 12 is outside the loss's classes
  --> fit.py:9 in <module>, rank 1
  |
9 | loss = criterion(out, y)
  | ^^^^^^^^^^^^^^^^^^^^^^^^ cross_entropy
  log: 5: IndexError: Target 12 is out of bounds.
  note: with C outputs, a label must be from 0 to C - 1, or equal `ignore_index`
  note: log line 6 is aftermath: RuntimeError: Connection closed by peer
  note: rank 1 failed first, whichever rank the launcher blames
  note: confidence is high: the log shows this directly
  help: check the number of classes, and look for labels of -1, C or 255; `trainsan scan` lists \
every such sample
"""


@pytest.fixture
def run(tmp_path, capsys):
    def on(content):
        if content is not None:
            (tmp_path / "train.log").write_bytes(content)
        with pytest.raises(SystemExit) as exit:
            main(["explain", str(tmp_path / "train.log")])
        return exit.value.code, *capsys.readouterr()

    return on


def test_a_finding_in_the_terminal(run):
    assert run(LOG.encode()) == (3, TOLD, "")


def test_a_healthy_log(run):
    status, out, _ = run(b"step 1 loss 0.5\n")
    assert (status, out.startswith("No failure found")) == (0, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \r\n\n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (random.Random(0).randbytes(5000), "binary file"),
        (b"PK\x03\x04archive/data.pkl", "binary file"),
        (b"\x1f\x8bnot gzip at all", "can't be unpacked"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(run, content, message):
    status, out, err = run(content)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_gzipped_pipe_with_no_framework():
    script = (
        "import sys; sys.modules.update(torch=None, paddle=None);"
        "from trainsan.cli import main; main(['explain', '--json'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=gzip.compress(LOG.encode()), capture_output=True
    )
    first = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, first["kind"], first["rank"]) == (3, "label-out-of-range", 1)
