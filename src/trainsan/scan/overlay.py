"""Keeping what a scanned script saves away from the user's files.

A write goes to a shadow file instead, from which the script can read it back. Until the first
batch, a script may make new files, since it may have to download or prepare its data.
"""

from __future__ import annotations

import builtins
import functools
import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainsan.imports import AfterImport
from trainsan.wording import say

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Savers and loaders that open files in native code: the module, the function, and where the path
# is among its arguments.
_SAVERS = (
    ("torch", "save", 1, "f"),
    ("torch", "jit.save", 1, "f"),
    ("torch", "jit.RecursiveScriptModule.save", 1, "f"),
    ("torch", "onnx.export", 2, "f"),
    ("paddle", "save", 1, "path"),
    ("paddle", "jit.save", 1, "path"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("safetensors.paddle", "save_file", 1, "filename"),
    ("safetensors.numpy", "save_file", 1, "filename"),
)
_LOADERS = (("safetensors.torch", "load_file", 0, "filename"), ("torch", "jit.load", 0, "f"))
_WEIGHT_NAMES = ("weight", "bias", "param_groups", "state_dict")


class Overlay:
    """`is_exempt` tells whether the caller is a dataset or a framework, which may keep caches."""

    def __init__(
        self, shadows: Path, own: list[str], began: float, is_exempt: Callable[[], bool]
    ) -> None:
        self.sealed = False  # training has begun
        self.saved = False  # the script has tried to save weights
        self.diverted: dict[str, str] = {}
        self.on_outside_action: Callable[[], None] = lambda: None
        self._shadows, self._is_exempt = shadows, is_exempt
        self._free = [*own, "/dev", "/proc", os.devnull]
        self._made: list[str] = []  # folders, which are real, and go again if they stay empty
        self._began = began
        self._open, self._rmdir = io.open, os.rmdir

    def install(self) -> None:
        """For the rest of the process's life: its exit handlers may save too."""
        for owner in (builtins, io):
            owner.open = self._moved(owner.open, 0, "file", _opens_to_write)  # type: ignore[attr-defined]
        os.open = self._moved(os.open, 0, "path", _has_write_flags)
        os.stat = self._moved(os.stat, 0, "path", lambda *_, **__: False)
        for name in ("chmod", "utime", "truncate"):
            setattr(os, name, self._moved(getattr(os, name), 0, "path", lambda *_, **__: True))
        for name in ("rename", "replace", "link", "symlink"):
            setattr(os, name, self._renaming(getattr(os, name)))
        for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            setattr(module, name, self._removing(getattr(module, name)))
        for module_name in dict.fromkeys(row[0] for row in _SAVERS):
            AfterImport(module_name, self._wrap_natives)
        sys.addaudithook(self._audit)

    def tidy(self) -> None:
        for folder in reversed(self._made):
            with suppress(OSError):
                self._rmdir(folder)

    def _guarded(self, path: Any) -> str | None:
        """The absolute path, if it is one of the user's."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        full = os.path.abspath(os.fsdecode(path))
        if any(full == free or full.startswith(free + os.sep) for free in self._free):
            return None
        return None if "__pycache__" in full else full

    def _route(self, path: Any, writing: bool, *, always: bool = False) -> Any:
        if not (writing or self.diverted) or (full := self._guarded(path)) is None:
            return path
        if full not in self.diverted:
            if not (writing and (always or self.sealed) and not self._is_exempt()):
                return path
            folder = self._shadows / hashlib.sha256(os.fsencode(full)).hexdigest()[:16]
            os.makedirs(folder, exist_ok=True)
            self.diverted[full] = str(folder / os.path.basename(full))
        return self.diverted[full]

    def _moved(
        self, call: Callable[..., Any], place: int, name: str, writes: Callable[..., bool]
    ) -> Any:
        @functools.wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is not None:
                return call(*args, **kwargs)
            writing = writes(*args, **kwargs)
            route = functools.partial(self._route, writing=writing)
            if writing and call is self._open:
                route = functools.partial(self._opened, _mode(*args, **kwargs))
            return _call_with(call, args, kwargs, place, name, route)

        return wrapper

    def _opened(self, mode: str, path: Any) -> Any:
        shadow = self._route(path, True, always="w" in mode and self._is_older(path))
        if "r" in mode and shadow is not path and not os.path.lexists(shadow):
            self._copy(path, shadow)  # it is to be changed in place
        return shadow

    def _is_older(self, path: Any) -> bool:
        """A file with contents from before the scan, such as an earlier run's log."""
        with suppress(OSError, ValueError):
            status = os.lstat(self._guarded(path) or "")
            return bool(status.st_size) and status.st_ctime < self._began
        return False

    def _copy(self, source: Any, target: str) -> None:
        with self._open(source, "rb") as old, self._open(target, "wb") as new:
            shutil.copyfileobj(old, new)

    def _renaming(self, call: Callable[..., Any]) -> Any:
        @functools.wraps(call)
        def wrapper(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            source = self._route(src, False)
            if source is not src:
                with suppress(FileExistsError):
                    call(source, self._route(dst, True, always=True), *args, **kwargs)
            elif not self.sealed or self._is_exempt() or not any(map(self._guarded, (src, dst))):
                call(src, dst, *args, **kwargs)
            elif self._guarded(src) is None:  # the last step of an atomic write
                call(src, self._route(dst, True), *args, **kwargs)

        return wrapper

    def _removing(self, call: Callable[..., Any]) -> Any:
        @functools.wraps(call)
        def wrapper(path: Any, *args: Any, **kwargs: Any) -> Any:
            inside_tree = kwargs.get("dir_fd") is not None  # of an `rmtree` that was let through
            if inside_tree or not self.sealed or self._is_exempt() or not self._guarded(path):
                return call(self._route(path, False), *args, **kwargs)
            return None

        return wrapper

    def _wrap_natives(self, module_name: str) -> None:
        for row in (*_SAVERS, *_LOADERS):
            *way, function = row[1].split(".")
            with suppress(AttributeError, ImportError):
                if row[0] == module_name:
                    owner = functools.reduce(getattr, way, sys.modules[module_name])
                    call = getattr(owner, function)
                    setattr(owner, function, self._native(call, *row[2:], saves=row in _SAVERS))

    def _native(self, call: Callable[..., Any], place: int, name: str, *, saves: bool) -> Any:
        @functools.wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            weights = saves and _holds_weights([*args, *kwargs.values()])
            self.saved |= weights and self.sealed

            def route(path: Any) -> Any:
                return self._route(path, saves, always=weights or self._is_older(path))

            return _call_with(call, args, kwargs, place, name, route)

        return wrapper

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            # Code that took hold of `open` before it was wrapped.
            writes = self.sealed and args[2] & _WRITE_FLAGS
            if writes and (path := self._guarded(args[0])) and not self._is_exempt():
                raise PermissionError(say("scan.refused", path=path))
        elif event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            # One that is made beside its final place is left behind if it can't be moved there.
            if event.endswith("dtemp") or os.path.dirname(args[0]) == tempfile.gettempdir():
                self._free.append(os.path.abspath(os.fsdecode(args[0])))
        elif event == "os.mkdir":
            if (path := self._guarded(args[0])) and not os.path.lexists(path):
                self._made.append(path)
        elif self.saved and event in ("subprocess.Popen", "os.system", "socket.connect"):
            self.on_outside_action()  # it may copy or upload what it thinks it has saved


def _call_with(
    call: Callable[..., Any], args: Any, kwargs: Any, place: int, name: str, route: Any
) -> Any:
    if len(args) > place:
        args = (*args[:place], route(args[place]), *args[place + 1 :])
    elif name in kwargs:
        kwargs[name] = route(kwargs[name])
    return call(*args, **kwargs)


def _mode(file: Any = None, mode: str = "r", *_: Any, **__: Any) -> str:
    return mode if isinstance(mode, str) else "r"


def _opens_to_write(*args: Any, **kwargs: Any) -> bool:
    return any(letter in _mode(*args, **kwargs) for letter in "wax+")


def _has_write_flags(path: Any = None, flags: int = 0, *_: Any, **__: Any) -> bool:
    return bool(flags & _WRITE_FLAGS)


def _holds_weights(item: Any, depth: int = 0) -> bool:
    if hasattr(type(item), "state_dict"):
        return True
    if depth > 3 or not isinstance(item, (Mapping, list, tuple)):
        return False
    if isinstance(item, Mapping):
        if any(isinstance(key, str) and key.endswith(_WEIGHT_NAMES) for key in item):
            return True
        item = list(item.values())
    return any(_holds_weights(part, depth + 1) for part in item[:64])
