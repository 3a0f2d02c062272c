"""Integer expressions in one canonical form, for indexing maps, sizes and kernel indices alike.

An `Expr` is a polynomial over atoms, so two expressions that differ only by ring identities are equal.
Division rounds down, and its divisor is taken to be positive, as in MLIR's affine maps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

from tilewright.compiler import limits
from tilewright.compiler.diagnostics import CompileError

_serials = itertools.count()


class _Keyed:
    """Compared and ordered by a nested tuple. The hash comes from those of the parts, in constant time."""

    __slots__ = ("_hash", "key")
    _hash: int
    key: tuple[Any, ...]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self._hash == other._hash and self.key == other.key


class Atom(_Keyed):
    newest: Var | None = None  # the last unknown to be created, at any depth
    weight = 1  # the number of atoms at any depth, with repeats

    def __init__(self, key: tuple[Any, ...], hashed: object = None) -> None:
        self.key, self._hash = key, hash(hashed or key)
        self.expr = Expr({(self,): 1})
        self.leaves: tuple[Atom, ...] = (self,)


class Dim(Atom):
    """`d0`, `d1`, ... of an affine map."""

    def __init__(self, position: int) -> None:
        super().__init__((0, position))
        self.position = position

    def __str__(self) -> str:
        return f"d{self.position}"


class Symbol(Atom):
    """`s0`, `s1`, ... of an affine map."""

    def __init__(self, position: int) -> None:
        super().__init__((1, position))
        self.position = position

    def __str__(self) -> str:
        return f"s{self.position}"


class Var(Atom):
    """An unknown of an analysis, with inclusive bounds in terms of older unknowns."""

    def __init__(
        self, name: str, lower: Iterable[Operand] = (), upper: Iterable[Operand] = (), source: object = None
    ) -> None:
        self.serial = next(_serials)
        self.name, self.source, self.newest = name, source, self
        super().__init__((2, self.serial))
        self.facts: dict[object, Any] = {}  # what is known of expressions whose newest unknown this is
        self.lower, self.upper = tuple(map(as_expr, lower)), tuple(map(as_expr, upper))

    def __str__(self) -> str:
        return self.name


class Call(Atom):
    """`floordiv`, `mod`, `min` or `max` of expressions."""

    def __init__(self, function: str, arguments: Iterable[Expr]) -> None:
        self.function, self.arguments = function, tuple(arguments)
        key = (3, function, tuple(argument.key for argument in self.arguments))
        leaves = tuple(dict.fromkeys(leaf for argument in self.arguments for leaf in argument.leaves()))
        self.newest = _newest([leaves])
        super().__init__(key, (function, self.arguments))
        self.leaves = leaves
        self.weight = 1 + sum(argument.weight for argument in self.arguments)

    def __str__(self) -> str:
        if self.function in ("min", "max"):
            return f"{self.function}({', '.join(map(str, self.arguments))})"
        (left, right), function = self.arguments, self.function
        if function == "floordiv" and (left - right + 1).offset == 0 and right.offset != 1:
            left, function = left - right + 1, "ceildiv"
        return f"{_grouped(left)} {function} {_grouped(right)}"


Monomial = tuple[Atom, ...]


def _newest(groups: Iterable[Iterable[Atom]]) -> Var | None:
    found = None
    for atoms in groups:
        for atom in atoms:
            if (unknown := atom.newest) and (found is None or unknown.serial > found.serial):
                found = unknown
    return found


class Expr(_Keyed):
    __slots__ = ("constant", "newest", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        keyed = [(not m, tuple([atom.key for atom in m]), c, m) for m, c in terms.items() if c]
        keyed.sort()
        self.terms: dict[Monomial, int] = {entry[3]: entry[2] for entry in keyed}
        self.key = tuple([entry[1:3] for entry in keyed])
        self._hash = hash(tuple(self.terms.items()))
        self.constant: int | None = None if any(self.terms) else self.terms.get((), 0)
        self.newest: Var | None = _newest(self.terms)

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is no more than one."""
        if len(self.terms) != 1:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else None

    @property
    def dim(self) -> int | None:
        """The position of the `Dim` that this expression is, if it is one."""
        return atom.position if isinstance(atom := self.atom, Dim) else None

    @property
    def weight(self) -> int:
        return sum(atom.weight for monomial in self.terms for atom in monomial)

    def atoms(self) -> list[Atom]:
        return list({atom: None for monomial in self.terms for atom in monomial})

    def leaves(self) -> list[Atom]:
        """The dims, symbols and unknowns at any depth."""
        return list({leaf: None for monomial in self.terms for atom in monomial for leaf in atom.leaves})

    def dims(self) -> set[int]:
        return {leaf.position for leaf in self.leaves() if isinstance(leaf, Dim)}

    def map_atoms(self, image: Callable[[Atom], Operand]) -> Expr:
        """Replace each outermost atom."""
        return total(product([c, *map(image, monomial)]) for monomial, c in self.terms.items())

    def substitute(self, images: Mapping[Any, Operand]) -> Expr:
        """Replace atoms, at any depth, all at once."""

        def image(atom: Atom) -> Operand:
            if atom in images:
                return images[atom]
            if isinstance(atom, Call):
                return call(atom.function, [argument.substitute(images) for argument in atom.arguments])
            return atom.expr

        return as_expr(image(only)) if (only := self.atom) else self.map_atoms(image)

    def split_multiple(self, divisor: Expr) -> tuple[Expr, Expr]:
        """`(q, r)` with `self == q * divisor + r`, where `r` holds the terms that are not multiples."""
        if len(divisor.terms) != 1:
            return (ONE, ZERO) if self == divisor else (ZERO, self)
        ((factors, scale),) = divisor.terms.items()
        quotient, rest = {}, {}
        for monomial, coefficient in self.terms.items():
            if coefficient % scale == 0 and (left := _without(monomial, factors)) is not None:
                quotient[left] = coefficient // scale
            else:
                rest[monomial] = coefficient
        return Expr(quotient), Expr(rest)

    def __add__(self, other: Operand) -> Expr:
        return self._plus(other, 1)

    def __sub__(self, other: Operand) -> Expr:
        return self._plus(other, -1)

    def _plus(self, other: Operand, sign: int) -> Expr:
        added = other.terms if isinstance(other, Expr) else {(): other} if other else {}
        if not added:
            return self
        if self.constant is not None and len(added) == 1 and () in added:
            return _constant(self.constant + sign * added[()])
        terms = dict(self.terms)
        for monomial, coefficient in added.items():
            terms[monomial] = terms.get(monomial, 0) + sign * coefficient
        return Expr(terms)

    def __rsub__(self, other: Operand) -> Expr:
        return -self + other

    def __neg__(self) -> Expr:
        return self * -1

    def __mul__(self, other: Operand) -> Expr:
        if isinstance(other, int):
            if self.constant is not None:
                return _constant(self.constant * other)
            return self if other == 1 else Expr({m: c * other for m, c in self.terms.items()})
        if (scale := other.constant) is not None:
            return self * scale
        if (scale := self.constant) is not None:
            return other * scale
        if len(self.terms) * len(other.terms) > limits.TERMS:
            raise CompileError(f"a size or an index has more than {limits.TERMS} terms, once multiplied out")
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
            terms[monomial] = terms.get(monomial, 0) + a * b
        return Expr(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Operand) -> Expr:
        divisor = as_expr(other)
        quotient, rest = self.split_multiple(divisor)
        if (scale := divisor.constant) is not None and scale > 0:
            if rest.constant is not None:
                return quotient + rest.offset // scale
            if (common := math.gcd(scale, *(rest - rest.offset).terms.values())) > 1:
                return quotient + Expr({m: c // common for m, c in rest.terms.items()}) // (scale // common)
        elif rest.constant != 0:  # whole, so that a numerator that is not negative stays so
            quotient, rest = ZERO, self
        if isinstance(inner := rest.atom, Call) and inner.function == "floordiv":
            return quotient + inner.arguments[0] // (inner.arguments[1] * divisor)
        return quotient if rest.constant == 0 else quotient + Call("floordiv", (rest, divisor)).expr

    def __mod__(self, other: Operand) -> Expr:
        divisor = as_expr(other)
        rest = self.split_multiple(divisor)[1]
        if (scale := divisor.constant) is not None and scale > 0 and rest.constant is not None:
            return as_expr(rest.offset % scale)
        inner = rest.atom
        if isinstance(inner, Call) and inner.function == "mod" and inner.arguments[1] % divisor == ZERO:
            return inner.arguments[0] % divisor
        return ZERO if rest.constant == 0 else Call("mod", (rest, divisor)).expr

    def ceildiv(self, divisor: Operand) -> Expr:
        return (self + divisor - 1) // divisor

    def __str__(self) -> str:
        """MLIR's spelling, if there is no `min`, `max` or `Var`."""
        text = ""
        for monomial, coefficient in self.terms.items():
            alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
            factors = [str(atom) if alone else _grouped(atom.expr) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
            text += sign + " * ".join(factors)
        return text or "0"

    __repr__ = __str__


Operand = Expr | int
ZERO, ONE = Expr({}), Expr({(): 1})


def _grouped(expr: Expr) -> str:
    atom = expr.atom
    infix = atom is None or (isinstance(atom, Call) and atom.function in ("floordiv", "mod"))
    return f"({expr})" if infix and expr.constant is None else str(expr)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def as_expr(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else _constant(int(value))


@lru_cache(1024)
def _constant(value: int) -> Expr:
    return Expr({(): value})


@cache
def dim(position: int) -> Expr:
    return Dim(position).expr


def total(operands: Iterable[Operand]) -> Expr:
    terms: dict[Monomial, int] = {}
    for operand in operands:
        for monomial, coefficient in operand.terms.items() if isinstance(operand, Expr) else [((), operand)]:
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return Expr(terms)


def product(operands: Iterable[Operand]) -> Expr:
    scale, result = 1, None
    for operand in operands:
        if isinstance(operand, int):
            scale *= operand
        else:
            result = operand if result is None else result * operand
    return as_expr(scale) if result is None else result * scale


def _extremum(function: str, operands: Iterable[Operand]) -> Expr:
    choose = min if function == "min" else max
    offsets: dict[Expr, int] = {}  # of arguments that differ by a constant, one is enough
    for operand in map(as_expr, operands):
        inner = operand.atom
        for part in inner.arguments if isinstance(inner, Call) and inner.function == function else [operand]:
            base = part - part.offset
            offsets[base] = choose(offsets.get(base, part.offset), part.offset)
    parts = sorted((base + offset for base, offset in offsets.items()), key=lambda part: part.key)
    return parts[0] if len(parts) == 1 else Call(function, parts).expr


def minimum(*operands: Operand) -> Expr:
    return _extremum("min", operands)


def maximum(*operands: Operand) -> Expr:
    return _extremum("max", operands)


def call(function: str, arguments: Sequence[Expr]) -> Expr:
    """The canonical form of `Call(function, arguments)`."""
    if function in ("min", "max"):
        return _extremum(function, arguments)
    left, right = arguments
    return left // right if function == "floordiv" else left % right


def linearize(indices: Sequence[Expr], sizes: Sequence[Operand]) -> Expr:
    """The row-major position of `indices`."""
    return total(index * product(sizes[i + 1 :]) for i, index in enumerate(indices))


def delinearize(position: Expr, sizes: Sequence[Operand]) -> list[Expr]:
    """The inverse of `linearize`. The first index is not wrapped."""
    indices = [position // product(sizes[i + 1 :]) for i in range(len(sizes))]
    return [index % size if i else index for i, (index, size) in enumerate(zip(indices, sizes, strict=True))]


@dataclass(frozen=True)
class AffineMap:
    num_dims: int
    results: tuple[Expr, ...]
    num_symbols: int = 0

    @staticmethod
    def of_dims(num_dims: int, positions: Iterable[int]) -> AffineMap:
        return AffineMap(num_dims, tuple(map(dim, positions)))

    @staticmethod
    def identity(rank: int) -> AffineMap:
        return AffineMap.of_dims(rank, range(rank))

    def __call__(self, *inputs: Operand) -> tuple[Expr, ...]:
        """The results at `inputs`: the dims, then the symbols."""
        images: dict[Atom, Operand] = {
            Dim(i) if i < self.num_dims else Symbol(i - self.num_dims): value
            for i, value in enumerate(inputs)
        }
        return tuple(result.substitute(images) for result in self.results)

    def compose(self, inner: AffineMap) -> AffineMap:
        """`x -> self(inner(x))`."""
        return AffineMap(inner.num_dims, self(*inner.results), inner.num_symbols)

    @cached_property
    def positions(self) -> tuple[int | None, ...]:
        """For each result, the dim that it is, or None."""
        return tuple(result.dim for result in self.results)

    def dims(self) -> set[int]:
        return {position for result in self.results for position in result.dims()}

    @property
    def is_projected_permutation(self) -> bool:
        positions = self.positions
        return None not in positions and len(set(positions)) == len(positions)

    @property
    def is_permutation(self) -> bool:
        return len(self.results) == self.num_dims and self.is_projected_permutation

    def inverse(self) -> AffineMap:
        """From results back to dims, for a map in which every dim is a result."""
        return AffineMap.of_dims(len(self.results), map(self.positions.index, range(self.num_dims)))

    def __str__(self) -> str:
        dims = ", ".join(f"d{i}" for i in range(self.num_dims))
        symbols = f"[{', '.join(f's{i}' for i in range(self.num_symbols))}]" if self.num_symbols else ""
        return f"({dims}){symbols} -> ({', '.join(map(str, self.results))})"
