"""Translates CPython's bytecode into the interpreter's own instructions. Python versions differ only here.

A call always has two slots under its arguments: the callable and `NULL`, in either order.
From 3.15 CPython keeps an index above the iterator of a loop. Here a `NULL` below the iterator fills that slot.
Whatever has no translation becomes the instruction `unknown`, which matters only if the program reaches it.

This module imports nothing from torchwick, so that it can be tested on interpreters that lack PyTorch.
"""

from __future__ import annotations

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]
SUPPORTED_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14), (3, 15))

NULL: Any = type("Null", (), {"__repr__": lambda self: "NULL"})()

Instruction = tuple[str, Any]


class ExceptionHandler(NamedTuple):
    """Where an exception goes, and how deep the stack is there."""

    target: int
    depth: int
    pushes_position: bool


@dataclass(frozen=True)
class Bytecode:
    instructions: list[Instruction]
    offsets: list[int]  # of the bytecode that each instruction came from
    handlers: list[tuple[range, ExceptionHandler]]  # by bytecode offset

    def only_raises_from(self, position: int) -> bool:
        """Whether the code here runs straight into a `raise` that no `except` of the function can catch."""
        for place in range(position, len(self.instructions)):
            op = self.instructions[place][0]
            if op == "throw" or op.startswith(("jump", "next_", "finish", "suspend", "rethrow")):
                return op == "throw" and (
                    self.handler_at(place) is None or ("match_exception", None) not in self.instructions
                )
        return False

    def handler_at(self, position: int) -> ExceptionHandler | None:
        return next((handler for covered, handler in self.handlers if self.offsets[position] in covered), None)


class _Target(int):
    """A bytecode offset that is still to be turned into a position."""


@dataclass
class _Raw:
    """One bytecode instruction."""

    code: CodeType
    name: str
    arg: int
    following: int  # the next instruction's offset, from which jumps count
    keywords: tuple[str, ...]  # as set by the KW_NAMES before it

    @property
    def next_name(self) -> str:
        names = (dis.opname[opcode] for opcode in self.code.co_code[self.following : self.following + 8 : 2])
        return next((name for name in names if name != "EXTENDED_ARG"), "")

    @property
    def target(self) -> _Target:
        return _Target(self.following + 2 * self.arg * (-1 if "BACKWARD" in self.name else 1))

    @property
    def constant(self) -> Any:
        return self.code.co_consts[self.arg]

    def global_name(self, flag_bits: int = 0) -> str:
        return self.code.co_names[self.arg >> flag_bits]

    def local(self, number: int | None = None) -> str:
        """A variable of an inlined comprehension, or `__class__`, may share a free variable's name. It gets a mark."""
        code = self.code
        number = self.arg if number is None else number
        name: str = code._varname_from_oparg(number)  # type: ignore[attr-defined]
        is_namesake = name in code.co_freevars and number < len({*code.co_varnames, *code.co_cellvars})
        return f"{name}'" if is_namesake else name


@functools.lru_cache(maxsize=4096)
def _decode(code: CodeType, identity: int) -> Bytecode:
    instructions: list[Instruction] = []
    offsets: list[int] = []
    positions: dict[int, int] = {}
    for offset, raw in _read(code):
        positions[offset] = len(instructions)
        translate = _TRANSLATIONS.get(raw.name)
        for op, arg in translate(raw) if translate else [("unknown", raw.name)]:
            instructions.append((op, arg))
            offsets.append(offset)
    instructions = [(op, positions[arg] if type(arg) is _Target else arg) for op, arg in instructions]
    entries: Any = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = [(range(e.start, e.end), ExceptionHandler(positions[e.target], e.depth, e.lasti)) for e in entries]
    return Bytecode(instructions, offsets, handlers)


def decode(code: CodeType) -> Bytecode:
    if VERSION not in SUPPORTED_VERSIONS:
        return Bytecode([("unknown", f"set of Python {VERSION[0]}.{VERSION[1]}")], [0], [])
    return _decode(code, id(code))  # equal code objects may still hold different nested ones


@functools.lru_cache(maxsize=256)
def line_at(code: CodeType, offset: int) -> int:
    return next((line for start, stop, line in code.co_lines() if start <= offset < stop and line), code.co_firstlineno)


