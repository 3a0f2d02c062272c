import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
WAITING = {f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output")}


def test_every_subprocess_has_a_time_limit():
    sources = (
        path for folder in ("runtime", "tilewright", "tests") for path in (ROOT / folder).rglob("*.py")
    )
    calls = [
        (f"{path.relative_to(ROOT)}:{node.lineno}", {keyword.arg for keyword in node.keywords})
        for path in sources
        if "subprocess" in (text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in WAITING
    ]
    assert calls
    assert [place for place, keywords in calls if "timeout" not in keywords] == []
