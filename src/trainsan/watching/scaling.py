"""A loss that a loss scaler has multiplied."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trainsan.blame import sites
from trainsan.blame.protocol import Tensor
from trainsan.watching.failsafe import failsafe
from trainsan.watching.roots import Root, identity

if TYPE_CHECKING:
    from trainsan.watching.watcher import Watcher


class Scaling:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.session = watcher, watcher.session
        self._latest: tuple[Callable[[], Any], Any] = (lambda: None, None)

    @failsafe("tape")
    def scaled(self, loss: Tensor, scaled: Tensor) -> None:
        """A replay runs at scale 1, which tells a real fault from a routine overflow."""
        backend, tape = self.watcher.backend, self.watcher.tape
        site, state = sites.capture(sys._getframe()), backend.call_state(random=False)
        tape.name_output(tape.begin(identity, "scale", [loss], None, site, state), 0, scaled)
        self._latest = (weakref.ref(scaled), backend.detach(loss))

    def unscale(self, root: Root | None, outputs: Sequence[Tensor]) -> None:
        """Have the check read the loss as it was."""
        (scaled, loss), self._latest = self._latest, (lambda: None, None)
        if root is not None and outputs[0] is scaled() and len(root.losses) == 1:
            root.losses = [loss]
