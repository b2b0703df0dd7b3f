"""Writes random programs over a few tensors, numbers, containers and a state object."""

import random
import textwrap

PRELUDE = """
import contextlib, functools, itertools, logging, warnings, torch, torchwick

TOTAL = 0
MISSES = []

class Printer(logging.Handler):
    def emit(self, record):
        print(record.getMessage(), record.funcName, record.lineno, record.exc_info and record.exc_info[0])

LOGGER = logging.Logger("fuzz")
LOGGER.addHandler(Printer())

@functools.lru_cache(2)
def recent(key):
    MISSES.append(key)
    return TOTAL + len(key)

@functools.cache
def drawn(key):
    return torch.randint(3, ()) + TOTAL

@contextlib.contextmanager
def noted(log, name):
    log.append(name)
    try:
        yield len(name)
    finally:
        log.append("/" + name)

class Box:
    def __init__(self, value):
        self.value = value

    @property
    def twice(self):
        return self.value * 2

def split(value, log):
    log.append("<")
    value = value + 1
    torchwick.graph_break()
    log.append(">")
    return value - 2

def steps(value, count, log):
    for _ in range(count):
        value = split(value, log)
        value = value if (sent := (yield value)) is None else sent
    return -value

@contextlib.contextmanager
def splitting(value, log):
    value = split(value, log)
    try:
        yield value
    except IndexError:
        log.append("caught")
    finally:
        split(value, log)

class Splitter:
    def __init__(self, value, log):
        self.log, self.left = log, 2
        self.value = split(value, log)

    def get(self, *ignored):
        return split(self.value, self.log)

    def put(self, value):
        self.value = split(value, self.log)

    held = property(get, put)
    __getattr__ = __neg__ = __enter__ = get

    def __add__(self, other):
        return self.get() + other

    __radd__ = __add__

    def __getitem__(self, position):
        return self.get() + self.value[position]

    def __bool__(self):
        return bool(self.get().sum() > 0)

    def __exit__(self, kind, error, traceback):
        self.held = self.value
        return kind is KeyError

    def __iter__(self):
        return self

    def __next__(self):
        self.held, self.left = self.value, self.left - 1
        if self.left < 0:
            raise StopIteration
        return self.value
"""
TENSORS, NUMBERS = ("x", "y", "z"), ("n", "m")


