"""Lightning and the Transformers trainer, which prefetch and rewrap batches."""

import json

import lightning
import pytest
import torch
import transformers
from loops import Applying, loader, seed, state, table
from runs import watched

import trainsan
from trainsan.callbacks.lightning import TrainsanCallback as ForLightning
from trainsan.callbacks.transformers import TrainsanCallback as ForTransformers

pytestmark = pytest.mark.filterwarnings("ignore")


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Applying(torch.log)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def with_lightning(folder, fault, callbacks=()):
    x, y = table()
    x[29], y[29] = x[29] * (fault != "nan"), 9 if fault == "label" else y[29]
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=list(callbacks),
        **quiet,
    )
    model, data = Lit(), loader(x, y)
    trainer.fit(model, data, loader(*table()))
    return state(model)


class Scored(Applying):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}


def with_transformers(folder, fault, callbacks=()):
    x, y = table()
    x[29], y[29] = x[29] * (fault != "nan"), 9 if fault == "label" else y[29]
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        num_train_epochs=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"x": inputs, "labels": label} for inputs, label in zip(x, y, strict=True)]
    model = Scored(torch.log)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks)).train()
    return state(model)


TRAINERS = [with_lightning, with_transformers]


@pytest.mark.parametrize("train", TRAINERS)
def test_healthy_run_is_unchanged(tmp_path, train):
    run = watched(tmp_path, lambda: train(tmp_path, None))
    assert (run.findings, run.result) == ([], train(tmp_path, None))


@pytest.mark.parametrize("policy", ["stop", "skip"])
@pytest.mark.parametrize(("fault", "op"), [("nan", "log"), ("label", "cross_entropy")])
@pytest.mark.parametrize("train", TRAINERS)
def test_sample_and_step_are_right(tmp_path, train, fault, op, policy):
    run = watched(tmp_path, lambda: train(tmp_path, fault), on_fault=policy)
    assert (run.only["op"], run.blamed, run.error is None) == (op, [29], policy == "skip")
    assert run.only["trainer_step"] == run.only["step"]


@pytest.mark.parametrize("fault", [None, "nan"])
@pytest.mark.parametrize(
    ("train", "callback"), [(with_lightning, ForLightning), (with_transformers, ForTransformers)]
)
def test_callback(tmp_path, train, callback, fault):
    seed()
    call = torch.nn.Module.__call__
    try:
        train(tmp_path, fault, [callback(out=tmp_path / "out")])
    except trainsan.TrainingFault:
        assert fault
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert [s["index"] for f in report["findings"] for s in f["samples"]] == ([29] if fault else [])
    assert report["watched"]["batches"] > 0 and torch.nn.Module.__call__ is call


def test_callback_refuses_an_unknown_option():
    with pytest.raises(TypeError, match="on_falt"):
        ForLightning(on_falt="skip")
