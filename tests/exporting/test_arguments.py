"""Arguments whose strides, memory, identity or order differ from the example's, under every entry point."""

import copy
import io
import json
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from entries import ENTRIES, EXPORTS, GRAPHS, PROGRAMS, reloaded
from exporting import specimens
from oracle import assert_compiled, assert_same, cases
from torch import nn
from torch.testing import assert_close

import torchwick
from torchwick import GuardFailed
from torchwick.exporting.saving import expressions
from torchwick.ir import symbolic

LAYOUTS = {
    "dense": lambda: torch.arange(12.0).view(3, 4),
    "transposed": lambda: torch.arange(12.0).view(4, 3).T,
    "sliced": lambda: torch.arange(30.0).view(5, 6)[1:4, 2:],
}


def same_object_or_copy(x):
    y = x.contiguous().mul_(2)
    return y + x


def writes_to_its_own_result(x):
    y = x * 2
    y.flatten().add_(1)
    return y


def windows(x):
    return x.as_strided((2, 2, 4), (x.stride(0), *x.stride())).sum(1)


def makes_sure(x):
    if not x.is_contiguous():
        x = x.contiguous()
    return x.view(-1) * 2


DECIDED_BY_STRIDES = {
    "contiguous": same_object_or_copy,
    "reshape": lambda x: x.reshape(-1).add_(1)[:4] + x,
    "ravel": lambda x: x.ravel().zero_()[0] + x,
    "to": lambda x: x[None, None].to(memory_format=torch.channels_last).add_(1) + x,
    "an intermediate": writes_to_its_own_result,
    "a view is returned": lambda x: x[1:],
    "random": lambda x: torch.rand_like(x) + x,
    "stride": windows,
    "is_contiguous": makes_sure,
    "a kernel that needs strides": lambda x: F.group_norm(x.add_(1)[None], 3),
}


def observed(function, x):
    torch.manual_seed(0)
    result = function(x)
    return result, x, result.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


@cases("function", DECIDED_BY_STRIDES)
@cases("example", {name: LAYOUTS[name] for name in ("dense", "sliced")})
@torch.no_grad()
def test_an_exported_program_follows_the_strides_of_each_call(function, example):
    program = reloaded(torchwick.export(function, (example(),)))
    for make in LAYOUTS.values():
        assert_close(observed(program, make()), observed(function, make()))
    assert_compiled(program)


def test_an_argument_that_is_only_read_needs_no_second_compile():
    layer = nn.Linear(4, 2)
    program = torchwick.export(layer, (LAYOUTS["dense"](),))
    for make in (*LAYOUTS.values(), lambda: torch.ones(4).expand(3, 4)):
        assert_same(program(make()), layer(make()))
    assert_compiled(program, compiles=1, native=True)


def test_kernels_inside_composite_ops_get_the_strides_that_they_need():
    def listen(x):
        heads, window = x.mul_(0.1)[None, None], torch.ones(2)
        return F.scaled_dot_product_attention(heads, heads, heads), x.stft(2, 1, 2, window, False, return_complex=True)

    program = torchwick.export(listen, (LAYOUTS["dense"](),))
    for make in LAYOUTS.values():
        assert_close(program(make()), listen(make()))


def test_a_channels_last_call_draws_eagers_mask():
    layers, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Dropout()), torch.randn(2, 4, 3, 3)
    program, x = torchwick.export(layers, (x,)), x.contiguous(memory_format=torch.channels_last)
    assert_same(observed(program, x), observed(layers, x))


def test_an_expanded_argument_can_be_filled():
    program, row = torchwick.export(lambda x: x.fill_(3)[1:], (torch.ones(2, 2),)), torch.ones(2)
    assert (program(row.expand(2, 2)).tolist(), row.tolist()) == ([[3, 3]], [3, 3])


def test_a_symbolic_graph_takes_no_gap_for_granted():
    graph = torchwick.make_graph(lambda x: x.contiguous().add_(1), mode="symbolic")(torch.zeros(6)[::2])
    with pytest.raises(GuardFailed):
        graph(torch.zeros(3))


def test_a_view_that_eager_cannot_take_is_never_written_as_a_copy():
    program = torchwick.export(lambda x: x.view(-1).add_(1), (LAYOUTS["dense"](),))
    with pytest.raises(RuntimeError):
        program(LAYOUTS["transposed"]())


ASKING = {
    "is_contiguous": lambda x: x * 2 if x.is_contiguous() else x * 3,
    "stride": lambda x: x * 2 if x.stride(0) == 4 else x * 3,
}


@cases("function", ASKING)
@cases("capture", ENTRIES)
def test_a_decision_about_strides_is_checked(function, capture):
    for example, other in (("dense", "sliced"), ("sliced", "dense")):
        program = capture(function, LAYOUTS[example]())
        assert_close(program(LAYOUTS[example]()), function(LAYOUTS[example]()))
        with pytest.raises(GuardFailed):
            program(LAYOUTS[other]())


def test_whether_contiguous_copied_is_checked():
    def function(x):
        return x * 2 if x.contiguous() is x else x * 3

    program = reloaded(torchwick.export(function, (LAYOUTS["dense"](),)))
    assert_same(program(LAYOUTS["dense"]()), function(LAYOUTS["dense"]()))
    with pytest.raises(GuardFailed, match="one object"):
        program(LAYOUTS["sliced"]())


def bump(table, column):
    table.add_(1)
    return column * 2


def table_and_column():
    table = torch.zeros(2, 3)
    return table, table[:, 0]


@cases("capture", PROGRAMS)
def test_a_write_shows_in_an_argument_that_shares_its_memory(capture):
    program, mine, theirs = capture(bump, torch.zeros(2, 3), torch.zeros(2)), table_and_column(), table_and_column()
    assert_close((program(*mine), mine), (bump(*theirs), theirs))


def test_a_trace_without_writes_still_transposes_its_argument():
    with pytest.warns(torchwick.TraceWarning, match="shape of an argument"):
        program = torchwick.trace(lambda x: x.t_() * 2, torch.ones(2, 3), force_outplace=True)
    program(x := torch.ones(2, 3))
    assert x.shape == (3, 2)


def test_a_graph_that_writes_last_refuses_shared_memory():
    graph = torchwick.trace(bump, table_and_column(), force_outplace=True).graph
    with pytest.raises(GuardFailed, match=r"`table` last.*`column`"):
        graph(*table_and_column())
    columns = torch.zeros(4, 2).unbind(1)
    graph = torchwick.trace(bump, columns, force_outplace=True).graph
    assert graph(*columns).tolist() == [0] * 4


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.arange(4.0).view(2, 2))

    def forward(self, x):
        self.counts.add_(1)
        return x * 2


@cases("capture", PROGRAMS)
def test_an_argument_may_be_a_view_of_a_buffer(capture):
    program, model = capture(Counter(), torch.ones(2, 2)), Counter()
    model.load_state_dict(program.state_dict())
    assert_close(program(program.counts.T), model(model.counts.T))


@cases("capture", ENTRIES)
def test_an_example_that_is_also_a_weight(capture):
    weight, x = torch.arange(3.0), torch.ones(3)
    assert_same(capture(lambda x: x - weight, weight)(x), x - weight)


def test_an_example_that_is_also_a_parameter_is_checked():
    layer = nn.Linear(2, 2)
    graph = torchwick.make_graph(layer)(layer.weight)
    assert_same(graph(layer.weight), layer(layer.weight))
    with pytest.raises(GuardFailed):
        graph(torch.ones(2, 2))


# Identity


def attend(query, key):
    return query * 2 if query is key else query + key * 5


def are_one(pair):
    return pair[0] is pair[1]


COMPARING = {
    "is": attend,
    "id": lambda *pair: pair[0] * len({id(tensor) for tensor in pair}),
    "hash": lambda query, key: query * len({query, key}),
    "a helper": lambda *pair: pair[0] * (2 if are_one(pair) else 3),
}


@cases("function", COMPARING)
@cases("capture", ENTRIES)
def test_identity_takes_the_examples_side(function, capture):
    x, y = torch.ones(3), torch.arange(3.0)
    for example, other in (((x, x), (x, y)), ((x, y), (y, y))):
        program = capture(function, *example)
        assert_same(program(*example), function(*example))
        with pytest.raises(GuardFailed, match="one object"):
            program(*other)


def test_identity_with_sizes_that_vary():
    x, y = torch.ones(3), torch.arange(5.0)
    program = reloaded(torchwick.export(attend, (x, x), dynamic=True))
    assert_same((program(y, y), program(one := y[:1], one)), (y * 2, one * 2))


@cases("capture", {name: ENTRIES[name] for name in ("loaded export", "trace", "real")})
def test_identity_is_free_where_it_does_not_count(capture):
    layer, (x, y) = nn.MultiheadAttention(4, 2), torch.randn(2, 3, 4)
    for example in ((x, x, x), (x, y, y.clone())):
        program = capture(layer, *example)
        for call in ((x, x, x), (x, y, y)):
            assert_close(program(*call), layer(*call))


# Order


def join(**features):
    return torch.cat(list(features.values()))


def by_name(**features):
    return features["text"] - features.get("image")


