"""A contraction of 16-bit operands gets the tensor cores and wide loads, however it is spelled and sized."""

import random

import pytest
import torch

import tilewright as tw
from tests.support.kernels import meta, program_for, run

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
BODIES = {
    "narrow": "%p = arith.mulf %x, %y : {t}\n%s = arith.addf %o, %p : {t}",
    "widened factors": "%a = arith.extf %x : {t} to f32\n%b = arith.extf %y : {t} to f32\n"
    "%p = arith.mulf %a, %b : f32\n%s = arith.addf %o, %p : f32",
    "widened product": "%q = arith.mulf %x, %y : {t}\n%p = arith.extf %q : {t} to f32\n"
    "%s = arith.addf %o, %p : f32",
}


def contraction(rng, sides, depths):
    """Its text, its einsum, and its operands' shapes and dtype."""
    element, body = rng.choice(["f16", "bf16"]), rng.choice(list(BODIES))
    reduced = rng.choice(["k", "k", "gk"])
    sizes = {"m": rng.choice(sides), "n": rng.choice(sides[1:]), "k": rng.choice(depths)}
    sizes["g"] = rng.choice([3, 2 * depths[0]])
    orders = [rng.choice([side + reduced, reduced[:-1] + side + "k", reduced + side]) for side in "mn"]
    result = "f32" if body != "narrow" else element
    types = [
        f"tensor<{'x'.join(str(sizes[loop]) for loop in order)}x{of}>"
        for order, of in zip([*orders, "mn"], [element, element, result], strict=True)
    ]
    maps = ", ".join(
        f"affine_map<({', '.join('mn' + reduced)}) -> ({', '.join(o)})>" for o in [*orders, "mn"]
    )
    iterators = ", ".join(['"parallel"'] * 2 + ['"reduction"'] * len(reduced))
    text = f"""
    func.func @f(%left: {types[0]}, %right: {types[1]}) -> {types[2]} {{
      %zeros = arith.constant dense<0.0> : {types[2]}
      %r = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
          ins(%left, %right : {types[0]}, {types[1]}) outs(%zeros : {types[2]}) {{
      ^bb0(%x: {element}, %y: {element}, %o: {result}):
        {BODIES[body].format(t=element)}
        linalg.yield %s : {result}
      }} -> {types[2]}
      return %r : {types[2]}
    }}"""
    return text, ",".join(orders) + "->mn", [[sizes[loop] for loop in o] for o in orders], DTYPES[element]


def at_gpu_size(seed):
    text, _, shapes, dtype = contraction(random.Random(seed), [16, 64, 1024, 4096], [64, 512, 4096])
    return text, [meta(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("seed", range(40))
def test_it_is_a_dot(seed):
    text, args = at_gpu_size(seed)
    assert "tl.dot(" in program_for(text, *args).source


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(s, marks=pytest.mark.slow) for s in range(6, 40))]
)
def test_its_ptx_has_tensor_cores_and_loads_16_bytes(seed):
    text, args = at_gpu_size(seed)
    launch = tw.compile(text).explain(*args, target="sm_90").launches[0]
    assert "mma" in launch.ptx
    assert launch.load_widths in (
        (16,),
        (8, 16),
    )  # a tile of 16 x 64 has only 8 bytes for each of 256 threads


@pytest.mark.parametrize("seed", range(10))
def test_it_is_exact_on_small_integers(seed, device):
    text, equation, shapes, dtype = contraction(random.Random(seed), [5, 16, 19], [8, 16, 200])
    generator = torch.Generator().manual_seed(seed)
    args = [torch.randint(-2, 3, shape, generator=generator).to(dtype) for shape in shapes]
    found = run(text, *args, target="tiny", device=device)
    assert torch.equal(found, torch.einsum(equation, *(arg.float() for arg in args)).to(found.dtype))
