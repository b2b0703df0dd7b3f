"""Quantized models beside the peers at the same precision, and a language model at each precision."""

import argparse
import concurrent.futures
import contextlib
import copy
import functools
import pydoc_data.topics
import statistics
import tempfile

import llama_bench
import systems
import torch
import transformers
from processes import Worker, in_turns, seconds_per_call
from reporting import duration, report, table
from workloads import hub

import torchwick

THREADS, ROUNDS = 2, 5
WORKLOADS = "minilm", "bert", "vit", "resnet50"
PEERS = {"int8": ("onnxruntime", "openvino"), "bfloat16": ("openvino",)}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 512, 128
WARM_UP_RUNS = 6  # after which the loop of `generate` has been compiled too


def measure(workload, names):
    def start(name):
        return Worker(["worker.py", workload, name, THREADS])

    with contextlib.ExitStack() as cleanup, concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        ours = [name for name in names if name.startswith("torchwick")]  # their starts are timed, so alone
        others = [name for name in names if name not in ours]
        workers = {name: cleanup.enter_context(start(name)) for name in ours}
        workers |= zip(others, map(cleanup.enter_context, pool.map(start, others)))
        workers = {name: worker for name, worker in workers.items() if not worker.failed}
        for worker in workers.values():
            worker.ask("warm up")
        medians = in_turns(workers.values(), ROUNDS)
    return {name: worker.facts | {"steady": median} for (name, worker), median in zip(workers.items(), medians)}


def beside_peers(precision, workloads):
    ours = f"torchwick {precision}"
    peers = [f"{peer} {precision}" for peer in PEERS[precision] if peer in systems.installed()]
    names, rows, ratios = ["torchwick", *peers, ours], [], []
    for workload in workloads:
        results = measure(workload, names)
        cells = {name: f"{duration(facts['steady'])} ({facts['l2']:.3f})" for name, facts in results.items()}
        if theirs := [results[name]["steady"] for name in peers if name in results]:
            ratios.append(min(theirs) / results[ours]["steady"])
        start = results[ours]["first_call"] / results["torchwick"]["first_call"]
        ratio = f"**{ratios[-1]:.2f}x**" if theirs else ""
        rows.append([workload, *(cells.get(name, "failed") for name in names), ratio, f"{start:.2f}x"])
    mean = f"The geometric mean is **{statistics.geometric_mean(ratios):.2f}x**." if ratios else ""
    header = ["Workload", "torchwick float32", *names[1:], "Over the faster peer", "Cold start over float32's"]
    report(precision, table(header, rows), mean)


def language_model():
    exact, text = hub("AutoModelForCausalLM", SMOLLM2), " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids[:, :PROMPT_TOKENS]
    wanted = exact(ids).logits.log_softmax(-1)[0]
    models = {"float32": exact} | {
        each: torchwick.quantize(copy.deepcopy(exact), each) for each in ("bfloat16", "int8", "int4")
    }
    compiled = [torchwick.compile(model) for model in models.values()]

    def rates(prompt, new_tokens):
        """Ours, and beside it any peer's, which is run between our rounds."""
        settings = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
        settings["attention_mask"] = torch.ones_like(prompt)
        tokens = max(new_tokens, prompt.numel())
        for each, file in zip(compiled, files):
            run = functools.partial(each.generate, prompt, **settings)
            seconds_per_call(run, calls=WARM_UP_RUNS if new_tokens > 1 else 1)
            peer = functools.partial(llama_bench.rate, file, THREADS, tokens, is_prompt=new_tokens == 1)
            rounds = [(tokens / seconds_per_call(run), peer() if file else 1) for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds))
            ratio = statistics.median(own / other for own, other in rounds)
            yield f"{ours:.0f}, **{ratio:.2f}x** of {theirs:.0f}" if file else f"{ours:.0f}"

    def divergence(model):
        found = model(ids).logits.log_softmax(-1)[0]
        return f"{abs(torch.nn.functional.kl_div(found, wanted, reduction='batchmean', log_target=True)):.4f}"

    def size(model):
        parts = (vars(weight).values() if hasattr(weight, "codes") else [weight] for weight in model.parameters())
        return f"{sum(part.nbytes for each in parts for part in each if torch.is_tensor(part)) / 1e6:.0f} MB"

    with tempfile.TemporaryDirectory() as folder:
        files = [llama_bench.converted(exact, precision, folder) for precision in models]
        decoding = list(rates(ids[:, :8], NEW_TOKENS))
        columns = models, map(size, models.values()), rates(ids, 1), decoding, map(divergence, compiled)
        header = ["Precision", "Weights", "Prompt, tokens/s", "Decoding, tokens/s", "Mean KL"]
        report("language", table(header, zip(*columns)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PEERS, "language"], default=[*PEERS, "language"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    for part in options.parts:
        language_model() if part == "language" else beside_peers(part, options.workloads)


if __name__ == "__main__":
    main()
