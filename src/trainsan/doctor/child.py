"""Runs a back end's probe under the Python being examined: python child.py FRAMEWORK PROBE.

That Python may be 3.6 and has no trainsan, so this imports only the standard library. Each fact is
printed as soon as it is known, since the next kernel may kill the process.
"""

import sys

# Running a script puts its folder first on the path, where it could shadow the standard library.
if __name__ == "__main__" and sys.path and __file__.startswith(sys.path[0]):
    del sys.path[0]

import importlib.util
import json
import math
import runpy
from typing import Any, Callable  # noqa: UP035

MARK = "trainsan-probe: "
# A 16 by 16 matrix. No random generator is the same on every device.
NUMBERS = [[math.sin(1.7 * row + 0.3 * column**2) for column in range(16)] for row in range(16)]
LABELS = [(5 * row + 3) % 16 for row in range(16)]


def tell(**facts: object) -> None:
    print("\n" + MARK + json.dumps(facts), flush=True)


def attempt(step: "dict[str, Any]", action: "Callable[..., Any]", *arguments: object) -> Any:
    tell(**step)
    try:
        result = action(*arguments)
    except Exception as error:
        tell(error=f"{type(error).__name__}: {error}", **step)
        return None
    tell(result=result, **step)
    return result


def main(framework: str, probe_path: str) -> None:
    tell(step="python", result=sys.version.split()[0])
    spec = importlib.util.find_spec(framework)
    if spec is None or spec.origin in (None, "namespace"):  # an uninstall may leave a bare folder
        return
    probe = runpy.run_path(probe_path)
    if attempt({"step": "build"}, probe["build"]) is None:
        return
    cards = attempt({"step": "cards"}, probe["cards"]) or []
    for device in [None, *range(len(cards))]:
        for name, kernel in probe["KERNELS"].items():
            step = {"step": "kernel", "name": name, "device": device}
            attempt(step, probe["run"], kernel, device, NUMBERS, LABELS)


if __name__ == "__main__":
    main(*sys.argv[1:])
