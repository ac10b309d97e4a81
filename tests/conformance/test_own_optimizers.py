"""An optimizer of the user's own that looks for bad gradients itself."""

from contextlib import suppress

import numpy as np
import pytest
from conformance.kits import table, train

import trainsan

both_paths = pytest.mark.parametrize("path", [False, True], ids=["host", "accelerator"])


def leaves_out(bad):
    return not bad


def cleans(bad):
    return [slope.detach().zero_() for slope in bad] or True


def only_looks(bad):
    return True


def refuses(bad):
    assert not bad
    return True


def run(kit, respond, data, models=None):
    kit.seed(0)
    model = kit.nn.Linear(4, 3)
    (models if models is not None else []).append(model)
    loss = lambda x, y, _: kit.F.cross_entropy(model(kit.lib.log(x)), y)  # noqa: E731
    train(kit, model, loss, data, kit.wary(model, respond))
    return kit.weights(model)


@both_paths
@pytest.mark.parametrize("respond", [leaves_out, cleans])
def test_handling_a_bad_step_is_healthy(kit, watch, respond, path):
    data = table(x=([3, 19], -1))
    outcome = watch(lambda: run(kit, respond, data), accelerator_path=path)
    np.testing.assert_equal(outcome.clean(), run(kit, respond, data))


@both_paths
def test_harmful_update_is_undone_before_the_stop(kit, watch, path):
    models = []
    outcome = watch(lambda: run(kit, only_looks, table(x=(19, -1)), models), accelerator_path=path)
    finding = outcome.check("nonfinite-forward", op="log", line="lib.log(x)", samples=[19])
    assert isinstance(outcome.error, trainsan.TrainingFault) and finding["step"] == 2
    np.testing.assert_equal(kit.weights(models[0]), run(kit, only_looks, table()[:16]))


@pytest.mark.parametrize("batch", [0, 1])
def test_skipped_update_leaves_no_trace_in_the_optimizer(kit, watch, batch):
    outcome = watch(lambda: run(kit, only_looks, table(x=(8 * batch, -1))), on_fault="skip")
    assert (outcome.error, outcome.only["action"]) == (None, "skipped")
    rest = table()[: 8 * batch] + table()[8 * batch + 8 :]
    np.testing.assert_equal(outcome.result, run(kit, only_looks, rest))


def test_warn_lets_the_harm_stand(kit, watch):
    outcome = watch(lambda: run(kit, only_looks, table(x=(27, -1))), on_fault="warn")
    outcome.check("nonfinite-forward", line="lib.log(x)", samples=[27], severity="warning")
    np.testing.assert_equal(outcome.result, run(kit, only_looks, table(x=(27, -1))))


def test_its_own_exception_gets_the_cause(kit, watch):
    outcome = watch(lambda: run(kit, refuses, table(x=(19, -1))))
    outcome.check("nonfinite-forward", op="log", line="lib.log(x)", samples=[19])
    assert isinstance(outcome.error, AssertionError)


def test_run_is_watched_on_after_the_optimizer_has_raised(kit, watch):
    model = kit.nn.Linear(4, 3)
    optimizer, data = kit.wary(model, refuses), table(x=(3, -1), y=(12, 7))

    def script():
        for x, y, _ in kit.loader(data):
            kit.F.cross_entropy(model(kit.lib.log(x)), y).backward()
            with suppress(AssertionError):
                optimizer.step()
            kit.clear(optimizer)

    watch(script).check("label-out-of-range", line="cross_entropy", samples=[12])


def test_leaving_out_nearly_every_step_is_a_fault(kit, watch):
    outcome = watch(lambda: run(kit, leaves_out, table(64, x=(slice(None, None, 8), -1))))
    assert (outcome.only["kind"], outcome.only["op"]) == ("nonfinite-forward", "log")


def clipping(kit, model):
    """An optimizer that clips each gradient's values in its step."""
    if kit.name == "paddle":
        clip = kit.nn.ClipGradByValue(1.0)
        return kit.lib.optimizer.Adam(0.01, parameters=model.parameters(), grad_clip=clip)
    optimizer = kit.adam(model)
    optimizer.register_step_pre_hook(
        lambda *_: kit.nn.utils.clip_grad_value_(model.parameters(), 1.0)
    )
    return optimizer


def run_clipped(kit, data, models=None):
    kit.seed(0)
    model = kit.nn.Linear(4, 1)
    (models if models is not None else []).append(model)

    def loss(x, *_):
        scores = model(x + 1)
        gap = scores - scores.detach() + x[:, :1]  # at 0 its root has an infinite slope
        return kit.lib.sqrt(gap).mean()

    train(kit, model, loss, data, clipping(kit, model))
    return kit.weights(model)


def test_clipping_an_infinite_gradient_is_healthy(kit, watch):
    data = table(x=((19, 0), 0))
    bare = run_clipped(kit, data)
    assert all(np.isfinite(weight).all() for weight in bare.values())
    np.testing.assert_equal(watch(lambda: run_clipped(kit, data)).clean(), bare)


def test_clipping_does_not_hide_nan(kit, watch):
    models = []
    outcome = watch(lambda: run_clipped(kit, table(x=((19, 0), -1)), models))
    outcome.check("nonfinite-forward", op="sqrt", line="lib.sqrt", samples=[19])
    np.testing.assert_equal(kit.weights(models[0]), run_clipped(kit, table()[:16]))
