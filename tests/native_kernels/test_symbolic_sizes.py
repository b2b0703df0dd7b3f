"""One compilation of a graph with symbolic sizes and scalars serves every call that passes its guards."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import cases

import torchwick
from torchwick.errors import CheckFailed, GuardFailed
from torchwick.ir.graph import Graph, Node, Value, leaves
from torchwick.ir.symbolic import FUNCTIONS, Scope, Symbolic, apply
from torchwick.ir.types import TensorType
from torchwick.ops import primitives
from torchwick.ops.table import aten
from torchwick.passes.assumptions import inner_symbols
from torchwick.runtime.backends import native_backend
from torchwick.runtime.runners import Tally, eager_backend

r = torch.randn


def weight(*shape):
    """A parameter's sizes stay static."""
    return torch.nn.Parameter(r(shape, generator=torch.Generator().manual_seed(0)) / shape[-1] ** 0.5)


class Compiled:
    """Stands in for the front end: reads the symbols off the arguments, and insists that every guard holds."""

    def __init__(self, function, *example):
        self.graph = graph = torchwick.make_graph(function, mode="symbolic")(*example)._graph
        sizes = leaves(Symbolic, [(value.type.shape, value.type.strides) for value in graph.inputs])
        graph.outer_symbols = list(dict.fromkeys(size for size in sizes if size.is_symbol))
        self.tally = Tally()
        self.run = native_backend(graph, None, self.tally)

    def __call__(self, *tensors):
        values = {}
        for value, tensor in zip(self.graph.inputs, tensors, strict=True):
            values |= dict(zip(map(repr, value.type.shape + value.type.strides), tensor.shape + tensor.stride()))
        symbols = self.graph.outer_symbols
        for fact in symbols[0].scope.facts.values():
            assert eval(fact.text, FUNCTIONS | values), fact
        return self.run(*tensors, *(values[symbol.text] for symbol in symbols))


@torch.no_grad()
def check(function, make, sizes, fallbacks=()):
    compiled = Compiled(function, *make(*sizes[0]))
    assert list(compiled.tally.fallbacks) == list(fallbacks) and compiled.tally.kernels
    for size in sizes:
        arguments = make(*size)
        copies = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t) for t in arguments]
        got, want = compiled(*arguments), function(*copies)
        want = want if isinstance(want, tuple) else (want,)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(list(arguments), copies)


def add_to_first_column(x, y):
    x[:, 0] += y.sum(1)
    return x * 2


SIZES = [(3, 5), (4, 4), (17, 8), (5, 129), (128, 64), (300, 515)]
MATRIX_FUNCTIONS = {
    "elementwise": lambda x, y: (x * y + 1).tanh(),
    "broadcast": lambda x, y: x[:, :1] * y[0] + x,
    "sums": lambda x, y: (x.sum(0), y.mean(1), (x * y).mean(), x.amax(1), y.argmax(), x.var(0)),
    "softmax": lambda x, y: (x.softmax(0), y.log_softmax(1)),
    "norm": lambda x, y: F.layer_norm(x + y, x.shape[1:]),
    "transpose": lambda x, y: (x + 1).t().contiguous().view(-1) * y.view(-1),
    "regroup": lambda x, y: (x.exp().view(x.shape[1], -1).t() + y).flip(1),
    "slices": lambda x, y: (x + y)[1:, :-1] - x.sin()[:-1, 1:] + y[-1, 1:],
    "strided": lambda x, y: (x + y)[:, ::2] * 2,
    "cat": lambda x, y: (torch.cat([x, y * 2], 1), torch.cat([x, y, x[:1]]).relu().view(-1)),
    "pad": lambda x, y: F.pad(x + y, (1, x.shape[0], 2, 0), value=3.0),
    "repeat": lambda x, y: x.repeat(2, 3).tril(),
    "gather": lambda x, y: (x.gather(1, y.argmax(1, keepdim=True)), x[y.argmax(0)]),
    "scan": lambda x, y: (x.double().cumsum(0), y.double().cumsum(1)),
    "sizes as numbers": lambda x, y: (x / x.shape[0] ** 0.5 + torch.arange(x.shape[0], sum(x.shape)), x.shape[1] * 2),
    "products": lambda x, y: ((x @ y.t() / x.shape[1]).relu(), x.t() @ y / x.shape[0], x @ y[0] / x.shape[1]),
    "write": add_to_first_column,
}


