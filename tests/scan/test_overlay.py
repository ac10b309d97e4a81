"""What a scanned script does to older files changes its view, and not the disk."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from runs import cli, environment, write_script

HEAD = """
import glob, io, os, shutil, tempfile
from pathlib import Path
def show():
    for folder, folders, files in os.walk("kept"):
        folders.sort()
        print(folder, [(name, Path(folder, name).read_text()) for name in sorted(files)])
"""
DEEDS = {
    "cleared": """
        shutil.rmtree("kept/run"); assert not os.path.exists("kept/run/best.pt")
        os.makedirs("kept/run/deep"); show()
        with open("kept/run/best.pt", "x") as file: file.write("new")
        shutil.rmtree("kept/run"); Path("kept/run").mkdir(); Path("kept/run/a").write_text("a")
    """,
    "emptied": """
        for path in glob.glob("kept/run/*.*"): os.remove(path)
        Path("kept/run/deep/last.pt").unlink(); os.removedirs("kept/run/deep")
        Path("kept/empty/new").touch(); os.remove("kept/empty/new"); os.rmdir("kept/empty")
    """,
    "replaced": """
        Path("kept/tmp").write_text("new"); os.replace("kept/tmp", "kept/run/best.pt")
        handle, name = tempfile.mkstemp(); os.write(handle, b"new"); shutil.move(name, "kept/data")
        shutil.copy2("kept/data", "kept/run/log.txt")
    """,
    "moved": """
        os.rename("kept/run", "kept/old"); os.mkdir("kept/run"); os.mkdir("kept/old/more")
        with open("kept/old/log.txt", "a") as file: file.write(" more")
        shutil.move("kept/data", "kept/old/more"); show(); shutil.rmtree("kept/old")
    """,
    "in place": """
        with open("kept/run/log.txt", "a") as file: file.write(" more")
        with open("kept/run/best.pt", "r+") as file: file.write("X")
        os.write(os.open("kept/data", os.O_WRONLY), b"X"); os.truncate("kept/run/deep/last.pt", 1)
        Path("kept/blank").write_text("filled"); os.chmod("kept/run", 0o700)
    """,
    "through links and open folders": """
        os.symlink("data", "kept/soft"); os.link("kept/run/log.txt", "kept/hard"); show()
        for name in ("soft", "hard"):
            Path("kept", name).write_text("new"); os.remove(f"kept/{name}")
        os.remove("kept/data"); os.remove("kept/run/log.txt")
        os.unlink("best.pt", dir_fd=os.open("kept/run", os.O_RDONLY))
    """,
}


def fill(folder):
    for name in ("run/deep", "empty"):
        (folder / "kept" / name).mkdir(parents=True)
    for name in ("run/best.pt", "run/log.txt", "run/deep/last.pt", "data"):
        (folder / "kept" / name).write_text(f"old {name}")
    (folder / "kept/blank").touch()
    return state(folder)


def state(folder):
    paths = (folder / "kept").rglob("*")
    return {path: (path.stat().st_mode, path.is_file() and path.read_text()) for path in paths}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("deed", DEEDS)
def test_the_script_sees_what_it_would_and_nothing_is_lost(tmp_path, deed, training):
    before = fill(tmp_path)
    source = HEAD + textwrap.dedent(DEEDS[deed]) + "show()"
    shutil.copytree(tmp_path / "kept", tmp_path / "bare/kept")
    bare = subprocess.run(
        [sys.executable, "-c", source],
        cwd=tmp_path / "bare",
        env=environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    seal = f"from trainsan.scan.overlay import installed; installed().rules.sealed = {training}"
    done = cli(tmp_path, "scan", write_script(tmp_path, seal + source))
    assert "Traceback" not in done.stderr
    assert done.stdout == bare.stdout
    assert state(tmp_path).items() >= before.items()


def test_a_raw_write_is_refused_and_a_memory_map_is_not_copied(tmp_path):
    before = fill(tmp_path)
    source = """
        import io, numpy
        mapped = numpy.memmap("kept/data")
        mapped[0] = 0
        mapped.flush()
        print(mapped.mode)
        io.FileIO("kept/data", "w")
    """
    done = cli(tmp_path, "scan", write_script(tmp_path, source))
    assert done.stdout == "c\n" and "PermissionError" in done.stderr
    assert state(tmp_path) == before


def test_new_data_is_really_prepared(tmp_path):
    source = """
        import os, pathlib
        os.mkdir("partial")
        for name in ("archive", "partial/rows"):
            pathlib.Path(name).write_text("rows")
        os.rename("partial", "data")
        os.remove("archive")
    """
    cli(tmp_path, "scan", "--out", "out", write_script(tmp_path, source))
    assert sorted(os.listdir(tmp_path)) == ["data", "out", "train.py"]
    assert (tmp_path / "data/rows").read_text() == "rows"


def test_an_older_lock_file_is_the_real_one(tmp_path):
    (lock := tmp_path / "cache.lock").touch()
    source = "import os; print(os.fstat(os.open('cache.lock', os.O_RDWR | os.O_TRUNC)).st_ino)"
    assert int(cli(tmp_path, "scan", write_script(tmp_path, source)).stdout) == lock.stat().st_ino
