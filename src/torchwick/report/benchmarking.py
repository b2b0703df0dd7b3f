"""`torchwick bench`."""

from __future__ import annotations

import argparse
import copy
import functools
import os
import re
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from torchwick.errors import Error, GuardFailed
from torchwick.exporting.saving.programs import signature_of
from torchwick.ir.symbolic import example_of, substituted
from torchwick.ir.types import TensorType
from torchwick.ops.quantized import BITS
from torchwick.quantization.api import quantize_with_progress
from torchwick.report.findings import counted
from torchwick.report.listing import duration, printable
from torchwick.report.terminal import BadInput, Steps, opened, print_table
from torchwick.runtime.api import compile, stats
from torchwick.runtime.program import state_of
from torchwick.runtime.stance import set_stance
from torchwick.runtime.verifying import difference

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r".*\.[a-z]{1,11}")


class _Case(NamedTuple):
    name: str
    call: Callable[..., Any]
    inputs: dict[str, Any]


def bench(options: argparse.Namespace) -> int:
    if options.threads:
        torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    with Steps() as steps, torch.no_grad():
        steps.begin(f"Loading {options.model}")
        model, cases = (_saved if os.path.isfile(options.model) else _pretrained)(options)
        results = [_measured(case, options.runs, steps) for case in cases]
        compared = _at_each_precision(cases[0], options, steps) if options.precisions is not None else []
    threads = counted(torch.get_num_threads(), "thread")
    print(printable(f"{options.model}: the median of {counted(options.runs, 'call')} on {threads}"))
    for case in cases:
        shown = [str(TensorType.of(tensor)) for tensor in _tensors(case.inputs)]
        print(f"{case.name}({', '.join(shown[:6] + ['...'] * (len(shown) > 6))})")
    print_table(("Method", "Eager", "torchwick", "Speed-up", "First call", "Results"), (row for row, _ in results))
    counts = stats(model)
    print(f"\n{counted(counts.kernels, 'native kernel')}, {counted(counts.breaks, 'break')}")
    if counts.fallbacks:
        print(f"On PyTorch's kernels: {', '.join(counts.fallbacks)}")
    if compared:
        print()
        print_table(("Precision", "torchwick", "Speed-up", "Weights", "Relative error"), compared)
    for case, (_, problem) in zip(cases, results):
        if problem:
            print(f"torchwick bench: {case.name} differs from eager: {problem}", file=sys.stderr)
    return int(any(problem for _, problem in results))


def _measured(case: _Case, runs: int, steps: Steps) -> tuple[list[str], str]:
    def timed(stance: str) -> tuple[float, Any]:
        inputs = copy.deepcopy(case.inputs)  # a call may write to them
        torch.manual_seed(0)
        with set_stance(stance):
            start = time.perf_counter()
            result = case.call(**inputs)
            return time.perf_counter() - start, result

    steps.begin(f"Running {case.name} eagerly")
    state = [(tensor, tensor.clone()) for tensor in _buffers(case.call)]
    try:
        want = [tensor.clone() for tensor in _tensors(timed("force_eager")[1])]
    except GuardFailed as error:
        raise BadInput(str(error)) from None
    except Exception as error:
        raise Error(f"{case.name} fails in eager on made-up inputs ({type(error).__name__}: {error})") from None
    for tensor, earlier in state:
        tensor.copy_(earlier)
    steps.begin(f"Compiling {case.name}")
    first, got = timed("default")
    problem = next(filter(None, map(difference, _tensors(got), want)), "")
    # In turns, so that other work on the machine slows both alike.
    times = [(timed("force_eager")[0], timed("default")[0]) for _ in steps.each(f"Timing {case.name}", range(runs))]
    eager, ours = map(statistics.median, zip(*times))
    cells = duration(eager), duration(ours), f"{eager / ours:.2f}x", duration(first)
    return [case.name, *cells, "differ" if problem else "same"], problem


