"""Seeded random chains of tensor ops, and the operands to call them with."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

FLOATS = ["torch.half", "torch.bfloat16", "torch.float32", "torch.float64"]
DTYPES = [*FLOATS, *FLOATS[:3], "torch.int64", "torch.int64", "torch.int32", "torch.int8", "torch.uint8", "torch.bool"]

PLAIN = {int: [2, 3, 5, 1, 7], float: [0.1, 0.3, 0.999, 1.7, 2.5, 1 / 3]}
EXTREME = {
    int: [0, -1, -3, 127, 255, 256, -300, 2049, 70_000, 2**24 + 1, 2**31, -(2**31) - 1, 2**32, 2**40 + 1, 2**53 + 1],
    float: [0.0, -0.5, -2.3, 1e-9, 1e-50, 300.7, 65536.0, -1e9, 2.0**32 + 0.5, 1e39, -1e300, math.inf, math.nan],
}


def _listed(text):
    return [template.strip() for template in text.replace("\n", ";").split(";") if template.strip()]


# In a template `a` and `b` are tensors, `n` and `m` are numbers, `i` is an int, `s` is any of them, and `d` is a dtype.
ROUNDED_ONCE = _listed("""
    {a} + {s}; {s} - {a}; {a} * {s}; {s} * {a}; {a} / {s}; {s} / {a}; {a} % {s}; torch.fmod({a}, {s}); {a} // {i}
    {a}.clone().mul_({s}); {a}.clone().div_({s}); {a}.clone().add_({s}); multiplied_by_foreach({a}, {n})
    {a} < {s}; {a} == {s}; {a} >= {s}; {a} & {i}; {a} ^ {i}; torch.maximum({a}, {b}); torch.copysign({a}, {s})
    {a}.to({d}); -{a}; {a}.clamp({n}, {m}); {a}.clamp(min={s}); {a}.clamp(max={s}); {a}.clone().clamp_(max={n})
    torch.where({a} > 0, {b}, {s}); torch.where({a} > 0, {n}, {m}); {a}.masked_fill({a} > 0, {n})
    {a}.clone().masked_fill_({b} > 0, {n}); {a}.clone().fill_({s}); torch.full_like({a}, {n}); {a}.new_full([], {n})
    torch.full([3], {n}, dtype={d}); torch.full([1], {n}); torch.scalar_tensor({n}, dtype={d})
    torch.tensor({n}); torch.tensor([{n}, {m}, 1], dtype={d}); {a}.new_tensor([[{n}]]); torch.as_tensor({i})
    assigned({a}, ..., {n}); assigned({a}, {a} > 0, {n}); assigned({a}, 0, {s})
    {a}.index_fill(0, torch.tensor([0]), {n}); {a}.scatter(0, torch.zeros_like({a}, dtype=torch.long), {n})
    {a}[{i}]; {a}[[{i}]]; {a}.flatten()[{b}.long()]; F.pad({a}, (1, 0), value={n})[..., :-1]
    torch.arange({i}, {i} + 3); torch.arange({i}, {i} + 3, dtype={d}); torch.arange(3) * {i} + {i}
    {a}.roll({i}); {a}.tril({i}); F.one_hot({a}.long(), 3).sum(-1); {a}.amax(); {a}.argmax()
    F.leaky_relu({a}, {n}); F.hardshrink({a}, {n}); F.hardtanh({a}, {n}, {m}); F.threshold({a}, {n}, {m})
    {a}.nan_to_num({n}, {m}); {a}.abs().half() ** {n}; {a}.abs().double() ** {n}; {n} ** {a}
""")
ROUNDED_OFTEN = _listed("""
    torch.add({a}, {b}, alpha={n}); torch.sub({a}, {b}, alpha={n}); torch.addcmul({a}, {a}, {b}, value={n})
    torch.lerp({a}, {a} * 2, {s}); {a}.index_add(0, torch.tensor([0]), {a}[:1], alpha={n}); torch.linspace({n}, {m}, 3)
    {a}.sum(dtype={d}); {a}.sum(-1, True); {a}.mean(dtype={d}); {a}.mean(-1, True); {a}.nansum(dtype={d})
    {a}.cumsum(-1, dtype={d}); {a}.softmax(-1, dtype={d}); torch.linalg.vector_norm({a}, dtype={d})
    {a}.var(correction=0); {a}.std(-1, correction=0, keepdim=True); F.layer_norm({a}, {a}.shape[-1:])
    {a}.log_softmax(-1, dtype={d}); {a}[..., :2].prod(-1, dtype={d}); F.mse_loss({a}, {a}.new_zeros({a}.shape))
    F.elu({a}, {n}); F.celu({a}, {n}); F.softshrink({a}, {n}); F.softplus({a}, {n})
    torch.addmm({a}, {a}, {a}.new_ones(3, 3), beta={n}, alpha={m})
