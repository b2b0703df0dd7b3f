"""How each type, constant and op of the loop IR is written for LLVM. No fast-math flag is ever set."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from torchwick.kernels.ir.values import Type

_FLOAT_TYPES = {torch.bfloat16: "bfloat", torch.float16: "half", torch.float32: "float", torch.float64: "double"}

_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_ON_FLOATS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_ON_INTEGERS = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")}
_ON_INTEGERS |= {"floordiv": "udiv", "mod": "urem", "eq": "icmp eq", "ne": "icmp ne"}
_ON_SIGNED = _ON_INTEGERS | {"truncdiv": "sdiv", "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"}
_ON_UNSIGNED = _ON_INTEGERS | {"truncdiv": "udiv", "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
# By name and bytes.
DOT_INTRINSICS = {
    ("vdpbf16ps", 64): "llvm.x86.avx512bf16.dpbf16ps.512",
    ("vpdpbusd", 64): "llvm.x86.avx512.vpdpbusd.512",
    ("vpdpbusd", 32): "llvm.x86.avx512.vpdpbusd.256",
    ("vpmaddubsw", 32): "llvm.x86.avx2.pmadd.ub.sw",
    ("vpmaddwd", 32): "llvm.x86.avx2.pmadd.wd",
    ("bfdot", 16): "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
    ("smmla", 16): "llvm.aarch64.neon.smmla.v4i32.v16i8",
    ("sdot", 16): "llvm.aarch64.neon.sdot.v4i32.v16i8",
}


@functools.cache
def type_text(type: Type | None) -> str:
    if type is None:
        return "void"
    if type.is_pointer:
        return "ptr"
    element = _FLOAT_TYPES.get(type.dtype, "i1" if type.dtype == torch.bool else f"i{8 * type.dtype.itemsize}")
    return f"<{type.lanes} x {element}>" if type.lanes else element


def suffix(type: Type) -> str:
    """A type as an intrinsic's name has it."""
    element = f"f{8 * type.dtype.itemsize}" if type.dtype.is_floating_point else type_text(Type(type.dtype))
    return f"v{type.lanes}{element}" if type.lanes else element


def constant_text(number: Any, type: Type) -> str:
    if isinstance(number, int | float):
        text = _float_text(number, type.dtype) if type.dtype.is_floating_point else str(int(number))
        return f"splat ({type_text(Type(type.dtype))} {text})" if type.lanes else text
    element = Type(type.dtype)
    return f"<{', '.join(f'{type_text(element)} {constant_text(lane, element)}' for lane in number)}>"


def _float_text(number: float, dtype: torch.dtype) -> str:
    """Always as a double, which must hold a value of the narrower type."""
    if dtype == torch.float32:
        with numpy.errstate(over="ignore"):
            number = float(numpy.float32(number))
    return "0x" + struct.pack(">d", number).hex()


def lane_list(picks: Sequence[int]) -> str:
    return f"<{len(picks)} x i32> <{', '.join([f'i32 {pick}' for pick in picks])}>"


@functools.cache
def instruction_for(op: str, type: Type) -> str | None:
    """With the operands' type, as in "fadd <8 x float>". None for an op that is no single instruction."""
    table = _ON_FLOATS if type.dtype.is_floating_point else _ON_SIGNED if type.dtype.is_signed else _ON_UNSIGNED
    return f"{table[op]} {type_text(type)}" if op in table else None


def intrinsic_for(op: str, type: Type) -> str:
    if op in ("min", "max"):
        op = ("s" if type.dtype.is_signed else "u") + op
    return f"llvm.{'fabs' if op == 'abs' else op}.{suffix(type)}"


def conversion(source: torch.dtype, result: torch.dtype) -> str:
    if source.is_floating_point:
        return "fptosi" if not result.is_floating_point else "fpext" if result.itemsize > source.itemsize else "fptrunc"
    if result.is_floating_point:
        return "sitofp" if source.is_signed else "uitofp"
    if source == torch.bool or result.itemsize > source.itemsize:
        return "sext" if source.is_signed else "zext"
    return "trunc" if result.itemsize < source.itemsize else "bitcast"
