"""Mutated text must end in Triton source or in a located `tw.Error`: never another exception, or a hang.

A long run: `python -m tests.robustness.mutants --corpus FOLDER --count 100000`.
"""

import argparse
import random
import re
import sys
import traceback
from collections import Counter
from pathlib import Path

import tilewright as tw
from tests.robustness.caps import Hang, cap_memory, cpu_seconds
from tests.robustness.mutations import mutate
from tests.support.programs import EXAMPLES, ROOT
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.plan.target import target_named
from tilewright.runtime.compilation import Compilation

_CPU_SECONDS = 20


def originals(folders=(EXAMPLES, ROOT / "tests"), longest=9000):
    """The parts of each file between its `// -----` lines, without comments."""
    texts = (path.read_text() for folder in folders for path in sorted(folder.rglob("*.mlir")))
    parts = (re.sub(r"[ \t]*//.*", "", part) for text in texts for part in text.split("// -----"))
    return [re.sub(r"\n+", "\n", part) for part in parts if 0 < len(part.strip()) <= longest]


def mutant(texts, seed):
    rng = random.Random(seed)
    return mutate(rng.choice(texts), rng)


def outcome(text, seed):
    """How far the text got. Anything that it must not do is raised."""
    rng = random.Random(seed)
    try:
        module = tw.parse(text)
    except tw.Error as error:
        _require_place(error)
        try:
            Compilation(text)  # which reads on past a function that is wrong
        except tw.Error as later:
            _require_place(later)
        return "refused by the parser"
    printed = str(module)
    assert str(tw.parse(printed)) == printed, "it does not read back as it was printed"
    try:
        entry = rng.choice(module.functions).symbol if module.functions else None
        compilation = Compilation(text, entry)
        assumptions = rng.choice([Assumptions.none, Assumptions.declared])(compilation.function)
        program = compilation.program(assumptions, target_named(rng.choice(["sm_90", "tiny"])))
    except tw.Error as error:
        _require_place(error)
        return "refused by a later pass"
    compile(program.source, "<generated>", "exec")
    return "compiled"


def _require_place(error):
    assert error.at is not None and "^" in str(error), f"no place: {error.message}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.robustness.mutants", description=__doc__)
    parser.add_argument("--corpus", type=Path, help="a folder of .mlir files, in place of the repository's")
    parser.add_argument("--longest", type=int, default=4000, help="leave out texts of more characters")
    parser.add_argument("--seed", type=int, default=0, help="the first mutant's")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("build/mutants"), help="where failures are written")
    options = parser.parse_args()
    texts = originals([options.corpus], options.longest) if options.corpus else originals()
    options.out.mkdir(parents=True, exist_ok=True)
    cap_memory()
    counts = Counter()
    for done, seed in enumerate(range(options.seed, options.seed + options.count), 1):
        text = mutant(texts, seed)
        try:
            with cpu_seconds(_CPU_SECONDS):
                counts[outcome(text, seed)] += 1
        except (Exception, Hang) as error:
            counts["failed"] += 1
            frame = traceback.extract_tb(error.__traceback__)[-2 if isinstance(error, Hang) else -1]
            print(f"seed {seed}: {frame.name}: {error!r:.100}", flush=True)
            (options.out / f"{seed}.mlir").write_text(text, errors="replace")
            (options.out / f"{seed}.txt").write_text(traceback.format_exc(), errors="replace")
        if done % 1000 == 0 or done == options.count:
            print(f"{done} mutants of {len(texts)} texts: {dict(counts)}", flush=True)
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
