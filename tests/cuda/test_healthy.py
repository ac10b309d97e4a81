"""What only a GPU has leaves a healthy run unchanged too."""

import pytest
import torch
import torch.nn.functional as F
from loops import fit, loader, mlp, seed, state, streams, table
from runs import watched
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def classifier():
    return nn.Sequential(nn.Embedding(4, 6), nn.Dropout(0.1), mlp()).cuda()


def labelled(model):
    return lambda _, y: F.cross_entropy(model(y := y.cuda(non_blocking=True)), y)


def pinned_workers():
    model = classifier()
    return fit(model, loader(*table(), num_workers=2, pin_memory=True), labelled(model), epochs=2)


def scaled(make=classifier, **settings):
    def train():
        model, scaler = make(), torch.amp.GradScaler(init_scale=2.0**24)
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
        for batch in [*loader(*table())] * 4:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = labelled(model)(*batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**24
        return state(model, optimizer)

    return train


def narrow(dtype):
    def train():
        model = classifier().to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return fit(model, loader(*table()), labelled(model), optimizer)

    return train


class Recurrent(nn.LSTM):
    """Setting the generator's state, even to what it was, reseeds cuDNN's dropout."""

    def __init__(self):
        super().__init__(4, 4, 2, dropout=0.5, device="cuda")

    def forward(self, ids):
        return super().forward(F.one_hot(ids, 4).float())[0]


def recurrent_beside_compiled_dropout():
    model = Recurrent()
    noise = torch.compile(lambda ids: F.dropout(F.one_hot(ids // 2, 4) * 1.0), backend="aot_eager")
    batches = [(torch.arange(8, device="cuda") % (top + 1),) for top in range(4)]
    return fit(model, batches, lambda ids: (model(ids) * noise(ids)).mean())


def attention(backend):
    def train():
        layer = nn.TransformerEncoderLayer(64, 2, 64, 0.1, batch_first=True).cuda()

        def loss(x):
            with sdpa_kernel(backend), torch.autocast("cuda", torch.bfloat16):
                return layer(x.cuda()).float().pow(3).mean()

        return fit(layer, loader(torch.rand(16, 16, 64), size=4), loss)

    return train


def checkpointed(reentrant):
    def train():
        model = classifier()

        def loss(_, y):
            rest = checkpoint(model[1:], model[0](y := y.cuda()), use_reentrant=reentrant)
            return checkpoint(F.cross_entropy, rest, y, use_reentrant=reentrant)

        return fit(model, loader(*table()), loss)

    return train


def cudnn_ctc():
    model = mlp().cuda()

    def loss(x, _):
        frames = model(x.cuda())[None].repeat(6, 1, 1).log_softmax(2)
        lengths = [torch.full((8,), n, dtype=torch.int32) for n in (6, 2)]
        return F.ctc_loss(frames, torch.tensor([1, 2] * 8, dtype=torch.int32), *lengths)

    return fit(model, loader(*table()), loss)


def two_devices():
    model = nn.ModuleList([nn.Linear(6, 6), mlp().cuda(), nn.Linear(4, 4)])

    def loss(x, y):
        return F.cross_entropy(model[2](model[1](model[0](x).cuda())[torch.arange(8)].cpu()), y)

    return fit(model, loader(*table()), loss)


def data_parallel():
    model = nn.DataParallel(classifier(), [0, 0])
    return fit(model, loader(*table()), labelled(model))


def late_side_stream():
    """The labels are still being made, from ones that are out of range, when the step ends."""
    model, side, batches = classifier(), torch.cuda.Stream(), []

    def prefetched():
        for x, y in loader(*table()):
            with torch.cuda.stream(side):
                y, order = y.cuda(), torch.arange(8, device="cuda")
                stale = [torch.ones((), dtype=torch.bool, device="cuda") for _ in range(64)]
                del stale
                torch.cuda._sleep(50_000_000)
                batches.append((x, y[order], side.record_event()))
            if len(batches) > 1:
                batches[-2][2].wait()
                yield batches[-2][:2]

    return fit(model, prefetched(), labelled(model))


def captured_step():
    model, (_, y) = classifier(), table()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    fixed, side, graph = y[:8].cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(fixed), fixed).backward()
        optimizer.step()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    for (labels,) in loader(y):
        fixed.copy_(labels)
        graph.replay()
    return state(model, optimizer)


def graphed_module():
    model = torch.cuda.make_graphed_callables(classifier(), (table()[1][:8].cuda(),))
    return fit(model, loader(*table()), labelled(model))


def compiled(mode, whole=False):
    def train():
        torch.compiler.reset()
        model = nn.Sequential(nn.Embedding(4, 6).requires_grad_(False), mlp()).cuda()
        if whole:
            loss = torch.compile(lambda y: F.cross_entropy(model(y), y), mode=mode)
            return fit(model, loader(table()[1]), lambda y: loss(y.cuda()), epochs=2)
        return fit(model, loader(*table()), labelled(torch.compile(model, mode=mode)), epochs=2)

    return train


def graphed_bag():
    """The compiler has no kernel of its own for this op, so it calls the guarded one."""
    torch.compiler.reset()
    model = nn.Sequential(nn.EmbeddingBag(4, 6), mlp()).cuda()
    forward = torch.compile(lambda y: model(y[:, None]), mode="reduce-overhead")
    return fit(model, loader(*table()), labelled(forward))


def graphed_accumulation():
    torch.compiler.reset()
    model = nn.Linear(6, 4).cuda()
    loss = torch.compile(lambda x: model(x).pow(2).mean(), mode="reduce-overhead")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for number, (x, _) in enumerate(loader(*table())):
        loss(x.cuda()).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return state(model)


def graphed_evaluation():
    torch.compiler.reset()
    model = classifier().eval()
    loss = torch.compile(lambda y: F.cross_entropy(model(y), y), mode="reduce-overhead")
    with torch.no_grad():
        return [loss(y.cuda()).item() for _, y in loader(*table())]


def default_device():
    batches = [(x.cuda(), y.cuda()) for x, y in loader(*table())]
    with torch.device("cuda"):
        return fit(mlp(), batches)


def smaller_batch_after_running_out():
    model, sizes = classifier(), []
    for rows in (2**40, 8):
        try:
            model(torch.zeros(1, dtype=torch.long, device="cuda").expand(rows)).sum().backward()
            sizes.append(rows)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
    return sizes


SCRIPTS = {
    "scaled": scaled(),
    "scaled, fused": scaled(fused=True),
    "scaled, recurrent": scaled(Recurrent),
    "float16": narrow(torch.float16),
    "bfloat16": narrow(torch.bfloat16),
    "flash attention": attention(SDPBackend.FLASH_ATTENTION),
    "efficient attention": attention(SDPBackend.EFFICIENT_ATTENTION),
    "checkpointed": checkpointed(False),
    "checkpointed, reentrant": checkpointed(True),
    "compiled": compiled("default"),
    "compiled to a CUDA graph": compiled("reduce-overhead"),
    "loss compiled to a CUDA graph": compiled("reduce-overhead", whole=True),
}
for script in (
    *(pinned_workers, recurrent_beside_compiled_dropout, cudnn_ctc),
    *(two_devices, data_parallel, late_side_stream, captured_step, graphed_module),
    *(
        graphed_bag,
        graphed_accumulation,
        graphed_evaluation,
        default_device,
        smaller_batch_after_running_out,
    ),
):
    SCRIPTS[script.__name__] = script


@pytest.mark.parametrize("name", SCRIPTS)
def test_unchanged(tmp_path, name):
    def train():
        seed()
        return SCRIPTS[name](), streams(), torch.rand(2, device="cuda").tolist()

    bare = train()
    run = watched(tmp_path, train)
    assert (run.error, run.findings) == (None, [])
    assert run.result == bare


def test_step_waits_for_the_device_once(tmp_path, recwarn):
    model, labels = classifier(), table()[1].cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        fit(model, [(None, labels)] * 9, labelled(model), optimizer)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as waits:
                for _ in range(5):
                    labelled(model)(None, labels).backward()
                    optimizer.step()
            return len(waits)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert watched(tmp_path, train).result == 5
