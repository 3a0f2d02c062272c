"""The passes that `tilewright opt` offers, under upstream's flag where there is one.

Each works alone on any valid function. The first line of its docstring is its help.
"""

from __future__ import annotations

from tilewright.compiler.autodiff.derivative import differentiate
from tilewright.compiler.normalize.canonicalize import canonicalize
from tilewright.compiler.normalize.cleanup import cse, remove_dead_ops
from tilewright.compiler.normalize.collapsing import fold_reshapes_by_collapsing
from tilewright.compiler.normalize.expansion import fold_reshapes_by_expansion
from tilewright.compiler.normalize.fusion import fuse_elementwise_ops
from tilewright.compiler.normalize.inlining import inline
from tilewright.compiler.normalize.lower import convert_elementwise_to_linalg, generalize_named_ops, lower
from tilewright.compiler.normalize.normal_form import Pass, normalize
from tilewright.compiler.normalize.size_checks import insert_size_checks
from tilewright.compiler.normalize.unit_dims import fold_unit_extent_dims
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
