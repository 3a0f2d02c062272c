"""Upstream's `mlir-opt`, for tests that compare with it."""

import shutil
import subprocess

import pytest

needs_mlir_opt = pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")


def mlir_opt(text, *flags):
    command = ["mlir-opt-22", "--allow-unregistered-dialect", *flags]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout
