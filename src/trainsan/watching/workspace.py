"""Making the output folder.

Each machine has a workspace under `parts/`, so that several can share one folder.
"""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainsan.findings.errors import InputError
from trainsan.report import terminal
from trainsan.report.files import is_foreign
from trainsan.watching.options import Options
from trainsan.wording import say

DEFAULT = Path("trainsan-out")


def prepare(options: Options) -> Options:
    """Check the options' files and make the folders. Every path becomes absolute."""
    if options.exclude is not None:
        from trainsan.report.exclusions import read_exclusions

        read_exclusions(Path(options.exclude))
    try:
        out = Path(options.out).resolve() if options.out else _new_folder()
        refuse_foreign(out / "report.json")
        refuse_foreign(out / "report.html")
        parts = out / "parts"
        parts.mkdir(parents=True, exist_ok=True)
        _remove_earlier_runs(parts)
        workspace = tempfile.mkdtemp(prefix=f"{socket.gethostname()}-{os.getpid()}-", dir=parts)
        exclude = options.exclude and shutil.copyfile(
            options.exclude, Path(workspace, "exclude.txt")
        )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            say("run.unwritable", path=options.out or DEFAULT, reason=reason)
        ) from error
    return replace(
        options, out=str(out), workspace=workspace, exclude=str(exclude) if exclude else None
    )


def refuse_foreign(path: Path) -> None:
    if is_foreign(path):
        raise InputError(say("run.foreign", path=terminal.short_path(str(path))))


def _new_folder() -> Path:
    DEFAULT.mkdir(exist_ok=True)
    with suppress(FileExistsError), open(DEFAULT / ".gitignore", "x") as file:
        file.write("*\n")
    numbers = (path.name.removeprefix("run-") for path in DEFAULT.glob("run-*"))
    number = max((int(text) for text in numbers if text.isdecimal()), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):
            (folder := DEFAULT / f"run-{number}").mkdir()
            return folder.resolve()


def _remove_earlier_runs(parts: Path) -> None:
    """A part that was finished before this run began belongs to an earlier one."""
    for part in parts.glob("*.json"):
        if not is_foreign(part):
            part.unlink(missing_ok=True)
