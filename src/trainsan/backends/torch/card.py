"""The cheap part of `trainsan doctor`, made when a script first uses a GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch

from trainsan.findings.environment import check_gpu
from trainsan.watching.failsafe import failsafe
from trainsan.watching.patches import Patches
from trainsan.watching.session import Session


class CardCheck:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._done = False

    def install(self, patches: Patches) -> None:
        if torch.version.cuda is None:
            return
        if torch.cuda.is_initialized():
            self.check()
            return
        start = torch.cuda._lazy_init

        @functools.wraps(start)
        def wrapper() -> Any:
            start()
            if not self._done and torch.cuda.is_initialized():
                self.check()

        patches.replace(torch.cuda, "_lazy_init", wrapper)

    @failsafe("device")
    def check(self) -> None:
        self._done = True
        finding = check_gpu(
            "torch",
            str(torch.__version__),
            cuda=torch.version.cuda,
            archs=torch.cuda.get_arch_list(),
            card=torch.cuda.get_device_name(),
            capability=torch.cuda.get_device_capability(),
        )
        if finding is not None:
            self.session.misfit(finding)
