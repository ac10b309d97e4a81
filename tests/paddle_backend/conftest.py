import functools

import numpy as np
import pytest
from conformance.kits import Paddle
from conformance.watched import watched


@pytest.fixture
def kit():
    kit = Paddle()
    kit.seed(0)
    np.random.seed(0)
    return kit


@pytest.fixture
def watch(tmp_path):
    return functools.partial(watched, tmp_path)