def _read(code: CodeType) -> Iterator[tuple[int, _Raw]]:
    data = code.co_code
    offsets = [offset for offset in range(0, len(data), 2) if data[offset]]  # the zeros are inline caches
    arg = 0
    keywords = ()
    for offset, following in zip(offsets, [*offsets[1:], len(data)]):
        raw = _Raw(code, dis.opname[data[offset]], arg | data[offset + 1], following, keywords)
        yield offset, raw
        arg = raw.arg << 8 if raw.name == "EXTENDED_ARG" else 0
        keywords = raw.constant if raw.name == "KW_NAMES" else () if raw.name == "CALL" else keywords


Translation = Callable[[_Raw], list[Instruction]]
_PUSH_NULL: Instruction = ("constant", NULL)
_POP: Instruction = ("pop", None)
_INDEX_SLOT: list[Instruction] = [_PUSH_NULL, ("swap", 2)] if VERSION >= (3, 15) else []
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any, list, set, None, "", True, False, -1)
_OPERATORS = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()  # noqa: SIM905
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_CONVERSIONS = (None, str, repr, ascii)
_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__", 16: "__annotate__"}
_INTRINSICS: dict[str, Instruction] = {
    "INTRINSIC_STOPITERATION_ERROR": ("forbid_stop_iteration", None),
    "INTRINSIC_UNARY_POSITIVE": ("unary", "pos"),
    "INTRINSIC_LIST_TO_TUPLE": ("apply", tuple),
}


def _fixed(*instructions: Instruction) -> Translation:
    return lambda raw: list(instructions)


def _counted(op: str) -> Translation:
    return lambda raw: [(op, raw.arg)]


def _named(op: str) -> Translation:
    return lambda raw: [(op, raw.global_name())]


def _local(op: str) -> Translation:
    return lambda raw: [(op, raw.local())]


def _two_locals(first: str, second: str) -> Translation:
    return lambda raw: [(first, raw.local(raw.arg >> 4)), (second, raw.local(raw.arg & 15))]


def _jump(op: str) -> Translation:
    return lambda raw: [(op, raw.target)]


def _null_if(flag: int) -> list[Instruction]:
    return [_PUSH_NULL] if flag & 1 else []


def _binary(raw: _Raw) -> list[Instruction]:
    in_place, operator = divmod(raw.arg, len(_OPERATORS))
    return [("get_item", None) if in_place > 1 else ("in_place" if in_place else "binary", _OPERATORS[operator])]


def _compare(raw: _Raw) -> list[Instruction]:
    shift = {(3, 11): 0, (3, 12): 4}.get(VERSION, 5)
    forced_to_bool = shift == 5 and raw.arg & 16
    return [("compare", _COMPARISONS[raw.arg >> shift]), *([("to_bool", None)] if forced_to_bool else [])]


def _load_global(raw: _Raw) -> list[Instruction]:
    load = [("load_global", raw.global_name(1))]
    return [*_null_if(raw.arg), *load] if VERSION < (3, 13) else [*load, *_null_if(raw.arg)]


def _load_attribute(raw: _Raw) -> list[Instruction]:
    if VERSION == (3, 11):
        return [("get_attribute", raw.global_name())]
    return [("get_attribute", raw.global_name(1)), *_null_if(raw.arg)]


def _import(raw: _Raw) -> list[Instruction]:
    if VERSION < (3, 15):
        return [("import_module", raw.global_name())]
    return [("unknown", "IMPORT_NAME (lazy)") if raw.arg & 1 else ("import_module", raw.global_name(2))]


def _format_value(raw: _Raw) -> list[Instruction]:
    spec: list[Instruction] = [] if raw.arg & 4 else [("constant", "")]
    conversion: list[Instruction] = [("swap", 2), ("apply", _CONVERSIONS[raw.arg & 3]), ("swap", 2)]
    return [*spec, *(conversion if raw.arg & 3 else []), ("format_value", None)]


def _make_function(raw: _Raw) -> list[Instruction]:
    parts = [name for flag, name in reversed(_FUNCTION_PARTS.items()) if raw.arg & flag and VERSION < (3, 13)]
    return [("make_function", None), *(("set_function_part", name) for name in parts)]


def _intrinsic(raw: _Raw) -> list[Instruction]:
    name = getattr(dis, f"_intrinsic_{raw.name[-1]}_descs")[raw.arg]
    return [_INTRINSICS.get(name, ("unknown", name))]


_TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(["NOP", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "COPY_FREE_VARS", "NOT_TAKEN"], _fixed()),
    # The stack and variables
    "POP_TOP": _fixed(_POP),
    "PUSH_NULL": lambda raw: _INDEX_SLOT if _INDEX_SLOT and raw.next_name == "FOR_ITER" else [_PUSH_NULL],
    "COPY": _counted("copy"),
    "SWAP": _counted("swap"),
    "LOAD_CONST": lambda raw: [("constant", raw.constant)],
    "LOAD_SMALL_INT": _counted("constant"),
    "LOAD_ASSERTION_ERROR": _fixed(("constant", AssertionError)),
    "LOAD_COMMON_CONSTANT": lambda raw: [("constant", _COMMON_CONSTANTS[raw.arg])],
    **dict.fromkeys(["LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"], _local("load_local")),
    "LOAD_FAST_AND_CLEAR": _local("take_local"),
    "STORE_FAST": _local("store_local"),
    "DELETE_FAST": _local("delete_local"),
    "LOAD_FAST_LOAD_FAST": _two_locals("load_local", "load_local"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _two_locals("load_local", "load_local"),
    "STORE_FAST_LOAD_FAST": _two_locals("store_local", "load_local"),
    "STORE_FAST_STORE_FAST": _two_locals("store_local", "store_local"),
    "MAKE_CELL": _local("make_cell"),
    "LOAD_DEREF": _local("load_cell"),
    "STORE_DEREF": _local("store_cell"),
    "DELETE_DEREF": _local("delete_cell"),
    "LOAD_GLOBAL": _load_global,
    "STORE_GLOBAL": _named("store_global"),
    "DELETE_GLOBAL": _named("delete_global"),
    "IMPORT_NAME": _import,
    "IMPORT_FROM": _named("import_from"),
    # Class bodies
    "LOAD_BUILD_CLASS": _fixed(("constant", builtins.__build_class__)),
    "LOAD_NAME": _named("load_name"),
    "STORE_NAME": _named("store_name"),
    "DELETE_NAME": _named("delete_name"),
    "LOAD_LOCALS": _fixed(("load_namespace", None)),
    "LOAD_CLASSDEREF": lambda raw: [("load_namespace", None), ("load_entry_or_cell", raw.local())],
    "LOAD_FROM_DICT_OR_DEREF": _local("load_entry_or_cell"),
    "LOAD_FROM_DICT_OR_GLOBALS": _named("load_entry_or_global"),
    "SETUP_ANNOTATIONS": _fixed(("build_dict", 0), ("store_name", "__annotations__")),
    # Attributes, items and operators
    "LOAD_ATTR": _load_attribute,
    "LOAD_METHOD": lambda raw: [("get_attribute", raw.global_name()), _PUSH_NULL],
    "LOAD_SUPER_ATTR": lambda raw: [
        ("call_super", bool(raw.arg & 2)),
        ("get_attribute", raw.global_name(2)),
        *_null_if(raw.arg),
    ],
    "STORE_ATTR": _named("set_attribute"),
    "DELETE_ATTR": _named("delete_attribute"),
    "BINARY_SUBSCR": _fixed(("get_item", None)),
    "STORE_SUBSCR": _fixed(("set_item", None)),
    "DELETE_SUBSCR": _fixed(("delete_item", None)),
    "BINARY_SLICE": _fixed(("build_slice", 2), ("get_item", None)),
    "STORE_SLICE": _fixed(("build_slice", 2), ("set_item", None)),
    "UNARY_POSITIVE": _fixed(("unary", "pos")),
    "UNARY_NEGATIVE": _fixed(("unary", "neg")),
    "UNARY_INVERT": _fixed(("unary", "invert")),
    "UNARY_NOT": _fixed(("logical_not", None)),
    "TO_BOOL": _fixed(("to_bool", None)),
    "BINARY_OP": _binary,
    "COMPARE_OP": _compare,
    "IS_OP": _counted("identical"),
    "CONTAINS_OP": _counted("contains"),
    # Patterns
    "GET_LEN": _fixed(("copy", 1), ("apply", len)),
    "MATCH_SEQUENCE": _fixed(("match_kind", "sequence")),
    "MATCH_MAPPING": _fixed(("match_kind", "mapping")),
    "MATCH_KEYS": _fixed(("match_keys", None)),
    "MATCH_CLASS": _counted("match_class"),
    # Building and unpacking
    "BUILD_TUPLE": _counted("build_tuple"),
    "BUILD_LIST": _counted("build_list"),
    "BUILD_SET": _counted("build_set"),
    "BUILD_MAP": _counted("build_dict"),
    "BUILD_CONST_KEY_MAP": _counted("build_keyed_dict"),
    "BUILD_SLICE": _counted("build_slice"),
    "BUILD_STRING": _counted("build_string"),
    "LIST_TO_TUPLE": _fixed(("apply", tuple)),
    "LIST_APPEND": lambda raw: [("collect", (list.append, 1, raw.arg))],
    "LIST_EXTEND": lambda raw: [("collect", (list.extend, 1, raw.arg))],
    "SET_ADD": lambda raw: [("collect", (set.add, 1, raw.arg))],
    "SET_UPDATE": lambda raw: [("collect", (set.update, 1, raw.arg))],
    "MAP_ADD": lambda raw: [("collect", (dict.__setitem__, 2, raw.arg))],
    "DICT_UPDATE": lambda raw: [("merge", (raw.arg, False))],
    "DICT_MERGE": lambda raw: [("merge", (raw.arg, True))],
    "UNPACK_SEQUENCE": _counted("unpack"),
    "UNPACK_EX": lambda raw: [("unpack_starred", (raw.arg & 255, raw.arg >> 8))],
    "FORMAT_VALUE": _format_value,
    "FORMAT_SIMPLE": _fixed(("constant", ""), ("format_value", None)),
    "FORMAT_WITH_SPEC": _fixed(("format_value", None)),
    "CONVERT_VALUE": lambda raw: [("apply", _CONVERSIONS[raw.arg])],
    # Jumps and loops
    **dict.fromkeys(["JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"], _jump("jump")),
    **{
        f"POP_JUMP{direction}_IF_{test.upper()}": _jump(f"jump_if_{test}")
        for direction in ("", "_FORWARD", "_BACKWARD")
        for test in ("true", "false", "none", "not_none")
    },
    "JUMP_IF_TRUE_OR_POP": lambda raw: [("copy", 1), ("jump_if_true", raw.target), _POP],
    "JUMP_IF_FALSE_OR_POP": lambda raw: [("copy", 1), ("jump_if_false", raw.target), _POP],
    **dict.fromkeys(["GET_ITER", "GET_YIELD_FROM_ITER"], _fixed(("apply", iter), *_INDEX_SLOT)),
    # From 3.12 a finished loop lands on instructions that pop the iterator and one more slot.
    "FOR_ITER": _jump("next_or_pop" if VERSION == (3, 11) else "next_or_pad"),
    "END_FOR": _fixed(_POP, _POP) if VERSION == (3, 12) else _fixed(_POP),
    "POP_ITER": _fixed(_POP, _POP) if _INDEX_SLOT else _fixed(_POP),
    # Calls and generators
    "CALL": lambda raw: [("call", (raw.arg, raw.keywords))],
    "CALL_KW": _counted("call_with_names"),
    "CALL_FUNCTION_EX": lambda raw: [*_null_if(VERSION < (3, 14) and not raw.arg & 1), ("call_unpacked", None)],
    **dict.fromkeys(["CALL_INTRINSIC_1", "CALL_INTRINSIC_2"], _intrinsic),
    "MAKE_FUNCTION": _make_function,
    "SET_FUNCTION_ATTRIBUTE": lambda raw: [("set_function_part", _FUNCTION_PARTS[raw.arg])],
    "RETURN_VALUE": _fixed(("finish", None)),
    "RETURN_CONST": lambda raw: [("constant", raw.constant), ("finish", None)],
    "RETURN_GENERATOR": _fixed(("make_generator", None)),
    "YIELD_VALUE": _fixed(("suspend", None)),
    "SEND": _jump("send_or_pop" if VERSION == (3, 11) else "send"),
    "END_SEND": _fixed(("swap", 3), _POP, _POP) if _INDEX_SLOT else _fixed(("swap", 2), _POP),
    # Exceptions and `with`
    "RAISE_VARARGS": _counted("throw"),
    **dict.fromkeys(["RERAISE", "CLEANUP_THROW"], _fixed(("rethrow", None))),
    "PUSH_EXC_INFO": _fixed(("begin_handler", None)),
    "POP_EXCEPT": _fixed(("end_handler", None)),
    "CHECK_EXC_MATCH": _fixed(("match_exception", None)),
    "BEFORE_WITH": _fixed(
        ("copy", 1), ("special", "__exit__"), ("swap", 2), ("special", "__enter__"), _PUSH_NULL, ("call", (0, ()))
    ),
    "LOAD_SPECIAL": lambda raw: [
        ("special", ("__enter__", "__exit__", "__aenter__", "__aexit__")[raw.arg]),
        _PUSH_NULL,
    ],
    "WITH_EXCEPT_START": _fixed(("exit_with_exception", 5 if VERSION >= (3, 14) else 4)),
}
