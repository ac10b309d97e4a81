import functools

import numpy as np
import pytest
from conformance.kits import Paddle, Torch
from conformance.watched import watched


@pytest.fixture(params=[Torch, Paddle], ids=lambda kind: kind.name)
def kit(request):
    kit = request.param()
    kit.seed(0)
    np.random.seed(0)
    return kit


@pytest.fixture
def watch(tmp_path):
    return functools.partial(watched, tmp_path)
