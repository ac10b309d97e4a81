import logging
import math
import subprocess
import sys

import numpy as np
import pytest

from trainsan.checks import check_finite_loss, detect_nan_parameters, print_nan_gradients


@pytest.fixture(params=["torch", "paddle"])
def framework(request):
    return pytest.importorskip(request.param)


def tensor(framework, values):
    make = framework.tensor if framework.__name__ == "torch" else framework.to_tensor
    return make(np.asarray(values, np.float32))


def linear(framework, bias):
    layer = framework.nn.Linear(2, 2)
    with framework.no_grad():
        layer.bias[:] = tensor(framework, bias)
    return layer


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_parameter_is_named(framework, value):
    with pytest.raises(ValueError, match="Detected nan and/or inf values in `bias`"):
        detect_nan_parameters(linear(framework, [0, value]))
    nested = framework.nn.Sequential(linear(framework, [0, 0]), linear(framework, [value, 0]))
    with pytest.raises(ValueError, match=r"in `1\.bias`.*among 2 values"):
        detect_nan_parameters(nested)


def test_values_that_overflow_a_sum_are_sound(framework):
    assert detect_nan_parameters(linear(framework, [3e38, 3e38])) is None
    assert detect_nan_parameters(framework.nn.ReLU()) is None


def test_only_bad_gradients_are_logged(framework, caplog):
    layer = linear(framework, [0, 0])
    layer(tensor(framework, [[math.nan, 1]])).sum().backward()
    with caplog.at_level(logging.INFO, "trainsan.checks"):
        print_nan_gradients(layer)
    assert caplog.messages == ["the gradient of `weight` has 2 NaN and 0 infinite of 4 values"]


def test_sparse_gradients_are_read(framework, caplog):
    table = framework.nn.Embedding(4, 2, sparse=True)
    (table(framework.arange(2)) * math.inf).sum().backward()
    print_nan_gradients(table)
    assert "`weight` has 0 NaN and 4 infinite" in caplog.text


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_loss_is_shown(framework, value):
    for loss in (tensor(framework, value), tensor(framework, [value]), value):
        with pytest.raises(ValueError, match=f"The loss returned in `training_step` is {value}"):
            check_finite_loss(loss)


def test_a_model_beside_the_loss_is_checked_too(framework):
    check_finite_loss(None)
    check_finite_loss(loss=tensor(framework, 1))
    check_finite_loss(linear(framework, [0, 0]), tensor(framework, 1))
    for loss in (None, tensor(framework, 1)):
        with pytest.raises(ValueError, match="`bias`"):
            check_finite_loss(linear(framework, [math.nan, 0]), loss)


def test_mixed_lazy_and_meta_parameters():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    last = nn.Linear(200, 200, dtype=torch.bfloat16)
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2, device="meta"), nn.Linear(2, 2), last)
    model[2].bias = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    model[2].counts = nn.Parameter(torch.ones(2, dtype=torch.int64), requires_grad=False)
    detect_nan_parameters(model)
    last.weight.data[7, 7] = math.nan
    with pytest.raises(ValueError, match=r"`3\.weight`"):
        detect_nan_parameters(model)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="got dict"):
        detect_nan_parameters({})
    with pytest.raises(TypeError, match="got str"):
        check_finite_loss("nan")


def test_no_framework_is_imported():
    code = (
        "import sys, trainsan.checks; sys.exit('torch' in sys.modules or 'paddle' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
