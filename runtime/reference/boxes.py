"""Boxes of a structured op's iteration space, and the operand elements that they touch."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tilewright.compiler.diagnostics import ExecutionError
from tilewright.compiler.ir.affine import Dim
from tilewright.compiler.ir.core import Value
from tilewright.compiler.ir.ops import Structured
from tilewright.runtime.reference.frame import Frame, check_indices, out_of_range
from tilewright.runtime.reference.scalars import evaluate_affine

Box = tuple[range, ...]

MAX_ELEMENTS = 2**24
"""The most that one value of a body holds at a time."""


def iteration_space(op: Structured, operands: Sequence[Tensor]) -> Box:
    extents: dict[int, tuple[int, Value]] = {}
    for value, tensor, map in zip(op.operands, operands, op.maps, strict=True):
        for size, loop in zip(tensor.shape, map.positions, strict=True):
            if loop is not None and (seen := extents.setdefault(loop, (size, value)))[0] != size:
                message = f"loop d{loop} has two sizes: {seen[0]} from {seen[1]!r}, {size} from {value!r}"
                raise ExecutionError(message, op.span)
    return tuple(range(extents[loop][0]) for loop in range(op.num_loops))


def shape_of(box: Box) -> list[int]:
    return [len(positions) for positions in box]


def volume(box: Box, loops: Iterable[int]) -> int:
    return math.prod(len(box[loop]) for loop in loops)


def narrowed(box: Box, loop: int, part: range) -> Box:
    return (*box[:loop], part, *box[loop + 1 :])


def pieces(box: Box, footprints: Sequence[Collection[int]]) -> Iterator[Box]:
    """Cut `box` until a value that varies along the loops of any one footprint is small enough to hold."""
    largest = max(footprints, key=lambda loops: volume(box, loops))
    if volume(box, largest) <= MAX_ELEMENTS:
        yield box
        return
    loop = max(largest, key=lambda loop: len(box[loop]))
    middle = len(box[loop]) // 2
    for half in (box[loop][:middle], box[loop][middle:]):
        yield from pieces(narrowed(box, loop, half), footprints)


class Access:
    """An operand seen through its indexing map: a dimension for each loop, of size 1 if the map omits it."""

    def __init__(self, op: Structured, position: int) -> None:
        self.op, self.value, self.map = op, op.operands[position], op.maps[position]
        self.loops, self.plain_loops = self.map.dims(), set(self.map.positions) - {None}
        self.scales = self._scales()

    def _scales(self) -> list[dict[int, int]] | None:
        """For each dimension, what each loop adds to its index. None unless strides can express the map."""
        scales: list[dict[int, int]] = []
        for result in self.map.results:
            scales.append({})
            for monomial, scale in (result - result.offset).terms.items():
                if len(monomial) != 1 or not isinstance(atom := monomial[0], Dim) or scale < 0:
                    return None
                scales[-1][atom.position] = scale
        return scales

    def read(self, frame: Frame, tensor: Tensor, box: Box) -> Tensor:
        return tensor[self._indices(frame, box)] if self.scales is None else self._view(tensor, box)

    def write(self, frame: Frame, tensor: Tensor, box: Box, elements: Tensor) -> None:
        if self.scales is None:
            tensor[self._indices(frame, box)] = elements
        else:
            self._view(tensor, box).copy_(elements)

    def added(self, frame: Frame, tensor: Tensor, box: Box, terms: Tensor) -> Tensor:
        """`tensor` plus every iteration's term, however many of them meet in one element."""
        indices = tuple(index.expand(shape_of(box)) for index in self._indices(frame, box))
        return tensor.index_put(indices, terms, accumulate=True)

    def is_injective(self, frame: Frame, tensor: Tensor, box: Box) -> bool:
        """Whether no two iterations in `box` touch one element."""
        moving = {loop for loop, positions in enumerate(box) if len(positions) > 1}
        if moving <= self.plain_loops:
            return True
        if not moving <= self.loops or volume(box, moving) > tensor.numel():
            return False
        touched = torch.zeros(tensor.shape, dtype=torch.bool, device=frame.device)
        touched[self._indices(frame, box)] = True
        return int(touched.sum()) == volume(box, moving)

    def _indices(self, frame: Frame, box: Box) -> tuple[Tensor, ...]:
        loops = [frame.coordinate(loop, len(box), positions) for loop, positions in enumerate(box)]
        indices = [evaluate_affine(frame, self.op, result, loops, len(box)) for result in self.map.results]
        check_indices(frame, self.op, self.value, dict(enumerate(indices)))
        return tuple(indices)

    def _view(self, tensor: Tensor, box: Box) -> Tensor:
        assert self.scales is not None
        offset, strides = int(tensor.storage_offset()), [0] * len(box)
        for dim, (result, scales) in enumerate(zip(self.map.results, self.scales, strict=True)):
            first = last = result.offset
            for loop, scale in scales.items():
                first, last = first + scale * box[loop][0], last + scale * box[loop][-1]
                strides[loop] += scale * tensor.stride(dim)
            if first < 0 or last >= tensor.shape[dim]:
                raise out_of_range(self.op, self.value, dim, first if first < 0 else last, tensor.shape[dim])
            offset += first * tensor.stride(dim)
        shape = [len(positions) if loop in self.loops else 1 for loop, positions in enumerate(box)]
        return tensor.as_strided(shape, strides, offset)
