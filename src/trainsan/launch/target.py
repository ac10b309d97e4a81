"""From what the user typed to the command that is started."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec

from trainsan.findings.errors import InputError
from trainsan.wording import say


def resolve(words: Sequence[str]) -> list[str]:
    """`words` is `SCRIPT ...`, `-m MODULE ...` or `COMMAND ...`."""
    if not words or list(words) == ["-m"]:
        raise InputError(say("run.no_target"))
    name = words[0]
    if name == "-m":
        top = words[1].partition(".")[0]  # looking further would import it
        if not (top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top))):
            raise InputError(say("run.no_module", name=words[1]))
        return [sys.executable, *words]
    is_script = name.endswith((".py", ".pyz"))
    if not (is_script and os.path.exists(name)) and shutil.which(name):
        return list(words)
    if not os.path.isfile(name) and not os.path.isfile(os.path.join(name, "__main__.py")):
        raise InputError(say("run.no_script", name=name))
    if not os.access(name, os.R_OK):
        raise InputError(say("run.unreadable", name=name))
    if name.endswith(".sh"):
        return ["bash", *words]
    return [sys.executable, *words]
