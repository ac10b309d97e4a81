"""`Trainer(callbacks=[TrainsanCallback()])` for Lightning."""

from __future__ import annotations

import sys
from typing import Any

from trainsan.callbacks.span import Span

# The two packages' classes are distinct, and a trainer takes only its own.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback

__all__ = ["TrainsanCallback"]


class TrainsanCallback(Callback):  # type: ignore[misc]
    """Watches `fit`, `validate` and `test`. It takes the options of `trainsan.watch`."""

    def __init__(self, **options: Any) -> None:
        self._span = Span(options)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._span.open()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._span.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._span.close(exception)
