import shutil

import pytest

from benchmarks import publish
from benchmarks.record import COMMITTED, ROOT


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """The root of a copy of the record and the docs, which publishing writes to in place of the real ones."""
    root = tmp_path / "checkout"
    shutil.copytree(ROOT / "docs", root / "docs")
    (root / COMMITTED).parent.mkdir()
    for path in (COMMITTED, "README.md"):
        shutil.copy(ROOT / path, root / path)
    monkeypatch.setattr(publish, "ROOT", root)
    return root
