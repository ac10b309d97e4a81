"""The files as a scanned script sees them, where that differs from the disk.

Paths are absolute. A name can be removed, or stand for another place: a shadow in the scan's
temporary folder, or the user's file that the script believes it has moved there.
"""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any


class View:
    def __init__(self, shadows: str) -> None:
        self.changed: dict[str, None] = {}
        self._shadows = shadows
        self._nowhere = os.path.join(shadows, "removed")  # it is never made
        self._pids: dict[str, int] = {}  # who made each shadow: a fork's parent still needs its own
        self._places: dict[str, dict[str, str]] = {}  # by folder, and then by name

    def locate(self, path: str) -> str:
        """Where on the disk the path leads."""
        folder, name = os.path.split(path)
        while name:
            if place := self._places.get(folder, {}).get(name):
                return place + path[len(os.path.join(folder, name)) :]
            folder, name = os.path.split(folder)
        return path

    def is_shadow(self, place: str) -> bool:
        return place.startswith(self._shadows + os.sep) and not place.startswith(self._nowhere)

    def differences(self, folder: str) -> dict[str, bool]:
        """The names in a folder that are not as on the disk, and whether each exists."""
        places = self._places.get(folder, {})
        return {name: os.path.lexists(place) for name, place in list(places.items())}

    def shadow(self, path: str) -> str:
        """Give the path a new place, at which there is nothing yet."""
        os.makedirs(self._shadows, exist_ok=True)
        place = os.path.join(tempfile.mkdtemp(dir=self._shadows), os.path.basename(path))
        self._pids[place] = os.getpid()
        self.point(path, place)
        return place

    def point(self, path: str, place: str) -> None:
        folder, name = os.path.split(path)
        names = self._places.setdefault(folder, {})
        dropped = [names.get(name, self._nowhere)]
        names[name] = place
        self.changed[path] = None
        if os.path.isdir(path) or os.path.isdir(dropped[0]):
            for inner in self._folders_in(path):
                dropped += self._places.pop(inner).values()
        for old in dropped:
            if self._pids.get(old) == os.getpid():
                self._release(old)

    def remove(self, path: str) -> None:
        self.point(path, os.path.join(self._nowhere, os.path.basename(path)))

    def move(self, source: str, target: str, place: str) -> None:
        """`place` is where the source's own contents are."""
        inner = self._folders_in(source) if os.path.isdir(place) else []
        carried = {target + folder[len(source) :]: self._places.pop(folder) for folder in inner}
        self.point(target, place)
        self._places |= carried

    def remake(self, folder: str) -> None:
        """A removed folder is made again: it is the one on the disk, and looks empty."""
        for name in os.listdir(folder):
            self.remove(os.path.join(folder, name))
        parent, name = os.path.split(folder)
        self._places.get(parent, {}).pop(name, None)

    def _folders_in(self, path: str) -> list[str]:
        return [key for key in list(self._places) if (key + os.sep).startswith(path + os.sep)]

    def _release(self, shadow: str) -> None:
        """Checkpoints are big, and a script may save one after each short epoch."""
        places = (place for names in list(self._places.values()) for place in list(names.values()))
        if not any((place + os.sep).startswith(shadow + os.sep) for place in places):
            shutil.rmtree(shadow, ignore_errors=True)
            with suppress(OSError):
                os.unlink(shadow)


class Entry:
    """An `os.DirEntry` for a name that the disk lacks. It asks the wrapped `os.stat`."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        with suppress(FileNotFoundError):
            return test(self.stat(follow_symlinks=follow).st_mode)
        return False


class Listing(Iterator[Entry]):
    """What `os.scandir` returns."""

    def __init__(self, folder: Any, names: list[Any]) -> None:
        self._entries = (Entry(folder, name) for name in names)

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()
