"""Libraries that open files by themselves, out of the overlay's sight."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from trainsan.imports import AfterImport

if TYPE_CHECKING:
    from trainsan.scan.overlay import Overlay

# The module, the function, and where the path is among its arguments.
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


def install(overlay: Overlay) -> None:
    for module_name in dict.fromkeys(row[0] for row in _SAVERS):
        AfterImport(module_name, functools.partial(_wrap_module, overlay))
    AfterImport("numpy", functools.partial(_wrap_memmap, overlay))


def _wrap_module(overlay: Overlay, module_name: str) -> None:
    for row in (*_SAVERS, *_LOADERS):
        *way, function = row[1].split(".")
        with suppress(AttributeError, ImportError):
            if row[0] == module_name:
                owner = functools.reduce(getattr, way, sys.modules[module_name])
                call = getattr(owner, function)
                setattr(owner, function, _routed(overlay, call, *row[2:], saves=row in _SAVERS))


def _routed(
    overlay: Overlay, call: Callable[..., Any], place: int, name: str, *, saves: bool
) -> Any:
    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        weights = saves and _holds_weights([*args, *kwargs.values()])
        overlay.saved |= weights and overlay.rules.sealed
        flags = overlay.OVERWRITE if saves else 0
        if len(args) > place:
            args = (*args[:place], overlay.route(args[place], flags, weights), *args[place + 1 :])
        elif name in kwargs:
            kwargs[name] = overlay.route(kwargs[name], flags, weights)
        return call(*args, **kwargs)

    return wrapper


def _wrap_memmap(overlay: Overlay, module_name: str) -> None:
    """It opens for writing by default, and a whole data set is too big to copy to a shadow."""
    memmap = sys.modules[module_name].memmap
    new = memmap.__new__

    def copying_on_write(
        cls: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any
    ) -> Any:
        if mode in ("r+", "readwrite") and overlay.leads_to_older(filename):
            mode = "c"
        return new(cls, filename, dtype, mode, *args, **kwargs)

    memmap.__new__ = staticmethod(copying_on_write)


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
