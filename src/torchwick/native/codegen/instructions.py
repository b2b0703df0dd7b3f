"""The LLVM instructions for each scalar op, at any vector width.

In registers a bool is an i1, and a 16-bit float is a float32 that has been rounded to its precision.
No fast-math flag is ever set: a multiply-add is fused only where an expression says `fma`.
"""

from __future__ import annotations

import struct

import numpy
import torch

from torchwick.ir.scalar import FLOATS, working_dtype
from torchwick.native.codegen.builder import Builder, lane_list, uniform, vector

_UNSIGNED = (torch.bool, torch.uint8)
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {"abs": "fabs"} | {op: op for op in ("fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")}
_BOOL_OPS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def register_type(dtype: torch.dtype) -> str:
    if dtype in FLOATS:
        return "double" if dtype == torch.float64 else "float"
    return "i1" if dtype == torch.bool else f"i{8 * dtype.itemsize}"


def memory_type(dtype: torch.dtype) -> str:
    return register_type(dtype) if dtype in FLOATS and dtype.itemsize > 2 else f"i{8 * dtype.itemsize}"


def mangle(element: str, lanes: int) -> str:
    """A type as it is spelled in an intrinsic's name."""
    return (f"v{lanes}" if lanes else "") + {"float": "f32", "double": "f64"}.get(element, element)


def literal(text: str, dtype: torch.dtype, lanes: int) -> str:
    if dtype in FLOATS:
        with numpy.errstate(over="ignore"):
            number = float(text) if dtype == torch.float64 else float(numpy.float32(text))
        text = "0x" + struct.pack(">d", number).hex()
    return uniform(register_type(dtype), text, lanes)


