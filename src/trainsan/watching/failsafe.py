"""An error inside trainsan switches that part off, is said once, and never ends the run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from trainsan.findings.errors import TrainingFault

_Method = TypeVar("_Method", bound=Callable[..., Any])


def failsafe(part: str, default: Any = None) -> Callable[[_Method], _Method]:
    """For a method of an object with a `session`. It returns `default` once its part is off."""

    def protect(method: _Method) -> _Method:
        @functools.wraps(method)
        def protected(self: Any, *args: Any, **kwargs: Any) -> Any:
            if part in self.session.off:
                return default
            try:
                return protected.__wrapped__(self, *args, **kwargs)  # type: ignore[attr-defined]
            except TrainingFault:
                raise
            except Exception as error:
                self.session.switch_off(part, error)
                return default

        protected.part = part  # type: ignore[attr-defined]
        return cast(_Method, protected)

    return protect
