"""Number formats and libdevice on numpy arrays, as a GPU computes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
Elementwise = Callable[..., Array]


def widen(bits: Array, dtype: torch.dtype) -> Array:
    """The f32 values of bf16 or fp8 numbers, which numpy holds as unsigned integers."""
    return torch.from_numpy(bits.copy()).view(dtype).float().numpy()


def narrow(values: Array, dtype: torch.dtype) -> Array:
    """The bits of the nearest bf16 or fp8 numbers. As on a GPU, fp8 saturates."""
    single = values.astype(np.float32)
    if values.dtype.itemsize >= 4 and values.dtype != np.float32:
        # Rounding to odd first keeps two roundings from differing from one.
        truncated = toward_zero(single, single, values)
        single = (truncated.view(np.uint32) | (truncated != values)).view(np.float32)
    if dtype.itemsize == 1:
        single = np.clip(single, torch.finfo(dtype).min, torch.finfo(dtype).max)
    return torch.from_numpy(single).to(dtype).view(getattr(torch, f"uint{8 * dtype.itemsize}")).numpy()


def toward_zero(stored: Array, rounded: Array, exact: Array) -> Array:
    """Step back each of the floats `stored` whose value `rounded` lies beyond `exact`."""
    beyond = np.abs(rounded) > np.abs(exact)
    result: Array = (stored.view(f"u{stored.itemsize}") - beyond).view(stored.dtype)
    return result


def ordering_zeros(select: Elementwise, sign: int) -> Elementwise:
    """A maximum (sign 1) or minimum (sign -1) for which -0.0 is less than 0.0."""
    return lambda x, y: np.where((x == 0) & (y == 0), sign * (sign * x + sign * y), select(x, y))


def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    result: Array = (x.astype(np.longdouble) * y + z).astype(z.dtype)
    return result


def _in_double(function: Elementwise) -> Elementwise:
    return lambda *operands: function(*(x.astype(np.float64) for x in operands)).astype(operands[0].dtype)


def _from_torch(function: Callable[..., torch.Tensor]) -> Elementwise:
    return lambda *operands: function(*map(torch.from_numpy, operands)).numpy()


def _on_bits(function: Callable[[int, int], int]) -> Elementwise:
    """Lift a function of an unsigned value and its width."""
    lifted = np.vectorize(function, otypes=[np.int32])
    return lambda x: lifted(x.view(f"u{x.itemsize}").astype(object), 8 * x.itemsize)


def _round_half_away(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))


def _nearest_remainder(x: float, y: float) -> float:
    return math.nan if math.isinf(x) or y == 0 else math.remainder(x, y)


def _gamma(x: Array) -> Array:
    sign = np.where(x == 0, np.copysign(1, x), np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1))
    return np.where((x < 0) & (x == np.floor(x)), np.nan, sign * np.exp(_from_torch(torch.lgamma)(x)))


def _logb(x: Array) -> Array:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _ilogb(x: Array) -> Array:
    limits = np.iinfo(np.int32)
    exponent = np.fmin(np.fmax(_logb(x.astype(np.float64)), limits.min), limits.max)
    return np.asarray(exponent, np.int32)


_NUMPY_NAMES = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot"
_SPECIAL_NAMES = {
    "erf": "erf", "erfc": "erfc", "erfcx": "erfcx", "erfinv": "erfinv", "lgamma": "gammaln",
    "normcdf": "ndtr", "normcdfinv": "ndtri", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1",
    "j0": "bessel_j0", "j1": "bessel_j1", "y0": "bessel_y0", "y1": "bessel_y1",
}  # fmt: skip

_ROUNDED_FROM_DOUBLE: dict[str, Elementwise] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    **{name: _from_torch(getattr(torch.special, theirs)) for name, theirs in _SPECIAL_NAMES.items()},
    "erfcinv": lambda x: -_from_torch(torch.special.ndtri)(x / 2) / math.sqrt(2),
    "exp10": lambda x: np.power(10.0, x),
    "fdim": lambda x, y: np.where(x <= y, 0.0, x - y),
    "logb": _logb,
    "pow": np.power,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": np.vectorize(_nearest_remainder, otypes=[np.float64]),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "tgamma": _gamma,
}

LIBDEVICE: dict[str, Elementwise] = {
    **{name: _in_double(function) for name, function in _ROUNDED_FROM_DOUBLE.items()},
    **{
        f"fast_{name}f": _in_double(_ROUNDED_FROM_DOUBLE[name])
        for name in ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10", "pow")
    },
    "abs": np.abs,
    "add_rn": np.add,
    "ceil": np.ceil,
    "clz": _on_bits(lambda x, width: width - x.bit_length()),
    "copysign": np.copysign,
    "div_rn": np.divide,
    "fast_dividef": np.divide,
    "ffs": _on_bits(lambda x, width: (x & -x).bit_length()),
    "finitef": np.isfinite,
    "floor": np.floor,
    "fma": fused_multiply_add,
    "fma_rn": fused_multiply_add,
    "fmod": np.fmod,
    "ilogb": _ilogb,
    "isfinited": np.isfinite,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "ldexp": np.ldexp,
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "llround": lambda x: _round_half_away(x).astype(np.int64),
    "mul_rn": np.multiply,
    "nearbyint": np.rint,
    "nextafter": np.nextafter,
    "popc": _on_bits(lambda x, width: x.bit_count()),
    "rcp_rn": np.reciprocal,
    "rint": np.rint,
    "round": _round_half_away,
    "rsqrt_rn": _in_double(_ROUNDED_FROM_DOUBLE["rsqrt"]),
    "saturatef": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "sqrt_rn": np.sqrt,
    "sub_rn": np.subtract,
    "trunc": np.trunc,
}
"""By the names in `triton.language.extra.libdevice`. The dtype of the array returned is the result's type."""
