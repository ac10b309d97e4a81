"""Failures of datasets and collate functions, and the exclusion list."""

import os
import threading

import pytest
import torch
from loops import fit, loader, mlp, table
from runs import watched
from torch.utils.data import Dataset, IterableDataset, Subset

import trainsan


class Files(Dataset):
    def __init__(self, folder, bad=(21,), text="1,5"):
        self.paths = [folder / f"{number}.txt" for number in range(48)]
        for number, path in enumerate(self.paths):
            path.write_text(text if number in bad else str(number))
        self.seen = []

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.seen.append(index)
        level = float(self.paths[index].read_text())
        return torch.arange(6.0) * level / 48, index % 4


@pytest.mark.parametrize("workers", [0, 2])
def test_unreadable_sample(tmp_path, workers):
    data = loader(Subset(Files(tmp_path), range(8, 48)), num_workers=workers)
    run = watched(tmp_path, lambda: fit(mlp(), data))
    assert isinstance(run.error, ValueError)
    assert (run.only["kind"], run.blamed) == ("loader-error", [21])
    assert run.line.startswith("level = float(") and "'1,5'" in run.text
    assert run.only["samples"][0]["file"] == str(tmp_path / "21.txt")


def test_sample_is_shown_with_the_file_that_it_opened(tmp_path):
    dataset = Files(tmp_path, text="nan")
    dataset.paths = dict(enumerate(dataset.paths))
    run = watched(tmp_path, lambda: fit(mlp(), loader(dataset)))
    assert run.only["samples"][0]["file"] == str(tmp_path / "21.txt")
    assert dataset.seen == list(range(24))  # reading it again left no trace


class Bulk(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return (self.files[index] for index in range(48))


@pytest.mark.parametrize("make", [Bulk, lambda folder: Stream(Files(folder))])
def test_other_ways_of_reading(tmp_path, make):
    assert watched(tmp_path, lambda: fit(mlp(), loader(make(tmp_path)))).blamed == [21]


@pytest.mark.parametrize("odd", [16, 19])
@pytest.mark.parametrize(
    "damage", [lambda x, y: (x[:4], y), lambda x, y: (x, None), lambda x, y: None]
)
def test_collate_blames_the_odd_sample(tmp_path, odd, damage):
    samples = list(zip(*table(), strict=True))
    samples[odd] = damage(*samples[odd])
    run = watched(tmp_path, lambda: fit(mlp(), loader(samples)))
    assert (run.only["kind"], run.blamed, run.line) == (
        "loader-error",
        [odd],
        "for batch in batches:",
    )


def test_batch_that_is_ragged_by_design_blames_none(tmp_path):
    samples = [(torch.rand(n + 1), 0) for n in range(16)]
    assert watched(tmp_path, lambda: fit(mlp(), loader(samples))).blamed == []


class Dying(Files):
    def __getitem__(self, index):
        if index == 1:
            os.abort()
        return super().__getitem__(index)


def test_worker_that_aborts(tmp_path):
    run = watched(tmp_path, lambda: fit(mlp(), loader(Dying(tmp_path, ()), num_workers=1)))
    assert (run.only["kind"], run.blamed, run.line) == ("loader-error", [1], "os.abort()")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("read", [lambda d: list(loader(d)), lambda d: [d[n] for n in range(48)]])
def test_prefetch_thread_that_dies(tmp_path, read):
    def train():
        thread = threading.Thread(target=read, args=(Files(tmp_path),))
        thread.start()
        thread.join()

    run = watched(tmp_path, train)
    assert (run.only["kind"], run.blamed) == ("loader-error", [21])


class Recursing(Files):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except ValueError:
            return self[index + 9]


class Looping(Files):
    def __getitem__(self, index):
        while True:
            try:
                return Files.__getitem__(self, index)
            except ValueError:
                index += 9


class Helped(Files):
    def load(self, number):
        return Files.__getitem__(self, number)

    def __getitem__(self, index):
        try:
            return self.load(index)
        except ValueError:
            return self.load(30)


@pytest.mark.parametrize("kind", [Recursing, Looping, Helped])
def test_substituted_sample(tmp_path, kind):
    dataset = kind(tmp_path)
    run = watched(tmp_path, lambda: fit(mlp(), loader(dataset), epochs=2))
    assert (run.error, run.only["kind"], run.only["count"]) == (None, "sample-substituted", 2)
    assert run.blamed == [21] and "delivered 30" in run.text
    dataset.paths[30].write_text("nan")
    assert watched(tmp_path, lambda: fit(mlp(), loader(dataset))).blamed == [30]


class Caching(Files):
    def __getitem__(self, index):
        cache = vars(self).setdefault("cache", {})
        try:
            return cache[index]
        except KeyError:
            cache[index] = self.mixed(index)
            return cache[index]

    def mixed(self, index):
        x, y = Files.__getitem__(self, index)
        return x + Files.__getitem__(self, (index + 1) % 48)[0], y


def test_cache_miss_and_mixed_in_partner_are_no_substitution(tmp_path):
    run = watched(tmp_path, lambda: fit(mlp(), loader(Caching(tmp_path, ())), epochs=2))
    assert (run.error, run.findings) == (None, [])


def sizes(data):
    return [len(x) for x, _ in data]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("drop_last", "third"), [(False, 7), (True, 8)])
