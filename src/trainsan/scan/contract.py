"""What a script demands of a batch, learned by watching the guards while it uses one.

A contract only ever lets a batch pass. One that it can't vouch for goes to the script.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from trainsan.blame import tree
from trainsan.blame.protocol import Array, Framework
from trainsan.rules.bounds import Range
from trainsan.rules.ctc import Alignment
from trainsan.rules.envelope import Envelope
from trainsan.watching.backend import Demand
from trainsan.wording import say

_LESSONS = 2  # batches that must teach the same, before anything is taken as learned
_COLUMNS = 64
_MOST_FORMS = 10_000
_ALL, _SHIFTED = -1, -2
Part = tuple[tree.Path, int]  # a field, or one column of it


class Fields:
    """The numbers in one collated batch."""

    def __init__(self, framework: Framework, data: Any) -> None:
        self._framework = framework
        self.integers: dict[tree.Path, Array] = {}
        self.floats: dict[tree.Path, Any] = {}  # left where they are: images are large
        self.opaque = False  # it holds text or objects, of which the script may make anything
        self.finite = True
        form: list[Any] = []
        kind, skipped = framework.tensor_type, None
        for path, part in tree.walk(data, kind):
            if skipped is not None and path[: len(skipped)] == skipped:
                continue
            if type(part) in (list, tuple) and part and _is_number(part[0]):
                if all(map(_is_number, part)):
                    part, skipped = np.asarray(part), path
            elif _is_number(part):
                part = np.asarray(part)
            if isinstance(part, kind):
                form.append((path, framework.describe(part)))
                self._add(path, part, framework.is_float(part))
            elif isinstance(part, np.ndarray) and part.dtype.kind in "fiub":
                form.append((path, part.dtype, part.shape))
                self._add(path, part, part.dtype.kind == "f")
            else:
                form.append((path, type(part)))
                self.opaque |= isinstance(part, (str, bytes, np.ndarray))
        self.form = tuple(form)

    def _add(self, path: tree.Path, part: Any, is_float: bool) -> None:
        if not is_float:
            self.integers[path] = self._framework.to_host(part)
            return
        self.floats[path] = part
        if isinstance(part, np.ndarray):
            self.finite &= bool(np.isfinite(part).all())
        else:
            self.finite &= self._framework.is_finite(part)

    def get(self, part: Part) -> Array:
        path, column = part
        whole = self.integers.get(path)
        whole = self._framework.to_host(self.floats[path]) if whole is None else whole
        return whole if column < 0 else whole[..., column]

    def holding(self, values: Array, ignore: int | None) -> frozenset[Part]:
        """The parts that hold just these values, in any order."""
        wanted = _sorted(values, ignore)
        return frozenset(
            part
            for part, held in self._candidates(values.size)
            if np.array_equal(_sorted(held, ignore), wanted)
        )

    def equal_to(self, values: Array) -> frozenset[Part]:
        parts = (part for part, held in self._candidates(values.size) if part[1] != _SHIFTED)
        return frozenset(p for p in parts if np.array_equal(self.get(p).ravel(), values.ravel()))

    def _candidates(self, size: int) -> Iterator[tuple[Part, Array]]:
        for path, field in (self.integers | self.floats).items():
            shape = tuple(field.shape)
            count = int(np.prod(shape))
            if count == size:
                yield (path, _ALL), self.get((path, _ALL))
            if len(shape) < 2 or shape[-1] < 2:
                continue
            rows = count // shape[-1]
            if size in (count, count - rows):  # a language model's inputs and targets
                whole = self.get((path, _ALL))
                yield (path, _SHIFTED), whole[..., 1:]
                yield (path, _SHIFTED), whole[..., :-1]
            if rows == size and shape[-1] <= _COLUMNS:
                yield from (((path, n), self.get((path, n))) for n in range(shape[-1]))


@dataclass(frozen=True)
class Operand:
    """Where a guard's operand comes from: one of these parts, or else it never changes."""

    parts: frozenset[Part]
    constant: Array | None

    def agreed(self, other: Operand) -> Operand | None:
        mine, theirs = self.constant, other.constant
        same = mine is not None and theirs is not None and np.array_equal(mine, theirs)
        parts = self.parts & other.parts
        return Operand(parts, mine if same else None) if parts or same else None

    def values(self, fields: Fields) -> list[Any]:
        return [fields.get(part) for part in self.parts] or [self.constant]