@cases("function", MATRIX_FUNCTIONS)
def test_functions_of_matrices(function):
    check(function, lambda rows, columns: (r(rows, columns), r(rows, columns)), SIZES)


def test_symbolic_strides():
    check(lambda x: x.exp().sum(1), lambda rows, columns: (r(rows, 3 * columns + 1)[:, :-1:3],), SIZES)


def test_linear_layers_with_tails(each_vector_shape):
    up, down = weight(70, 24), weight(24, 70)
    sizes = [(2, 3), (2, 4), (3, 7), (2, 64), (5, 61)]
    check(lambda x: F.layer_norm(F.linear(F.gelu(F.linear(x, up)), down) + x, [24]), lambda *n: (r(*n, 24),), sizes)


@cases("causal", {"full": False, "causal": True})
def test_attention(causal, each_vector_shape):
    def make(batch, queries, keys):
        return r(batch, 3, queries, 16), r(batch, 3, keys, 16), r(batch, 3, keys, 16)

    sizes = [(2, 5, 7), (3, 16, 16), (2, 70, 33), (2, 9, 200)]
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal), make, sizes)


def test_decoding_with_a_growing_cache():
    def step(query, new, keys):
        keys = torch.cat([keys, new], 2)
        return F.scaled_dot_product_attention(query, keys, keys * 2), keys

    check(step, lambda n: (r(1, 4, 1, 16), r(1, 4, 1, 16), r(1, 4, n, 16)), [(3,), (2,), (4,), (15,), (16,), (300,)])


def test_convolution_and_pooling():
    first, second = weight(8, 3, 3, 3), weight(5, 8, 1, 1)

    def network(x):
        x = F.max_pool2d(F.conv2d(x, first, padding=1).relu(), 3, 2, 1)
        return F.avg_pool2d(F.conv2d(x, second), 2).mean((2, 3))

    check(network, lambda batch, *plane: (r(batch, 3, *plane),), [(2, 12, 14), (5, 16, 16), (3, 33, 21)])


def language_model(name):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
    sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes)).eval()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_decodes_with_a_growing_cache():
    model = language_model("llama")

    def step(token, *past):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        return model(token, past_key_values=cache)[0], cache.layers[1].keys

    def make(length):
        return torch.randint(100, (1, 1)), *(r(1, 2, length, 12) for _ in range(4))

    check(step, make, [(5,), (2,), (6,), (31,), (200,)])


@cases("name", {name: name for name in ("bert", "gpt2", "llama")})
def test_transformers(name):
    model = language_model(name)

    def make(*shape):
        return torch.randint(100, shape), torch.ones(shape, dtype=torch.long).tril(shape[1] - 2)

    check(lambda ids, mask: model(ids, attention_mask=mask)[0], make, [(2, 11), (3, 3), (4, 32), (7, 45)])


def test_an_op_without_a_rule_defines_sizes():
    def function(x):
        return x.sort(1)[0].exp().sum(0)

    scope = Scope(lambda condition: None)
    x = Value(TensorType.dense(torch.float32, (3, 5)).with_symbols(scope))
    ordered = Value(TensorType.dense(torch.float32, (3, 5)).with_symbols(scope))
    powers, total = Value(ordered.type), Value(TensorType.dense(torch.float32, ordered.type.shape[1:]))
    nodes = [
        Node(aten.sort.default, (x, 1), {}, (ordered, Value(ordered.type._replace(dtype=torch.int64)))),
        Node(aten.exp.default, (ordered,), {}, powers),
        Node(aten.sum.dim_IntList, (powers, [0]), {}, total),
    ]
    graph, tally = Graph([x], {}, nodes, [total], outer_symbols=list(x.type.shape)), Tally()
    run, data = native_backend(graph, None, tally), r(9, 20)
    torch.testing.assert_close(run(data, 9, 20)[0], function(data))
    assert list(tally.fallbacks) == ["aten.sort.default"]


