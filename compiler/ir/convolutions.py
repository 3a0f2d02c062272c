"""The loops of convolutions and poolings, read off their names.

A name spells its operands' layouts: in `conv_2d_nhwc_hwcf`, `nhwc` is the image and `hwcf` the filter.
n is the batch, g the group, c the input channel, f the output channel, m the channel multiplier, and
d, h, w are spatial. Below, a spatial letter is a loop over the output, and its capital one over the window.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from tilewright.compiler.ir.affine import AffineMap, dim

_SPATIAL = "dhw"
_NAME = re.compile(
    r"linalg\.(?:(?P<depthwise>depthwise_)?conv_(?P<rank>[123])d"
    r"(?:_(?P<image>[ngcdhw]+)_(?P<filter>[gfcmdhw]+))?(?P<quantized>_q)?"
    r"|pooling_(?P<pooled>[ncdhw]+)_(?P<combiner>sum|(?:max|min)(?:_unsigned)?))"
)


@dataclass(frozen=True)
class Window:
    """An op that slides a filter over an image. Each string has one letter for each dimension."""

    image: str
    filter: str
    output: str
    loops: str
    combiner: str | None = None  # of a pooling
    is_quantized: bool = False

    @property
    def spatial(self) -> str:
        return _only(self.image, _SPATIAL)

    def maps(self, strides: Sequence[int], dilations: Sequence[int]) -> list[AffineMap]:
        loop = {letter: dim(position) for position, letter in enumerate(self.loops)}
        sliding = loop | {
            letter: loop[letter] * stride + loop[letter.upper()] * dilation
            for letter, stride, dilation in zip(self.spatial, strides, dilations, strict=True)
        }
        zero_points = ["", ""] if self.is_quantized else []
        image = AffineMap(len(loop), tuple(sliding[letter] for letter in self.image))
        others = [self.filter, *zero_points, self.output]
        return [image, *(AffineMap.of_dims(len(loop), map(self.loops.index, each)) for each in others)]


def _only(layout: str, letters: str) -> str:
    return "".join(letter for letter in layout if letter in letters)


def _windowed(layout: str) -> str:
    return layout.translate(str.maketrans(_SPATIAL, _SPATIAL.upper()))


def _pooling(image: str, combiner: str) -> Window:
    window = _windowed(_only(image, _SPATIAL))
    return Window(image, window, image, image + window, "add" if combiner == "sum" else combiner)


def _convolution(image: str, filter: str, is_quantized: bool) -> Window:
    output = image.replace("c", "f")
    reduced = _windowed(_only(image, "c" + _SPATIAL))
    return Window(image, _windowed(filter), output, output + reduced, None, is_quantized)


def _depthwise(image: str, filter: str, is_quantized: bool) -> Window:
    spatial, multiplier = _only(image, _SPATIAL), _only(filter, "m")
    window = _windowed(spatial)
    # Upstream's order, which tile sizes refer to: the channel is the last loop in 3-d only.
    inner = f"{multiplier}{window}c" if len(spatial) == 3 else f"c{multiplier}{window}"
    return Window(image, _windowed(filter), image + multiplier, f"n{spatial}{inner}", None, is_quantized)


@cache
def window_of(name: str) -> Window:
    match = _NAME.fullmatch(name)
    assert match, name
    if match["pooled"]:
        return _pooling(match["pooled"], match["combiner"])
    plain = _SPATIAL[-int(match["rank"]) :]
    derive = _depthwise if match["depthwise"] else _convolution
    return derive(match["image"] or plain, match["filter"] or plain, bool(match["quantized"]))


# Only upstream's ops, so that whatever is read can be printed for `mlir-opt`.
_LAYOUTS = {
    "conv_1d": "ncw_fcw nwc_wcf",
    "conv_2d": "nchw_fchw nchw_fchw_q ngchw_fgchw ngchw_gfchw ngchw_gfchw_q nhwc_fhwc nhwc_fhwc_q "
    "nhwc_hwcf nhwc_hwcf_q nhwgc_gfhwc nhwgc_gfhwc_q",
    "conv_3d": "ncdhw_fcdhw ndhwc_dhwcf ndhwc_dhwcf_q",
    "depthwise_conv_1d": "ncw_cw nwc_wc nwc_wcm",
    "depthwise_conv_2d": "nchw_chw nhwc_hwc nhwc_hwc_q nhwc_hwcm nhwc_hwcm_q",
    "depthwise_conv_3d": "ncdhw_cdhw ndhwc_dhwc ndhwc_dhwcm",
    "pooling": "ncw_max ncw_sum nwc_max nwc_max_unsigned nwc_min nwc_min_unsigned nwc_sum nchw_max nchw_sum "
    "nhwc_max nhwc_max_unsigned nhwc_min nhwc_min_unsigned nhwc_sum ndhwc_max ndhwc_min ndhwc_sum",
}
STRIDED_OPS = tuple(f"linalg.{kind}_{layout}" for kind, each in _LAYOUTS.items() for layout in each.split())
WINDOW_OPS = ("linalg.conv_1d", "linalg.conv_2d", "linalg.conv_3d", *STRIDED_OPS)