""")
INTS = _listed("i; i; j; (i * j); (i - j); (i * i // 3); (i % 7); (x.shape[0] * 10**10); int(p); z.int().item()")
REALS = _listed("p; p; q; (p * q); (1 - p); (i / 3); (p ** 2); z.double().item()")


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def multiplied_by_foreach(x, factor):
    copies = [x.clone()]
    torch._foreach_mul_(copies, factor)
    return copies[0]


NAMESPACE = {"torch": torch, "F": F, "inf": math.inf, "nan": math.nan}
NAMESPACE |= {function.__name__: function for function in (assigned, multiplied_by_foreach)}


class Step(NamedTuple):
    expression: str
    terms: list[str]  # the tensors whose size decides its rounding error, if its result's does not


class Chain(NamedTuple):
    steps: dict[str, Step]  # by the name of the result
    calls: list[dict]  # the arguments: plain ones at first, so that the numbers have begun to vary when they go bad

    @property
    def source(self):
        lines = [f"{name} = {step.expression}" for name, step in self.steps.items()]
        return "\n    ".join([f"def main({', '.join(self.calls[0])}):", *lines, f"return [{', '.join(self.steps)}]"])


def _number(choices, kind, extremes):
    return choices.choice((EXTREME if choices.random() < extremes else PLAIN)[kind])


def _tensor(choices, shape, dtype, extremes):
    kind = float if dtype.is_floating_point else int
    count = 1 if choices.random() < 0.15 else math.prod(shape)
    numbers = [_number(choices, kind, extremes) * choices.choice((1, 1, -1)) for _ in range(count)]
    values = torch.tensor(numbers, dtype=torch.float64 if kind is float else torch.int64).to(dtype)
    return values.expand(math.prod(shape)).reshape(shape).clone()


def _arguments(choices, dtypes, rows, extremes):
    shapes = {"x": [rows, 3], "y": [3], "z": [], "w": [1]}
    tensors = {
        name: _tensor(choices, shape, dtype, extremes / max(1, math.prod(shape)))
        for (name, shape), dtype in zip(shapes.items(), dtypes)
    }
    return tensors | {name: _number(choices, int if name in "ij" else float, extremes) for name in "ijpq"}


def _step(choices, tensors):
    def number(kind):
        if choices.random() < 0.3:
            return f"({_number(choices, kind, 0.5)})"
        return choices.choice(INTS if kind is int else REALS)

    a, b = choices.choice(["x", *tensors]), choices.choice(tensors)
    n, m = (number(choices.choice((int, float, float))) for _ in range(2))
    s = choices.choice((n, n, b, "z"))
    template = choices.choice(ROUNDED_ONCE + ROUNDED_OFTEN)
    expression = template.format(a=a, b=b, n=n, m=m, s=s, i=number(int), d=choices.choice(DTYPES))
    return Step(expression, [a, b] if template in ROUNDED_OFTEN else [])


def chain(seed):
    """Eager accepts all but, now and then, the last step for the first call's arguments."""
    choices = random.Random(seed)
    dtypes = [eval(choices.choice(DTYPES)) for _ in range(4)]
    calls = [_arguments(choices, dtypes, choices.choice((2, 2, 11)), extremes) for extremes in (0, 0, *[0.25] * 8)]
    steps, values = {}, dict(calls[0])
    while len(steps) < 4:
        name = f"t{len(steps)}"
        step = _step(choices, [name for name, value in values.items() if torch.is_tensor(value)])
        try:
            values[name] = eval(step.expression, NAMESPACE | values)
        except Exception:
            if choices.random() < 0.1:
                return Chain(steps | {name: step}, calls)
            continue
        steps[name] = step
    return Chain(steps, calls)
