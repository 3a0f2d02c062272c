"""Upstream's `mlir-opt`, for tests that compare with it."""

import shutil
import subprocess

import pytest

needs_mlir_opt = pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")

MLIR_OPT = ("mlir-opt-22", "--mlir-disable-threading")  # so that each run takes the same course


def mlir_opt(text, *flags):
    command = [*MLIR_OPT, "--allow-unregistered-dialect", *flags]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False, timeout=60)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout
