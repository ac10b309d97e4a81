"""Passing signals on to the child exactly once.

A terminal's Ctrl-C, or a scheduler, signals the whole process group, so the child has the signal
already, and a second one would cut its handler short. The receiver can't tell that from a signal
for it alone. So a witness process in the same group blocks every signal and says which it got.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from subprocess import Popen
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
_PASSED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_GRACE = 0.05  # a scheduler signals a job's processes one after the other
_ASKING_TO_END = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP", "SIGSYS")
_WINDING_DOWN = 120.0  # seconds that a script may take to save and leave


def explains(received: dict[int, float], status: int, now: float) -> bool:
    """Whether a signal from outside is the likely reason for the child's exit status.

    After a request to end, a handler may exit with any status, or the sender may go on to kill.
    """
    fatal = -status if status < 0 else status - 128  # a shell adds 128
    if fatal in received:
        return True
    if fatal in _numbers(_FAULTS):
        return False
    asked = (received[number] for number in _numbers(_ASKING_TO_END) if number in received)
    return any(now - when < _WINDING_DOWN for when in asked)


def _numbers(names: tuple[str, ...]) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


class Relay:
    def __init__(self) -> None:
        self.received: dict[int, float] = {}  # when each last came
        self._child: Popen[bytes] | None = None
        self._early: list[int] = []
        self._witness = _start_witness() if hasattr(os, "fork") else None
        # A signal that is ignored, as under nohup, stays ignored for the child.
        wanted = [number for number in _PASSED if signal.getsignal(number) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._pass_on) for number in wanted}

    def start(self, child: Popen[bytes]) -> None:
        self._child = child
        for number in self._early:
            child.send_signal(number)

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._witness is not None:
            pid, ask, answer = self._witness
            os.close(ask)
            os.close(answer)
            os.waitpid(pid, 0)

    def _pass_on(self, number: int, _frame: FrameType | None) -> None:
        self.received[number] = time.monotonic()
        if self._child is None:
            self._early.append(number)
        elif not self._went_to_group(number):
            with suppress(OSError, ValueError):
                self._child.send_signal(number)

    def _went_to_group(self, number: int) -> bool:
        if self._witness is None:
            return True  # Windows sends console events to every process
        try:
            os.write(self._witness[1], bytes([number]))
            return os.read(self._witness[2], 1) == b"\1"
        except OSError:
            return False


def _start_witness() -> tuple[int, int, int]:
    (questions, ask), (answer, answers) = os.pipe(), os.pipe()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED)
    if (pid := os.fork()) == 0:
        try:
            for descriptor in (ask, answer):
                os.close(descriptor)
            while question := os.read(questions, 1):
                time.sleep(_GRACE)
                if got := question[0] in signal.sigpending():
                    signal.sigwait([question[0]])
                os.write(answers, bytes([got]))
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    os.close(questions)
    os.close(answers)
    return pid, ask, answer
