import os

import pytest
import torch

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def repeatable_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield
