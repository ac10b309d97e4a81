"""The file operations of a scanned script, which change protected files only in its view."""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trainsan.scan import savers
from trainsan.scan.journal import Orders
from trainsan.scan.protection import Protection
from trainsan.scan.view import Listing, View
from trainsan.watching.options import VARIABLE, Options
from trainsan.wording import say

Call = Callable[..., Any]
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MODES = {
    "w": os.O_CREAT | os.O_TRUNC,
    "a": os.O_CREAT,
    "x": os.O_CREAT | os.O_EXCL,
    "+": os.O_RDWR,
}


@functools.cache
def installed() -> Overlay:
    """The process's overlay, for the rest of its life: exit handlers may save too.

    The launcher's `sitecustomize` calls this by name.
    """
    options = Options.loads(os.environ[VARIABLE])
    began = Orders.load(pathlib.Path(options.scan)).began
    shadows = os.path.join(options.scan, "shadows")
    overlay = Overlay(shadows, [options.scan, options.workspace], began)
    overlay.install()
    return overlay


class _Thread(threading.local):
    direct = False  # the overlay itself is at work, and sees the disk


class Overlay:
    OVERWRITE = _MODES["w"]

    def __init__(self, shadows: str, own: list[str], began: float) -> None:
        self.saved = False  # the script has tried to save weights
        self.view = View(shadows)
        self.rules = Protection(self.view, own, began)
        self._made: list[str] = []  # folders, which are real, and go again if they stay empty
        self.on_outside_action: Callable[[], None] = lambda: None
        self._thread = _Thread()

    def install(self) -> None:
        builtins.open = io.open = self._opening(io.open, "file", _flags_of_mode)
        wrappers: dict[str, Call] = {"open": self._opening(os.open, "path", _flags_given)}
        for names, handler in (
            (("stat", "lstat", "access", "readlink"), self._read),
            (("chmod", "chown", "utime"), self._set_attribute),
            (("truncate",), self._truncate),
            (("remove", "unlink", "rmdir"), self._remove),
            (("mkdir",), self._mkdir),
            (("listdir", "scandir"), self._list),
        ):
            present = (name for name in names if hasattr(os, name))
            wrappers |= {name: self._of_one(getattr(os, name), handler) for name in present}
        wrappers |= {n: self._of_two(getattr(os, n), self._rename) for n in ("rename", "replace")}
        wrappers |= {n: self._of_two(getattr(os, n), self._link) for n in ("link", "symlink")}
        for name, wrapper in wrappers.items():
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if getattr(os, name) in able:
                    able.add(wrapper)
            setattr(os, name, wrapper)
        shutil.rmtree = self._of_one(shutil.rmtree, self._remove)
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 keeps its own
            vars(accessor).update({n: w for n, w in wrappers.items() if n != "link"}, open=io.open)
        savers.install(self)
        sys.addaudithook(self._audit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._made.clear)

    def tidy(self) -> None:
        with self._directly():
            for folder in reversed(self._made):
                with suppress(OSError):
                    os.rmdir(folder)

    def route(self, path: Any, flags: int, always: bool = False) -> Any:
        """What to open in place of `path`. With `always`, even a new file is diverted."""
        writing = flags & _WRITE_FLAGS
        if self._thread.direct or not (writing or self.view.changed):
            return path
        with self._directly():
            if (full := self.rules.guarded(path)) is None:
                return path
            place = self._place_for(full, flags, always) if writing else self.view.locate(full)
            return path if place == full else place

    def leads_to_older(self, path: Any) -> bool:
        with self._directly():
            full = self.rules.guarded(path)
            return full is not None and self.rules.is_older(self.view.locate(full))

    @contextmanager
    def _directly(self) -> Iterator[None]:
        before, self._thread.direct = self._thread.direct, True
        try:
            yield
        finally:
            self._thread.direct = before

    # Wrappers

    def _opening(self, call: Call, name: str, flags_of: Callable[..., int]) -> Any:
        @functools.wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._thread.direct or not (args or name in kwargs):
                return call(*args, **kwargs)
            path = _anchored(args[0] if args else kwargs.pop(name), kwargs, "dir_fd")
            return call(self.route(path, flags_of(*args[1:], **kwargs)), *args[1:], **kwargs)

        return wrapper

    def _of_one(self, call: Call, handler: Call) -> Any:
        """The handler gets the call with its other arguments bound, and the path twice."""
        looks = handler in (self._read, self._list)

        @functools.wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._thread.direct or (looks and not self.view.changed):
                return call(*args, **kwargs)
            with self._directly():
                given = args[0] if args else kwargs.pop("path", os.curdir)
                path = _anchored(given, kwargs, "dir_fd")
                bound = functools.wraps(call)(lambda place: call(place, *args[1:], **kwargs))
                full = self.rules.guarded(path)
                return bound(path) if full is None else handler(bound, path, full)

        return wrapper

    def _of_two(self, call: Call, handler: Call) -> Any:
        @functools.wraps(call)
        def wrapper(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if self._thread.direct:
                return call(src, dst, *args, **kwargs)
            with self._directly():
                src = _anchored(src, kwargs, "src_dir_fd")
                dst = _anchored(_anchored(dst, kwargs, "dst_dir_fd"), kwargs, "dir_fd")
                bound = functools.wraps(call)(lambda *paths: call(*paths, *args, **kwargs))
                return handler(bound, src, dst)

        return wrapper

    # Operations

    def _place_for(self, full: str, flags: int, always: bool) -> str:
        """Where a write goes."""
        place = self.view.locate(full)
        own = self.view.is_shadow(place) and not self.rules.is_older(place)  # or else it is a link
        harms = not own and _would_change(place, flags)
        if harms and (always or self.rules.protects(full)):
            original, place = place, self.view.shadow(full)
            if os.path.exists(original):
                shutil.copyfile(os.devnull if flags & os.O_TRUNC else original, place)
        return place

    def _read(self, call: Call, path: Any, full: str) -> Any:
        place = self.view.locate(full)
        return call(path if place == full else place)

    def _list(self, call: Call, path: Any, full: str) -> Any:
        if self.view.locate(full) == full and not self.view.differences(full):
            return call(path)
        path = os.fspath(path)
        names = [os.fsencode(n) if isinstance(path, bytes) else n for n in self._names(full)]
        return names if call.__name__ == "listdir" else Listing(path, names)

    def _names(self, folder: str) -> list[str]:
        on_disk = dict.fromkeys(os.listdir(self.view.locate(folder)), True)
        return [n for n, exists in (on_disk | self.view.differences(folder)).items() if exists]

    def _set_attribute(self, call: Call, path: Any, full: str) -> None:
        place = self.view.locate(full)
        if self.view.is_shadow(place) or not (os.path.lexists(place) and self.rules.protects(full)):
            call(place)

    def _truncate(self, call: Call, path: Any, full: str) -> None:
        call(self._place_for(full, os.O_RDWR, always=False))

    def _mkdir(self, call: Call, path: Any, full: str) -> None:
        place, parent = self.view.locate(full), os.path.dirname(full)
        if place == full:
            self.rules.note_parent(full)
            call(path)
            self._made.append(full)
        elif os.path.lexists(place):
            raise _error(errno.EEXIST, path)
        elif not os.path.isdir(self.view.locate(parent)):
            raise _error(errno.ENOENT, path)
        elif os.path.isdir(full) and self.view.locate(parent) == parent:
            self.view.remake(full)
        else:
            call(self.view.shadow(full))

    def _remove(self, call: Call, path: Any, full: str) -> None:
        place, whole = self.view.locate(full), call.__name__ == "rmtree"
        is_folder = os.path.isdir(place) and not os.path.islink(place)
        if not os.path.lexists(place):
            if (
                not self.rules.sealed
            ):  # later it may be a file that a native saver put beside its shadow
                call(path if place == full else place)
        elif is_folder != (whole or call.__name__ == "rmdir"):
            call(place)  # which refuses
        elif is_folder and not whole and self._names(full):
            raise _error(errno.ENOTEMPTY, path)
        elif self.rules.protects(full, tree=True) or self.view.differences(full):
            self.view.remove(full)
        else:
            call(path)

    def _rename(self, call: Call, src: Any, dst: Any) -> None:
        source, target = self.rules.guarded(src), self.rules.guarded(dst)
        place = self.view.locate(source) if source else os.fsdecode(src)
        if not os.path.lexists(place):
            raise _error(errno.ENOENT, src)
        if source and (self.rules.protects(source, tree=True) or self.view.differences(source)):
            if source == target:
                return
            if target:
                self.view.move(source, target, place)
            elif os.path.isdir(place):
                shutil.copytree(place, dst, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copyfile(place, dst)
            self.view.remove(source)
        elif target and self.rules.protects(target):  # the last step of an atomic write
            if os.path.islink(place):
                self.view.point(target, os.path.realpath(place))
                os.unlink(place)
            else:
                shutil.move(place, self.view.shadow(target))
        else:
            call(src, dst)

    def _link(self, call: Call, src: Any, dst: Any) -> None:
        target, symbolic = self.rules.guarded(dst), call.__name__ == "symlink"
        base = os.path.dirname(os.fsdecode(dst)) if symbolic else ""
        source = os.path.abspath(os.path.join(base, os.fsdecode(src)))
        place = self.view.locate(source)
        # A hard link would make an older file look new.
        stays_in_view = place != source or (not symbolic and self.rules.is_older(source))
        if target and os.path.lexists(self.view.locate(target)):
            raise _error(errno.EEXIST, dst)
        if target and (stays_in_view or self.rules.protects(target)):
            self.view.point(target, place)
        elif stays_in_view:
            os.symlink(place, dst)
        else:
            call(src, dst)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            # Code that goes round the wrapped `open`, such as `io.FileIO`.
            if args[2] & _WRITE_FLAGS and not self._thread.direct:
                with self._directly():
                    path = self.rules.guarded(args[0])
                    if path and _would_change(path, args[2]) and self.rules.protects(path):
                        raise PermissionError(say("scan.refused", path=path))
        elif event in ("tempfile.mkdtemp", "tempfile.mkstemp") and not self._thread.direct:
            # One that is made beside its final place is left behind if it can't be moved there.
            if event.endswith("dtemp") or os.path.dirname(args[0]) == tempfile.gettempdir():
                path = os.path.abspath(os.fsdecode(args[0]))
                if self.view.locate(path) == path:
                    self.rules.free.append(path)
        elif self.saved and event in ("subprocess.Popen", "os.system", "socket.connect"):
            self.on_outside_action()  # it may copy or upload what it thinks it has saved


def _anchored(path: Any, kwargs: dict[str, Any], key: str) -> Any:
    """A path that is relative to an open folder, made absolute where the system tells how."""
    if kwargs.get(key) is not None:
        with suppress(OSError):
            return os.path.join(os.readlink(f"/proc/self/fd/{kwargs[key]}"), os.fsdecode(path))
    return path


def _would_change(path: str, flags: int) -> bool:
    """Whether opening it to write could make or alter a file."""
    if os.path.exists(path):
        is_lock = path.endswith(".lock") and not os.path.getsize(path)  # processes must share it
        return os.path.isfile(path) and not (flags & os.O_EXCL or is_lock)
    return bool(flags & os.O_CREAT)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def _flags_of_mode(mode: str = "r", *_: Any, **__: Any) -> int:
    letters = mode if isinstance(mode, str) else ""
    return sum(flags for letter, flags in _MODES.items() if letter in letters)


def _flags_given(flags: int = 0, *_: Any, **__: Any) -> int:
    return flags
