"""Each named op must mean what upstream generalises it to."""

import re

import pytest

from tests.support.mlir_opt import mlir_opt, needs_mlir_opt
from tilewright.compiler.ir.convolutions import STRIDED_OPS, WINDOW_OPS, window_of
from tilewright.compiler.ir.named_ops import NAMED_OPS
from tilewright.compiler.ir.ops import Structured, constant_of
from tilewright.compiler.syntax.parser import parse

RANKS = {
    "dot": (1, 1, 0),
    "matvec": (2, 1, 1),
    "vecmat": (1, 2, 1),
    "matmul": (2, 2, 2),
    "batch_matvec": (3, 2, 2),
    "batch_vecmat": (2, 3, 2),
    "batch_matmul": (3, 3, 3),
    "batch_reduce_matmul": (3, 3, 2),
    "quantized_matmul": (2, 2, None, None, 2),
    "quantized_batch_matmul": (3, 3, None, None, 3),
    "mmt4d": (4, 4, 4),
    "batch_mmt4d": (5, 5, 5),
}
CASTS = [("i8", "i32"), ("f16", "f32"), ("i32", "f32"), ("f32", "i16"), ("f64", "f32"), ("i64", "i8")]
CASTS += [("i1", "i1"), ("i1", "i32"), ("index", "i32")]
UNARY = ["abs", "ceil", "erf", "exp", "floor", "log", "negf", "reciprocal", "round", "rsqrt", "sqrt"]
UNARY += ["square", "tanh"]
BINARY = {"add": "f32 i8 i1", "sub": "f32 i8", "mul": "f32 i8 i1", "div": "f32 i8", "div_unsigned": "i8"}
BINARY |= {"max": "f32 i8 i1", "min": "f32 i8 i1", "powf": "f32"}
UNSIGNED = "{cast = #linalg.type_fn<cast_unsigned>}"


def tensor(rank, element):
    return element if rank is None else f"tensor<{'?x' * rank}{element}>"


def case(name, types, before="", after=None):
    *inputs, init = types
    arguments = ", ".join(f"%a{i}: {type}" for i, type in enumerate(types))
    ins = f"ins({', '.join(f'%a{i}' for i in range(len(inputs)))} : {', '.join(inputs)})"
    op = f"linalg.{name} {before} {ins} outs(%a{len(inputs)} : {init}) {after or f'-> {init}'}"
    return f"({arguments}) -> {init} {{\n  %0 = {op}\n  return %0 : {init}\n}}"


def casting(name, ranks, source, result, before=""):
    return case(name, [*(tensor(rank, source) for rank in ranks[:-1]), tensor(ranks[-1], result)], before)


def maps(*results):
    return f"indexing_maps = [{', '.join(f'affine_map<(i, j, k) -> ({each})>' for each in results)}]"


def window_cases(name):
    window = window_of(name)
    ranks = [len(window.image), len(window.filter), *[None] * 2 * window.is_quantized, len(window.output)]
    rank = len(window.spatial)
    steps = [f"dense<{each[:rank]}> : tensor<{rank}xi64>" for each in ([2, 3, 4], [5, 6, 7])]
    attrs = "{{strides = {}, dilations = {}}}".format(*steps) if name in STRIDED_OPS else ""
    for types in CASTS[: 1 if "unsigned" in name else 2]:
        yield casting(name.removeprefix("linalg."), ranks, *types, attrs)


def cases():
    for name in WINDOW_OPS:
        yield from window_cases(name)
    for name, ranks in RANKS.items():
        yield from (casting(name, ranks, *types) for types in CASTS[:2])
    for types in CASTS:
        yield from (casting("matmul", (2, 2, 2), *types, attrs) for attrs in ("", UNSIGNED))
        yield from (casting("copy", (2, 2), *types, attrs) for attrs in ("", UNSIGNED))
    yield casting("matmul", (1, 2, 2), "f32", "f32", maps("k", "j, k", "i, j"))
    yield casting("contract", (2, 3, 1), "i8", "i32", f"{maps('i, j', 'j, i, k', 'k')} {UNSIGNED}")
    for name in UNARY:
        yield casting(name, (2, 2), "f32", "f32")
        yield casting("elementwise", (1, 1), "f16", "f16", f"kind=#linalg.elementwise_kind<{name}>")
    for name, elements in BINARY.items():
        yield from (casting(name, (2, 2, 2), element, element) for element in elements.split())
    for kind in ("max_signed", "min_signed", "max_unsigned", "min_unsigned", "div_unsigned"):
        before = f"kind=#linalg.elementwise_kind<{kind}> {maps('k', 'j, i', 'i, j, k')}"
        yield casting("elementwise", (1, 2, 3), "i8", "i8", before)
    matrix, cube = tensor(2, "f32"), tensor(3, "f32")
    yield case("select", [tensor(2, "i1"), matrix, matrix, matrix])
    yield case("fill", ["f32", matrix])
    yield case("fill_rng_2d", ["f64", "f64", "i32", matrix])
    yield case("map", [matrix] * 3, "{ arith.subf }", " ")
    yield case("reduce", [cube, matrix], "{ arith.subf }", "dimensions = [1]")
    yield case("broadcast", [matrix, cube], after="dimensions = [1]")
    yield case("transpose", [cube, cube], after="permutation = [1, 2, 0]")


PROGRAM = "\n".join(f"func.func @f{i}{text}" for i, text in enumerate(cases()))


def expression(value):
    if value.op is None:
        return value.position
    if (constant := constant_of(value)) is not None:
        return constant
    return (value.op.name, value.op.attrs, value.type.name, *map(expression, value.op.operands))


def meaning(function):
    (op,) = (op for op in function.body if isinstance(op, Structured))
    return op.maps, op.iterators, expression(op.yielded[0])


def test_the_cases_cover_the_table():
    assert set(re.findall(r"= (linalg\.\w+)", PROGRAM)) == set(NAMED_OPS)


def test_named_ops_keep_their_meaning_through_the_printer():
    module = parse(PROGRAM)
    assert list(map(meaning, parse(str(module)).functions)) == list(map(meaning, module.functions))


@needs_mlir_opt
@pytest.mark.parametrize("flag", ["--linalg-generalize-named-ops", "--mlir-print-op-generic"])
def test_maps_and_bodies_match_upstream(flag):
    module = parse(PROGRAM)
    upstream = parse(mlir_opt(str(module), flag))
    for ours, theirs in zip(module.functions, upstream.functions, strict=True):
        name = ours.body.first.name
        has_casts_of_constants = name == "linalg.fill_rng_2d" and flag == "--mlir-print-op-generic"
        compared = 2 if has_casts_of_constants else 3
        assert meaning(ours)[:compared] == meaning(theirs)[:compared], name
