"""Coverage and disjointness of a loop's writes: proved for what tilers print, and never when false."""

import itertools
from collections import Counter

import pytest

from tilewright.compiler.analysis.coverage import covers, iterations_are_disjoint
from tilewright.compiler.analysis.sizes import Sizes
from tilewright.compiler.ir.ops import Forall
from tilewright.compiler.syntax.parser import parse


def analysed(extent, bounds, offset, size, stride=1):
    """A forall over `%i` and `%j` that writes one range. Each part is an expression of i, j and n."""
    lines, names = [], (f"%v{serial}" for serial in itertools.count())

    def value(text, operands="(%i, %j)"):
        least = f"affine.min affine_map<(i, j)[n] -> ({str(text).removeprefix('0 or ')})>{operands}[%n]"
        lines.append(f"{(name := next(names))} = {least}")
        if str(text).startswith("0 or "):
            lines.append(f"{(clamped := next(names))} = arith.maxsi {name}, %c0 : index")
            return clamped
        return name

    ranges = [[value(bound, "(%c0, %c0)") for bound in loop] for loop in [*bounds, (0, 1, 1)][:2]]
    lower, upper, step = (", ".join(entries) for entries in zip(*ranges, strict=True))
    type = f"tensor<{extent}xf32>"
    lines.append(
        f"%r = scf.forall (%i, %j) = ({lower}) to ({upper}) step ({step}) shared_outs(%out = %x) -> {type} {{"
    )
    offset, size, stride = map(value, (offset, size, stride))
    body = "\n".join(lines)
    function = parse(f"""func.func @f(%x: {type}) {{
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : {type}
      {body}
        %tile = tensor.empty({size}) : tensor<?xf32>
        scf.forall.in_parallel {{
          tensor.parallel_insert_slice %tile into %out[{offset}] [{size}] [{stride}]
              : tensor<?xf32> into {type}
        }}
      }}
      return
    }}""").entry()
    loop, sizes = next(op for op in function.body if isinstance(op, Forall)), Sizes(function)
    return covers(loop, loop.carried[0], sizes), iterations_are_disjoint(loop, loop.writes[0], sizes)


@pytest.mark.parametrize("extent", [10, 12, "?"])
@pytest.mark.parametrize(
    ("bounds", "offset", "size"),
    [
        ([(0, "n ceildiv 4", 1)], "i * 4", "4, n - i * 4"),
        ([(0, "n", 4)], "i", "4, n - i"),
        ([(3, "n + 3", 4)], "i - 3", "4, n + 3 - i"),
        ([(0, "n", 1)], "i", "1"),
        ([(0, 7, 1)], "i * (n ceildiv 7)", "0 or n ceildiv 7, n - i * (n ceildiv 7)"),
        ([(0, 1, 1)], "0", "n"),
    ],
)
def test_the_tiles_of_real_tilers_cover_and_are_disjoint(extent, bounds, offset, size):
    assert analysed(extent, bounds, offset, size) == (True, True)


def test_a_cyclic_distribution_covers():
    assert analysed("?", [(0, 4, 1)], "i", "(n - i) ceildiv 4", 4)[0]


@pytest.mark.parametrize(
    ("bounds", "offset", "size"),
    [
        ([(0, "n floordiv 4", 1)], "i * 4", "4"),
        ([(0, "n", 4), (0, "n - 9", 1)], "i", "4, n - i"),
        ([(0, "n", 4), (0, 2, 1)], "i", "4 - j, n - i"),
        ([(0, "n - 1", 1)], "0", "n"),
    ],
)
def test_a_gap_at_some_size_is_not_coverage(bounds, offset, size):
    assert not analysed("?", bounds, offset, size)[0]


def test_no_claim_is_false_on_small_loops():
    claims = Counter()
    for lower, upper, step, scale, size, stride in itertools.product((0, 1), (2, 3, 6), *[(1, 2)] * 4):
        tiles = [range(i * scale, i * scale + size * stride, stride) for i in range(lower, upper, step)]
        written = Counter(itertools.chain(*tiles))
        covered, disjoint = analysed(6, [(lower, upper, step)], f"i * {scale}", size, stride)
        assert not covered or written.keys() >= set(range(6))
        assert not disjoint or max(written.values()) == 1
        claims.update(covered=covered, disjoint=disjoint)
    assert min(claims["covered"], claims["disjoint"]) > 5
