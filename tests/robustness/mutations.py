"""Small edits to MLIR text. Most put a token of the same kind in another's place, so that it still parses."""

import re

from tilewright.compiler.diagnostics import CompileError
from tilewright.compiler.ir.core import dominates
from tilewright.compiler.ir.scalar_ops import SCALAR_OPS
from tilewright.compiler.ir.verifier_rules import use_span
from tilewright.compiler.syntax.parser import parse
from tilewright.compiler.syntax.vocabulary import SHAPES

_TOKEN = re.compile(r"[%#!@^]?[\w.]+|\S")
_ELEMENT = r"(?<![a-wyz%_.]){}\b"
_ELEMENTS = [["f16", "bf16", "f32", "f64", "f8E5M2", "f8E4M3FN"], ["i1", "i8", "i16", "i32", "i64", "index"]]
_INTEGERS = [0, 0, 1, 1, 2, 3, 5, 17, -1, -2, 1000, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63), 10**20]
_SIZES = [0, 1, 1, 2, 3, 17, 1000, 2**20, 2**31 + 1, 10**17]
_FLOATS = ["0.0", "-0.0", "1.0", "-1.0", "1.0e38", "1.0e-45", "1.0e400", "0x7F800000", "0x7FC00000"]
_WORDS = [
    ["parallel", "reduction"],
    ["true", "false"],
    ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"],
    ["oeq", "one", "olt", "ole", "ogt", "oge", "ord", "uno", "une"],
    ["floordiv", "ceildiv", "mod"],
]
_JUNK = [
    "\0",
    '"',
    "\\",
    "<",
    ">",
    "{",
    "}",
    "(",
    ")",
    "[",
    "]",
    "?",
    "-",
    "\u00e9",
    "\u0663",
    "\ud800",
    "\r",
]


def _one(text, rng, pattern, replace):
    """Replace one match of `pattern`."""
    if not (matches := list(re.finditer(pattern, text))):
        return text
    match = rng.choice(matches)
    return text[: match.start()] + str(replace(match)) + text[match.end() :]


def _peers(name):
    if name in SCALAR_OPS:
        return [other for other, op in SCALAR_OPS.items() if op.signature == SCALAR_OPS[name].signature]
    return [other for other, shape in SHAPES.items() if shape == SHAPES.get(name)] or [name]


def another_op(text, rng):
    names = r"\b(arith|math|linalg|affine)\.(?!constant|yield|generic|fill|index)\w+"
    return _one(text, rng, names, lambda match: rng.choice(_peers(match[0])))


def another_operand(text, rng):
    """A value that is in scope and has the same type, so that only the flow of data changes."""
    try:
        ops = list(parse(text).op.walk())
    except CompileError:
        return text
    values = [v for op in ops for v in (*op.results, *(a for r in op.regions for a in r.args)) if v.name]
    if not (uses := [(op, operand) for op in ops for operand in op.operands]):
        return text
    op, old = rng.choice(uses)
    new = rng.choice([value for value in values if value.type == old.type and dominates(value, op)] or [old])
    span = use_span(op, old)
    return text[: span.start] + str(new) + text[span.end :] if span and span is not op.span else text


def swapped_neighbours(text, rng):
    """Two operands, two loops of a map, or two entries of a list."""
    return _one(text, rng, r'([%"]?\b\w+"?), ([%"]?\w+"?)', lambda match: f"{match[2]}, {match[1]}")


def another_number(text, rng):
    def number(match):
        if match[1]:
            return rng.choice(_FLOATS)
        return rng.choice([*_INTEGERS, *[int(match[0]) + step for step in (-1, 1) * 4]])

    return _one(text, rng, r"(?<![\w%#.])-?\d++(\.\d*(?:[eE][-+]?\d+)?)?(?!\w)", number)


def another_word(text, rng):
    words = rng.choice([words for words in _WORDS if any(w in text for w in words)] or _WORDS)
    return _one(text, rng, rf"\b({'|'.join(words)})\b", lambda match: rng.choice(words))


def another_index(text, rng):
    def index(match):
        dim = match[0]
        return rng.choice(["0", "d0", "d1", f"{dim} * 2", f"{dim} + d0", f"{dim} floordiv 2", f"{dim} mod 3"])

    return _one(text, rng, r"\bd\d\b(?=[^()>]*\)>)", index)


def another_size_everywhere(text, rng):
    size = rng.choice(re.findall(r"(?<=[<x])(\d+|\?)x", text) or ["?"])
    if size == "?" or rng.random() < 0.25:
        return re.sub(rf"(?<=[<x]){re.escape(size)}(?=x)", str(rng.choice([*_SIZES, *"?" * 20])), text)
    return re.sub(rf"(?<![\w%#.]){size}(?![\d.])|(?<=x){size}(?=x)", str(rng.choice(_SIZES)), text)


def another_element_everywhere(text, rng):
    present = [(name, kind) for kind in _ELEMENTS for name in kind if re.search(_ELEMENT.format(name), text)]
    name, kind = rng.choice(present or [("f32", _ELEMENTS[0])])
    return re.sub(_ELEMENT.format(name), rng.choice(kind), text)


def moved_line(text, rng):
    """Deleted, repeated, or put elsewhere."""
    lines = text.split("\n")
    line = lines.pop(position := rng.randrange(len(lines)))
    for _ in range(rng.choice([0, 1, 1, 2])):
        lines.insert(position + rng.randint(-2, 2), line)
    return "\n".join(lines)


def damaged_token(text, rng):
    tokens = _TOKEN.findall(text)
    return _one(text, rng, _TOKEN, lambda match: rng.choice(["", match[0] * 2, rng.choice(tokens)]))


def damaged_character(text, rng):
    cut = rng.randrange(len(text) + 1)
    return text[:cut] + rng.choice(["", text[cut + 1 :], *[rng.choice(_JUNK) + text[cut:]] * 4])


_WEIGHTS = {
    another_op: 4,
    another_operand: 8,
    swapped_neighbours: 3,
    another_number: 4,
    another_word: 2,
    another_index: 2,
    another_size_everywhere: 3,
    another_element_everywhere: 2,
    moved_line: 1,
    damaged_token: 2,
    damaged_character: 1,
}


def mutate(text, rng):
    """One to three edits, each of which changes the text."""
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3])):
        before = text
        while text == before:
            (mutation,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
            text = mutation(text, rng)
    return text
