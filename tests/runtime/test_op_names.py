"""Saved `torch.export` programs hold these names. If a test here fails, they no longer open."""

import dataclasses

import pytest

import tilewright as tw
from tilewright.compiler.plan.target import target_named
from tilewright.runtime.compilation import Compilation
from tilewright.runtime.kernel import Kernel

TWICE = """func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
SCRIPT = "transform.sequence failures(propagate) {\n^bb0(%root: !transform.any_op):\n}"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "twice_a827344426f4"),
        ({"tune": True}, "twice_68da3fd32e6e"),
        ({"target": "sm_80"}, "twice_52db3e0cf397"),
        ({"target": "sm_86"}, "twice_b7891868c708"),
        ({"target": "sm_89"}, "twice_e114ccf43872"),
        ({"target": "sm_90"}, "twice_1318fb1d3df4"),
        ({"target": "sm_100"}, "twice_1c2103041619"),
        ({"target": "sm_120"}, "twice_ed90d2e731f0"),
        ({"target": "gfx942"}, "twice_8185cda7d2b4"),
        ({"target": "tiny"}, "twice_841d0eb1661b"),
        ({"transform": SCRIPT}, "twice_1dc13d4f7f40"),
        ({"source": TWICE.replace("@twice", '@"2.x"')}, "f2_x_86c1a4f2c1c6"),
        ({"source": TWICE + TWICE.replace("twice", "again"), "entry": "again"}, "again_01d8b50b2b9e"),
    ],
)
def test_an_op_keeps_the_name_that_it_was_released_with(options, name):
    assert tw.compile(**{"source": TWICE} | options).op.name() == f"tilewright::{name}"


def test_the_name_does_not_follow_the_model_of_the_target():
    retuned = dataclasses.replace(target_named("sm_90"), sms=114)
    assert Kernel(Compilation(TWICE), retuned).op.name() == "tilewright::twice_1318fb1d3df4"
