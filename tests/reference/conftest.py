import pytest
import torch

from tilewright.compiler.syntax.parser import parse
from tilewright.runtime.reference import evaluate


@pytest.fixture
def run(device):
    """Evaluates `@main`, and brings its results to the CPU; one result comes bare."""

    def run(text, *args):
        results = evaluate(parse(text, "test.mlir").entry("main"), args, device)
        results = [result.cpu() if isinstance(result, torch.Tensor) else result for result in results]
        return results[0] if len(results) == 1 else results

    torch.manual_seed(0)
    return run
