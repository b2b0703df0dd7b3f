"""Hides private names from torchwick, one in each forked child, and checks what programs then give.

python tests/host/missing_names.py [NAME...]      all of them by default
"""

import copy
import importlib.util
import io
import multiprocessing
import sys
import threading
import warnings

import llvmlite.binding
import torch
import torch._dynamo  # an optimizer would load it in each child
from torch.utils.checkpoint import checkpoint

FORKING = multiprocessing.get_context("fork")
LLVMLITE_NAMES = [
    "llvmlite.binding.get_host_cpu_features",
    "llvmlite.binding.initialize_native_target",
    "llvmlite.binding.create_mcjit_compiler",
    "llvmlite.binding.parse_assembly",
    "llvmlite.binding.add_symbol",
    "llvmlite.binding.ObjectFileRef",
    "llvmlite.binding.ExecutionEngine.get_function_address",
]


@torch.library.custom_op("missing_names::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, grad: grad * 3)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def inference(compile):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    run = compile(model)
    with torch.no_grad():
        results = [run(x) for _ in range(25)]
        model.register_forward_hook(lambda module, args, result: result + 1)
        with torch.autocast("cpu"), torch.profiler.profile():
            return results, run(x).float()


def writes(compile):
    x = torch.ones(3)
    return compile(lambda x: x.add_(1) * x.sum().item(), fullgraph=False)(x), x, x._version > 0


def branches(compile):
    x = torch.ones(3, requires_grad=True)
    result = compile(lambda x: x * 2 if x.sum() > 0 else -x, fullgraph=False)(x)
    return result, torch.autograd.grad(result.sum(), x)


def gradients(compile):
    x = torch.randn(3, requires_grad=True)
    run = compile(lambda x: Reverse.apply(triple(x)).sin().sum(), fullgraph=False)
    results = run(x), checkpoint(compile(lambda x: x.sin().sum()), x, use_reentrant=False)
    (slope,) = torch.autograd.grad(compile(torch.sin)(x).sum(), x, create_graph=True)
    return [torch.autograd.grad(result, x) for result in (*results, slope.sum())]


def training(compile):
    weight = torch.randn(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight])

    def step():
        weight.square().sum().backward()
        optimizer.step()

    compile(step, fullgraph=False)()
    return weight


def transforms(compile):
    x = torch.randn(2, 3)
    return compile(lambda x: torch.vmap(torch.sum)(x))(x), torch.vmap(compile(torch.sum))(x)


def conjugates(compile):
    return compile(lambda z: (z.conj() * z).real + z.conj().imag, fullgraph=False)(torch.randn(3, dtype=torch.cfloat))


PROGRAMS = (inference, writes, branches, gradients, training, transforms, conjugates)


def outcome(program, compile):
    torch.manual_seed(0)
    return program(compile)


def check_toolkit(torchwick):
    """These have no eager way to fall back on, so they may refuse."""
    model, x, elsewhere = torch.nn.Linear(4, 4), torch.randn(2, 4), []

    def look_from_another_thread():
        thread = threading.Thread(target=lambda: elsewhere.append((torch.compiler.is_compiling(), Reverse.apply(x))))
        thread.start()
        thread.join()

    def fake():
        with torchwick.FakeMode() as mode:
            look_from_another_thread()
            assert copy.deepcopy(model)(mode.from_tensor(x)).shape == x.shape
        assert elsewhere[0][0] is False and elsewhere[0][1].equal(x)
        return model

    def saved():
        torchwick.save(torchwick.export(model, (x,)), file := io.BytesIO())
        return torchwick.load(io.BytesIO(file.getvalue()))

    for capture in (fake, saved, lambda: torchwick.trace(model, x), lambda: torchwick.make_graph(model)(x)):
        try:
            torch.testing.assert_close(capture()(x), model(x))
        except torchwick.Error as error:
            assert torch.__version__ in str(error), error


def import_torchwick(is_hidden):
    """Only torchwick misses a name, since PyTorch's own code would follow a change of it."""
    spec = importlib.util.find_spec("torchwick")
    package = sys.modules["torchwick"] = importlib.util.module_from_spec(spec)
    compatibility = importlib.import_module("torchwick.host.compatibility")
    resolve = compatibility.resolve
    compatibility.resolve = lambda path, *root: compatibility.ABSENT if is_hidden(path) else resolve(path, *root)
    spec.loader.exec_module(package)
    return package


def names_looked_up():
    names = {}
    torchwick = import_torchwick(lambda path: names.setdefault(path))
    torchwick.compile(torch.sin, backend="eager")(torch.ones(1))
    return [name for name in names if name not in sys.modules and not name.startswith("llvm")]


def check_without(name):
    version = torch.__version__
    if name in LLVMLITE_NAMES:
        *owners, last = name.split(".")[2:]
        delattr(getattr(llvmlite.binding, *owners) if owners else llvmlite.binding, last)
        version = llvmlite.__version__
    with warnings.catch_warnings(record=True, action="always") as caught:
        torchwick = import_torchwick(name.__eq__)
        for program in PROGRAMS:
            got = outcome(program, lambda target, fullgraph=True: torchwick.compile(target, fullgraph=fullgraph))
            torch.testing.assert_close(got, outcome(program, lambda target, fullgraph=True: target))
        check_toolkit(torchwick)
    messages = [str(warning.message) for warning in caught if warning.category is torchwick.TraceWarning]
    assert len(messages) == 1 and version in messages[0], messages


def passes_without(name):
    child = FORKING.Process(target=check_without, args=(name,), name=f"without {name}")
    child.start()
    child.join()
    return child.exitcode == 0


def all_names():
    with FORKING.Pool(1) as pool:
        return [*pool.apply(names_looked_up), *LLVMLITE_NAMES]


def main(names):
    torch.set_num_threads(1)
    failed = [name for name in names or all_names() if not passes_without(name)]
    return f"Failed without {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
