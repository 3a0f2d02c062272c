"""The passes that `tilewright opt` offers, under upstream's flag where there is one.

Each works alone on any valid function. The first line of its docstring is its help.
"""

from __future__ import annotations

from tilewright.compiler.autodiff.derivative import differentiate
from tilewright.compiler.passes.canonicalize import canonicalize
from tilewright.compiler.passes.cleanup import cse, remove_dead_ops
from tilewright.compiler.passes.collapsing import fold_reshapes_by_collapsing
from tilewright.compiler.passes.expansion import fold_reshapes_by_expansion
from tilewright.compiler.passes.fusion import fuse_elementwise_ops
from tilewright.compiler.passes.inlining import inline
from tilewright.compiler.passes.lower import convert_elementwise_to_linalg, generalize_named_ops, lower
from tilewright.compiler.passes.normalize import Pass, normalize
from tilewright.compiler.passes.size_checks import insert_size_checks
from tilewright.compiler.passes.unit_dims import fold_unit_extent_dims
from tilewright.compiler.tiling.reify_bounds import reify_bounds

PASSES: dict[str, Pass] = {
    "canonicalize": canonicalize,
    "convert-elementwise-to-linalg": convert_elementwise_to_linalg,
    "cse": cse,
    "differentiate": differentiate,
    "fold-reshapes-by-collapsing": fold_reshapes_by_collapsing,
    "fold-reshapes-by-expansion": fold_reshapes_by_expansion,
    "inline": inline,
    "insert-size-checks": insert_size_checks,
    "linalg-fold-unit-extent-dims": fold_unit_extent_dims,
    "linalg-fuse-elementwise-ops": fuse_elementwise_ops,
    "linalg-generalize-named-ops": generalize_named_ops,
    "lower": lower,
    "normalize": normalize,
    "remove-dead-values": remove_dead_ops,
    "test-affine-reify-value-bounds": reify_bounds,
}
