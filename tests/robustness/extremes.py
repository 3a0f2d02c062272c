"""Programs at each limit, past it, and long in every direction. Run by `test_limits.py`, under caps."""

import json

import tilewright as tw
from tests.robustness.caps import Hang, cap_memory, cpu_seconds
from tilewright.compiler import limits
from tilewright.compiler.assumptions import Assumptions
from tilewright.compiler.plan.target import target_named
from tilewright.runtime.compilation import Compilation

V = "tensor<?xf32>"


def each(count, text, separator="\n"):
    """`count` copies of `text`, with `{i}` for the position and `{j}` for the next."""
    return separator.join(text.replace("{i}", str(i)).replace("{j}", str(i + 1)) for i in range(count))


def function(body, args=f"%v0: {V}", type=V, result="%y", head="@f"):
    return f"func.func {head}({args}) -> {type} {{\n{body}\nreturn {result} : {type}\n}}\n"


def exp(sizes, tag=""):
    tensor = f"tensor<{sizes}f32>"
    return function(f"%y = math.exp %v0 {tag} : {tensor}", f"%v0: {tensor}", tensor)


def forall(loops):
    head = f"({each(loops, '%i{i}', ', ')}) in ({each(loops, '1', ', ')}) shared_outs(%o = %v0) -> {V}"
    return function(f"%y = scf.forall {head} {{ scf.forall.in_parallel {{ }} }}")


def generic(loops):
    dims = each(loops, "d{i}", ", ")
    maps = each(loops, f"affine_map<({dims}) -> (d{{i}})>", ", ") + f", affine_map<({dims}) -> (d0)>"
    iterators = '"parallel"' + ', "reduction"' * (loops - 1)
    vector = "tensor<1xf32>"
    body = f"""%y = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
        ins({each(loops, "%v0", ", ")} : {each(loops, vector, ", ")}) outs(%v0 : {vector}) {{
        ^bb0({each(loops + 1, "%a{i}: f32", ", ")}): linalg.yield %a0 : f32 }} -> {vector}"""
    return function(body, f"%v0: {vector}", vector)


def nested(depth, opening, closing):
    """`%r0` comes of `depth` regions, of which the innermost computes `%r<depth>`."""
    closings = reversed(each(depth, f"scf.yield %r{{j}} : {V} }} {closing}").split("\n"))
    body = f"{each(depth, opening)}\n%r{depth} = math.exp %v0 : {V}\n" + "\n".join(closings)
    return function(body, f"%v0: {V}, %b: i1, %n: index", result="%r0")


def ifs(depth):
    return nested(depth, f"%r{{i}} = scf.if %b -> {V} {{", f"else {{ scf.yield %v0 : {V} }}")


def fors(depth):
    loop = f"%r{{i}} = scf.for %i{{i}} = %n to %e step %n iter_args(%v{{j}} = %v{{i}}) -> {V} {{"
    text = nested(depth, loop, "").replace("math.exp %v0", f"math.exp %v{depth}")
    return text.replace("%n: index", "%n: index, %e: index")


def calls(count, body):
    """Each function has `body`, in which `CALL` calls the next."""
    args, call = f"%v0: {V}, %b: i1", f"func.call @g{{j}}(%v0, %b) : ({V}, i1) -> {V}"
    link = function(body.replace("CALL", call), args, head="@g{i}")
    return each(count, link) + function("", args, result="%v0", head=f"@g{count}")


def applied(expression, symbols=0):
    map = f"affine_map<(d)[{each(symbols, 's{i}', ', ')}] -> ({expression})>"
    return function(f"%y = affine.apply {map}(%n)[{each(symbols, '%n', ', ')}]", "%n: index", "index")


def padded_and_flattened(rank):
    tensor, ones = f"tensor<{'?x' * rank}f32>", [1] * rank
    body = f"""%p = tensor.pad %v0 low{ones} high{ones} {{ ^bb0({each(rank, "%i{i}: index", ", ")}):
        tensor.yield %s : f32 }} : {tensor} to {tensor}
        %y = tensor.collapse_shape %p [{list(range(rank))}] : {tensor} into {V}"""
    return function(body, f"%v0: {tensor}, %s: f32")


def aliased(count, value):
    return "#a0 = 1\n" + each(count, f"#a{{j}} = {value}") + "\n" + exp("4x", f"{{tag = #a{count}}}")


def chain(count, op):
    return function(each(count, f"%v{{j}} = {op}"), f"%v0: {V}, %x: {V}", result=f"%v{count}")


