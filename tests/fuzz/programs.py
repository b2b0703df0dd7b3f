"""Writes random programs over a few tensors, numbers, containers and a state object."""

import random
import textwrap

PRELUDE = """
import contextlib, torch, torchwick

TOTAL = 0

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
"""
TENSORS, NUMBERS = ("x", "y", "z"), ("n", "m")


class Writer:
    """Tensors hold small whole numbers in float64, so that no rounding can tip a branch."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0

    def pick(self, *options):
        """Fills each {t}, {n} and {c} of a random template with a tensor, a number or a condition."""
        return self.random.choice(options).format_map(self)

    def __getitem__(self, kind):
        return {"t": self.tensor, "n": self.number, "c": self.condition}.get(kind, lambda: self.leaf(kind))()

    def leaf(self, kind):
        return self.random.choice(
            {"T": TENSORS, "N": NUMBERS, "k": ("0", "1", "2", "3", "-1"), "K": ("'a'", "'b'")}[kind]
        )

    def tensor(self):
        if self.random.random() < 0.55:
            return self.pick("{T}", "{T}", "{T}", "state.value", "items[-1]", "table.get({K}, {T})")
        return self.pick(
            *("({t} + {t})", "({t} - {n})", "({t} * {t} % 7)", "(-{t})", "{t}.abs()", "{t}.flip(0)", "{t}[:]"),
            *("{t}.clone()", "{t}.view(-1)", "torch.where({t} > {n}, {t}, {t})", "({t} - {t}.max())", "Box({t}).twice"),
            *("({t} if {c} else {t})", "(lambda v: v + {t})({t})", "sum(v + i for i, v in enumerate([{t}, {t}]))"),
            *("{t}.cumsum(0)", "{t}.sort().values", "({t} + {t}[{n}])", "torch.full_like({T}, {n})", "table[{K}]"),
            *("[v * 2 for v in items][0]", "({t} + torch.randint(3, ()))", "({t} + {t}[{t}.long() % 5].sum())"),
        )

    def number(self):
        if self.random.random() < 0.6:
            return self.pick("{N}", "{k}", "{k}", "state.count", "TOTAL")
        return self.pick(
            *("({n} + {n})", "({n} * {n} % 5)", "(7 // {n})", "len({T})", "len(items)", "max({n}, {n})"),
            *("int({t}.sum())", "({n} if {c} else {n})", "len({T}[{T} > 0])", "{T}.shape[0] // 2"),
        )

    def condition(self):
        if self.random.random() < 0.8:
            return self.pick(
                "{t}.sum() > {n}", "({t} > 0).any()", "{n} > {n}", "state.flag", "{K} in table", "{T} is {T}"
            )
        return self.pick("(not {c})", "({c} and {c})", "({c} or {c})")

    def simple(self, in_loop):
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
        if kind < 2:
            return f"if {self.condition()}:\n{body}" + (f"\nelse:\n{other}" if kind else "")
        if kind == 2:
            source = self.pick("range({n} % 3)", "list(items[:2])", "zip('ab', items[:])", "(i for i in (1, 2))")
            return f"for {name} in {source}:\n{self.block(depth - 1, True)}"
        if kind == 3:
            head = f"{name} = {self.tensor()}.max() % 4\nwhile {name} > 0:\n    {name} = {name} - 1"
            return f"{head}\n{self.block(depth - 1, True)}"
        if kind == 4:
            return f"try:\n{body}\nexcept {self.pick('KeyError', 'IndexError', 'Exception')}:\n{other}"
        if kind == 5:
            return f"try:\n{body}\nfinally:\n    log.append({name!r})"
        if kind == 6:
            return f"with {self.pick('torch.no_grad()', f'noted(log, {name!r})')}:\n{body}"
        if depth < 2:
            return self.simple(in_loop)
        head = f"def {name}(x, y, n):\n    global TOTAL\n    nonlocal z, m"
        return f"{head}\n{self.block(1)}\n{name}({self.pick('{t}, {t}, {n}')})"


def program(seed):
    writer = Writer(seed)
    head = "def main(x, y, n, state, items, table, log):\n    global TOTAL\n    z, m = x + 1, 2"
    return f"{PRELUDE}\n{head}\n{writer.block(2, longest=5)}\n    return {writer.pick('{t}, {T}, {n}')}\n"
