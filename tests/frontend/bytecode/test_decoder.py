"""Decodes much of the standard library, and follows every path through the result.

It needs nothing but the standard library, so that bare interpreters can run it as a script.
"""

import collections
import dis
import functools
import importlib.util
import pathlib
import sys
import sysconfig
import types
import unittest
import warnings
from unittest import mock

ROOT = pathlib.Path(__file__).parents[3]


def load_decoder():
    """By path, as importing the package would import PyTorch."""
    spec = importlib.util.spec_from_file_location("bare_decoder", ROOT / "src/torchwick/frontend/bytecode/decoder.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


decoder = load_decoder()

UNTRANSLATED = {
    "async": """GET_AITER GET_ANEXT GET_AWAITABLE BEFORE_ASYNC_WITH END_ASYNC_FOR ASYNC_GEN_WRAP
        INTRINSIC_ASYNC_GEN_WRAP""",
    "except*": "CHECK_EG_MATCH PREP_RERAISE_STAR INTRINSIC_PREP_RERAISE_STAR",
    "type parameters": """INTRINSIC_TYPEVAR INTRINSIC_PARAMSPEC INTRINSIC_TYPEVARTUPLE INTRINSIC_SUBSCRIPT_GENERIC
        INTRINSIC_TYPEALIAS INTRINSIC_TYPEVAR_WITH_BOUND INTRINSIC_TYPEVAR_WITH_CONSTRAINTS
        INTRINSIC_SET_FUNCTION_TYPE_PARAMS INTRINSIC_SET_TYPEPARAM_DEFAULT""",
    "template strings": "BUILD_TEMPLATE BUILD_INTERPOLATION",
    "modules and prompts only": "IMPORT_STAR PRINT_EXPR INTRINSIC_IMPORT_STAR INTRINSIC_PRINT",
    "never in `co_code`": "CACHE RESERVED INTERPRETER_EXIT ENTER_EXECUTOR EXIT_INIT_CHECK TRACE_RECORD",
}
MAY_BE_UNKNOWN = {name for names in UNTRANSLATED.values() for name in names.split()}


def by_name(*groups):
    return {name: effect for names, effect in groups for name in names.split()}


# How many slots an instruction takes, and how many it gives back, when it does not jump.
EFFECTS = by_name(
    ("make_cell delete_local delete_cell delete_global delete_name jump", (0, 0)),
    ("load_local take_local load_cell load_global load_name load_namespace make_generator", (0, 1)),
    ("pop store_local store_cell store_global store_name delete_attribute end_handler finish rethrow", (1, 0)),
    ("jump_if_true jump_if_false jump_if_none jump_if_not_none", (1, 0)),
    ("get_attribute special unary to_bool logical_not apply make_function suspend forbid_stop_iteration", (1, 1)),
    ("load_entry_or_cell load_entry_or_global", (1, 1)),
    ("import_from next_or_pad next_or_pop begin_handler match_kind", (1, 2)),
    ("set_attribute delete_item", (2, 0)),
    ("import_module get_item binary in_place compare identical contains format_value set_function_part", (2, 1)),
    ("send send_or_pop match_exception", (2, 2)),
    ("match_keys", (2, 3)),
    ("set_item", (3, 0)),
    ("call_super match_class", (3, 1)),
    ("build_tuple build_list build_set build_slice build_string", lambda count: (count, 1)),
    ("build_dict", lambda count: (2 * count, 1)),
    ("build_keyed_dict", lambda count: (count + 1, 1)),
    ("collect", lambda how: (how[1], 0)),
    ("merge", (1, 0)),
    ("unpack", lambda count: (1, count)),
    ("unpack_starred", lambda counts: (1, sum(counts) + 1)),
    ("throw", lambda count: (count, 0)),
    ("exit_with_exception", (1, 2)),
)
DROPPED_BY_JUMPING = {"next_or_pop": 2, "send_or_pop": 1}
CANNOT_RAISE = ("pop", "constant", "finish")
ENDS_A_PATH = ("jump", "finish", "throw", "rethrow")
VALUE, NULL = "v", "0"  # a stack is a string of these


class Inconsistent(AssertionError):
    pass


def require(condition, problem):
    if not condition:
        raise Inconsistent(problem)


def stack_after(op, arg, stack):
    if op == "constant":
        return stack + (NULL if arg is decoder.NULL else VALUE)
    if op in ("copy", "swap"):
        require(arg <= len(stack), "it reaches below the stack")
        slots = list(stack)
        slots[-1], slots[-arg] = slots[-arg], slots[-1]
        return stack + stack[-arg] if op == "copy" else "".join(slots)
    if op in ("call", "call_with_names", "call_unpacked"):
        count = arg[0] if op == "call" else arg + 1 if op == "call_with_names" else 2
        require(count + 2 <= len(stack), "it reaches below the stack")
        callee, operands = stack[-count - 2 :][:2], stack[len(stack) - count :]
        require(VALUE in callee, "there is nothing to call")
        require(NULL not in (operands[:1] if op == "call_unpacked" else operands), "an argument is NULL")
        return stack[: -count - 2] + VALUE
    if op == "exit_with_exception":
        require(stack[-arg] == VALUE and stack[-arg + 1 :].lstrip(NULL) == VALUE * 3, "`__exit__` is not there")
    taken, given = EFFECTS[op](arg) if callable(EFFECTS[op]) else EFFECTS[op]
    require(taken <= len(stack), "it reaches below the stack")
    require(op == "pop" or NULL not in stack[len(stack) - taken :], "an operand is NULL")
    require(op != "finish" or len(stack) == 1, "it returns with more on the stack")
    return stack[: len(stack) - taken] + VALUE * given


def successors(program, position, stack):
    op, arg = program.instructions[position]
    if op == "unknown":
        return
    if op not in CANNOT_RAISE and (handler := program.handler_at(position)):
        require(handler.depth <= len(stack), "its handler expects a deeper stack")
        yield handler.target, stack[: handler.depth] + VALUE * (1 + handler.pushes_position)
    after = stack_after(op, arg, stack)
    if op.startswith(("jump", "next_", "send")):
        yield arg, after[: len(after) - DROPPED_BY_JUMPING.get(op, 0)]
    if op not in ENDS_A_PATH:
        yield position + 1, after


def follow_every_path(code):
    program = decoder.decode(code)
    stacks, pending = {0: ""}, [0]
    while pending:
        position = pending.pop()
        try:
            # Within one opcode's translation the stack may be deeper than CPython's ever is.
            if program.offsets[position] != program.offsets[position - 1]:
                require(len(stacks[position]) <= code.co_stacksize, "the stack is deeper than `co_stacksize`")
            for target, stack in successors(program, position, stacks[position]):
                require(target < len(program.instructions), "it runs off the end")
                if target not in stacks:
                    pending.append(target)
                require(len(stacks.setdefault(target, stack)) == len(stack), f"paths disagree on the depth at {target}")
        except Inconsistent as problem:
            place = f"{code.co_filename}:{decoder.line_at(code, program.offsets[position])}"
            raise Inconsistent(
                f"{place}: {program.instructions[position]} on {stacks[position]!r}: {problem}"
            ) from None


def nested_in(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_in(constant)


@functools.cache
def corpus():
    """Every function and class body in part of the standard library, and in the interpreter's own tests."""
    library = pathlib.Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("*.py"), *library.glob("asyncio/*.py"), *(ROOT / "tests/frontend").glob("*.py")]
    with warnings.catch_warnings(action="ignore"):
        modules = [compile(file.read_bytes(), str(file), "exec") for file in sorted(files)]
    return [code for module in modules for code in nested_in(module)]


def instructions_of(source):
    return decoder.decode(next(nested_in(compile(source, "<test>", "exec")))).instructions


class Corpus(unittest.TestCase):
    def test_it_is_broad(self):
        self.assertGreater(len(corpus()), 5000)

    def test_stacks_are_consistent(self):
        for code in corpus():
            follow_every_path(code)

    def test_only_the_stated_constructs_are_unknown(self):
        unknown = {arg for code in corpus() for op, arg in decoder.decode(code).instructions if op == "unknown"}
        self.assertEqual(unknown - MAY_BE_UNKNOWN, set())

    def test_operands_agree_with_dis(self):
        for code in corpus()[::5]:
            program, translations = decoder.decode(code), collections.defaultdict(list)
            for offset, instruction in zip(program.offsets, program.instructions):
                translations[offset].append(instruction)
            for theirs in dis.get_instructions(code):
                if (mine := translations[theirs.offset]) and mine[0][0] != "unknown":
                    self.check_operands(program, mine, theirs)

    def check_operands(self, program, mine, theirs):
        names = tuple(arg.rstrip("'") for _, arg in mine if type(arg) is str)
        if theirs.opcode in dis.hasjrel:
            (target,) = (arg for op, arg in mine if op.startswith(("jump", "next_", "send")))
            self.assertEqual(target, sum(offset < theirs.argval for offset in program.offsets), theirs)
        elif theirs.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree):
            self.assertEqual(names, theirs.argval if type(theirs.argval) is tuple else (theirs.argval,), theirs)


