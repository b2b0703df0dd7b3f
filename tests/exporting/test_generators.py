"""Loops that carry objects and tensors that grow, and so whole text generators."""

import contextvars
import dataclasses
import io
import logging
import types

import pytest
import torch
import transformers
from oracle import assert_compiled, assert_same, cases

import torchwick

SMALL = {"vocab_size": 50, "pad_token_id": 0, "eos_token_id": 1}


def reloaded(program):
    torchwick.save(program, buffer := io.BytesIO())
    buffer.seek(0)
    return torchwick.load(buffer)


@torch.no_grad()
def check(function, calls, dynamic=False, has_loop=True):
    program = reloaded(torchwick.export(function, calls[0], dynamic=dynamic))
    assert ("torchwick.growing_loop" in program.graph.ops()) == has_loop
    for args in calls:
        results = []
        for run in (program, program.graph, function):
            torch.manual_seed(1)
            results.append((run(*args), torch.rand(())))
        assert_same(results[0], results[2])
        assert_same(results[1], results[2])
    assert_compiled(program)
    assert torchwick.stats(program).kernels


def appends(x):
    while x.sum() < 40:
        x = torch.cat([x, x[-1:] + 1])
    return x


def counts(x):
    table, step = torch.arange(100.0), 0
    while x.sum() < 40:
        step += 2
        x = torch.cat([x, x[-1:] + table[step : step + 1]])
    return x, step


def breaks(x):
    mask = torch.ones(2)
    for _ in range(4):
        x = torch.cat([x, x[-1:] * 2 + mask.sum()], 0)
        if x[-1] > 80:
            break
        mask = torch.cat([mask, mask[-1:]])
    return x[1:], mask


class Cache:
    __slots__ = ("keys", "length")

    def __init__(self, keys):
        self.keys, self.length = keys, keys.shape[0]

    def add(self, key):
        self.keys = torch.cat([self.keys, key])
        self.length += 1


def changes_objects(x):
    cache, state = Cache(x), types.SimpleNamespace(totals={"sum": x.sum()}, last=[x[-1:]])
    while not state.totals["sum"] > 40:
        cache.add(state.last[0] + cache.keys.mean())
        state.last[0] = cache.keys[cache.length - 1 :] * 1
        state.totals["sum"] = (cache.keys * torch.ones(cache.length)).sum()
    return cache.keys, state.totals


@dataclasses.dataclass
class State:
    tokens: torch.Tensor
    score: torch.Tensor


def replaces_objects(x):
    state = State(x, x.sum())
    while state.score < 40:
        state = State(torch.cat([state.tokens, state.score[None]]), state.score * 2)
    return state.tokens


def decides_by_length(x):
    while x.sum() < 60:
        is_long = x.shape[0] >= 4
        x = torch.cat([x, x[-1:] + (10 if is_long else 1) + torch.full((1,), not is_long)])
    return x


def samples(x):
    while x.sum() < 40:
        x = torch.cat([x, x.softmax(0).multinomial(1) + x.topk(1).values + x.sort().values[:1]])
    return x


LOOPS = {
    f.__name__: f for f in (appends, counts, breaks, changes_objects, replaces_objects, decides_by_length, samples)
}
STARTS = [(torch.tensor([1.0, 2.0]),), (torch.tensor([3.0, 9.0]),), (torch.tensor([50.0, 30.0]),)]


@cases("function", LOOPS)
def test_a_loop_whose_tensors_grow(function):
    check(function, STARTS)


@cases("function", {name: LOOPS[name] for name in ("appends", "changes_objects", "decides_by_length")})
def test_it_may_start_from_a_size_of_one(function):
    check(function, [(torch.ones(1),), (torch.full([1], 9.0),)])


@cases("function", LOOPS)
def test_it_is_one_graph_under_fullgraph(function):
    compiled = torchwick.compile(function, fullgraph=True)
    for args in [*STARTS, (torch.ones(5),)]:
        torch.manual_seed(1)
        want = function(*args)
        torch.manual_seed(1)
        assert_same(compiled(*args), want)
    assert_compiled(compiled, 2)


def test_a_bool_of_a_tensor_may_end_a_loop():
    def is_done(x):
        return bool(x.sum() > 40) or (x.max() > 30).item()

    def grow(x):
        done = False
        while not done:
            x = torch.cat([x, x[-1:] + 1])
            done = is_done(x)
        return x

    check(grow, STARTS)


def test_a_loop_may_change_an_object_without_growing():
    def settle(x):
        state = {"x": x, "steps": 0}
        while state["x"].max() > 1:
            state["x"], state["steps"] = state["x"] / 2, state["steps"] + 1
        return state

    compiled = torchwick.compile(settle)
    for (x,) in STARTS:
        assert_same(compiled(x), settle(x))
    assert torchwick.stats(compiled).breaks == 0
    assert_compiled(compiled, 1)


DEPTH, SEEN, SETTINGS = contextvars.ContextVar("depth", default=0), [], {"scale": 2, "shift": 0}


def undoes(x):
    if x.sum() > 10:
        token, usual = DEPTH.set(1), SETTINGS["scale"]
        SEEN.append(x)
        SETTINGS["scale"], SETTINGS["last"] = 3, x
        x = SEEN.pop() * SETTINGS["scale"] + SETTINGS["last"] + DEPTH.get()
        SETTINGS["scale"] = usual
        del SETTINGS["last"]
        DEPTH.reset(token)
    return x * SETTINGS["scale"]


def test_what_a_branch_undoes_is_no_effect():
    check(undoes, STARTS, has_loop=False)
    compiled = torchwick.compile(undoes, fullgraph=True)
    assert_same([compiled(*args) for args in STARTS], [undoes(*args) for args in STARTS])
    assert_compiled(compiled, 1)
    assert (SEEN, SETTINGS) == ([], {"scale": 2, "shift": 0})