@dataclass(frozen=True)
class Clause:
    """One guarded call. `demand` holds host values, and `operands` say what takes their place."""

    op: str
    demand: Demand
    operands: tuple[Operand, ...]

    @classmethod
    def seen(cls, framework: Framework, op: str, demand: Demand, fields: Fields) -> Clause | None:
        """None for a demand on the model's own output, which no batch can be held to."""
        values = np.array(framework.to_host(demand.values))
        if isinstance(demand, Range):
            parts = fields.holding(values, demand.ignore)
            if demand.probability and not parts and ((values > 0) & (values < 1)).all():
                return None
            return cls(op, replace(demand, values=values, source=None), (Operand(parts, values),))
        frames, lengths = (np.array(framework.to_host(v)) for v in (demand.frames, demand.lengths))
        scores = SimpleNamespace(shape=tuple(demand.source.shape))
        operands = tuple(Operand(fields.equal_to(v), v) for v in (values, frames, lengths))
        bare = replace(demand, source=scores, values=values, frames=frames, lengths=lengths)
        return cls(op, bare, operands)

    @property
    def bounds(self) -> tuple[Any, ...]:
        if isinstance(demand := self.demand, Range):
            return self.op, demand.low, demand.high, demand.ignore
        return self.op, demand.source.shape, demand.blank

    def agreed(self, other: Clause) -> Clause | None:
        if self.bounds != other.bounds:
            return None
        pairs = zip(self.operands, other.operands, strict=True)
        operands = tuple(found for mine, theirs in pairs if (found := mine.agreed(theirs)))
        return replace(self, operands=operands) if len(operands) == len(self.operands) else None

    def holds(self, fields: Fields) -> bool:
        options = [operand.values(fields) for operand in self.operands]
        demand = self.demand
        demands: list[Demand]
        if isinstance(demand, Alignment):
            demands = [
                replace(demand, values=v.reshape(demand.values.shape), frames=f, lengths=n)
                for v in options[0]
                for f in options[1]
                for n in options[2]
            ]
        else:
            demands = [replace(demand, values=values) for values in options[0]]
        return not any(each.check(np.asarray) for each in demands)

    def described(self) -> list[str]:
        names = sorted(_name(part) for part in self.operands[0].parts)
        if isinstance(demand := self.demand, Alignment):
            return [say("scan.check.ctc", field=name) for name in names]
        facts = {"op": self.op, "low": demand.low, "high": demand.high}
        return [say("scan.check.range", field=name, **facts) for name in names]


@dataclass
class _Lesson:
    """What holds for batches of one form. Bounds may well follow the shapes."""

    clauses: list[Clause] | None  # None where two batches taught different things
    taught: int = 1


class Contract:
    def __init__(self) -> None:
        self.ops: set[str] = set()
        self._lessons: dict[Any, _Lesson] = {}
        self._envelopes: dict[tree.Path, Envelope] = {}

    def learn(self, fields: Fields, clauses: list[Clause] | None) -> None:
        """The script has used this batch. Without clauses, it made too many demands to follow."""
        self.ops.update(clause.op for clause in clauses or ())
        if not fields.finite or any(clause.demand.check(np.asarray) for clause in clauses or ()):
            return
        for path, values in fields.integers.items():
            self._envelopes.setdefault(path, Envelope()).admit(np.atleast_1d(values))
        if (lesson := self._lessons.get(fields.form)) is None:
            if len(self._lessons) < _MOST_FORMS:
                self._lessons[fields.form] = _Lesson(clauses)
            return
        lesson.taught += 1
        lesson.clauses = _agreed(lesson.clauses, clauses)
        operands = (operand for clause in lesson.clauses or () for operand in clause.operands[:1])
        if fields.opaque and not all(operand.parts for operand in operands):
            lesson.clauses = None  # labels made of text look constant in sorted data

    def vouches_for(self, fields: Fields, indices: Sequence[Any]) -> bool | None:
        """False if the batch breaks a learned check, and None if only the script can tell."""
        if not fields.finite:
            return False
        lesson = self._lessons.get(fields.form)
        if lesson is None or lesson.clauses is None or lesson.taught < _LESSONS:
            return None
        if not all(clause.holds(fields) for clause in lesson.clauses):
            return False
        parts = {part for c in lesson.clauses for operand in c.operands for part in operand.parts}
        for path, values in fields.integers.items():
            # A field that reaches no guard as it is may still index something, such as a list.
            bounded = (path, _ALL) in parts or (path, _SHIFTED) in parts
            familiar = bounded or self._envelopes[path].holds(np.atleast_1d(values))
            if not familiar and values.tolist() != list(indices):
                return None
        return True

    def described(self) -> list[str]:
        learned = (x.clauses or () for x in self._lessons.values() if x.taught >= _LESSONS)
        texts = (text for clauses in learned for clause in clauses for text in clause.described())
        return list(dict.fromkeys(texts))


def _agreed(first: list[Clause] | None, second: list[Clause] | None) -> list[Clause] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    clauses = [clause for a, b in zip(first, second, strict=True) if (clause := a.agreed(b))]
    return clauses if len(clauses) == len(first) else None


def _is_number(item: Any) -> bool:
    return isinstance(item, (int, float, np.integer, np.floating))


def _sorted(values: Array, ignore: int | None) -> Array:
    return np.sort(values.ravel() if ignore is None else values[values != ignore])


def _name(part: Part) -> str:
    path, column = part
    return "batch" + "".join(f"[{key!r}]" for key in path) + f"[..., {column}]" * (column >= 0)