TEXT_FIRST = {"text": torch.ones(1), "image": torch.zeros(1)}
IMAGE_FIRST = dict(reversed(TEXT_FIRST.items()))


@cases("function", {"direct": join, "passed on": lambda **features: join(**features)})
@cases("capture", ENTRIES)
def test_the_order_of_keywords_is_kept_and_checked(function, capture):
    program = capture(function, **TEXT_FIRST)
    assert_same(program(**TEXT_FIRST), join(**TEXT_FIRST))
    with pytest.raises(GuardFailed, match=r"order \(text, image\)"):
        program(**IMAGE_FIRST)


@cases("function", {"named": lambda image, text: text - image, "passed on": lambda **features: by_name(**features)})
@cases("capture", ENTRIES)
def test_keywords_that_are_looked_up_come_in_any_order(function, capture):
    assert_same(capture(function, **TEXT_FIRST)(**IMAGE_FIRST), function(**IMAGE_FIRST))


@cases("capture", ENTRIES)
def test_the_order_of_a_dict_is_checked(capture):
    program = capture(lambda features: join(**features), TEXT_FIRST)
    for run in (program, pickle.loads(pickle.dumps(program)), copy.deepcopy(program)):
        assert_same(run(TEXT_FIRST), join(**TEXT_FIRST))
        with pytest.raises(GuardFailed):
            run(IMAGE_FIRST)


@cases("capture", EXPORTS)
def test_an_exported_dict_that_is_looked_up_comes_in_any_order(capture):
    for function in (lambda features: by_name(**features), lambda features: {k: v * 2 for k, v in features.items()}):
        assert_close(capture(function, TEXT_FIRST)(IMAGE_FIRST), function(IMAGE_FIRST))


@cases("capture", {**EXPORTS, "outplace": ENTRIES["outplace"], "real": GRAPHS["real"]})
def test_a_program_with_checks_joins_an_outer_graph(capture):
    program, x = capture(lambda query, key: attend(query, key.add_(1)), torch.ones(3), torch.ones(3)), torch.ones(3)
    outer = torchwick.compile(lambda x: program(x, x * 2), fullgraph=True)
    assert_same(outer(x), attend(x, x * 2 + 1))


@cases("capture", ENTRIES)
def test_each_tensor_of_a_nested_call_reaches_its_own_input(capture):
    def digits(listed, table, plain):
        return listed[0] + 10 * table["a"] + 100 * plain

    call = [torch.tensor([1.0])], {"a": torch.tensor([2.0])}, torch.tensor([3.0])
    assert capture(digits, *call)(*call).tolist() == [321]


# Sizes


def test_functions_of_a_size_can_be_saved():
    def scale(x):
        n = x.shape[0]
        return x * (math.sqrt(n) + math.log(n) + math.exp(-n) + math.sin(n) + math.cos(n) + math.tanh(n) + n**-0.5)

    program = reloaded(torchwick.export(scale, (torch.ones(3),), dynamic={"x": [0]}))
    for x in (torch.ones(1), torch.ones(7)):
        assert_same(program(x), scale(x))
    functions = {name for name, function in symbolic.FUNCTIONS.items() if callable(function)}
    assert functions <= {*expressions._UNARY, *expressions._BINARY}


@cases("capture", PROGRAMS)
def test_a_label_out_of_range_raises(capture):
    program = capture(lambda labels: F.one_hot(labels, 3), torch.tensor([0, 2]))
    assert program(torch.tensor([1, 0])).tolist() == [[0, 1, 0], [1, 0, 0]]
    with pytest.raises((RuntimeError, IndexError)):
        program(torch.tensor([0, 4]))


def test_a_tensor_of_a_size_keeps_all_its_bits():
    def cost(x):
        return x.long() + torch.tensor(x.shape[0] * 10**10)

    x = torch.ones(3)
    for program in (torchwick.trace(cost, x), torchwick.export(cost, (x,), dynamic=True)):
        assert_same(reloaded(program)(x), cost(x))


def test_the_loaders_fuzzer_has_every_record():
    text = ""
    for program, calls, keywords in specimens.programs()[-3:]:
        torchwick.save(program, file := io.BytesIO())
        text += json.dumps(specimens.opened(file.getvalue())[2])
        assert_close(reloaded(program)(*calls()["forward"], **keywords), program(*calls()["forward"], **keywords))
    ops = ("expect_identity", "expect_contiguous", "expect_offset", "stride", "with_strides")
    for record in ('"ordered": true', '"ordered": [', '"in_place"', '"sqrt"', *(f"torchwick.{op}" for op in ops)):
        assert record in text