def check_fails_with(cause):
    return pytest.raises(CheckFailed, check=lambda error: isinstance(error.__cause__, cause))


@cases("backend", {"native": native_backend, "eager": eager_backend})
def test_sizes_that_come_from_data_are_checked(backend):
    count = Scope(lambda condition: None).symbol(3, low=2)
    x, found = Value(TensorType.dense(torch.bool, (9,))), Value(TensorType.dense(torch.int64, (count, 1)))
    doubled = Value(found.type)
    nodes = [Node(aten.nonzero.default, (x,), {}, found), Node(aten.mul.Tensor, (found, count), {}, doubled)]
    run = backend(Graph([x], {}, nodes, [doubled, count + 1]), None, Tally())
    for n in (2, 3, 9):
        torch.testing.assert_close(run(torch.arange(9) < n), (torch.arange(n)[:, None] * n, n + 1))
    with check_fails_with(GuardFailed):
        run(torch.arange(9) < 1)


def test_a_late_assumption_is_checked_before_the_code_that_rests_on_it():
    guards = []
    position = Scope(guards.append).symbol(2)
    x, index = Value(TensorType.dense(torch.float32, (5, 4))), Value(TensorType.dense(torch.int64, ()))
    row, result = Value(x.type.viewed((4,), (1,), position * 4)), Value(TensorType.dense(torch.float32, (4,)))
    nodes = [
        Node(aten._local_scalar_dense.default, (index,), {}, position),
        Node(aten.select.int, (x, 0, position), {}, row),
        Node(aten.exp.default, (row,), {}, result),
        Node(primitives.assume, (apply("ne", position, 3), "it is not 3"), {}, None),
    ]
    tally, data = Tally(), r(5, 4)
    run = native_backend(Graph([x, index], {}, nodes, [result]), None, tally)
    assert not guards and not tally.fallbacks
    for n in (0, 4):
        torch.testing.assert_close(run(data, torch.tensor(n))[0], data[n].exp())
    for n in (3, 5, 2**40):
        with check_fails_with(GuardFailed):
            run(data, torch.tensor(n))


def test_python_numbers_are_arguments():
    scope = Scope(lambda condition: None)
    start, scale = scope.symbol(4), scope.symbol(0.5)
    x = Value(TensorType.dense(torch.float32, (6,)))
    counts, scaled, total = Value(TensorType.dense(torch.int64, (6,))), Value(x.type), Value(x.type)
    nodes = [
        Node(aten.arange.start, (start, start + 6), {}, counts),
        Node(aten.mul.Tensor, (x, scale * 2), {}, scaled),
        Node(aten.add.Tensor, (scaled, counts), {}, total),
    ]
    tally, data = Tally(), r(6)
    run = native_backend(Graph([x], {}, nodes, [total], outer_symbols=[start, scale]), None, tally)
    assert not scope.facts and not tally.fallbacks
    for n, factor in [(4, 0.5), (0, -3.0), (-7, 0.0), (2**35, 1e-3)]:
        torch.testing.assert_close(run(data, n, factor)[0], data * (factor * 2) + torch.arange(n, n + 6))
    with check_fails_with(OverflowError):
        run(data, 2**70, 1.0)


def test_branches_compile_with_outer_symbols():
    def function(x):
        return torchwick.cond(x.sum() > 0, lambda x: x.softmax(1) * x.shape[0], lambda x: x - x.mean(0), (x,))

    check(function, lambda *shape: (r(shape),), SIZES)


