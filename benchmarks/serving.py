"""The figures beside a plain forward pass: generation, bfloat16, concurrent callers, growth, and the import."""

import argparse
import concurrent.futures
import contextlib
import functools
import os
import statistics
import subprocess
import sys

import machine
import torch
import transformers
from processes import Worker, alternating, answering, in_turns, memory, seconds_per_call
from reporting import duration, report, table
from workloads import MODELS, hub

import torchwick

THREADS, ROUNDS = 2, 3
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prompt(batch):
    ids = torch.randint(1000, 20000, (batch, 32))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def generation():
    smollm2, audio = (
        hub("AutoModelForCausalLM", SMOLLM2),
        {"input_features": torch.randn(1, 80, 3000), "language": "en"},
    )
    for name, model, inputs in [
        ("SmolLM2, batch 1", smollm2, prompt(1)),
        ("SmolLM2, batch 4", smollm2, prompt(4)),
        ("t5-small", hub("AutoModelForSeq2SeqLM", "google-t5/t5-small"), prompt(1)),
        ("whisper-tiny", hub("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"), audio),
    ]:
        settings = inputs | {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False}
        runs = [functools.partial(each.generate, **settings) for each in (model, torchwick.compile(model))]
        assert runs[0]().equal(runs[1]()), name
        eager, ours = alternating(runs, ROUNDS)
        yield (
            f"`generate`, 64 tokens: {name}",
            f"eager {duration(eager)}",
            duration(ours),
            f"{eager / ours:.2f}x as fast",
        )


def decoding():
    model, times = hub("AutoModelForCausalLM", SMOLLM2), []
    compiled, cache = torchwick.compile(model), model(**prompt(1)).past_key_values
    for _ in range(64):
        times.append(seconds_per_call(lambda: compiled(input_ids=torch.tensor([[1000]]), past_key_values=cache)))
    rate, most = (
        sum(weight.nbytes for weight in model.parameters()) / statistics.median(times),
        machine.bandwidth(THREADS),
    )
    rates = f"memory {most / 1e9:.1f} GB/s", f"{rate / 1e9:.1f} GB/s"
    yield "SmolLM2's decoding step reads its weights", *rates, f"{rate / most:.0%}"


def bfloat16():
    for workload in ("bert", "smollm2"):
        with contextlib.ExitStack() as cleanup:
            commands = (
                ["worker.py", workload, s, THREADS, "bfloat16"] for s in ("eager", "torch.compile", "torchwick")
            )
            with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
                workers = list(map(cleanup.enter_context, pool.map(Worker, commands)))
            eager, theirs, ours = in_turns(workers, ROUNDS)
        assert workers[2].facts["error"] <= 2 * workers[0].facts["error"], [worker.facts for worker in workers]
        peers = f"eager {duration(eager)}, `torch.compile` {duration(theirs)}"
        yield f"{workload} in bfloat16", peers, duration(ours), f"{min(eager, theirs) / ours:.2f}x as fast"


def callers():
    model, args = MODELS["minilm"]()
    compiled, calls = torchwick.compile(model, fullgraph=True), 40

    @torch.no_grad()
    def serve(_):
        torch.set_num_threads(1)
        seconds_per_call(compiled, args, calls)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        pool.submit(serve, None).result()
        one, two = alternating([lambda count=count: list(pool.map(serve, range(count))) for count in (1, 2)], ROUNDS)
    torch.set_num_threads(THREADS)
    rates = f"one caller {calls / one:.1f} a second", f"{2 * calls / two:.1f} a second"
    yield "MiniLM, two callers with a thread each", *rates, f"{2 * one / two:.2f}x"


def first_call(tokens):
    """In a worker: how much memory its first call adds."""
    answer, sizes = answering(), {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, max_position_embeddings=5120, **sizes))
    torchwick.compile(torch.sin)(torch.ones(1))
    before = memory()["now"]
    torchwick.compile(model.eval(), fullgraph=True)(torch.ones(1, tokens, dtype=torch.long))
    answer({"bytes": memory()["peak"] - before})


def growth():
    def megabytes(tokens):
        with Worker(["serving.py", "--first-call", tokens]) as worker:
            return worker.facts["bytes"] / 1e6

    short, long = map(megabytes, (512, 5120))
    yield "Memory for a layer over 5,120 tokens", f"512 tokens {short:.0f} MB", f"{long:.0f} MB", f"{long / short:.1f}x"


def importing():
    script = (
        "from time import time as now; a = now(); import torch; b = now(); import torchwick; print(b - a, now() - b)"
    )
    runs = [map(float, subprocess.check_output([sys.executable, "-c", script]).split()) for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*runs))
    yield "`import torchwick`", f"`import torch` {duration(theirs)}", duration(ours), f"{ours / theirs:.1%}"


PARTS = {part.__name__: part for part in (generation, decoding, bfloat16, callers, growth, importing)}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--first-call", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    if options.first_call:
        return first_call(options.first_call)
    os.environ["TORCHWICK_CACHE_MB"] = "0"
    report("serving", table(["What", "Beside", "torchwick", "Ratio"], [r for p in options.parts for r in PARTS[p]()]))


if __name__ == "__main__":
    main()
