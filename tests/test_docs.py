"""The manual's examples run, and show what the product prints."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith("tilewright ")]


def output_of(command, folder):
    return subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A place to write in, with the examples at hand."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    return tmp_path


def test_the_readme_runs(folder, capsys):
    exec(blocks("README.md", "python")[0], {})
    assert "1 launch" in capsys.readouterr().out
    run, emit = commands("README.md")
    assert "matches the torch reference" in output_of(run, folder)
    output_of(emit, folder)
    assert "def softmax(" in (folder / "kernels.py").read_text()


def test_the_walkthrough_shows_the_kernel_that_is_emitted(folder):
    opt, emit, run, explain = (output_of(command, folder) for command in commands("docs/walkthrough.md"))
    assert opt.count("scf.forall (") == 1
    assert blocks("docs/walkthrough.md", "python")[0] in emit
    assert "matches the torch reference" in run
    assert "250 programs" in explain


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
