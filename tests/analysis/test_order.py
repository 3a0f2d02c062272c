import random

import pytest

from tilewright.compiler.ir.core import Block, Op

SPOTS = {
    "before one op": lambda ops, _: ops[0],
    "before the latest": lambda ops, _: ops[-1],
    "at the end": lambda ops, _: None,
    "after the latest": lambda ops, _: ops[-1].next or ops[-1],
    "anywhere": lambda ops, generator: generator.choice(ops),
}


@pytest.mark.parametrize("spot", SPOTS.values(), ids=SPOTS)
def test_insertions_keep_a_block_ordered_and_renumber_few_ops(spot):
    block, ops, generator, renumbered = Block(), [Op("first")], random.Random(0), 0
    block.insert(ops[0])
    for _ in range(1000):
        before = [op.order() for op in ops]
        block.insert(new := Op("new"), spot(ops, generator))
        renumbered += sum(op.order() != order for op, order in zip(ops, before, strict=True))
        ops.append(new)
    orders = [op.order() for op in block]
    assert orders == sorted(set(orders))
    assert renumbered < 20 * len(ops)
