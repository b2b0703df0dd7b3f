"""Element-wise ops, each as a formula over scalars."""

from __future__ import annotations

import enum
import functools
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from torchwick.host import torch_private
from torchwick.ir.scalar import DTYPES, FLOATS, INTEGERS, Number, Scalar, apply, const, where, working_dtype
from torchwick.ir.sizes import known_equal
from torchwick.ir.symbolic import Symbolic, example_of
from torchwick.ir.types import TensorType
from torchwick.ops import strides, vmath
from torchwick.ops.movement import shaped_like
from torchwick.ops.table import (
    PRIMITIVES,
    At,
    Call,
    Definition,
    Kind,
    Operand,
    Primitive,
    aten,
    composite,
    miniature,
    primitive,
    require,
    require_accepted,
)

_NUMBER = TensorType.dense(torch.float64, ())
_NARROW_INTEGERS = frozenset(INTEGERS) - {torch.int64}
WIDE_DTYPES = DTYPES - {torch.bfloat16, torch.float16}  # for formulas whose steps eager rounds one by one


class Rounding(enum.Enum):
    """Which of its arguments eager rounds to 16 bits beside such a tensor. The others keep float32 precision."""

    OPERANDS = enum.auto()  # the tensors and the required numbers
    EVERYTHING = enum.auto()
    TENSORS = enum.auto()
    ALL_BUT_A_FACTOR = enum.auto()  # which is a second operand that is a number, or has one element

    def spares(self, position: int, operand: Any) -> bool:
        is_number = not isinstance(operand, Operand)
        if self is Rounding.ALL_BUT_A_FACTOR:
            return position == 1 and (is_number or known_equal(operand.type.numel, 1))
        return self is Rounding.TENSORS and is_number


def pointwise(
    *ops: Any,
    compares: bool = False,
    dtypes: Collection[torch.dtype] = DTYPES,
    rounding: Rounding = Rounding.OPERANDS,
    follows_last: bool = False,
    precondition: Callable[..., torch.Tensor | None] | None = None,
) -> Callable[[Definition], Definition]:
    """Registers a formula. Its tensors and its required numbers arrive as scalars of the promoted dtype.

    dtypes        the promoted dtypes that the formula is right for
    compares      promotion goes by the operands, not the result
    follows_last  the last tensor, not the first, has most say in the result's strides
    """

    def register(formula: Definition) -> Definition:
        required = sum(p.default is p.empty for p in inspect.signature(formula).parameters.values())

        def common_dtype(result: torch.dtype, args: tuple[Any, ...]) -> torch.dtype:
            return _promote(args[0], args[required - 1]) if compares else result

        def rule(call: Call, *args: Any, **kwargs: Any) -> TensorType:
            dtype = call.probe()
            common = common_dtype(dtype, args)
            require(common in dtypes)
            require(not any(isinstance(arg, complex) for arg in (*args, *kwargs.values())))
            if common in _NARROW_INTEGERS:
                _require_no_wrap(common, args[required:], args[1] if precondition else None)
            numbers = [_NUMBER for arg in args[:required] if not isinstance(arg, TensorType)]
            tensors = [converted(arg, common) for arg in args if isinstance(arg, TensorType)]
            return strides.elementwise(dtype, (tensors[::-1] if follows_last else tensors) + numbers)

        def element(at: At, *args: Any, **kwargs: Any) -> Scalar:
            common = common_dtype(at.type.dtype, tuple(arg.type if isinstance(arg, Operand) else arg for arg in args))
            working = working_dtype(common)

            def option(arg: Any) -> Any:
                is_rounded = rounding is Rounding.EVERYTHING and working != common
                return const(arg, common).to(working) if is_rounded else arg

            def operand(position: int, arg: Any) -> Any:
                precision = working if rounding.spares(position, arg) else common
                if isinstance(arg, Operand):
                    return arg[at.point].to(precision).to(working)
                return const(arg, precision).to(working) if position < required else option(arg)

            options = {name: option(arg) for name, arg in kwargs.items()}
            result: Scalar = formula(*map(operand, range(len(args)), args), **options)
            return result.to(at.type.dtype)

        PRIMITIVES.update(dict.fromkeys(ops, Primitive(Kind.POINTWISE, rule, element, precondition=precondition)))
        return formula

    return register


def _require_no_wrap(dtype: torch.dtype, bounds: tuple[Any, ...], divisor: Any) -> None:
    """Eager may saturate a bound that does not fit. A large divisor may wrap around to zero."""
    limits = torch.iinfo(dtype)
    require(all(limits.min <= bound <= limits.max for bound in bounds if isinstance(bound, int | Symbolic)))
    require(type(divisor) is not Symbolic or abs(divisor) < 2**limits.bits)


def converted(type: TensorType, dtype: torch.dtype) -> TensorType:
    """Eager converts an operand before it looks at the strides."""
    return type if type.dtype == dtype else strides.like(type, dtype)


