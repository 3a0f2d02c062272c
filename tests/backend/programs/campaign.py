"""Many programs, in worker processes, so that a crash or a hang is reported with its seed."""

import collections
import logging
import multiprocessing
import time

import torch

from tests.backend.programs.generator import generate, without_calls_that_raise
from tests.backend.programs.trial import first_difference, is_torchs, shrunk

SECONDS_FOR_A_PROGRAM = 600


def _start(options):
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    if options.ptx:
        import ptxsim

        ptxsim.install_for_tilewright()


def _verdict(options, seed):
    program = generate(seed)
    if options.device != "cpu" or options.ptx:
        program = without_calls_that_raise(program)
    if not (problem := first_difference(program, options.device)):
        return "agree", None
    if is_torchs(program, options.device):
        return "differ with no backend too", f"{program}\n# {problem[:400]}" if options.verbose else None
    program = shrunk(program, options.device)
    return "FAIL", f"{program}\n# {first_difference(program, options.device)}"


def run(options):
    """Returns whether any program failed."""
    seeds = collections.deque(range(options.seed, options.seed + options.count))
    end = time.monotonic() + 60 * (options.minutes or float("inf"))
    counts, running = collections.Counter(), collections.deque()
    with multiprocessing.get_context("spawn").Pool(options.jobs, _start, [options]) as pool:
        while (seeds or running) and (left := end - time.monotonic()) > 0:
            while seeds and len(running) < 8 * options.jobs:
                running.append((seeds[0], pool.apply_async(_verdict, (options, seeds.popleft()))))
            seed, task = running.popleft()
            try:
                verdict, report = task.get(min(left, SECONDS_FOR_A_PROGRAM))
            except multiprocessing.TimeoutError:
                if left <= SECONDS_FOR_A_PROGRAM:
                    break
                verdict, report = "FAIL", f"# seed {seed} crashed its worker, or hangs"
            counts[verdict] += 1
            if report:
                print(f"{verdict}\n{report}\n", flush=True)
    print(f"{counts.total()} programs:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return bool(counts["FAIL"] or not counts)
