import json

import pytest

from trainsan.findings.errors import InputError
from trainsan.findings.model import Finding, Frame, Hop, Sample
from trainsan.report.document import Report


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


def stored(**fields):
    finding = {"kind": "crash", "severity": "error", "title": "x", **fields}
    return json.dumps({"format": 1, "findings": [finding]})


def test_a_report_comes_back_as_it_was_saved(path):
    finding = Finding("crash", "error", "损失 \udcff \x1b", samples=[Sample("a"), Sample(1)])
    finding.stack, finding.path = [Frame("a.py", 1)], [Hop("log")]
    report = Report([finding], {"steps": 2}, {"step": [0], "loss": [None]}, ["python"], 3)
    report.save(path)
    assert Report.load(path) == report
    assert path.read_bytes().isascii()
    assert list(path.parent.iterdir()) == [path]


def test_values_that_are_not_finite_are_saved_as_null(path):
    Report(history={"loss": [1.0, float("nan"), float("inf")]}).save(path)
    assert Report.load(path).history == {"loss": [1.0, None, None]}


def test_fields_and_kinds_of_a_later_release_are_accepted(path):
    path.write_text(stored(kind="new-kind", new=1, samples=[{"index": 1, "new": 2}]))
    assert Report.load(path).findings == [Finding("new-kind", "error", "x", samples=[Sample(1)])]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "not a trainsan report"),
        ("[]", "not a trainsan report"),
        pytest.param("[" * 100_000, "not a trainsan report", id="deep"),
        ('{"format": 1}', "findings"),
        ('{"format": 2}', "upgrade trainsan"),
        ('{"format": 1, "findings": [], "watched": 3}', "Report.watched"),
        (stored(count="many"), "Finding.count"),
        (stored(notes=[1]), "Finding.notes"),
        (stored(columns=[1, 2, 3]), "Finding.columns"),
        (stored(samples=[{"index": 1, "previews": [3]}]), "Sample.previews"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(path, text, problem):
    path.write_text(text)
    with pytest.raises(InputError, match=problem):
        Report.load(path)