def _promote(*operands: TensorType | Number) -> torch.dtype:
    with torch_private.dispatch_disabled():
        first, second = (miniature(part) if isinstance(part, TensorType) else example_of(part) for part in operands)
        dtype: torch.dtype = torch.result_type(first, second)
    return dtype


def _variants(*names: str) -> list[Any]:
    return [getattr(getattr(aten, name), overload) for name in names for overload in ("Tensor", "Scalar")]


def is_nan(x: Scalar) -> Scalar:
    return x.ne(x)


# Arithmetic


@pointwise(*_variants("add"), rounding=Rounding.EVERYTHING)
def add(a: Scalar, b: Scalar, alpha: Scalar | Number = 1) -> Scalar:
    if known_equal(alpha, 1):
        return a + b
    return vmath.fma(b, alpha, a) if a.dtype in FLOATS else a + b * alpha


@pointwise(*_variants("sub"), rounding=Rounding.EVERYTHING)
def sub(a: Scalar, b: Scalar, alpha: Scalar | Number = 1) -> Scalar:
    return a - b if known_equal(alpha, 1) else add(a, -b, alpha)


@composite(aten.rsub.Tensor)
def subtract_from(a: torch.Tensor, b: torch.Tensor, *, alpha: Number = 1) -> torch.Tensor:
    return torch.sub(b, a, alpha=alpha)


@pointwise(aten.rsub.Scalar, rounding=Rounding.EVERYTHING)
def rsub(a: Scalar, b: Scalar, alpha: Scalar | Number = 1) -> Scalar:
    return sub(b, a, alpha)


@pointwise(*_variants("mul"), rounding=Rounding.ALL_BUT_A_FACTOR)
def mul(a: Scalar, b: Scalar) -> Scalar:
    return a * b


def _divisor_is_nonzero(a: Any, b: Any, rounding_mode: str | None = "floor") -> torch.Tensor | None:
    """Integer division by a zero that is a Python number never gets here: the probe meets eager's error."""
    if rounding_mode is None or not isinstance(b, torch.Tensor) or torch.result_type(a, b).is_floating_point:
        return None
    return b.to(torch.result_type(a, b)) != 0


def _signs_differ(remainder: Scalar, divisor: Scalar) -> Scalar:
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


@pointwise(*_variants("fmod"), precondition=_divisor_is_nonzero)
def fmod(a: Scalar, b: Scalar) -> Scalar:
    return vmath.fmod(a, b) if a.dtype in FLOATS else a - a / b * b


@pointwise(*_variants("remainder"), precondition=_divisor_is_nonzero)
def remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


@pointwise(aten.floor_divide.default, rounding=Rounding.ALL_BUT_A_FACTOR, precondition=_divisor_is_nonzero)
def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    borrow = _signs_differ(rest, b).to(a.dtype)
    if a.dtype not in FLOATS:
        return a / b - borrow
    # Python's definition: floor(a / b) would be off by one when the quotient rounds up to a whole number.
    near = (a - rest) / b - borrow
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(near.eq(0), apply("copysign", 0, a / b), whole))


