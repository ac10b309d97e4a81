import pytest

from trainsan.bundle import Call, write_bundle
from trainsan.findings.model import Finding


@pytest.fixture
def stored(tmp_path):
    """Writes a bundle of one torch call and returns its folder."""

    def store(kernel, *args, expect="nonfinite", samples=None, rows=(), **kwargs):
        folder = tmp_path / f"step-{len(list(tmp_path.iterdir()))}"
        finding = Finding("nonfinite-forward", "error", "the title", rows=list(rows))
        write_bundle(folder, finding, Call("torch", kernel, args, kwargs, expect), samples or {})
        return folder

    return store
