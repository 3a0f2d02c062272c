"""Affine expressions against Python's own arithmetic, and their bounds against enumeration."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.compiler.analysis import bounds
from tilewright.compiler.ir import affine
from tilewright.compiler.ir.affine import AffineMap, Call, Var, as_expr, delinearize, linearize

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

# A tree is an int, ("var", i) or (operation, left, right). Var 0 is positive, so it may divide.
RING = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
ON_INTS = RING | {"min": min, "max": max, "ceildiv": lambda a, b: -(-a // b)}
ON_EXPRS = RING | {"min": affine.minimum, "max": affine.maximum, "ceildiv": affine.Expr.ceildiv}


def trees(variables, max_leaves):
    divisors = st.sampled_from([1, 2, 3, 4, 6, 8, ("var", 0), ("*", ("var", 0), 2), ("+", ("var", 0), 1)])
    unknowns = st.tuples(st.just("var"), st.integers(0, variables - 1))
    return st.recursive(
        st.one_of(unknowns, unknowns, st.integers(-8, 8)),
        lambda inner: st.one_of(
            st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner),
            st.tuples(st.sampled_from(["*", "//", "%", "ceildiv"]), inner, divisors),
        ),
        max_leaves=max_leaves,
    )


def compute(tree, variables, operations=ON_INTS, constant=int):
    if isinstance(tree, int):
        return constant(tree)
    if tree[0] == "var":
        return variables[tree[1]]
    return operations[tree[0]](*(compute(part, variables, operations, constant) for part in tree[1:]))


def build(tree, unknowns):
    return compute(tree, unknowns, ON_EXPRS, as_expr)


def value_of(expr, at):
    def atom_value(atom):
        if not isinstance(atom, Call):
            return at[atom]
        values = [value_of(argument, at) for argument in atom.arguments]
        if atom.function in ("min", "max"):
            return ON_INTS[atom.function](values)
        return ON_INTS["//" if atom.function == "floordiv" else "%"](*values)

    result = 0
    for monomial, term in expr.terms.items():
        for atom in monomial:
            term *= atom_value(atom)
        result += term
    return result


@st.composite
def domains(draw):
    """Three unknowns, each bounded in terms of the earlier ones, and every point that they take."""
    first = draw(st.integers(1, 4))
    last = first + draw(st.integers(0, 3))
    unknowns, points = [Var("n", [first], [last]).expr], [(n,) for n in range(first, last + 1)]
    for name in "ij":
        lower = draw(st.one_of(st.just(0), trees(len(unknowns), 2)))
        upper = ("+", lower, ("min", draw(trees(len(unknowns), 3)), 6))
        unknowns.append(Var(name, [build(lower, unknowns)], [build(upper, unknowns)]).expr)
        points = [(*p, v) for p in points for v in range(compute(lower, p), compute(upper, p) + 1)]
    return unknowns, points


def assignment(unknowns, point):
    return {unknown.atom: value for unknown, value in zip(unknowns, point, strict=True)}


@seeded
@given(domains(), trees(3, 8))
def test_canonical_and_simplified_forms_keep_their_value(domain, tree):
    unknowns, points = domain
    expr = build(tree, unknowns)
    simplified = bounds.simplify(expr)
    for point in points:
        at = assignment(unknowns, point)
        assert value_of(expr, at) == value_of(simplified, at) == compute(tree, point)


@seeded
@given(domains(), trees(3, 8))
def test_bounds_hold_at_every_point(domain, tree):
    unknowns, points = domain
    expr = build(tree, unknowns)
    oldest = {unknowns[0].atom}
    lower = [bounds.lower_bound(expr), bounds.symbolic_lower_bound(expr, oldest.__contains__)]
    upper = [bounds.upper_bound(expr), bounds.symbolic_upper_bound(expr, oldest.__contains__)]
    for point in points:
        at, value = assignment(unknowns[:1], point[:1]), compute(tree, point)
        assert all(value_of(as_expr(bound), at) <= value for bound in lower if bound is not None)
        assert all(value <= value_of(as_expr(bound), at) for bound in upper if bound is not None)


@seeded
@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-5, 5), st.integers(0, 5)), min_size=1, max_size=4))
def test_bounds_of_a_sum_over_a_box_are_exact(terms):
    expr = affine.total(Var("x", [low], [low + width]).expr * scale for scale, low, width in terms)
    ends = [(scale * low, scale * (low + width)) for scale, low, width in terms]
    assert (bounds.lower_bound(expr), bounds.upper_bound(expr)) == (sum(map(min, ends)), sum(map(max, ends)))


@seeded
@given(trees(3, 6), trees(2, 4), trees(2, 4), st.integers(1, 5), st.integers(-9, 9))
def test_composition_is_substitution(outer, second, third, n, i):
    dims = [affine.dim(d) for d in range(3)]
    inner = AffineMap(2, (dims[0], build(second, dims), build(third, dims)))
    (composed,) = AffineMap(3, (build(outer, dims),)).compose(inner)(n, i)
    assert composed.constant == compute(outer, (n, compute(second, (n, i)), compute(third, (n, i))))


@seeded
@given(st.lists(st.one_of(st.integers(2, 9), st.none()), min_size=1, max_size=3))
def test_linearize_and_delinearize_cancel(shape):
    sizes = [Var("n", [1]).expr if size is None else as_expr(size) for size in shape]
    indices = [Var("i", [0], [size - 1]).expr for size in sizes]
    assert [bounds.simplify(index) for index in delinearize(linearize(indices, sizes), sizes)] == indices
    position = Var("p", [0], [affine.product(sizes) - 1]).expr
    assert bounds.simplify(linearize(delinearize(position, sizes), sizes)) == position


def test_tiles_of_a_symbolic_size_reach_the_end():
    n, size = Var("n", [0]).expr, Var("size", [1]).expr
    assert bounds.is_nonnegative(n.ceildiv(size) * size - n)
    tile = Var("i", [0], [n.ceildiv(size) - 1]).expr
    assert bounds.is_within(tile * size, n)
    assert not bounds.is_nonnegative(n - (tile + 1) * size)


def test_a_common_factor_of_symbolic_sizes_cancels():
    rows, columns = Var("rows", [1]).expr, Var("columns", [1]).expr
    i, j = Var("i", [0]).expr, Var("j", [0], [columns - 1]).expr
    assert bounds.simplify((i * columns + j) // (rows * columns)) == i // rows
    assert bounds.simplify((i * columns + j) % (rows * columns)) == i % rows * columns + j
    assert bounds.simplify(i % 32 // 8 * 8 + i % 8 + i // 32 * 32) == i