@pointwise(*_variants("div"), rounding=Rounding.ALL_BUT_A_FACTOR)
@pointwise(aten.div.Tensor_mode, aten.div.Scalar_mode, dtypes=WIDE_DTYPES, precondition=_divisor_is_nonzero)
def div(a: Scalar, b: Scalar, *, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return _rounded("trunc", a / b) if rounding_mode == "trunc" else a / b


@pointwise(aten.neg.default)
def neg(x: Scalar) -> Scalar:
    return -x


@pointwise(aten.abs.default)
def absolute(x: Scalar) -> Scalar:
    return abs(x)


@pointwise(aten.sign.default, aten.sgn.default)
def sign(x: Scalar) -> Scalar:
    if x.dtype in FLOATS:
        return where(x > 0, 1, where(x < 0, const(-1, x.dtype), 0))
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise(aten.reciprocal.default)
def reciprocal(x: Scalar) -> Scalar:
    return 1 / x


@pointwise(aten.rsqrt.default)
def rsqrt(x: Scalar) -> Scalar:
    return 1 / apply("sqrt", x)


@pointwise(aten.addcmul.default)
def addcmul(x: Scalar, a: Scalar, b: Scalar, *, value: Number = 1) -> Scalar:
    return x + a * value * b


@pointwise(aten.addcdiv.default)
def addcdiv(x: Scalar, a: Scalar, b: Scalar, *, value: Number = 1) -> Scalar:
    return x + a * value / b


@pointwise(*_variants("lerp"), dtypes=FLOATS, rounding=Rounding.TENSORS)
def lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    near_start = abs(weight) < 0.5
    return vmath.fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


@primitive(aten.pow.Tensor_Scalar, kind=Kind.POINTWISE)
class PowerByNumber:
    @staticmethod
    def rule(call: Call, x: TensorType, exponent: Number) -> TensorType:
        dtype = call.probe()
        require(dtype in FLOATS or (dtype != torch.bool and 0 <= exponent <= 8))
        return strides.elementwise(dtype, [converted(x, dtype)])

    @staticmethod
    def element(at: At, base: Operand, exponent: Number) -> Scalar:
        x = base[at.point].to(at.type.dtype).to(working_dtype(at.type.dtype))
        if abs(exponent) == 0.5:
            power = apply("sqrt", x)
        elif exponent in (-2, -1, 0, 1, 2, 3) or x.dtype not in FLOATS:
            power = functools.reduce(mul, [x] * abs(int(exponent))) if exponent else const(1, x.dtype)
        else:
            return vmath.power(x, const(exponent, at.type.dtype).to(x.dtype)).to(at.type.dtype)
        return (1 / power if exponent < 0 else power).to(at.type.dtype)


@composite(aten.pow.Scalar)
def power_of_number(base: Number, exponent: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(base, exponent)
    require(dtype in FLOATS)
    powers = torch.pow(torch.full((), base, dtype=dtype), exponent.to(dtype))
    return powers.clone(memory_format=torch.contiguous_format)


# Rounding, and functions that an instruction or `vmath` provides


def _rounded(mode: str, x: Scalar) -> Scalar:
    return apply(mode, x) if x.dtype in FLOATS else x


def _unary(name: str, formula: Callable[[Scalar], Scalar]) -> None:
    pointwise(getattr(aten, name).default)(lambda x: formula(x))


def _binary(ops: list[Any], formula: Callable[[Scalar, Scalar], Scalar], **options: Any) -> None:
    pointwise(*ops, **options)(lambda a, b: formula(a, b))


for _name, _mode in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    _unary(_name, functools.partial(_rounded, _mode))
for _name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"):
    _unary(_name, getattr(vmath, _name))
for _name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
    _unary(_name, getattr(vmath, _name))
_unary("sqrt", functools.partial(apply, "sqrt"))
_unary("frac", lambda x: x - apply("trunc", x))
_binary([aten.atan2.default], vmath.atan2)
_binary([aten.hypot.default], vmath.hypot)
_binary([aten.pow.Tensor_Tensor], vmath.power, dtypes=FLOATS)
_binary(_variants("copysign"), functools.partial(apply, "copysign"))

# Comparisons and logic. The logical ops return bool, so their operands arrive as bool.

_binary(_variants("eq"), Scalar.eq, compares=True)
_binary(_variants("ne"), Scalar.ne, compares=True)
_binary(_variants("lt"), Scalar.__lt__, compares=True)
_binary(_variants("le"), Scalar.__le__, compares=True)
_binary(_variants("gt"), Scalar.__gt__, compares=True)
_binary(_variants("ge"), Scalar.__ge__, compares=True)
for _name in ("and", "or", "xor"):
    _logical = getattr(aten, f"logical_{_name}").default
    _binary([_logical, *_variants(f"bitwise_{_name}")], functools.partial(apply, _name))
pointwise(aten.logical_not.default, aten.bitwise_not.default)(lambda x: ~x)
pointwise(aten.isnan.default, compares=True)(is_nan)
pointwise(aten.isinf.default, compares=True)(lambda x: abs(x).eq(math.inf) if x.dtype in FLOATS else x.ne(x))

# Selection

_binary([aten.maximum.default], functools.partial(apply, "max"))
_binary([aten.minimum.default], functools.partial(apply, "min"))


@pointwise(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(x: Scalar, low: Scalar | Number | None = None, high: Scalar | Number | None = None) -> Scalar:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


@pointwise(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(x: Scalar, high: Scalar | Number = 0) -> Scalar:
    return clamp(x, None, high)


@primitive(aten.where.self, kind=Kind.POINTWISE)
class Where:
    @staticmethod
    def rule(call: Call, condition: TensorType, *sides: TensorType) -> TensorType:
        require(condition.dtype == torch.bool and all(isinstance(side, TensorType) for side in sides))
        dtype = call.probe()
        return strides.elementwise(dtype, [condition, *(converted(side, dtype) for side in sides)])

    @staticmethod
    def element(at: At, condition: Operand, then: Operand, otherwise: Operand) -> Scalar:
        return where(condition[at.point], then[at.point].to(at.type.dtype), otherwise[at.point].to(at.type.dtype))


@composite(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor | Number) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        require(value.ndim == 0 and value.dtype == x.dtype)
    else:
        require_accepted(aten.masked_fill.Scalar, x, mask, value)
        value = torch.full((), value, dtype=x.dtype)
    require(mask.dtype == torch.bool)
    return torch.where(mask, value, x).clone(memory_format=torch.contiguous_format)


@composite(aten.nan_to_num.default)
def nan_to_num(
    x: torch.Tensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> torch.Tensor:
    require(x.dtype in FLOATS)
    limits = torch.finfo(x.dtype)
    result = torch.where(x != x, 0.0 if nan is None else nan, x)
    result = torch.where(x == math.inf, limits.max if high is None else high, result)
    return shaped_like(x, torch.where(x == -math.inf, limits.min if low is None else low, result))