class Translations(unittest.TestCase):
    def test_this_version_is_supported(self):
        self.assertIn(sys.version_info[:2], decoder.SUPPORTED_VERSIONS)

    def test_every_opcode_is_accounted_for(self):
        real = {name for name, number in dis.opmap.items() if number < 256 and not name.startswith("INSTRUMENTED_")}
        self.assertEqual(real - set(decoder._TRANSLATIONS) - MAY_BE_UNKNOWN, set())

    def test_operators(self):
        symbols = "+ & // << @ * % | ** >> - / ^"
        names = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor"
        for symbol, name in zip(symbols.split(), names.split(), strict=True):
            self.assertIn(("binary", name), instructions_of(f"lambda a, b: a {symbol} b"))
            self.assertIn(("in_place", name), instructions_of(f"def f(a, b): a {symbol}= b"))
        self.assertIn(("get_item", None), instructions_of("lambda a, b: a[b]"))

    def test_comparisons(self):
        for symbol, name in {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}.items():
            as_value = instructions_of(f"lambda a, b: a {symbol} b")
            self.assertEqual(as_value[2:], [("compare", name), ("finish", None)])
            self.assertIn(("compare", name), instructions_of(f"lambda a, b: 1 if a {symbol} b else 2"))

    def test_common_constants(self):
        for source, value in {"None": None, "''": "", "True": True, "False": False, "-1": -1}.items():
            ((op, constant), _) = instructions_of(f"lambda: {source}")
            self.assertEqual((op, type(constant), constant), ("constant", type(value), value))
        for ours, theirs in zip(decoder._COMMON_CONSTANTS, getattr(dis, "_common_constants", ())):
            self.assertEqual(ours, theirs)

    def test_conversions_in_strings(self):
        for letter, function in {"s": str, "r": repr, "a": ascii}.items():
            self.assertIn(("apply", function), instructions_of(f"lambda a: f'{{a!{letter}:>9}}'"))

    def test_extended_arguments(self):
        body = "; ".join(f"v{number} = a.n{number}" for number in range(300))
        instructions = instructions_of(f"def f(a):\n for _ in a: {body}")
        self.assertIn(("get_attribute", "n299"), instructions)
        self.assertIn(("store_local", "v299"), instructions)

    def test_code_that_cpython_has_specialised(self):
        def total(items):
            result = 0
            for item in items:
                result += abs(item.real)
            return result

        cold = decoder.decode(total.__code__.replace())
        for _ in range(100):
            total(range(100))
        self.assertEqual(decoder.decode(total.__code__), cold)

    def test_unknown_version(self):
        with mock.patch.object(decoder, "VERSION", (3, 99)):
            self.assertEqual(instructions_of("lambda: 0"), [("unknown", "set of Python 3.99")])


if __name__ == "__main__":
    unittest.main()