def test_a_write_by_an_op_without_a_rule_keeps_sizes_symbolic():
    def function(x, rows):
        return (x * 2).index_reduce_(0, torch.arange(rows.shape[0]), rows, "amax").exp()

    check(function, lambda n, m: (r(n + 2, m), r(n, m)), SIZES, fallbacks=["aten.index_reduce_.default"])


def test_a_write_at_a_symbolic_position():
    def function(cache, seen, new):
        cache.select(1, seen.shape[0]).copy_(new)
        return cache[:, : seen.shape[0] + 1].sum(1)

    check(function, lambda n, m: (r(n, m + 3), r(m), r(n)), SIZES)


def test_inputs_that_overlap_only_at_a_larger_size():
    def function(x, y):
        return x.add_(1) + y

    with torch.no_grad():
        compiled = Compiled(function, r(3), r(3))
    memory, copy = torch.arange(30.0), torch.arange(30.0)
    torch.testing.assert_close(compiled(memory[:20], memory[10:])[0], function(copy[:20], copy[10:]))


def test_a_long_sum_is_accurate_though_the_example_was_short():
    compiled, data = Compiled(torch.sum, r(4)), torch.full([3_000_000], 0.1)
    torch.testing.assert_close(compiled(data)[0], data.double().sum().float())


def test_a_size_that_may_be_zero_is_guarded():
    compiled = Compiled(lambda x: x[2:].prod(0), r(6))
    with pytest.raises(AssertionError):
        compiled(r(2))


@cases("dtype", {str(dtype): dtype for dtype in (torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool)})
def test_other_dtypes(dtype):
    def function(x):
        return (x * x).t().contiguous(), x.amax(0), torch.cat([x, x.flip(0)], 1)

    check(function, lambda *shape: (torch.randint(4, shape).to(dtype),), SIZES)


def test_a_symbolic_divisor_is_guarded_against_zero():
    compiled = Compiled(lambda x: x // (x.shape[0] - 3), torch.arange(5))
    torch.testing.assert_close(compiled(torch.arange(9))[0], torch.arange(9) // 6)
    with pytest.raises(AssertionError):
        compiled(torch.arange(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers_for_every_count_of_rows(each_vector_shape, dtype):
    """The last few rows have a kernel of their own."""
    up, down = (torch.nn.Parameter(weight(*shape).to(dtype)) for shape in ((203, 128), (128, 128)))
    counts = [(count,) for count in (*range(2, 26), 65, 66, 131)]
    check(lambda x: F.linear(F.linear(x, down).relu(), up), lambda rows: [r(rows, 128, dtype=dtype)], counts)


def test_strides_that_differ_for_certain_leave_no_guard():
    def function(x):
        return -x.transpose(0, 1)[..., :32]

    compiled = torchwick.compile(function)
    for x in (r(rows, 2, 64) for rows in (5, 7, 2)):
        assert compiled(x).equal(function(x))
    assert torchwick.stats(compiled).compiles == 2


ALONG_A_DIMENSION = {
    "topk": lambda x: x.topk(3),
    "topk of columns": lambda x: x.topk(2, 0),
    "topk of a transpose": lambda x: x.t().topk(1, dim=0),
    "topk of none": lambda x: x.topk(0),
    "sort": lambda x: x.t().sort(stable=True, dim=0),
    "cummax": lambda x: x[:, ::2].cummax(0),
    "multinomial": lambda x: (x.exp().multinomial(2),),
}


@cases("function", ALONG_A_DIMENSION)
def test_sorts_and_their_kin_keep_their_operands_sizes(function):
    def program(x):
        return [part * 2 for part in function(x)]

    compiled = torchwick.compile(program, dynamic=True, fullgraph=True)
    for x in r(90, 12), r(5, 8), r(7, 40):
        got, want = (torch.manual_seed(0) and each(x) for each in (compiled, program))
        assert all(a.equal(b) for a, b in zip(got, want, strict=True))
    assert (torchwick.stats(compiled).compiles, torchwick.stats(compiled).eager_calls) == (1, 0)
    assert not inner_symbols(torchwick.explain(compiled)(x).graphs[0].ir)
