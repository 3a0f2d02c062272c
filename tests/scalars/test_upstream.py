"""The table against upstream MLIR: which types each op accepts, and what it computes."""

import itertools
import re
import subprocess

import pytest
import torch

from tests.support.mlir_opt import MLIR_OPT
from tests.support.oracle import needs_upstream, run_upstream
from tests.support.scalar_cases import EDGES, disagreement, edge_operands, is_defined, ops_on, ulps_for
from tilewright.compiler.ir.scalar_ops import FLOAT_PREDICATES, INT_PREDICATES, SCALAR_OPS
from tilewright.compiler.ir.types import BF16, F16, F32, F64, I1, I8, I32, I64, INDEX
from tilewright.runtime.reference.arithmetic import compute, dtype_of

pytestmark = needs_upstream

NOT_IN_LIBM = re.compile(r"math\.(copysign|absi|ctlz|cttz|ctpop|is|sincos)")
# The lowering of clampf swaps its bounds, against the op's documentation. The others have none for a CPU.
NOT_LOWERED = ("math.clampf", "math.isinf", "math.isnormal")


def generic_form(name, operands, operand_types, result_types, predicate=None):
    predicates = FLOAT_PREDICATES if name == "arith.cmpf" else INT_PREDICATES
    properties = f"<{{predicate = {predicates.index(predicate)} : i64}}>" if predicate else ""
    types = [", ".join(map(str, types)) for types in (operand_types, result_types)]
    return f'"{name}"({", ".join(operands)}) {properties} : ({types[0]}) -> ({types[1]})'


def test_signatures_accept_what_upstream_accepts():
    types, chunks, accepted = (I1, I32, I64, INDEX, F16, BF16, F32), [], []
    for (name, row), first, second in itertools.product(SCALAR_OPS.items(), types, types):
        signature = row.signature
        if signature.form == "cast":
            operands, results = [first], [second]
        elif signature.arity > 1 or first is second:
            operands = [first, second, second][: signature.arity]
            results = signature.result_types(operands)
        else:
            continue
        names = [f"%x{i}" for i in range(len(operands))]
        predicate = {"arith.cmpf": "oeq", "arith.cmpi": "eq"}.get(name)
        arguments = ", ".join(f"{name}: {type}" for name, type in zip(names, operands, strict=True))
        op = generic_form(name, names, operands, results, predicate)
        chunks.append(f"func.func @case{len(chunks)}({arguments}) {{ {op} return }}")
        accepted.append(signature.check(operands, results) is None)
    command, text = [*MLIR_OPT, "--split-input-file"], "\n// -----\n".join(chunks)
    printed = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60).stdout
    valid = set(map(int, re.findall(r"@case(\d+)", printed)))
    assert [chunk for i, chunk in enumerate(chunks) if (i in valid) != accepted[i]] == []


def upstream_results(ops, operands, libm):
    arguments, lines, returned = [], [], []
    for i, op in enumerate(ops):
        ins, outs = (
            [f"tensor<{EDGES}x{EDGES}x{v.type}>" for v in values] for values in (op.operands, op.results)
        )
        names = [f"%x{i}_{j}" for j in range(len(ins))]
        arguments += [f"{name}: {type}" for name, type in zip(names, ins, strict=True)]
        lines.append(
            f"%y{i}:{len(outs)} = {generic_form(op.name, names, ins, outs, op.attrs.get('predicate'))}"
        )
        returned += [(f"%y{i}#{j}", type) for j, type in enumerate(outs)]
    values, types = (", ".join(column) for column in zip(*returned, strict=True))
    body = "\n".join([*lines, f"return {values} : {types}"])
    text = f"func.func @main({', '.join(arguments)}) -> ({types}) {{\n{body}\n}}"
    like = [torch.empty(0, 0, dtype=dtype_of(result.element)) for op in ops for result in op.results]
    return iter(run_upstream(text, [x for of_op in operands for x in of_op], like, libm))


def runs_upstream(op):
    """Upstream needs a support library for rounding modes and narrow floats, and hangs on an i1 exponent."""
    if op.name in NOT_LOWERED:
        return False
    if op.name in ("math.fpowi", "math.ipowi") and op.operands[1].element is I1:
        return False
    return "rounding" not in op.attrs and all(
        result.element is result.element.widened for result in op.results
    )


@pytest.mark.parametrize(
    ("type", "libm"),
    [*itertools.product((F32, F64), (True, False)), *((t, False) for t in (I1, I8, I32, I64))],
    ids=str,
)
def test_torch_column_computes_what_upstream_does(type, libm):
    ops = [op for op in ops_on(type) if runs_upstream(op)]
    ops = [op for op in ops if libm == (type.is_float and not NOT_IN_LIBM.match(op.name))]
    operands = []
    for op in ops:
        edges = edge_operands(op)
        defined = is_defined(op, edges).expand(EDGES, EDGES)
        lane = tuple(defined.nonzero()[0])  # stands in for the lanes that could trap
        operands.append([torch.where(defined, x, x.expand(EDGES, EDGES)[lane]) for x in edges])
    upstream = upstream_results(ops, operands, libm)
    found = [  # upstream's fpowi multiplies repeatedly, and gathers error
        disagreement(op, inputs, ours, next(upstream), 64 if op.name == "math.fpowi" else ulps_for(op))
        for op, inputs in zip(ops, operands, strict=True)
        for ours in compute(op, inputs)
    ]
    assert not any(found), "\n".join(filter(None, found))
