"""Generated kernels read as if written by hand."""

import ast
import functools
import re

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from tests.support.kernels import meta, program_for, run
from tilewright.compiler.ir.types import SCALAR_TYPES
from tilewright.runtime.arguments import torch_dtype

BY_NAME = {workload.name: workload for workload in WORKLOADS}
BLEMISHES = {
    "a stock name": r"\b(t|tmp|value|result|chosen|holds|total|temporary|partials)(_\d+)?( =|_ptr)",
    "a numbered pointer": r"_ptr_\d",
    "a scalar tensor for a literal": r"[(,*/%<>+-] ?tl\.full\(\[\], ",
    "a max with its identity": r"tl\.maximum\((\w+, float\('-inf'\)|float\('-inf'\), )",
    "a sum with zero": r"[ (]0\.0 \+ | \+ 0\.0[^\d]",
    "a negation of its own before a scaling": r"\* -1\.0 \* -?\d",
    "a range from zero": r"\brange\(0, [^,]*\):",
}


@functools.cache
def program_of(name):
    inputs = BY_NAME[name].problem.inputs.values()
    args = [meta(*each.shape, dtype=torch_dtype(SCALAR_TYPES[each.element])) for each in inputs]
    return program_for(BY_NAME[name].text, *args)


def source_of(program):
    return "\n".join(kernel.source for kernel in program.kernels.values())


def assignments(statements):
    return [(node.targets[0].id, node.value) for node in statements if isinstance(node, ast.Assign)]


def names_in(node):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def needless_copies(tree):
    """A loop may end by copying a new value over an old one, which was read after the new one was made."""
    for block in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.For)):
        lines = assignments(block.body)
        for end, (target, value) in enumerate(lines):
            if isinstance(value, ast.Name):
                start = max((i for i in range(end) if lines[i][0] == value.id), default=end)
                if not any(target in names_in(read) for _, read in lines[start + 1 : end]):
                    yield f"{target} = {value.id}"


def loops_of_one_step(tree):
    """Triton pipelines a dot's loads only in a loop, so such a loop may stay."""
    values = dict(assignments(ast.walk(tree)))
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
        if "tl.dot(" in ast.unparse(loop):
            continue
        bounds = [ast.unparse(bound) for bound in loop.iter.args]
        lower, upper, step = ["0", *bounds, "1"] if len(bounds) == 1 else [*bounds, "1"][:3]
        is_fixed = all(bound.isdigit() for bound in (lower, upper, step))
        if (is_fixed and len(range(int(lower), int(upper), int(step))) == 1) or (
            f"{lower} + 1" in (upper, upper in values and ast.unparse(values[upper]))
        ):
            yield ast.unparse(loop.iter)


def repeated_accumulators(tree):
    """Those that a loop updates by the same expression, each of its own old value."""
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
        lines = [(name, ast.unparse(value)) for name, value in assignments(loop.body)]
        sums = [
            re.sub(r"^tl\.fma\(\w+,", "", text)
            for _, text in lines
            if re.match(r"tl\.fma\(\w+, rescale", text)
        ]
        yield from (text for text in sums if "block_sum" in text and sums.count(text) > 1)


@pytest.mark.parametrize("name", BY_NAME)
def test_a_workload_has_no_blemish(name):
    source = source_of(program_of(name))
    tree = ast.parse(source)
    assert [blemish for blemish, pattern in BLEMISHES.items() if re.search(pattern, source)] == []
    assert [*needless_copies(tree), *loops_of_one_step(tree), *repeated_accumulators(tree)] == []


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("softmax", "x row_max weights row_sum"),
        ("layernorm", "row_sum mean centered sum_squares"),
        ("attention_causal", "scores row_max new_max rescale weights row_sum acc"),
        ("attention_decoding", "partial_max_ptr partial_sum_ptr partial_acc_ptr out_ptr"),
    ],
)
def test_values_are_named_by_their_roles(name, roles):
    assert set(roles.split()) <= names_in(ast.parse(source_of(program_of(name))))


def test_a_kernel_says_whether_it_has_dots_and_asserts():
    (attention,) = program_of("attention_gated").kernels.values()
    rows, loss = program_of("cross_entropy").kernels.values()
    assert [(k.has_dot, k.has_assert) for k in (attention, rows, loss)] == [
        (True, False),
        (False, False),
        (False, True),
    ]


def in_one_program(body, result="%last#0"):
    return f"""
    func.func @f(%a: tensor<8xf32>, %b: tensor<8xf32>, %n: index) -> tensor<8xf32> {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %out = tensor.empty() : tensor<8xf32>
      %all = scf.forall (%p) in (2) shared_outs(%o = %out) -> tensor<8xf32> {{
        %at = affine.apply affine_map<(p) -> (p * 4)>(%p)
        %next = arith.addi %p, %c1 : index
        %e = tensor.empty() : tensor<4xf32>
        %x0 = tensor.extract_slice %a[%at] [4] [1] : tensor<8xf32> to tensor<4xf32>
        %y0 = tensor.extract_slice %b[%at] [4] [1] : tensor<8xf32> to tensor<4xf32>
        {body}
        scf.forall.in_parallel {{
          tensor.parallel_insert_slice {result} into %o[%at] [4] [1] : tensor<4xf32> into tensor<8xf32>
        }}
      }}
      return %all : tensor<8xf32>
    }}"""


def fibonacci(name, lower, upper, first, second):
    return f"""
        %{name}:2 = scf.for %i = {lower} to {upper} step %c1 iter_args(%x = {first}, %y = {second})
            -> (tensor<4xf32>, tensor<4xf32>) {{
          %s = linalg.add ins(%x, %y : tensor<4xf32>, tensor<4xf32>) outs(%e : tensor<4xf32>) -> tensor<4xf32>
          scf.yield %s, %x : tensor<4xf32>, tensor<4xf32>
        }}"""


def stepped(x, y, steps):
    return stepped(x + y, x, steps - 1) if steps else (x, y)


def test_a_loop_of_one_step_is_its_body(device):
    body = fibonacci("once", "%p", "%next", "%x0", "%y0") + fibonacci(
        "last", "%c0", "%n", "%once#0", "%once#1"
    )
    a, b = torch.arange(8.0), torch.ones(8)
    assert source_of(program_for(in_one_program(body), a, b, 3)).count(" in range(") == 1
    assert torch.equal(run(in_one_program(body), a, b, 3, device=device), stepped(a, b, 4)[0])


def test_a_variable_that_is_read_after_the_next_loop_keeps_its_value(device):
    body = fibonacci("one", "%c0", "%n", "%x0", "%y0") + fibonacci("two", "%c0", "%n", "%one#0", "%one#1")
    body += """
        %last = linalg.sub ins(%two#0, %one#0 : tensor<4xf32>, tensor<4xf32>) outs(%e : tensor<4xf32>)
            -> tensor<4xf32>"""
    a, b = torch.arange(8.0), torch.ones(8)
    found = run(in_one_program(body, "%last"), a, b, 3, device=device)
    assert torch.equal(found, stepped(a, b, 6)[0] - stepped(a, b, 3)[0])
