"""What a log tells of the build, the driver and the card."""

from __future__ import annotations

import re
from dataclasses import replace

from trainsan.explain.lines import Line
from trainsan.rules import cuda_fit
from trainsan.rules.cuda_fit import Setup, Version

_DOTTED = r"(\d{1,2}\.\d{1,2})"
_ARCHS = r"((?: ?(?:sm_|compute_)?\d{2,3}[af]?\b,?){1,24})"
# For each fact, the forms that state it, best first, against lower-case text.
_FORMS = {
    "capability": [
        r"cuda capability (sm_\d{2,3})",
        r"(?:compute|cuda) capability(?: \(cc\))?:? \(?(\d{1,2}(?:\.|, )\d|\d{2,3})\b",
    ],
    "cuda": [
        rf"runtime api version: {_DOTTED}",
        rf"cuda used to build pytorch: {_DOTTED}",
        r"\+cu(\d{2,3})\b",
        r"\.post(1[0-3]\d)\b(?<!post107)",
        rf"torch\.version\.cuda\W{{1,4}}{_DOTTED}",
        rf"cudatoolkit[ =]{{1,2}}{_DOTTED}",
    ],
    "driver_cuda": [
        rf"driver api version: {_DOTTED}",
        r"too old \(found version (\d{4,5})\)",
        rf"driver version: [\d.]+ cuda version: {_DOTTED}",
    ],
    "cudnn": [rf"device: \d+, cudnn version: {_DOTTED}"],
    "archs": [
        rf"supports cuda capabilities{_ARCHS}",
        rf"installation with arch:{_ARCHS}",
        rf"paddlepaddle package was compiled for{_ARCHS}",
    ],
}
CUES = ("cuda capability", "compute capability", "cuda used to build", "driver version:")
# Logs often name the card and not its capability.
_CARDS: dict[str, Version] = {
    r"rtx ?50[5-9]0": (12, 0),
    r"[hg]?h[128]00": (9, 0),
    r"rtx ?40[5-9]0|l40s?": (8, 9),
    r"rtx ?30[5-9]0|rtx a[2456][05]00|(?:nvidia |tesla )a[14]0g?": (8, 6),
    r"a[18]00": (8, 0),
    r"gtx ?10[5-8]0|p40": (6, 1),
    r"p100": (6, 0),
    r"v100": (7, 0),
    r"k80": (3, 7),
}


def read_setup(lines: list[Line]) -> tuple[Setup, list[Line]]:
    """The facts, and the lines that state them."""
    texts = [line.text.lower() for line in lines]
    whole = "\n".join(texts)
    used: list[Line] = []

    def first(*forms: str) -> str | None:
        for form in forms:
            if match := re.search(form, whole):
                used.append(lines[whole.count("\n", 0, match.start())])
                return match[1]
        return None

    found = {fact: first(*forms) for fact, forms in _FORMS.items()}
    cuda = found["cuda"]
    archs = (found["archs"] or "").replace(",", " ").split()
    setup = Setup(
        _framework(whole),
        cuda=cuda_fit.parse_version(f"{cuda[:-1]}.{cuda[-1]}" if cuda and cuda.isdigit() else cuda),
        archs=tuple(f"sm_{arch}" if arch[0].isdigit() else arch for arch in archs),
        capability=cuda_fit.parse_capability(found["capability"]),
        driver_cuda=cuda_fit.parse_version(found["driver_cuda"]),
        cudnn=cuda_fit.parse_cudnn(found["cudnn"]),
    )
    if setup.cuda and not setup.capability:
        for form, capability in _CARDS.items():
            if card := first(rf"\b({form})(?![a-z\d])"):
                return replace(setup, card=card.upper(), capability=capability), used
    return setup, used


def _framework(text: str) -> str | None:
    if "runtime api version" in text or text.count("paddle") > text.count("torch"):
        return "paddle"
    return "torch" if "torch" in text else None
