"""No false alarm and no changed weight on Paddle's own vision models."""

import numpy as np
import pytest
from runs import watched

paddle = pytest.importorskip("paddle")
MODELS = {
    "LeNet": ({}, (1, 28, 28)),
    "resnet18": ({}, (3, 32, 32)),
    "mobilenet_v1": ({"scale": 0.25}, (3, 32, 32)),
    "mobilenet_v2": ({"scale": 0.25}, (3, 32, 32)),
    "mobilenet_v3_small": ({}, (3, 32, 32)),
    "shufflenet_v2_x0_25": ({}, (3, 32, 32)),
    "squeezenet1_1": ({}, (3, 32, 32)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_unchanged(tmp_path, name):
    settings, shape = MODELS[name]

    def train():
        paddle.seed(0)
        np.random.seed(0)
        model = getattr(paddle.vision.models, name)(num_classes=4, **settings)
        optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
        data = paddle.io.TensorDataset([paddle.rand([12, *shape]), paddle.randint(0, 4, [12])])
        for images, labels in paddle.io.DataLoader(data, batch_size=4, shuffle=True):
            paddle.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.clear_grad()
        return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]

    run = watched(tmp_path, train)
    assert (run.error, run.findings, run.report["watched"]["steps"]) == (None, [], 3)
    assert run.result == train()
