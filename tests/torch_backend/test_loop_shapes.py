"""The many ways in which a batch gets from a dataset to a loss."""

import dataclasses
import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Applying, fit, loader, mlp, table
from runs import watched
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import trainsan


def spoiled(fault):
    x, y = table()
    x[21], y[21] = x[21] * (fault != "nan"), 9 if fault == "label" else y[21]
    return x, y


@dataclasses.dataclass
class Pack:
    x: torch.Tensor
    y: torch.Tensor


def in_a_class(model, x, y):
    data = loader(x, y, collate_fn=lambda items: [Pack(*default_collate(items))])
    fit(model, data, lambda pack: F.cross_entropy(model(pack.x.double().float()), pack.y))


def as_numpy(model, x, y):
    data = loader(x, y, collate_fn=lambda items: [t.numpy() for t in default_collate(items)])
    fit(model, data, lambda x, y: F.cross_entropy(model(torch.from_numpy(x)), torch.tensor(y)))


def as_lists(model, x, y):
    data = loader(x, y, collate_fn=lambda items: [t.tolist() for t in default_collate(items)])
    fit(model, data, lambda x, y: F.cross_entropy(model(torch.tensor(x)), torch.tensor(y)))


def as_tuples_of_tensors(model, x, y):
    data = loader(x, y, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    fit(model, data, lambda x, y: F.cross_entropy(model(torch.stack(x)), torch.stack(y)))


def mixed_up(model, x, y):
    def loss(x, y):
        order = torch.randperm(len(x))
        scores = model(x) * 0.7 + model(x[order]) * 0.3
        return F.cross_entropy(scores, y) + F.cross_entropy(scores, y[order])

    fit(model, loader(x, y), loss)


def sorted_in_the_loop(model, x, y):
    def loss(x, y):
        order = x[:, 0].argsort()
        return F.cross_entropy(model(x[order]), y[order])

    fit(model, loader(x, y), loss)


def time_major(model, x, y):
    def collate(items):
        x, y = default_collate(items)
        return x.expand(8, -1, -1).clone(), y.expand(8, -1).clone()

    loss = lambda x, y: F.cross_entropy(model(x.flatten(0, 1)), y.flatten())  # noqa: E731
    fit(model, loader(x, y, collate_fn=collate), loss)


def as_one_graph(model, x, y):
    def collate(items):
        nodes = [x.expand(2 + int(x.sum() * 7) % 3, -1) for x, _ in items]
        owner = torch.cat([torch.full((len(part),), n) for n, part in enumerate(nodes)])
        return torch.cat(nodes), owner, torch.stack([y for _, y in items])

    def loss(nodes, owner, y):
        return F.cross_entropy(torch.zeros(len(y), 4).index_add(0, owner, model(nodes)), y)

    fit(model, loader(x, y, collate_fn=collate), loss)


def two_loaders(model, x, y):
    def loss(first, second):
        return sum(F.cross_entropy(model(x), y) for x, y in (first, second))

    fit(model, zip(loader(*table(), shuffle=True), loader(x, y), strict=True), loss)


def batched_by_the_dataset(model, x, y):
    sampler = BatchSampler(SequentialSampler(range(48)), 8, drop_last=False)
    fit(model, DataLoader(TensorDataset(x, y), None, sampler=sampler))


def drawn_twice(model, x, y):
    fit(model, loader(x, y, sampler=[*range(8), 21, 3, 21, *range(9, 14)]))


def loaded_ahead(model, x, y):
    fit(model, list(loader(x, y)))


def one_at_a_time(model, x, y):
    fit(
        model.eval(),
        DataLoader(TensorDataset(x, y), None),
        lambda x, y: F.cross_entropy(model(x[None]), y[None]),
    )


def sharded_stream(model, x, y):
    class Shards(IterableDataset):
        def __iter__(self):
            return ((x[n], y[n]) for n in range(48) if n // 8 % 2 == get_worker_info().id)

    fit(model, loader(Shards(), num_workers=2))


def tagged(model, x, y):
    def batches():
        for start in range(0, 48, 8):
            inputs, labels = x[start : start + 8], y[start : start + 8]
            trainsan.tag(np.arange(start, start + 8))
            yield inputs, labels

    fit(model, batches())


SHAPES = [in_a_class, as_numpy, as_lists, as_tuples_of_tensors, mixed_up, sorted_in_the_loop]
SHAPES += [time_major, as_one_graph, two_loaders, batched_by_the_dataset, drawn_twice]
SHAPES += [loaded_ahead, one_at_a_time, sharded_stream, tagged]


@pytest.mark.parametrize("fault", ["nan", "label"])
@pytest.mark.parametrize("train", SHAPES)
def test_sample_is_named(tmp_path, train, fault):
    run = watched(tmp_path, lambda: train(Applying(torch.log), *spoiled(fault)))
    assert (run.only["op"], run.blamed) == ({"nan": "log", "label": "cross_entropy"}[fault], [21])
    assert run.only["samples"][0]["confirmed"]


class Levelled(Dataset):
    def __init__(self):
        self.x, self.y = spoiled("nan")

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.x[index] / self.x[index].max(), self.y[index]


def test_dataset_that_the_script_reads_by_itself(tmp_path):
    dataset = Levelled()
    batches = (default_collate([dataset[n] for n in range(s, s + 8)]) for s in range(0, 48, 8))
    run = watched(tmp_path, lambda: fit(mlp(), batches))
    assert (run.only["kind"], run.blamed) == ("nonfinite-input", [21])
    assert run.line.startswith("return self.x[index] /")


def test_collate_function_makes_the_nan(tmp_path):
    def collate(items):
        x, y = default_collate(items)
        return x / x.amax(1, keepdim=True), y

    run = watched(tmp_path, lambda: fit(mlp(), loader(*spoiled("nan"), collate_fn=collate)))
    assert (run.only["kind"], run.blamed) == ("nonfinite-input", [21])
    assert run.line.startswith("return x / x.amax")


def test_batch_that_lacks_something_blames_no_sample(tmp_path):
    x, y = table()
    y[:], y[:16:4] = 0, 1
    model = mlp()
    loss = lambda x, y: model(x).mean() * model(x)[y == 1].mean()  # noqa: E731
    run = watched(tmp_path, lambda: fit(model, loader(x, y), loss))
    assert (run.only["op"], run.only["step"], run.blamed) == ("mean", 2, [])


def test_carried_hidden_state(tmp_path):
    rnn, hidden = nn.GRU(6, 4), None

    def loss(x, y):
        nonlocal hidden
        out, hidden = rnn(x.log()[None] * 0, None if hidden is None else hidden.detach())
        return F.cross_entropy(out[0], y)

    assert watched(tmp_path, lambda: fit(rnn, loader(*spoiled("nan")), loss)).blamed == [21]


def asserts(model, loss):
    assert torch.isfinite(loss)
    loss.backward()


def exits(model, loss):
    if not math.isfinite(loss.item()):
        sys.exit(1)
    loss.backward()


def clips_strictly(model, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


def detects_anomalies(model, loss):
    with torch.autograd.set_detect_anomaly(True):
        loss.backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("check", [asserts, exits, clips_strictly, detects_anomalies])
def test_script_that_quits_at_its_own_check_learns_the_origin(tmp_path, check):
    model = nn.Linear(6, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        for x, y in loader(*spoiled("nan")):
            optimizer.zero_grad()
            check(model, F.cross_entropy(model(x.log()), y))
            optimizer.step()

    run = watched(tmp_path, train)
    assert not isinstance(run.error, trainsan.TrainingFault)
    assert (run.only["op"], run.only["step"], run.blamed) == ("log", 2, [21])


def test_optimizers_that_take_turns_without_batches_make_one_step(tmp_path):
    def train():
        models = [nn.Linear(6, 1) for _ in range(3)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for model, optimizer in [*zip(models, optimizers, strict=True)] * 5:
            model(torch.rand(6)).backward()
            optimizer.step()

    assert watched(tmp_path, train).report["watched"]["steps"] == 5


def test_field_that_a_distribution_refuses(tmp_path):
    (x, _), model = table(), nn.Linear(6, 6)
    targets = x.clone()
    targets[37, 2] = torch.nan

    def loss(x, target):
        return -torch.distributions.Normal(model(x), 1, validate_args=True).log_prob(target).mean()

    run = watched(tmp_path, lambda: fit(model, loader(x, targets), loss))
    assert (type(run.error), run.only["kind"], run.blamed) == (ValueError, "nonfinite-input", [37])
    assert "log_prob" in run.line
