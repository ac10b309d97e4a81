"""`torch.compile` with the default back end, of a model and of a whole step."""

import pytest
import torch
import torch.nn.functional as F
from loops import fit, loader, seed, state, table
from runs import watched
from torch import nn
from torch._dynamo.utils import counters


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 6), nn.Linear(6, 4)

    def forward(self, x, ids):
        vectors = self.table(ids + 1)
        scaled = x / x.sum(1, keepdim=True)
        return self.head(F.dropout(vectors * scaled, 0.1))


def train(whole, fault=None):
    torch.compiler.reset()
    counters.clear()
    x, y = table()
    ids = y.clone()
    x[29], ids[29] = x[29] * (fault != "nan"), 7 if fault == "index" else ids[29]
    seed()
    net = Net()
    model, optimizer = net if whole else torch.compile(net), torch.optim.SGD(net.parameters(), 0.1)

    def step(x, ids, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x, ids), y)
        loss.backward()
        optimizer.step()
        return loss

    run = torch.compile(step) if whole else step
    losses = [run(*batch).item() for batch in loader(x, ids, y)]
    made = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return losses, state(net), made


@pytest.mark.parametrize("whole", [False, True], ids=["model", "step"])
def test_no_added_graph_or_break_and_the_same_numbers(tmp_path, whole, recwarn):
    run = watched(tmp_path, lambda: train(whole))
    assert (run.error, run.findings, run.report["watched"]["steps"]) == (None, [], 6)
    assert not [item for item in recwarn if "builtin" in str(item.message)]
    *numbers, (graphs, breaks) = train(whole)
    assert list(run.result[:2]) == numbers
    assert run.result[2][0] == graphs and run.result[2][1] <= breaks


@pytest.mark.parametrize("whole", [False, True], ids=["model", "step"])
@pytest.mark.parametrize("policy", ["stop", "skip"])
@pytest.mark.parametrize(("fault", "line"), [("nan", "scaled = x /"), ("index", "vectors = self")])
def test_finding_points_at_the_source(tmp_path, whole, policy, fault, line):
    run = watched(tmp_path, lambda: train(whole, fault), on_fault=policy)
    assert run.line.startswith(line) and run.blamed == [29]
    assert (run.error is None) == (policy == "skip")


def test_function_that_was_compiled_before_the_watch_is_one_op(tmp_path):
    x, y = table()
    x[29], net = 0, Net()
    forward = torch.compile(lambda x, ids: net(x, ids))
    run = watched(tmp_path, lambda: fit(net, loader(x, y), lambda *batch: forward(*batch).sum()))
    assert (run.only["kind"], run.blamed) == ("nonfinite-forward", [29])