class Instructions:
    """Emits ops on values that all have the same number of lanes."""

    def __init__(self, builder: Builder, lanes: int) -> None:
        self._builder, self._lanes = builder, lanes

    def type(self, dtype: torch.dtype) -> str:
        return vector(register_type(dtype), self._lanes)

    def select(self, condition: str, dtype: torch.dtype, then: str, otherwise: str) -> str:
        type = self.type(dtype)
        return self._builder.emit(f"select {self.type(torch.bool)} {condition}, {type} {then}, {type} {otherwise}")

    def apply(self, op: str, dtype: torch.dtype, *operands: str) -> str:
        """`dtype` is that of the operands."""
        return (self._on_floats if dtype in FLOATS else self._on_integers)(op, dtype, *operands)

    def _plain(self, instruction: str, dtype: torch.dtype, *operands: str) -> str:
        return self._builder.emit(f"{instruction} {self.type(dtype)} {', '.join(operands)}")

    def _intrinsic(self, name: str, dtype: torch.dtype, *operands: str) -> str:
        type, suffix = self.type(dtype), mangle(register_type(dtype), self._lanes)
        return self._builder.call(type, f"llvm.{name}.{suffix}", *((type, operand) for operand in operands))

    def _number(self, number: int, dtype: torch.dtype) -> str:
        return literal(str(number), dtype, self._lanes)

    def _on_floats(self, op: str, dtype: torch.dtype, *operands: str) -> str:
        if op in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[op], dtype, *operands)
        if op in _FLOAT_TESTS:
            return self._plain(f"fcmp {_FLOAT_TESTS[op]}", dtype, *operands)
        if op in ("min", "max"):  # NaN wins from either side, and a tie goes to the first
            first, second = operands
            picks_second = self._plain("fcmp olt" if op == "max" else "fcmp ogt", dtype, first, second)
            better = self.select(picks_second, dtype, second, first)
            return self.select(self._plain("fcmp uno", dtype, second, second), dtype, second, better)
        return self._plain("fneg" if op == "neg" else _FLOAT_OPS[op], dtype, *operands)

    def _on_integers(self, op: str, dtype: torch.dtype, *operands: str) -> str:
        sign = "u" if dtype in _UNSIGNED else "s"
        op = _BOOL_OPS.get(op, op) if dtype == torch.bool else op
        if op in ("lt", "le", "eq", "ne"):
            return self._plain(f"icmp {sign if op[0] == 'l' else ''}{op}", dtype, *operands)
        if op in ("min", "max"):
            return self._intrinsic(sign + op, dtype, *operands)
        if op == "neg":
            return self._plain("sub", dtype, self._number(0, dtype), *operands)
        if op == "abs":
            return (
                self.apply("max", dtype, *operands, self.apply("neg", dtype, *operands)) if sign == "s" else operands[0]
            )
        if op == "div":
            return self._divide(dtype, *operands)
        return self._plain("ashr" if op == "shr" else op, dtype, *operands)

    def _divide(self, dtype: torch.dtype, dividend: str, divisor: str) -> str:
        """Truncates, and never traps: not on zero, which a check reports, nor on the most negative number over -1."""
        one = self._number(1, dtype)
        divisor = self.select(self.apply("eq", dtype, divisor, self._number(0, dtype)), dtype, one, divisor)
        if dtype in _UNSIGNED:
            return self._plain("udiv", dtype, dividend, divisor)
        negates = self.apply("eq", dtype, divisor, self._number(-1, dtype))
        quotient = self._plain("sdiv", dtype, dividend, self.select(negates, dtype, one, divisor))
        return self.select(negates, dtype, self.apply("neg", dtype, dividend), quotient)

    def fold_lanes(self, op: str, dtype: torch.dtype, value: str) -> str:
        """Combines a vector's lanes into a scalar."""
        builder, element, lanes = self._builder, register_type(dtype), self._lanes
        while lanes > 1:
            type, lanes = vector(element, lanes), lanes // 2
            halves = [lane_list(range(start, start + lanes)) for start in (0, lanes)]
            parts = [builder.emit(f"shufflevector {type} {value}, {type} poison, {half}") for half in halves]
            value = Instructions(builder, lanes).apply(op, dtype, *parts)
        return builder.emit(f"extractelement {vector(element, 1)} {value}, i32 0")

    def _change(self, instruction: str, value: str, source: str, result: str) -> str:
        return self._builder.emit(
            f"{instruction} {vector(source, self._lanes)} {value} to {vector(result, self._lanes)}"
        )

    def bitcast(self, value: str, source: torch.dtype, result: torch.dtype) -> str:
        return self._change("bitcast", value, register_type(source), register_type(result))

    def cast(self, value: str, source: torch.dtype, result: torch.dtype) -> str:
        if source == result:
            return value
        if working_dtype(result) != result:
            return self.loaded(self.storable(self.cast(value, source, torch.float32), result), result)
        have, want = register_type(source), register_type(result)
        if result == torch.bool:
            return self.apply("ne", source, value, self._number(0, source))
        if have == want:
            return value
        if source in FLOATS and result in FLOATS:
            return self._change("fpext" if want == "double" else "fptrunc", value, have, want)
        if result in FLOATS:
            return self._change("uitofp" if source in _UNSIGNED else "sitofp", value, have, want)
        if source in FLOATS:  # through a wider integer, as eager does, so that narrow ones wrap
            wide = torch.int64 if result in (torch.int64, torch.uint8) else torch.int32
            whole = self._plain("freeze", wide, self._change("fptosi", value, have, register_type(wide)))
            return self.cast(whole, wide, result)
        if source != torch.bool and result.itemsize < source.itemsize:
            return self._change("trunc", value, have, want)
        return self._change("zext" if source in _UNSIGNED else "sext", value, have, want)

    def loaded(self, value: str, dtype: torch.dtype) -> str:
        """From the form in memory to the form in registers."""
        if dtype == torch.bool:
            return self.cast(value, torch.uint8, dtype)
        if dtype == torch.float16:
            return self._change("fpext", self._change("bitcast", value, "i16", "half"), "half", "float")
        if dtype == torch.bfloat16:
            bits = self.apply(
                "shl", torch.int32, self._change("zext", value, "i16", "i32"), self._number(16, torch.int32)
            )
            return self.bitcast(bits, torch.int32, torch.float32)
        return value

    def storable(self, value: str, dtype: torch.dtype) -> str:
        if dtype == torch.bool:
            return self.cast(value, dtype, torch.uint8)
        if dtype == torch.float16:
            return self._change("bitcast", self._change("fptrunc", value, "float", "half"), "half", "i16")
        return self._to_bfloat16(value) if dtype == torch.bfloat16 else value

    def _to_bfloat16(self, value: str) -> str:
        """Rounds to nearest, ties to even."""

        def step(op: str, operand: str, number: int) -> str:
            return self.apply(op, torch.int32, operand, self._number(number, torch.int32))

        bits = self.bitcast(value, torch.float32, torch.int32)
        bias = step("add", step("and", step("shr", bits, 16), 1), 0x7FFF)
        rounded = step("shr", self.apply("add", torch.int32, bits, bias), 16)
        is_nan = self.apply("ne", torch.float32, value, value)
        kept = self.select(is_nan, torch.int32, self._number(0x7FC0, torch.int32), rounded)
        return self.cast(kept, torch.int32, torch.int16)

    def library_call(self, function: str, dtype: torch.dtype, *operands: str) -> str:
        """A function of the C library, one lane at a time."""
        builder, element = self._builder, register_type(dtype)
        name = function + ("f" if element == "float" else "")
        if not self._lanes:
            return builder.call(element, name, *((element, operand) for operand in operands))
        arrays = [builder.stack(self._lanes * dtype.itemsize) for _ in operands]
        for operand, array in zip(operands, arrays):
            builder.do(f"store {self.type(dtype)} {operand}, ptr {array}, align 1")
        with builder.loop(0, self._lanes) as lane:
            cells = [builder.offset(element, array, lane.counter) for array in arrays]
            arguments = [(element, builder.emit(f"load {element}, ptr {cell}")) for cell in cells]
            builder.do(f"store {element} {builder.call(element, name, *arguments)}, ptr {cells[0]}")
        return builder.emit(f"load {self.type(dtype)}, ptr {arrays[0]}, align 1")
