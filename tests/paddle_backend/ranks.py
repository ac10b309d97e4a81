"""`DataParallel` ranks. The arguments: what is wrong on rank 1, and how many ranks to spawn."""

import hashlib
import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        bad = index == 19 and dist.get_rank() == 1
        if bad and sys.argv[1] == "kill":
            os.kill(os.getpid(), 9)
        x = np.full(4, -1 if bad and sys.argv[1] == "nan" else 1 + index / 32, "float32")
        return x, 7 if bad and sys.argv[1] == "label" else index % 3


def main():
    dist.init_parallel_env()
    paddle.seed(0)
    model = paddle.DataParallel(paddle.nn.Linear(4, 3))
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    try:
        for x, y in paddle.io.DataLoader(Samples(), batch_size=8):
            loss = paddle.nn.functional.cross_entropy(model(x.log() + dist.get_rank()), y)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
    finally:
        weights = np.concatenate([weight.numpy().ravel() for weight in model.parameters()])
        with open(f"weights-{dist.get_rank()}", "w") as file:
            print(np.isfinite(weights).all(), hashlib.sha1(weights).hexdigest(), file=file)


if __name__ == "__main__":
    if sys.argv[2:]:
        dist.spawn(main, nprocs=int(sys.argv[2]), backend="gloo")
    else:
        main()
