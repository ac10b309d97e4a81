"""The small language of signatures. It can't express a pattern that takes more than linear time.

Case and the width of white space don't matter. `*` is a gap, `{value}`, `{limit}`, `{rank}` and
`{n}` are numbers, any other `{field}` is a word, and `^` and `$` are the ends of a line.
"""

from __future__ import annotations

import re
from functools import cache

_PARTS = re.compile(r"(\{\w+\}|\*|\^|\$)")
_NUMBER = r"-?\d{1,24}(?:\.\d{1,24})?(?:e[-+]?\d{1,3})?"
_SPECIAL = {"*": r"[\s\S]{0,160}?", "^": "^", "$": "$", "{n}": _NUMBER}
_WORD = r"[\w@/:+-](?:[\w@/:.+-]{0,120}\w)?"


def cue(template: str) -> str:
    """The longest stretch of plain text, which any match must hold."""
    plain: list[str] = _PARTS.split(template.lower())[::2]
    return max((part.strip() for part in plain), key=len)


@cache
def compiled(template: str) -> re.Pattern[str]:
    pattern = ""
    for index, part in enumerate(_PARTS.split(re.sub(r" ?\* ?", "*", template))):
        if index % 2 == 0:
            pattern += re.escape(part).replace("\\ ", r"\s{1,3}")
        elif part in _SPECIAL:
            pattern += _SPECIAL[part]
        else:
            field = part[1:-1]
            pattern += f"(?P<{field}>{_NUMBER if field in ('value', 'limit', 'rank') else _WORD})"
    return re.compile(pattern, re.IGNORECASE | re.MULTILINE)
