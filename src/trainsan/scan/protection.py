"""Which files a scanned script must keep its hands off.

What existed before the scan is changed only in the script's view. From the first batch on that
holds for every file. Until then a script may make new ones, to download or prepare its data.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainsan.scan.view import View

_SHARED_MEMORY = "/dev/shm/"  # libraries need new files there, and people keep data there


class Protection:
    """Its methods must see the disk itself, not the script's view."""

    def __init__(self, view: View, own: list[str], began: float) -> None:
        self.sealed = False  # training has begun
        # Whether the caller is a dataset or a framework, which may keep new caches.
        self.is_exempt: Callable[[], bool] = lambda: False
        self.free = [*own, "/proc", os.devnull]
        self._began = began
        self._older_folders: set[str] = set()  # a new entry makes a folder look new
        self._view = view

    def guarded(self, path: Any) -> str | None:
        """The absolute path, if it is one of the user's."""
        if not isinstance(path, (str, bytes, os.PathLike)) or not (text := os.fsdecode(path)):
            return None
        folder, name = os.path.split(text)
        if os.pardir in folder:  # it may follow a link
            text = os.path.join(os.path.realpath(folder), name)
        full = os.path.abspath(text)
        if any(full == free or full.startswith(free + os.sep) for free in self.free):
            return None
        device = full.startswith("/dev/") and not full.startswith(_SHARED_MEMORY)
        return None if device or "__pycache__" in full else full

    def protects(self, full: str, *, tree: bool = False) -> bool:
        """Whether a change to the path must stay in the view. If not, it is about to happen."""
        if self._view.locate(full) != full or self.is_older(full):
            return True
        if self.sealed and not (self.is_exempt() or full.startswith(_SHARED_MEMORY)):
            return True
        if tree and not os.path.islink(full):
            for folder, folders, files in os.walk(full):
                if any(self.is_older(os.path.join(folder, name)) for name in folders + files):
                    return True
        self.note_parent(full)
        return False

    def note_parent(self, full: str) -> None:
        if self.is_older(parent := os.path.dirname(full)):
            self._older_folders.add(parent)

    def is_older(self, full: str) -> bool:
        """It, or what it links to, is from before the scan."""
        with suppress(OSError, ValueError):
            return os.lstat(full).st_ctime < self._began or (
                full in self._older_folders or os.stat(full).st_ctime < self._began
            )
        return False
