"""A loader as the training process sees it: it hands out batches, and can read them again."""

from __future__ import annotations

import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import get_ident
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from trainsan.blame import keeping, sites, tree
from trainsan.blame.batch import Batch
from trainsan.blame.origin import find_origin
from trainsan.blame.sites import Site
from trainsan.blame.trace import Op, Trace
from trainsan.findings.model import Sample
from trainsan.watching import datasets, flight
from trainsan.watching.excluding import excluded_from
from trainsan.watching.failsafe import failsafe
from trainsan.watching.fetching import Delivery, Fetcher, Plan, label_of
from trainsan.watching.opened import files_opened
from trainsan.watching.places import BUSY
from trainsan.wording import say

if TYPE_CHECKING:
    from trainsan.watching.watcher import Watcher

_EARLIER = 4


class Feed:
    """One pass over a loader."""

    def __init__(
        self,
        watcher: Watcher,
        dataset: Any,
        collate: Callable[[Any], Any],
        *,
        batched: bool,
        stream: bool,
        full: bool,
        workers: int,
        keeps_order: bool,
    ) -> None:
        self.watcher, self.session, self.backend = watcher, watcher.session, watcher.backend
        self.keeps_order, self._workers = keeps_order, workers
        self.label = label_of(datasets.unwrap(dataset)[0], stream)
        excluded = excluded_from(self.session, self.label, possible=not (stream and workers > 1))
        self.plan = Plan(batched, stream, full, self.backend.peers.connected(), excluded)
        self.fetcher = Fetcher(self.session, self.backend, dataset, collate, self.plan)
        self.delivery: Delivery | None = None  # of the batch that is on its way out
        self._earlier: deque[list[Any]] = deque(maxlen=_EARLIER)  # keys; a stream's samples
        self._position = 0
        self._runs_ahead = False
        self._delivered_at = -1

    def next(self, take: Callable[[], Any]) -> Any:
        """Wrap the loader's own `__next__`. The back end sets `delivery` while `take` runs."""
        watcher = self.watcher
        before = watcher.enter(BUSY, flight.LOADER) if watcher.is_free() else None
        try:
            if before is not None:
                watcher.between_batches()
                watcher.reading = True
            while True:
                self.delivery = None
                try:
                    data = take()
                except StopIteration:
                    raise
                except Exception as error:
                    self._failed(error)
                    raise
                if self._accept(data):
                    return data
        finally:
            self.delivery = None
            if before is not None:
                watcher.reading = False
                watcher.leave(before)

    def restart(self) -> None:
        """Persistent workers begin another epoch."""
        self._position, self._delivered_at = 0, -1

    @failsafe("loader", default=True)
    def _accept(self, data: Any) -> bool:
        if (delivery := self.delivery) is None:
            return True
        for warning in delivery.warnings:
            self.watcher.steps.response.loader_warning(warning)
        if delivery.empty:
            return False
        batch = Batch(
            delivery.indices, self, delivery.keys or None, delivery.random, delivery.items
        )
        if self.plan.stream and self._workers > 1:
            # Each worker counts its own stream, so the run's position is counted here.
            own = ({"position": p, "worker": delivery.worker} for p in delivery.indices)
            batch.parts = [say("run.worker_stream", **facts) for facts in own]
            batch.indices = list(range(self._position, self._position + len(batch.parts)))
            self._position += len(batch.parts)
        if not self.plan.stream:
            self._earlier.append(delivery.keys)
        elif delivery.items and len(self._earlier) < 2:
            self._earlier.append(delivery.items[:8])
        calls = self.watcher.model_calls
        self._runs_ahead |= calls == self._delivered_at
        self._delivered_at = calls
        self.watcher.delivered(batch, data, in_use=not self._runs_ahead)
        return True

    @failsafe("loader")
    def _failed(self, error: Exception) -> None:
        finding = self.delivery.failure if self.delivery else None
        if finding is None:
            return
        if finding.file is None or sites.owner(finding.file) != sites.USER:
            here = sites.frames(sites.capture(sys._getframe()))
            sites.locate_frames(finding, finding.stack[::-1] + here)
        if self.plan.stream and self._workers > 1 and self.delivery is not None:
            for sample in finding.samples:
                own = {"position": sample.index, "worker": self.delivery.worker}
                sample.part = say("run.worker_stream", **own)
                offset = len(self.delivery.indices) if sample.row is None else sample.row
                sample.index = self._position + offset
        self.watcher.failures.loader_raised(error, finding)
        if get_ident() != self.watcher.thread:
            self.session.save()

    # Reading again, for a diagnosis

    def sample(self, batch: Batch, place: int) -> Sample:
        sample = self.fetcher.sample(batch.indices[place])
        sample.part = batch.parts[place] if batch.parts else sample.part
        return sample

    def reread(
        self, batch: Batch, around: Callable[[int], AbstractContextManager[object]] | None = None
    ) -> list[Any] | None:
        if self.plan.stream or batch.keys is None:
            return batch.items
        try:
            with self._undisturbed(batch):
                if around is None:
                    return self._listed(self.fetcher.read(batch.keys))
                items = []
                for place, key in enumerate(batch.keys):
                    with around(place):
                        items += self.fetcher.read([key])
                return items
        except Exception as error:  # it may work in a worker only, or its files may be gone
            self.session.debug(error)
            return None

    def donors(self, batch: Batch) -> list[list[Any]]:
        size = len(batch.indices)
        if self.plan.stream:
            own = {id(item) for item in batch.items or ()}
            return [items for items in self._earlier if id(items[0]) not in own][:1]
        if batch.keys is None:
            return []
        keys = list(self._earlier)
        place = next((n for n, other in enumerate(keys) if other is batch.keys), len(keys))
        options = keys[:place][::-1][:2]
        if all(type(key) is int for key in batch.keys):
            count = min(datasets.length(self.fetcher.dataset) or 0, 3 * size)
            options.append([key for key in range(count) if key not in batch.keys][:size])
        read = (self.reread(Batch([], self, other[:size])) for other in options[:2] if other)
        return [items for items in read if items]

    def collate(self, items: list[Any], batch: Batch) -> Any:
        # A collate function may change the samples that it is given.
        copies = [_shallow(item) for item in items]
        with self._undisturbed(batch, [self.fetcher.collate]):
            return self.fetcher.collate(copies if self.plan.batched else copies[0])

    def details(
        self, batch: Batch, places: Sequence[int], samples: Sequence[Sample]
    ) -> dict[int, Any]:
        """Read the samples again, noting the file that each opens."""
        opened: dict[int, list[str]] = {place: [] for place in places}
        items = self.reread(batch, lambda place: files_opened(opened.get(place, [])))
        for place, sample in zip(places, samples, strict=False):
            sample.file = datasets.find_file(opened[place]) or sample.file
        return {place: items[place] for place in places} if items else {}

    def find_maker(self, batch: Batch, place: int) -> tuple[str, Site, Op | None] | None:
        """The op in the dataset or the collate function that made a sample's NaN, if one did."""
        trace = Trace(self.backend)
        events: dict[int, list[tuple[str, Site]]] = {}

        @contextmanager
        def around(at: int) -> Iterator[None]:
            def write(message: str) -> None:  # "... encountered in scalar divide"
                op = message.split()[-1]
                events.setdefault(at, []).append((op, sites.capture(sys._getframe(1))))

            log: Any = SimpleNamespace(write=write)
            tracing = self.backend.tracing(trace) if at == place else nullcontext()
            with np.errstate(divide="log", invalid="log", over="log", call=log), tracing:
                yield

        if not (items := self.reread(batch, around)):
            return None
        item = items[place]
        if not self._bad_parts(item):
            with around(place):
                item = self.collate(items, batch)
        for part in self._bad_parts(item):
            if isinstance(part, self.backend.tensor_type):
                origin = find_origin(trace.operand(part))
                if origin.leaf is None and sites.has_user(origin.path[0].place.site):
                    return origin.path[0].place.name, origin.path[0].place.site, origin.path[0]
        # A NumPy warning that sound samples raise as well is not the cause.
        sound = [at for at, other in enumerate(items) if at != place and not self._bad_parts(other)]
        routine = {sites.place(site) for at in sound for _, site in events.get(at, [])}
        own = [event for event in events.get(place, []) if sites.place(event[1]) not in routine]
        return (own[0][0], own[0][1], None) if own else None

    def _bad_parts(self, item: Any) -> list[Any]:
        kinds = (self.backend.tensor_type, np.ndarray, np.floating, float)
        found = (part for _, part in tree.walk(item, kinds) if isinstance(part, kinds))
        arrays = ((part, self.backend.to_host(part)) for part in found)
        return [part for part, a in arrays if a.dtype.kind == "f" and not np.isfinite(a).all()]

    @staticmethod
    def _listed(items: Any) -> list[Any] | None:
        return items if type(items) is list else None

    @contextmanager
    def _undisturbed(self, batch: Batch, owners: Sequence[Any] = ()) -> Iterator[None]:
        """Use the batch's random state, and leave the run's and the dataset's as they were."""
        backend = self.backend
        owners = owners or [
            p for p in datasets.parts(self.fetcher.dataset) if hasattr(p, "__dict__")
        ]
        state = backend.random_state()
        try:
            # The first reading has shown its warnings.
            with keeping.kept(owners, backend.tensor_type), warnings.catch_warnings(record=True):
                if batch.random is not None:
                    backend.set_random_state(batch.random[0])
                    keeping.set_python_random_state(batch.random[1])
                yield
        finally:
            backend.set_random_state(state)


def starting_feeds(watcher: Watcher, iterate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a loader's `__iter__`. The back end leaves the feed on the iterator, as `_trainsan`."""

    @functools.wraps(iterate)
    def wrapper(loader: Any) -> Any:
        if not watcher.is_free():
            return iterate(loader)
        watcher.arm()
        with watcher.within(BUSY, flight.LOADER):
            iterator = iterate(loader)
        if (feed := getattr(iterator, "_trainsan", None)) is not None:
            feed.restart()
        return iterator

    return wrapper


def _shallow(item: Any) -> Any:
    return item.copy() if type(item) in (dict, list) else item