def sized_by(count, ops):
    body = f"{each(count, ops)}\n%e = tensor.empty(%v{count}) : {V}\n%y = math.exp %e : {V}"
    return function(body, "%v0: index, %n: index")


def splats():
    square, flat = "tensor<1000000x1000000xf32>", f"tensor<{10**12}xf32>"
    body = f"""%c = arith.constant dense<1.5> : {square}
        %e = math.exp %c : {square}
        %t = linalg.transpose ins(%e : {square}) outs(%c : {square}) permutation = [1, 0]
        %f = tensor.collapse_shape %t [[0, 1]] : {square} into {flat}
        %y = arith.addf %f, %v0 : {flat}"""
    return function(body, f"%v0: {flat}", flat)


_IN_A_BRANCH = f"%y = scf.if %b -> {V} {{ %r = CALL scf.yield %r : {V} }} else {{ scf.yield %v0 : {V} }}"
_SQUARED = "%s{i} = arith.addi %v{i}, %n : index %v{j} = arith.muli %s{i}, %s{i} : index"

COMPILED = {
    "rank": exp("2x" * limits.RANK),
    "dynamic sizes": exp("?x" * limits.RANK),
    "size": exp(f"{2**61 - 1}x"),
    "splats": splats(),
    "loops of a generic": generic(limits.LOOPS),
    "loops of a forall": forall(limits.LOOPS),
    "branches": ifs(limits.REGION_DEPTH - 1),
    "loops in loops": fors(16),
    "divisions": applied("(" * limits.DIVISION_DEPTH + "d" + " * 3 + 1) floordiv 2" * limits.DIVISION_DEPTH),
    "attribute": aliased(limits.ATTRIBUTE_DEPTH, "[#a{i}]"),
    "chain of ops": chain(1200, f"math.sin %v{{i}} : {V}"),
    "chain of calls": calls(1200, "%y = CALL"),
    "doubling concats": chain(40, f"tensor.concat dim(0) %v{{i}}, %v{{i}} : ({V}, {V}) -> {V}"),
    "squared sizes": sized_by(100, _SQUARED),
    "long name": exp("4x").replace("%v0", "%" + "v" * 10**6),
}
REFUSED = {
    "has rank 33": exp("1x" * (limits.RANK + 1)),
    "has rank 100000": exp("1x" * 100_000),
    "is too large": exp(f"{2**61}x"),
    "too large: its size": exp(f"0x{10**12}x{10**12}x"),
    "must be below 2^63": exp(f"{10**30}x"),
    "generic has 33 loops": generic(limits.LOOPS + 1),
    "forall has 33 loops": forall(limits.LOOPS + 1),
    "nested in more than 64 regions": ifs(limits.REGION_DEPTH),
    "scf.if is nested": ifs(2000),
    "too deeply for Python": fors(25),
    "nests more than 64 regions": calls(100, _IN_A_BRANCH),
    "expand to more than 1000000 ops": calls(40, "%first = CALL %y = CALL"),
    "divisions nest more than 32": applied("d" + " floordiv s0 mod s1" * 1000, 2),
    "more than 1024 terms": applied(each(40, "(s{i} + s{j})", " * "), 41),
    "terms, once multiplied out": padded_and_flattened(20),
    "nests more than 64 deep": aliased(limits.ATTRIBUTE_DEPTH + 1, "[#a{i}]"),
    "more than 100000 entries": aliased(60, "[#a{i}, #a{i}]"),
    "the text is nested too deeply": exp("4x", "{tag = " + "[" * 5000 + "]" * 5000 + "}"),
    "nested too deeply": applied("-" * 5000 + "d"),
    "this string is never closed": '"\\' * 10**5,
    "this `<` is never closed": "a<" * 10**5,
    "unsupported type": exp("4" + " " * 10**5),
    "there is no function": "{-# " + "a" * 10**5 + " #-}",
    "@g19 and 2980 more": each(3000, "func.func @g{i}() { nonsense }"),
}


def outcome(text):
    try:
        with cpu_seconds(10):
            compilation = Compilation(text)
            str(compilation.module)
            program = compilation.program(Assumptions.declared(compilation.function), target_named("sm_90"))
            compile(program.source, "<generated>", "exec")
    except tw.Error as error:
        return f"{error.at}: {error.message}"
    except (Exception, Hang) as error:
        return repr(error)
    return "compiled"


if __name__ == "__main__":
    cap_memory()
    print(json.dumps({name: outcome(text) for name, text in (COMPILED | REFUSED).items()}))
