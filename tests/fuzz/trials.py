"""The checks of one program, as a worker runs and reports them."""

import gc
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from tests.fuzz.cases import NotApplicable
from tests.fuzz.checks import Case, Check

PASSED, FAILED, REFUSED, TOO_LARGE, TIMED_OUT = "passed", "failed", "refused", "too large", "timed out"


@dataclass(frozen=True)
class Trial:
    """How far a program has come. If its process dies, the latest of these is all that is known."""

    check: Check | None = None  # None while the reference runs
    verdict: str | None = None
    kind: str = ""  # what failures with one cause are likely to have in common
    details: str = ""
    schedules: int = 0  # under which the kernels ran to their end
    spoiled: bool = False  # an error on a GPU has made every later call in the process fail

    def __str__(self) -> str:
        if self.verdict == PASSED:
            return PASSED
        return f"{self.verdict} in {self.check or 'the reference'}{self.kind and ': '}{self.kind}"


def attempt(
    device_name: str, ptx: bool, share: float, job: tuple[str, list[Check], float]
) -> Iterator[Trial]:
    """Yields before each check, and last with a verdict. `share` is of the GPU's memory."""
    (text, checks, budget), device, trial = job, _prepared(device_name, ptx, share), Trial()
    try:
        case = Case(text, device, budget)
        for check in case.performing(checks):
            yield (trial := Trial(check))
    except NotApplicable as refusal:
        yield replace(trial, verdict=REFUSED, kind=str(refusal))
    except torch.OutOfMemoryError:
        yield replace(trial, verdict=TOO_LARGE)
    except Exception as error:
        details = "".join(traceback.format_exception(error, limit=-6))
        yield replace(trial, verdict=FAILED, kind=_kind(error), details=details, spoiled=not _works(device))
    else:
        yield replace(trial, verdict=PASSED, schedules=case.schedules)
    torch.cuda.empty_cache()


@cache
def _prepared(device_name: str, ptx: bool, share: float) -> torch.device:
    if ptx:
        import ptxsim

        ptxsim.install_for_tilewright()
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection would walk all of torch
    if (device := torch.device(device_name)).type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", device.index or 0))
        torch.cuda.set_per_process_memory_fraction(share)
    return device


def _kind(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, AssertionError):
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = re.sub(r"%\w+|-?\d+", "_", str(error).partition("\n")[0].partition(", in ")[0])
    return f"{type(error).__name__} in {frame.name}: {message[:70]}"


def _works(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False
