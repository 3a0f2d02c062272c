"""Lets a Python into which nothing can be installed run this checkout."""

from __future__ import annotations

import os
import sys
import tomllib
from importlib.machinery import PathFinder
from pathlib import Path

from benchmarks.record import ROOT

PACKAGES = ROOT / "build" / "gpu-packages"  # which `make gpu-packages` fills
_NEEDED_FOR = {
    "lark": "every step",
    **dict.fromkeys(("pytest", "xdist", "filecheck", "expecttest", "transformers"), "the tests"),
    "hypothesis": "the tests and the fuzzers",
    "liger_kernel": "the benchmarks to have their best peers",
    "matplotlib": "the plot",
}


def environment(folder: Path) -> dict[str, str]:
    """The steps' variables. The metadata that this writes in `folder` names our backend to torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    name, version = project["name"], project["version"]
    info = folder / "metadata" / f"{name}-{version}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{key} = {value}" for key, value in entries.items()), sep="\n", file=file)
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = [ROOT, info.parent, *map(os.path.abspath, inherited), PACKAGES]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONUNBUFFERED": "1"}


def missing_packages() -> list[str]:
    """A line for each package that cannot be found."""
    absent = (name for name in _NEEDED_FOR if not PathFinder.find_spec(name, [*sys.path, str(PACKAGES)]))
    return [f"{name} is missing, and is needed for {_NEEDED_FOR[name]}" for name in absent]
