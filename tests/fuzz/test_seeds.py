"""A seed fixes its program, whatever else a process has imported or run."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

SCRIPT = """
import sys
from hypothesis import HealthCheck, given, settings
from tests.fuzz.generator import FAMILIES, programs
from tests.fuzz.seeds import program_of

@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs())
def search(text):
    print(text)

if sys.argv[1] == "busy":
    import many_constants
    for family in FAMILIES:
        program_of(99, family)
search()
for family in FAMILIES:
    print(program_of(2, family), program_of(3, family))
"""


def test_programs_depend_on_no_import_hash_order_or_earlier_draw(tmp_path):
    (tmp_path / "many_constants.py").write_text(f"NUMBERS = {list(range(300))}")

    def drawn(history, hash_seed):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", SCRIPT, history]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=300)

    fresh = drawn("fresh", "1")
    assert fresh.count("func.func @main") > 20
    assert drawn("busy", "2") == fresh
