"""One program of a long run, from its seed or its file to a verdict."""

import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tests.fuzz.checks import Case, ScriptRefused, checks_for, every_check
from tests.fuzz.choices import Choices
from tests.fuzz.generator import generate

PASSED, FAILED, REFUSED, TOO_LARGE, TIMED_OUT = "passed", "failed", "refused", "too large", "timed out"


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    family: str | None = None
    compile_every: int = 10
    jobs: int = 1


@dataclass(frozen=True)
class Trial:
    """How far a program has come. If its process dies, the latest of these is all that is known."""

    text: str = ""
    stage: str = "generation"
    verdict: str | None = None
    kind: str = ""  # what failures with one cause are likely to have in common
    details: str = ""
    spoiled: bool = False  # an error on a GPU has made every later call in the process fail


def kind_of(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, AssertionError):
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = re.sub(r"%\w+|-?\d+", "_", str(error).partition("\n")[0].partition(", in ")[0])
    return f"{type(error).__name__} in {frame.name}: {message[:70]}"


def attempt(settings: Settings, job: int | Path) -> Iterator[Trial]:
    """Yields before each stage, and last with a verdict."""
    device, trial = torch.device(settings.device), Trial()
    torch.set_num_threads(1)
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.7 / settings.jobs)
    try:
        if isinstance(job, Path):
            checks = every_check(text := job.read_text(), device)
        else:
            text = generate(Choices(job), settings.family)
            checks = checks_for(text, job, settings.compile_every, device)
        yield (trial := Trial(text, "reference"))
        case = Case(text, device)
        for check, variant in checks:
            yield (trial := Trial(text, f"{check.__name__} {variant}"))
            check(case, variant)
    except ScriptRefused:
        yield replace(trial, verdict=REFUSED)
    except torch.OutOfMemoryError:
        yield replace(trial, verdict=TOO_LARGE)
    except Exception as error:
        details = "".join(traceback.format_exception(error, limit=-6))
        yield replace(trial, verdict=FAILED, kind=kind_of(error), details=details, spoiled=not _works(device))
    else:
        yield replace(trial, verdict=PASSED)


def _works(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False
