"""Faults in kernels that only a GPU has. Its backward pass also runs on a thread of its own."""

import math

import pytest
import torch
import torch.nn.functional as F
from loops import Applying, fit, loader, mlp, seed, state, table
from runs import cli, watched
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from trainsan.checks import detect_nan_parameters

pytestmark = pytest.mark.filterwarnings("ignore")


def train(folder, model, x, y, loss=None, **options):
    model.cuda()
    loss = loss or (lambda x, y: F.cross_entropy(model(x), y))
    data = loader(x, y, pin_memory=True)
    moved = lambda *batch: loss(*(t.cuda(non_blocking=True) for t in batch))  # noqa: E731
    return watched(folder, lambda: fit(model, data, moved), **options)


def with_sample(value):
    x, y = table()
    x[21] = value
    return x, y


def assert_found(folder, run, kind, op):
    assert (run.only["kind"], run.only["op"], run.only["file"]) == (kind, op, __file__), run.text
    assert run.blamed == [21] and run.only["samples"][0]["confirmed"]
    replayed = cli(folder, "replay", run.only["bundle"], CUDA_VISIBLE_DEVICES="")
    assert replayed.returncode == 3, replayed.stdout + replayed.stderr


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


ROOTS = {
    "plain": ("sqrt", lambda x: x.sqrt()),
    "checkpointed": ("sqrt", lambda x: checkpoint(lambda x: x.sqrt(), x, use_reentrant=False)),
    "reentrant": ("sqrt", lambda x: checkpoint(lambda x: x.sqrt(), x, use_reentrant=True)),
    "by hand": ("Root", lambda x: Root.apply(x)),
}


@pytest.mark.parametrize("name", ROOTS)
def test_bad_gradient(tmp_path, name):
    op, root = ROOTS[name]
    model = nn.Sequential(nn.Linear(6, 6, bias=False), Applying(lambda x: root(x * x)))
    assert_found(tmp_path, train(tmp_path, model, *with_sample(0)), "nonfinite-backward", op)


def test_dropout_is_repeated(tmp_path):
    model = nn.Sequential(Applying(lambda x: x.log()), nn.Dropout(0.3))
    assert_found(tmp_path, train(tmp_path, model, *with_sample(0)), "nonfinite-forward", "log")


def test_input_reaches_cudnn_batch_norm(tmp_path):
    x, y = with_sample(math.nan)
    model = nn.Sequential(nn.Conv2d(1, 4, (2, 3)), nn.BatchNorm2d(4), nn.Flatten())
    run = train(tmp_path, model, x.view(-1, 1, 2, 3), y)
    assert (run.only["kind"], run.blamed) == ("nonfinite-input", [21])
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_input_reaches_a_cudnn_rnn(tmp_path):
    rnn = nn.GRU(6, 4, 2, dropout=0.3, batch_first=True)
    loss = lambda x, y: F.cross_entropy(rnn(x[:, None])[0][:, 0], y)  # noqa: E731
    run = train(tmp_path, rnn, *with_sample(math.nan), loss)
    assert (run.only["kind"], run.blamed) == ("nonfinite-input", [21])
    assert run.only["samples"][0]["confirmed"]


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_overflows(tmp_path, backend):
    def attend(x):
        q = x.bfloat16()[:, None, :, None].repeat(1, 2, 1, 64)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, q, q, is_causal=True)[:, 0, :, 0].float()

    run = train(tmp_path, Applying(attend), *with_sample(1e25))
    assert_found(tmp_path, run, "nonfinite-forward", "scaled_dot_product_attention")


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_that_no_loss_scale_cures(tmp_path, fused):
    model, scaler = mlp().cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    data = loader(*with_sample(1e7))

    def loop():
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.cross_entropy(model(x.cuda()), y.cuda())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_found(tmp_path, watched(tmp_path, loop), "nonfinite-forward", "linear")


@pytest.mark.parametrize("cudnn", [False, True])
def test_ctc_target_that_does_not_fit(tmp_path, cudnn):
    texts, model = torch.tensor([[1, 2, 3]] * 48), mlp()
    texts[21] = 2

    def loss(x, texts):
        frames = model(x)[None].repeat(4, 1, 1).log_softmax(2)
        lengths = [torch.full((8,), n, dtype=torch.int32) for n in (4, 3)]
        return F.ctc_loss(frames, texts.flatten().int().cpu() if cudnn else texts, *lengths)

    run = train(tmp_path, model, table()[0], texts, loss)
    assert_found(tmp_path, run, "ctc-infeasible", "ctc_loss")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("fault", ["index", "nan"])
def test_compiled_kernel(tmp_path, mode, fault):
    torch.compiler.reset()
    x, y = with_sample(fault != "nan")
    ids = y.clone()
    ids[21] = 9 if fault == "index" else 1
    model = nn.ModuleList([nn.Embedding(4, 6), mlp()])
    forward = lambda x, ids: model[1](model[0](ids) * x.log())  # noqa: E731
    loss = lambda x, ids: torch.compile(forward, mode=mode)(x, ids).pow(2).mean()  # noqa: E731
    run = train(tmp_path, model, x, ids, loss)
    found = ("nonfinite-forward", "log") if fault == "nan" else ("index-out-of-range", "embedding")
    assert_found(tmp_path, run, *found)


def test_index_inside_a_checkpoint(tmp_path):
    x, y = table()
    y[21], model = 9, mlp()
    pick = lambda scores, y: scores.exp().gather(1, y[:, None]).log().mean()  # noqa: E731
    loss = lambda x, y: checkpoint(pick, model(x), y, use_reentrant=False)  # noqa: E731
    assert_found(tmp_path, train(tmp_path, model, x, y, loss), "index-out-of-range", "gather")


def test_update_that_writes_nan(tmp_path):
    model = nn.Linear(6, 4).cuda().half()
    loss = lambda x, _: model(x.half())[:, 0].mean()  # noqa: E731
    run = train(tmp_path, model, *table(), loss)
    assert (run.only["kind"], run.only["step"]) == ("nonfinite-update", 0)


def test_skipped_step_equals_one_left_out_by_hand(tmp_path):
    x, y = with_sample(0)
    kept = torch.arange(48) // 8 != 2
    results = []
    for data in ((x, y), (x[kept], y[kept])):
        seed()
        results.append(train(tmp_path, Applying(torch.log), *data, on_fault="skip").result)
    assert results[0] == results[1] != state(Applying(torch.log))


def test_tensor_left_on_the_host(tmp_path):
    run = train(tmp_path, Applying(lambda x: x + torch.ones(6)), *table())
    assert (run.only["kind"], run.only["op"]) == ("tensor-mismatch", "add")
    assert "on cuda:0" in run.text and "float32[6] on cpu, made by `ones`" in run.text


def test_out_of_memory(tmp_path):
    run = train(tmp_path, Applying(lambda x: x.new_empty(2**40)), *table())
    assert (run.only["kind"], run.only["batch"]) == ("out-of-memory", list(range(8)))


def test_parameter_check():
    model = mlp().cuda()
    detect_nan_parameters(model)
    model[3].bias.data[1] = math.inf
    with pytest.raises(ValueError, match=r"3\.bias"):
        detect_nan_parameters(model)
