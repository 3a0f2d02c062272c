"""What a worker process does with a seed."""

import importlib
import traceback
from functools import cache

from tests.hostile.judge import Inaccurate, judge_program
from tests.hostile.programs import program_of


@cache
def _simulate_ptx():
    importlib.import_module("ptxsim").install_for_tilewright()


def attempt(device, as_ptx, seed):
    """Yields what is wrong with the seed's program, if anything is."""
    if as_ptx:
        _simulate_ptx()
    program = program_of(seed)
    try:
        judge_program(program, device)
    except Inaccurate as error:
        yield f"{error}\n{program}"
    except Exception:
        yield f"{traceback.format_exc(limit=-4)}{program}"