class Writer:
    """Tensors hold small whole numbers in float64, so that no rounding can tip a branch."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0
        # How often one is put inside a generator or a method. Such a program takes five times as long as the others.
        self.inner_breaks = 0.12 if self.random.randrange(8) == 0 else 0
        self.in_generator = False

    def pick(self, *options):
        """Fills each {t}, {n}, {c} and {i} of a random template with a tensor, number, condition or iterator."""
        return self.random.choice(options).format_map(self)

    def __getitem__(self, kind):
        makers = {"t": self.tensor, "n": self.number, "c": self.condition, "i": self.iterator}
        return makers.get(kind, lambda: self.leaf(kind))()

    def breaks_inside(self):
        return self.random.random() < self.inner_breaks

    def iterator(self):
        """It gives at least one tensor."""
        return self.pick(
            *("steps({t}, 2, log)", "Splitter({t}, log)", "(split(v, log) for v in ({t}, {T}))"),
            *("steps({t}, 1, log)", "map(torch.neg, {i})", "itertools.chain([{t}], {i})", "itertools.islice({i}, 1)"),
            *("(v + i for i, v in enumerate({i}))", "(a - b for a, b in zip({i}, {i}))", "itertools.accumulate({i})"),
        )

    def leaf(self, kind):
        return self.random.choice(
            {"T": TENSORS, "N": NUMBERS, "k": ("0", "1", "2", "3", "-1"), "K": ("'a'", "'b'")}[kind]
        )

    def tensor(self):
        if self.breaks_inside():
            return self.pick(
                *("sum({i})", "next({i})", "list({i})[-1]", "[*{i}][0]", "torch.stack(tuple({i})).sum(0)"),
                *("Splitter({t}, log).held", "Splitter({t}, log).absent", "(Splitter({t}, log) + {t})"),
                *("({n} + Splitter({t}, log))", "(-Splitter({t}, log))", "Splitter({t}, log)[{n}]"),
            )
        if self.random.random() < 0.55:
            return self.pick("{T}", "{T}", "{T}", "state.value", "items[-1]", "table.get({K}, {T})")
        return self.pick(
            *("({t} + {t})", "({t} - {n})", "({t} * {t} % 7)", "(-{t})", "{t}.abs()", "{t}.flip(0)", "{t}[:]"),
            *("{t}.clone()", "{t}.view(-1)", "torch.where({t} > {n}, {t}, {t})", "({t} - {t}.max())", "Box({t}).twice"),
            *("({t} if {c} else {t})", "(lambda v: v + {t})({t})", "sum(v + i for i, v in enumerate([{t}, {t}]))"),
            *("{t}.cumsum(0)", "{t}.sort().values", "({t} + {t}[{n}])", "torch.full_like({T}, {n})", "table[{K}]"),
            *("[v * 2 for v in items][0]", "({t} + torch.randint(3, ()))", "({t} + {t}[{t}.long() % 5].sum())"),
            *("({t} + drawn({K}))", "({t} - max({t}.sum(), {n}))", "({t} * min(2, {t}.max()) % 7)"),
        )

    def number(self):
        if self.random.random() < 0.6:
            return self.pick("{N}", "{k}", "{k}", "state.count", "TOTAL")
        return self.pick(
            *("({n} + {n})", "({n} * {n} % 5)", "(7 // {n})", "len({T})", "len(items)", "max({n}, {n})"),
            *("int({t}.sum())", "({n} if {c} else {n})", "len({T}[{T} > 0])", "{T}.shape[0] // 2"),
            *("recent({K})", "recent({K} * 2)"),
        )

    def condition(self):
        if self.breaks_inside():
            return self.pick("bool(Splitter({t}, log))", "(not Splitter({t}, log))", "any(v.sum() > 0 for v in {i})")
        if self.random.random() < 0.8:
            return self.pick(
                "{t}.sum() > {n}", "({t} > 0).any()", "{n} > {n}", "state.flag", "{K} in table", "{T} is {T}"
            )
        return self.pick("(not {c})", "({c} and {c})", "({c} or {c})")

    def simple(self, in_loop):
        if self.in_generator and self.random.random() < 0.4:
            return self.pick("yield {t}", "yield {t}", "yield from {i}", "torchwick.graph_break()")
        return self.pick(
            *["{T} = {t}"] * 6,
            *("{N} = {n}", "{N} += 1", "{T}, {T} = {t}, {t}", "{T} += {t}", "{T}.neg_()", "{T}[{n}] = {n}"),
            *("{T}[1:] = {t}[:-1].clone()", "{T}[::2].add_({n})", "state.value = {t}", "state.count = {n} % 4"),
            *("state.flag = not state.flag", "items.append({t})", "items[0] = {t}", "table[{K}] = {t}"),
            *(
                "table.pop({K}, None)",
                "TOTAL = {n} % 3",
                "log.append({n})",
                "print({n}, {t})",
                'print(f"{{{N}}} of {{{T}.sum()}}")',
            ),
            *("LOGGER.info('%s %s', {n}, {t})", "LOGGER.exception('failed')", "warnings.warn('careful')"),
            *("torchwick.graph_break()", "assert {c} or {c}", "if {c}: raise KeyError({n})", "if {c}: return {t}, {n}"),
            *(("if {c}: break", "if {c}: continue") if in_loop else ()),
        )

    def block(self, depth, in_loop=False, longest=3):
        lines = [self.statement(depth, in_loop) for _ in range(self.random.randint(1, longest))]
        return textwrap.indent("\n".join(lines), "    ")

    def statement(self, depth, in_loop):
        if not depth or self.random.random() < 0.6:
            return self.simple(in_loop)
        self.names += 1
        name, kind = f"v{self.names}", self.random.randrange(8)
        body, other = self.block(depth - 1, in_loop), self.block(depth - 1, in_loop)
        if self.inner_breaks and self.random.random() < 0.5:
            return self.around_inner_breaks(name, body, depth)
        if kind < 2:
            return f"if {self.condition()}:\n{body}" + (f"\nelse:\n{other}" if kind else "")
        if kind == 2:
            source = self.pick(
                "range({n} % 3)", "range(3)", "list(items[:2])", "zip('ab', items[:])", "(i for i in (1, 2))"
            )
            return f"for {name} in {source}:\n{self.block(depth - 1, True)}"
        if kind == 3:
            limit = self.pick("", " and {N} < 3", " and {c}")
            head = f"{name} = {self.tensor()}.max() % 4\nwhile {name} > 0{limit}:\n    {name} = {name} - 1"
            return f"{head}\n{self.block(depth - 1, True)}"
        if kind == 4:
            return f"try:\n{body}\nexcept {self.pick('KeyError', 'IndexError', 'Exception')}:\n{other}"
        if kind == 5:
            return f"try:\n{body}\nfinally:\n    log.append({name!r})"
        if kind == 6:
            manager = self.pick(
                "torch.no_grad()", f"noted(log, {name!r})", "contextlib.redirect_stdout(None)", "torch.inference_mode()"
            )
            return f"with {manager}:\n{body}"
        if depth < 2:
            return self.simple(in_loop)
        head = f"def {name}(x, y, n):\n    global TOTAL\n    nonlocal z, m"
        return f"{head}\n{self.block(1)}\n{name}({self.pick('{t}, {t}, {n}')})"

    def around_inner_breaks(self, name, body, depth):
        kind = self.random.randrange(4 if depth == 2 else 2)
        if kind == 0:
            return f"with {self.pick('splitting({t}, log) as {T}', 'Splitter({t}, log) as {T}')}:\n{body}"
        if kind == 1:
            return f"for {self.pick('{T} in {i}')}:\n{self.block(depth - 1, True)}"
        self.in_generator = True
        inner = self.block(1, longest=4)
        self.in_generator = False
        head = f"def {name}(x, y, n):\n    global TOTAL\n    nonlocal z, m\n{inner}\n    yield x"
        loop = f"    for {self.leaf('T')} in {name}_items:\n{textwrap.indent(self.block(0, True), '    ')}"
        return f"{head}\nwith contextlib.closing({name}({self.pick('{t}, {t}, {n}')})) as {name}_items:\n{loop}"


def program(seed):
    writer = Writer(seed)
    head = "def main(x, y, n, state, items, table, log):\n    global TOTAL\n    z, m = x + 1, 2"
    return f"{PRELUDE}\n{head}\n{writer.block(2, longest=5)}\n    return {writer.pick('{t}, {T}, {n}')}\n"
