"""The commands, and the faults that ruin a CUDA context: each needs a process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest
from runs import cli, environment, launched, write_script

SCRIPT = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
x, y = torch.rand(48, 6) + 1, torch.randint(4, (48,))
model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 4)).cuda()
{before}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.utils.data.TensorDataset(x, y)
for inputs, labels in torch.utils.data.DataLoader(data, 8, pin_memory=True):
    inputs, labels = inputs.cuda(), labels.cuda()
    scores = model(inputs.log())
    {within}
    loss = F.cross_entropy(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""


def script(before="", within="pass"):
    return SCRIPT.format(before=textwrap.dedent(before), within=within)


def test_doctor_finds_the_card_sound(tmp_path):
    done = cli(tmp_path, "doctor", "--json")
    assert (done.returncode, json.loads(done.stdout)["findings"]) == (0, [])


def test_context_survives_a_bad_label(tmp_path):
    run = launched(tmp_path, script("y[21] = 9"))
    assert (run.status, run.only["kind"], run.blamed) == (3, "label-out-of-range", [21])
    assert "Assertion" not in run.stderr and run.only["checkpoint"]


@pytest.mark.parametrize(
    ("before", "within", "kind"),
    [
        ("y[21] = 9", "pass", "label-out-of-range"),
        ("y[21] = 9", "F.embedding(labels, scores).sum().item()", "index-out-of-range"),
        ("y[21] = 9", "scores[labels].sum().item()", "index-out-of-range"),
        ("y[21] = 9", "scores.gather(1, labels[:, None]).sum().item()", "index-out-of-range"),
        ("", "F.binary_cross_entropy(scores.sigmoid(), scores + 9).item()", "label-out-of-range"),
        ("", "scores.new_empty(2**40)", "out-of-memory"),
        ("", "scores + torch.ones(4)", "tensor-mismatch"),
    ],
)
def test_explain_reads_the_log_of_a_bare_run(tmp_path, before, within, kind):
    words = [sys.executable, write_script(tmp_path, script(before, within))]
    with open(tmp_path / "log", "w") as log:
        subprocess.run(words, cwd=tmp_path, env=environment(), stdout=log, stderr=log)
    findings = json.loads(cli(tmp_path, "explain", "--json", "log").stdout)["findings"]
    assert findings[0]["kind"] == kind, (tmp_path / "log").read_text()


def test_assert_in_a_kernel_that_has_no_guard(tmp_path):
    run = launched(tmp_path, script("y[21] = 9", "torch._assert_async(labels.max() < 4)"))
    assert (run.status, run.only["kind"], run.only["step"]) == (3, "crash", 2)
    assert run.only["batch"] == list(range(16, 24))


def test_sampling_from_nan(tmp_path):
    run = launched(tmp_path, script("x[21] = 0", "torch.multinomial(scores.softmax(1), 1)"))
    assert (run.status, run.only["op"], run.blamed) == (3, "log", [21])


def test_scan_lists_every_bad_label(tmp_path):
    done = cli(tmp_path, "scan", "--out", "out", write_script(tmp_path, script("y[[21, 40]] = 9")))
    findings = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert done.returncode == 3, done.stderr
    assert [sample["index"] for sample in findings[0]["samples"]] == [21, 40]


@pytest.mark.parametrize(
    "wrapper", ["torch.nn.parallel.DistributedDataParallel(model, [0])", "fully_shard(model)"]
)
def test_one_rank_of_nccl(tmp_path, wrapper):
    before = f"""
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("nccl", "file://{tmp_path}/s", rank=0, world_size=1)
        model = {wrapper}
        x[21] = 0
    """
    run = launched(tmp_path, script(before), NCCL_SOCKET_IFNAME="lo")
    assert (run.status, run.only["op"], run.blamed) == (3, "log", [21])