def _at_each_precision(case: _Case, options: argparse.Namespace, steps: Steps) -> list[list[str]]:
    """Beside the compiled float32 model. The error is that of the first result, in the L2 norm."""
    models: dict[str, Any] = {"float32": case.call}
    for precision in dict.fromkeys(options.precisions or BITS):
        model = _loaded(options.model)
        quantize_with_progress(model, precision, (), None, functools.partial(steps.each, f"Quantizing to {precision}"))
        models[precision] = compile(model)
    steps.begin("Compiling each precision")
    results = [next(_tensors(model(**case.inputs))) for model in models.values()]
    times = [
        [timeit.timeit(functools.partial(model, **case.inputs), number=1) for model in models.values()]
        for _ in steps.each("Timing each precision", range(options.runs))
    ]
    medians = list(map(statistics.median, zip(*times)))
    errors = [float((result - results[0]).norm() / results[0].norm()) for result in results]
    sizes = [sum(tensor.nbytes for tensor in state_of(model).values()) for model in models.values()]
    return [
        [precision, duration(median), f"{medians[0] / median:.2f}x", decimal(size), f"{error:.3f}"]
        for precision, median, size, error in zip(models, medians, sizes, errors)
    ]


def _buffers(call: Any) -> list[torch.Tensor]:
    return list(getattr(call, "_program", call).buffers())


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors(part)


def _saved(options: argparse.Namespace) -> tuple[Any, list[_Case]]:
    if options.batch or options.length:
        raise BadInput("--batch and --length are for Hugging Face models. Give a program's sizes as in --size s0=8.")
    if options.precisions is not None:
        raise BadInput("--precisions is for Hugging Face models. Quantize a model before it is exported.")
    program = opened(options.model)
    sizes = dict(options.size)
    cases = []
    known = set[str]()
    for name, method in program.methods.items():
        graph: Any = method.graph  # type: ignore[attr-defined]
        types = [value.type for value in graph._graph.inputs]
        symbols = {symbol for type in types for size in type.shape for symbol in getattr(size, "symbols", ())}
        chosen = {symbol: sizes.get(repr(symbol), example_of(symbol)) for symbol in symbols}
        inputs = [_made_up([substituted(size, chosen) for size in type.shape], type.dtype) for type in types]
        cases.append(_Case(name, method, signature_of(graph).join(inputs)[1]))
        known.update(map(repr, symbols))
    if unknown := sorted(sizes.keys() - known):
        raise BadInput(f"the program has no size {unknown[0]}. Those that vary: {', '.join(sorted(known)) or 'none'}.")
    return program, cases


def _made_up(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """One is a valid token, index and mask."""
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)


def _pretrained(options: argparse.Namespace) -> tuple[Any, list[_Case]]:
    name = options.model
    if not os.path.isdir(name) and (not _HUB_NAME.fullmatch(name) or ("/" not in name and _FILE_NAME.fullmatch(name))):
        raise BadInput(f"there is no file or folder {name}")
    if options.size:
        raise BadInput("--size is for saved programs. Use --batch and --length.")
    model = _loaded(name)
    compiled = compile(model)
    return compiled, [_Case("forward", compiled, _inputs_for(model, options.batch or 1, options.length))]


def _loaded(name: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise BadInput(f"{name} is not a file, and Hugging Face models need `pip install transformers`") from None
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(f"{name} is neither a saved program nor a model that transformers can load: {cause}") from None


def _inputs_for(model: Any, batch: int, length: int | None) -> dict[str, Any]:
    config, main = model.config, model.main_input_name
    if main == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {main: torch.randn(batch, getattr(config, "num_channels", 3), *sides)}
    if main != "input_ids" or not hasattr(config, "vocab_size"):
        raise BadInput(f"inputs cannot be made up for a {type(model).__name__}. Export it, and bench the file.")
    most = getattr(config, "max_position_embeddings", None) or sys.maxsize
    if length and length > most:
        raise BadInput(f"--length is {length}, and the model takes at most {most} tokens")
    tokens = torch.randint(config.vocab_size, (batch, length or min(128, most)))
    inputs = {main: tokens, "attention_mask": torch.ones_like(tokens)}
    return inputs | {"decoder_input_ids": tokens.clone()} if getattr(config, "is_encoder_decoder", False) else inputs