def test_skip_passes_over_an_unreadable_sample(tmp_path, workers, drop_last, third):
    data = loader(Files(tmp_path), num_workers=workers, drop_last=drop_last)
    run = watched(tmp_path, lambda: sizes(data), on_fault="skip")
    assert run.result == [8, 8, third, 8, 8, 8]
    assert (run.only["action"], run.blamed) == ("skipped", [21])


def test_skip_gives_up_on_a_dataset_that_is_mostly_unreadable(tmp_path):
    run = watched(tmp_path, lambda: sizes(loader(Files(tmp_path, range(8, 48)))), on_fault="skip")
    assert isinstance(run.error, trainsan.TrainingFault) and "--skip-budget" in run.text


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"size": 1}])
def test_exclusion_list_keeps_the_samples_out(tmp_path, settings):
    dataset = Files(tmp_path)
    listed = watched(tmp_path, lambda: fit(mlp(), loader(dataset))).out / "exclude.txt"
    data = loader(Subset(dataset, range(8, 48)), **settings)
    run = watched(tmp_path, lambda: sizes(data), exclude=listed)
    assert (sum(run.result), min(run.result) > 0, run.findings) == (39, True, [])


def test_exclusion_list_of_another_dataset_is_noticed(tmp_path):
    (tmp_path / "list.txt").write_text("dataset TensorDataset size 99\n3\n")
    run = watched(tmp_path, lambda: sizes(loader(*table())), exclude=tmp_path / "list.txt")
    assert sum(run.result) == 48
    assert any("is for TensorDataset of 99" in note for note in run.report["watched"]["notes"])


class Graphs:
    """As in PyTorch Geometric, a batch is an object that can be called and moved."""

    def __init__(self, samples):
        self.x, self.y = map(torch.stack, zip(*samples, strict=True))

    def __call__(self):
        return self.x, self.y

    def to(self, device):
        return self


def test_batch_object_that_can_be_called(tmp_path):
    class Reader(torch.nn.Linear):
        def forward(self, graphs):
            return super().forward(graphs.x.log()).sum()

    (x, y), model = table(), Reader(6, 1)
    x[13] = 0
    batches = loader(x, y, collate_fn=Graphs)
    assert watched(tmp_path, lambda: fit(model, zip(batches), model)).blamed == [13]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 1])
def test_stateful_loader_that_is_resumed(tmp_path, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def train(bad):
        x, y = table()
        x[bad] = torch.nan
        first, second = (
            stateful(list(zip(x, y, strict=True)), 8, num_workers=workers) for _ in range(2)
        )
        next(iter(first))
        second.load_state_dict(first.state_dict())
        return fit(mlp(), second)

    healthy = watched(tmp_path, lambda: train(3))
    assert (healthy.findings, healthy.result) == ([], train(3))
    assert watched(tmp_path, lambda: train(37)).blamed == [37]
