"""Keeps only the tests that use a GPU where there is one, and replaces a worker whose context is spoiled."""

from __future__ import annotations

import os
from collections.abc import Generator

import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--every", type=int, default=1, help="run every Nth of the tests that use a GPU")


def uses_the_gpu(item: pytest.Item) -> bool:
    reasons = [mark.kwargs.get("reason") for mark in item.iter_markers("skipif")]
    return "device" in getattr(item, "fixturenames", ()) or "needs a GPU" in reasons


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    kept = [item for item in items if uses_the_gpu(item)][:: config.getoption("every")]
    config.hook.pytest_deselected(items=list(set(items).difference(kept)))
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    """After a stray access or a failed assertion in a kernel, every later test of the process would fail."""
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
    except RuntimeError:
        if hasattr(item.config, "workerinput"):
            os._exit(1)  # xdist blames this test, and starts another worker
    return (yield)
