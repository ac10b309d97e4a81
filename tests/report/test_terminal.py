import io

import pytest

from trainsan.findings.model import Finding, Sample
from trainsan.report.terminal import emit, render, short_path, show


def on_console(finding, encoding):
    console = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    show(finding, console)
    return console.buffer.getvalue().decode(encoding)


def at(source, op):
    columns = [source.index(op), source.index(op) + len(op)]
    facts = {"line": 7, "source": [source], "source_start": 7, "columns": columns}
    return Finding("nonfinite-forward", "error", "log of 0", "log", "train.py", **facts)


def test_the_layout():
    finding = at("    loss = p.log()", "p.log()")
    finding.function, finding.step, finding.bundle = "main", 18, "my run/step-18"
    finding.samples = [Sample(137, 5, True, "finite without it", "Digits", 200, 16)]
    finding.samples += [Sample("a", confirmed=True), Sample(3)]
    finding.notes, finding.help = ["one\ntwo"], ["clamp it"]
    assert render(finding, page="report.html").splitlines() == [
        "error[nonfinite-forward]: log of 0",
        "  --> train.py:7 in main, step 18",
        "  |",
        "7 |     loss = p.log()",
        "  |            ^^^^^^^ log",
        "  sample: Digits[137], row 5 of 16 (confirmed: finite without it)",
        "  sample: ['a'] (confirmed)",
        "  sample: [3] (not confirmed)",
        "  note: one",
        "      two",
        "  help: clamp it",
        "  report: report.html",
        "  replay: trainsan replay 'my run/step-18'",
    ]


@pytest.mark.parametrize(
    ("encoding", "before", "shown", "width"),
    [
        ("utf-8", "损失 = ", "损失 = ", 7),
        ("gbk", "损失 = ", "损失 = ", 7),
        ("ascii", "损失 = ", r"\u635f\u5931 = ", 15),
        ("gbk", "🐍", r"\U0001f40d", 10),
        ("utf-8", "e\u0301 = ", "e\u0301 = ", 4),
        ("utf-8", "\tx\x07", r"    x\x07", 9),
    ],
)
def test_carets_stay_under_the_op_on_any_console(encoding, before, shown, width):
    lines = on_console(at(before + "log(p)", "log(p)"), encoding).splitlines()
    assert lines[-2:] == [f"7 | {shown}log(p)", f"  | {' ' * width}^^^^^^ log"]


def test_no_field_can_drive_the_terminal():
    t = "\x1b[2J\r\x9b\u202e\ud800"
    sample = Sample(t, 0, True, t, t, 1, 1, t, t, t)
    finding = Finding(t, t, t, t, t, 1, t, 1, 0, [sample], [t], [t], t, [t], 1, bundle=t)
    finding.checkpoint, finding.evidence = t, [{"line": t, "text": t}]
    text = on_console(finding, "utf-8")
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\r\x9b\u202e\ud800" in text


def test_many_samples_are_counted():
    text = render(Finding("loader-error", "error", "x", samples=[Sample(i) for i in range(50)]))
    assert "[7]" in text
    assert "[8]" not in text
    assert "and 42 more" in text


def test_colour_is_for_terminals_that_want_it(monkeypatch):
    def shown():
        terminal = io.StringIO()
        terminal.isatty = lambda: True
        show(at("log", "log"), terminal)
        return terminal.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;31merror" in shown()
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in shown()


def test_a_closed_stream_is_no_error():
    (stream := io.StringIO()).close()
    assert emit("text", stream) is None


def test_paths_are_shortened_only_below_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert short_path(str(tmp_path / "..data")) == "..data"
    assert short_path(str(tmp_path.parent / "a.py")) == str(tmp_path.parent / "a.py")
