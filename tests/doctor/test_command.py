"""Real child processes."""

import ast
import json
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

import trainsan
from trainsan.cli import main


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["doctor", *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=sys.platform != "win32")
    return folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"


def test_the_installed_frameworks_run_their_kernels(doctor):
    status, out, _ = doctor("--json")
    checks = {row["check"]: row["status"] for row in json.loads(out)["watched"]["checks"]}
    assert status == 0
    for framework in ("torch", "paddle"):
        assert checks.get(f"{framework} kernels") == ("ok" if find_spec(framework) else None)


def test_no_framework(doctor, bare_python):
    status, out, _ = doctor("--python", bare_python)
    assert status == 0
    assert "neither PyTorch nor Paddle" in out


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('libcudart.so.11.0 is missing')", "OSError: libcudart.so.11.0"),
        ("import os; os._exit(9)", "ended with status 9"),
        ("import time; time.sleep(60)", "no answer in 2 s"),
    ],
)
def test_a_framework_that_breaks_on_import(
    doctor, bare_python, tmp_path, monkeypatch, source, reason
):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, out, _ = doctor("--json", "--python", bare_python, "--timeout", 2)
    [finding] = json.loads(out)["findings"]
    assert (status, finding["title"]) == (3, "PyTorch is installed but can't be imported")
    assert reason in finding["notes"][0]


def test_a_python_that_does_not_exist(doctor, tmp_path):
    status, _, err = doctor("--python", tmp_path / "python")
    assert status == 2
    assert "can't run" in err


@pytest.mark.parametrize(
    "script", ["doctor/child.py", "backends/torch/probe.py", "backends/paddle/probe.py"]
)
def test_the_scripts_suit_a_foreign_python(script):
    source = (Path(trainsan.__file__).parent / script).read_text(encoding="utf-8")
    nodes = ast.walk(ast.parse(source, feature_version=(3, 6)))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "trainsan" in line or "__future__" in line]