def held_by_a_generator(x):
    def later(state):
        yield state["x"]

    state = {"x": x}
    waiting = later(state)
    if x.sum() > 10:
        state["x"] = x * 2
    return next(waiting)


def held_by_a_context_variable(x):
    state = {"x": x}
    token = DEPTH.set(state)
    if x.sum() > 10:
        state["x"] = x * 2
    result = DEPTH.get()["x"]
    DEPTH.reset(token)
    return result


@pytest.mark.parametrize("function", [held_by_a_generator, held_by_a_context_variable])
def test_a_branch_changes_what_no_variable_holds_any_more(function):
    compiled = torchwick.compile(function)
    assert_same([compiled(*args) for args in STARTS], [function(*args) for args in STARTS])
    assert torchwick.stats(compiled).kernels


def test_a_program_does_not_log_for_a_branch():
    def logs(x):
        if x.sum() > 10:
            logging.getLogger(__name__).error("large")
        return x + 1

    check(logs, STARTS[:1] * 2, has_loop=False)


def prints(x):
    if x.sum() > 0:
        print("positive")  # refused
    return x


def keeps(x):
    while x.sum() < 9:
        x = x + 1
        SEEN.append(1)  # refused
    return x


def reorders(x):
    if x.sum() > 0:
        del SETTINGS["scale"]  # refused
        SETTINGS["scale"] = 2
    return x


def lists(x):
    steps = {"so far": []}
    while x.sum() < 9:
        x = x + 1
        steps["so far"].append(x)  # refused
    return steps


def sets_a_variable(x):
    DEPTH.set(2)  # refused
    return x


def counts_calls(x):
    SETTINGS["shift"] += 1  # refused
    return x


def drops_a_key(x):
    x["kept"] = x["kept"] + 1
    return x.pop("dropped") + 1  # refused


def doubles(x):
    while x.sum() < 9:  # refused
        x = torch.cat([x, x])
    return x


REFUSALS = {
    "calls `print`": prints,
    "changes `SEEN`": keeps,
    "changes `SETTINGS.scale`": reorders,
    r"changes `steps\['so far'\]`": lists,
    "sets the context variable `depth`": sets_a_variable,
    "changes `SETTINGS.shift`": counts_calls,
    "a container among its arguments": drops_a_key,
    "does not grow by the same": doubles,
}


@pytest.mark.parametrize("effect", REFUSALS)
def test_a_refusal_names_the_effect_and_its_line(effect):
    function, x = REFUSALS[effect], torch.ones(2)
    with pytest.raises(torchwick.GraphBreak, match=f"{effect}.*\n.*# refused"):
        torchwick.export(function, ({"kept": x, "dropped": x + 1} if function is drops_a_key else x,))


def test_an_object_that_a_loop_replaces_may_not_be_shared():
    def shares(x):
        first = second = {"x": x}
        while first["x"].sum() < 9:
            first["x"] = first["x"] + 1
            first = second = {"x": second["x"]}
        return first["x"]

    with pytest.raises(torchwick.GraphBreak, match="one object in two places"):
        torchwick.export(shares, (torch.ones(2),))


def test_a_call_may_add_keys_to_its_argument():
    def annotate(features):
        features["y"] = features["x"] + 1
        features.update(more={"rows": features["x"].shape[0], "name": "y"})
        return features["y"]

    program = reloaded(torchwick.export(annotate, ({"x": torch.ones(2)},), dynamic=True))
    mine, theirs = {"x": torch.arange(3.0)}, {"x": torch.arange(3.0)}
    assert_same((program(mine), mine), (annotate(theirs), theirs))
    assert_compiled(program, native=True)


def test_a_number_varies_when_dynamic_names_it():
    def scaled(x, count, *, scale):
        return x[:count] * scale

    x = torch.arange(9.0)
    program = reloaded(torchwick.export(scaled, (x, 3), {"scale": 0.5}, dynamic={"count": (2, 8), "scale": True}))
    for count, scale in ((3, 0.5), (5, -2.0), (8, 1e-3)):
        assert_same(program(x, count, scale=scale), scaled(x, count, scale=scale))
    assert_compiled(program)
    for count, message in ((9, r"`count` must be in the range \(2, 8\)"), (2.0, "`count` must be an int")):
        with pytest.raises(torchwick.GuardFailed, match=message):
            program(x, count, scale=1.0)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.5, **sizes, **SMALL)).eval()


def t5():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(initializer_factor=5.0, **sizes, **SMALL)
    ).eval()


def prompts(batch, length, padding):
    ids = torch.randint(2, 50, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, :padding] = 0
    return ids * mask, mask


SAMPLING = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.2, "min_new_tokens": 3}


@pytest.mark.parametrize(
    ("make", "options"), [(llama, {}), pytest.param(llama, SAMPLING, marks=pytest.mark.sweep), (t5, {})]
)
def test_generate(make, options):
    model = make()

    def generate(ids, mask, count):
        return model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)

    calls = [(*prompts(2, 5, 2), 12), (*prompts(2, 5, 0), 20), (*prompts(3, 9, 4), 6)]
    ranges = {0: (2, 8), 1: (4, 64)}
    check(generate, calls, dynamic={"ids": ranges, "mask": ranges, "count": (4, 64)})


def test_a_branch_around_a_model():
    model = llama()

    def either(ids):
        if ids.sum() > 100:
            return model(ids).logits
        return -model(ids.flip(1)).logits

    check(either, [(torch.full((1, 4), token),) for token in (3, 40)], has_loop=False)
