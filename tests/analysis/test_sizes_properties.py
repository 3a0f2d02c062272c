"""The value-bounds analysis against an enumeration of every iteration."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.compiler.analysis.bounds import lower_bound, upper_bound
from tilewright.compiler.analysis.sizes import Sizes, origin_of
from tilewright.compiler.syntax.parser import parse

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def truncated(a, b):
    return abs(a) // b * (1 if a >= 0 else -1)


# The ops that define `{r}` from values `{a}` and `{b}` and the constant `%k`, which is 3; and their meaning.
STEPS = [
    ("{r} = arith.addi {a}, {b} : index", lambda a, b: a + b),
    ("{r} = arith.subi {a}, {b} : index", lambda a, b: a - b),
    ("{r} = arith.muli {a}, {b} : index", lambda a, b: a * b),
    ("{r} = arith.minsi {a}, {b} : index", min),
    ("{r} = arith.maxui {a}, {b} : index", lambda a, b: max(a, b, key=lambda n: n % 2**64)),
    ("{r} = arith.divsi {a}, %k : index", lambda a, b: truncated(a, 3)),
    ("{r} = arith.remsi {a}, %k : index", lambda a, b: a - 3 * truncated(a, 3)),
    ("{r} = arith.ceildivsi {a}, %k : index", lambda a, b: -(-a // 3)),
    ("{r} = affine.apply affine_map<(a, b) -> (a * 40 - b mod 4)>({a}, {b})", lambda a, b: a * 40 - b % 4),
    ("{r} = affine.min affine_map<(a, b) -> (4, b - a)>({a}, {b})", lambda a, b: min(4, b - a)),
    ("{r} = affine.max affine_map<(a) -> (0, a floordiv 2)>({a})", lambda a, b: max(0, a // 2)),
    (
        "{r}_ = arith.cmpi slt, {a}, {b} : index\n{r} = arith.select {r}_, {a}, %k : index",
        lambda a, b: a if a < b else 3,
    ),
    (
        "{r}_ = arith.index_cast {a} : index to i8\n{r} = arith.index_cast {r}_ : i8 to index",
        lambda a, b: (a + 128) % 256 - 128,
    ),
]
ranges = st.tuples(st.integers(-6, 6), st.integers(1, 14), st.integers(1, 5))


def values_in(function):
    return {
        value.name: value
        for op in function.walk()
        for value in (*op.results, *(a for r in op.regions for a in r.args))
    }


@seeded
@given(
    ranges,
    st.integers(1, 4),
    st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 7)] * 2), max_size=4),
)
def test_integers_in_a_nest_of_loops(outer, inner_step, steps):
    lower, length, step = outer
    body = [
        text.format(r=f"%v{n}", a=f"%v{a % n}", b=f"%v{b % n}")
        for n, ((text, _), a, b) in enumerate(steps, 2)
    ]
    lines = "\n".join(body)
    function = parse(f"""func.func @f() {{
      %k = arith.constant 3 : index
      %by = arith.constant {inner_step} : index
      %end = arith.constant 9 : index
      scf.forall (%v0) = ({lower}) to ({lower + length}) step ({step}) {{
        scf.for %v1 = %v0 to %end step %by {{ {lines} }}
      }}
      return
    }}""").entry()
    sizes, named = Sizes(function), values_in(function)
    variables = range(lower, lower + length, step)
    first = sizes.of(named["v0"])
    assert (lower_bound(first), upper_bound(first)) == (variables[0], variables[-1])

    for values in ([i, j] for i in variables for j in range(i, 9, inner_step)):
        for n, ((_, meaning), a, b) in enumerate(steps, 2):
            values.append(meaning(values[a % n], values[b % n]))
        for n, value in enumerate(values):
            expr = sizes.of(named[f"v{n}"])
            low, high = lower_bound(expr), upper_bound(expr)
            assert (low is None or low <= value) and (high is None or value <= high)
            sources = {leaf: origin_of(leaf).value.name for leaf in expr.leaves()}
            if all(name[1:].isdigit() for name in sources.values()):
                at = {leaf: values[int(name[1:])] for leaf, name in sources.items()}
                assert expr.substitute(at).constant == value


@seeded
@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 3))
def test_bounds_of_a_padded_tile_are_exact(extent, step, padding):
    function = parse(f"""func.func @f(%x: tensor<{extent}xf32>, %zero: f32) {{
      scf.forall (%i) = (0) to ({extent}) step ({step}) {{
        %size = affine.min affine_map<(i) -> ({step}, {extent} - i)>(%i)
        %tile = tensor.extract_slice %x[%i] [%size] [1] : tensor<{extent}xf32> to tensor<?xf32>
        %padded = tensor.pad %tile low[{padding}] high[1] {{
        ^bb0(%position: index):
          tensor.yield %zero : f32
        }} : tensor<?xf32> to tensor<?xf32>
      }}
      return
    }}""").entry()
    (size,) = Sizes(function).shape(values_in(function)["padded"])
    seen = [min(step, extent - i) + padding + 1 for i in range(0, extent, step)]
    assert (lower_bound(size), upper_bound(size)) == (min(seen), max(seen))
