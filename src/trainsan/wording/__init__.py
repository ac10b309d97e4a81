"""Every sentence that trainsan says, so that it can be translated in one place.

Each module of this package is one topic with a `TEXT` table of `str.format` templates.
`say("report.sample", ...)` fills in the entry `sample` of the module `report`.
"""

from functools import cache
from importlib import import_module


@cache
def _table(topic: str) -> dict[str, str]:
    table: dict[str, str] = import_module(f"{__name__}.{topic}").TEXT
    return table


def say(key: str, /, **facts: object) -> str:
    topic, _, name = key.partition(".")
    return _table(topic)[name].format(**facts)


def known(key: str) -> bool:
    topic, _, name = key.partition(".")
    return name in _table(topic)
