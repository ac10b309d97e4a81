import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from trainsan.findings.model import Finding, Sample
from trainsan.report.document import Report
from trainsan.report.page import write_page
from trainsan.report.preview import MARK_COLOUR, preview

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def pixels(shown):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(shown["png"]))))


def has_mark(shown):
    match shown["type"]:
        case "image":
            return (pixels(shown) == MARK_COLOUR).all(axis=-1).any()
        case "signal":
            return any(channel["marks"] for channel in shown["channels"])
        case "cells":
            return any(marked for _, _, marked in shown["cells"])
    return bool(shown["marks"])


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (np.zeros((3, 32, 32), "f4"), "image"),
        (np.zeros((32, 32, 4), "u1"), "image"),
        (np.zeros((8, 8), "i8"), "image"),
        (np.zeros((80, 3000), "f2"), "image"),
        (np.zeros(16000, "i2"), "signal"),
        (np.zeros((12, 5000)), "signal"),
        (np.zeros((200, 3), "c8"), "signal"),
        (np.zeros(512, "i8"), "cells"),
        (np.zeros(30, "f4"), "cells"),
        (np.zeros((0, 9, 9)), "cells"),
        (10**40, "cells"),
        (["a", 1, None], "cells"),
        (b"\xff\x00", "cells"),
        ("猫".encode(), "text"),
        ([[1], [2, 3]], "text"),
        ("", "text"),
    ],
)
def test_each_kind_of_value_gets_its_view(value, kind):
    shown = preview("x", value)
    assert (shown["type"], shown["marked"]) == (kind, 0)


def test_channels_first_and_last_give_the_same_picture():
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
    assert (pixels(preview("x", image)) == image).all()
    assert (pixels(preview("x", image.transpose(2, 0, 1))) == image).all()


def test_one_bad_pixel_of_a_photo_keeps_its_place():
    photo = np.zeros((3, 1024, 512), "f4")
    photo[2, 1023, 256] = np.nan
    shown = preview("x", photo)
    assert shown["rings"] == [[32, 127]]
    assert tuple(pixels(shown)[127, 32]) == MARK_COLOUR


def test_a_spike_and_a_gap_survive_in_a_long_signal():
    signal = np.zeros(320_000)
    signal[1234], signal[5000:6000] = 9.0, np.inf
    (channel,) = preview("x", signal)["channels"]
    assert (channel["high"][1], channel["high"][5], channel["marks"]) == (9.0, None, [5])


def test_a_late_mark_is_shown_in_ids_and_in_text():
    ids = np.arange(5000)
    assert [4321, "4321", True] in preview("ids", ids, ids == 4321)["cells"]
    shown = preview("text", "a" * 4321 + "!" + "a" * 678, ids == 4321)
    assert [shown["text"][at] for at in shown["marks"]] == ["!"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 4, 7, 9, 20, 300]), max_size=5).filter(
        lambda shape: np.prod(shape) < 300_000
    ),
    dtype=st.sampled_from(["f2", "f4", "f8", "c8", "u1", "i2", "i8", "?"]),
    extreme=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_array_stays_small_and_strict_and_keeps_its_mark(
    tmp_path_factory, shape, dtype, extreme, seed
):
    random = np.random.default_rng(seed)
    value = np.array(random.integers(0, 100, shape), dtype)
    bad = np.zeros(shape, bool)
    if value.dtype.kind in "fc":
        if extreme:
            value.flat[0], value.flat[-1] = np.finfo(dtype).min, np.finfo(dtype).max
        value.flat[random.integers(value.size)] = np.nan
    else:
        bad.flat[random.integers(value.size)] = True
    shown = preview("x", value, bad)
    assert shown["marked"] == 1
    assert has_mark(shown)
    assert len(json.dumps(shown, allow_nan=False)) < 70_000
    path = tmp_path_factory.getbasetemp() / "preview.html"
    finding = Finding("nonfinite-input", "error", "NaN", samples=[Sample(0, previews=[shown])])
    write_page(Report([finding]), path)
    assert f'class="field {shown["type"]}"' in path.read_text(encoding="utf-8")
