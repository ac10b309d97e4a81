"""A real Triton kernel, which neither the guards nor the tracer can see into."""

import pytest
import torch
import torch.nn.functional as F
from loops import Applying, fit, loader, table
from runs import watched

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def root_kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(target + places, tl.sqrt(tl.load(source + places, places < count)), places < count)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root_kernel[(1,)](x, root := torch.empty_like(x), x.numel(), 64)
        return root


@pytest.mark.parametrize(("value", "op"), [(-0.5, "Root"), (-2.0, "log1p")])
def test_nan_is_followed_to_the_kernel_and_through_it(tmp_path, value, op):
    x, y = table()
    x[21] = value
    model = Applying(lambda x: Root.apply(x.log1p())).cuda()
    loss = lambda x, y: F.cross_entropy(model(x.cuda()), y.cuda())  # noqa: E731
    run = watched(tmp_path, lambda: fit(model, loader(x, y), loss))
    assert (run.only["kind"], run.only["op"], run.blamed) == ("nonfinite-forward", op, [21])
