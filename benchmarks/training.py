"""Times whole training steps with AdamW under torchwick, eager and torch.compile, each in a process of its own.

It also compares the loss with eager's over the first steps from one seed, and measures peak memory and its growth.
"""

import argparse
import contextlib
import functools
import pathlib
import statistics
import sys
import time

import torch
from processes import Worker, answering, in_turns, memory, one_round
from reporting import duration, report, table

sys.path.append(str(pathlib.Path(__file__).resolve().parent.parent / "examples"))
SYSTEMS = ("eager", "torch.compile", "torchwick")
WARM_UP_STEPS = 3  # the first makes the optimizer's state, so a compiler may compile again for the second
TOLERANCE = 1e-3


def gpt():
    import train_gpt

    text = torch.tensor(list(train_gpt.read_text(None).encode("ascii", "replace")))
    return train_gpt.GPT(128), lambda: train_gpt.batch_from(text), 1e-3


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return (self.model(**inputs) if isinstance(inputs, dict) else self.model(inputs)).logits


def minilm():
    import transformers

    def batch():
        mask = torch.arange(128) < torch.randint(96, 129, (8, 1))
        return {"input_ids": torch.randint(1000, 20000, (8, 128)), "attention_mask": mask.long()}, torch.randint(2, [8])

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return Logits(transformers.AutoModelForSequenceClassification.from_pretrained(name)), batch, 2e-5


def resnet18():
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = Logits(transformers.ResNetForImageClassification(config))
    return model, lambda: (torch.randn(8, 3, 128, 128), torch.randint(10, [8])), 1e-4


WORKLOADS = {builder.__name__: builder for builder in (gpt, minilm, resnet18)}


def prepare(workload, wrapper=lambda model: model):
    import train_gpt

    torch.manual_seed(0)
    model, batch, rate = WORKLOADS[workload]()
    return train_gpt.training_step(wrapper(model).train(), torch.optim.AdamW(model.parameters(), rate)), batch


def compiled(step, system):
    if system == "torchwick":
        import torchwick

        return torchwick.compile(step, fullgraph=True)
    return torch.compile(step) if system == "torch.compile" else step


def serve(workload, system, threads):
    """Answers each line on its standard input: "round", "memory", or a number of steps to take."""
    answer = answering()
    torch.set_num_threads(threads)
    step, batch = prepare(workload)
    start = time.perf_counter()
    step = compiled(step, system)
    losses = [float(step(*batch())) for _ in range(WARM_UP_STEPS)]
    answer({"cold": time.perf_counter() - start, "losses": losses})
    for request in map(str.strip, sys.stdin):
        if request.isdecimal():
            answer([float(step(*batch())) for _ in range(int(request))])
        else:
            answer(one_round(step, batch()) if request == "round" else memory())


def measure(workload, options):
    print(f"{workload} ...", file=sys.stderr)
    with contextlib.ExitStack() as cleanup:
        command = ["training.py", "--threads", options.threads, "--workloads", workload, "--serve"]
        workers = {system: cleanup.enter_context(Worker([*command, system])) for system in options.systems}
        if any(worker.failed for worker in workers.values()):
            sys.exit(1)
        for system in options.systems[1:]:
            with Worker([*command, system], workers[system].folder) as again:
                workers[system].facts["warm"] = again.facts["cold"]
        for system in SYSTEMS[::2]:  # torch.compile draws other masks
            workers[system].facts["losses"] += workers[system].ask(max(options.steps - WARM_UP_STEPS, 0))
        for worker, steady in zip(workers.values(), in_turns(workers.values(), options.rounds)):
            worker.facts |= worker.ask("memory") | {"steady": steady}
        if workload == "gpt" and options.long_run:
            ours = workers["torchwick"]
            ours.ask(options.long_run)
            growth = (ours.ask("memory")["now"] - ours.facts["now"]) / 1e6
            ours.facts["growth"] = f" Over {options.long_run:,} more steps of gpt, memory grew by {growth:.1f} MB."
    return {system: worker.facts for system, worker in workers.items()}


def loss_gap(results):
    return max(abs(a - b) for a, b in zip(results["torchwick"]["losses"], results["eager"]["losses"]))


def speedup(results):
    return min(results[name]["steady"] for name in results if name != "torchwick") / results["torchwick"]["steady"]


def report_steps(measured):
    def cells(results, names, show):
        return " / ".join(show(results[name]) if name in results else "-" for name in names)

    def start(kind, facts):
        return duration(max(facts[kind] - WARM_UP_STEPS * facts["steady"], 1e-3))

    rows = []
    for workload, results in measured.items():
        steady = [cells(results, [name], lambda facts: duration(facts["steady"])) for name in SYSTEMS]
        starts = [cells(results, SYSTEMS[1:], functools.partial(start, kind)) for kind in ("cold", "warm")]
        peak = cells(results, SYSTEMS[::2], lambda facts: f"{facts['peak'] / 1e6:.0f}")
        rows.append([workload, *steady, f"**{speedup(results):.2f}x**", *starts, peak, f"{loss_gap(results):.0e}"])
    header = ["Step", *SYSTEMS, "Over the faster", "Cold start, theirs / ours", "Warm start"]
    header += ["Peak MB, eager / ours", "Loss gap"]
    mean = statistics.geometric_mean(map(speedup, measured.values()))
    growth = "".join(results["torchwick"].get("growth", "") for results in measured.values())
    report("training", table(header, rows), f"The geometric mean is **{mean:.2f}x**.{growth}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without-torch-compile", action="store_true", help="it takes minutes to start")
    parser.add_argument("--steps", type=int, default=50, help="over which the loss is compared")
    parser.add_argument("--long-run", type=int, default=1000, help="steps of gpt over which memory is watched")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--serve", choices=SYSTEMS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.workloads[0], options.serve, options.threads)
    options.systems = SYSTEMS[::2] if options.without_torch_compile else SYSTEMS
    measured = {workload: measure(workload, options) for workload in options.workloads}
    report_steps(measured)
    # A ReLU that rounds to the other side of zero sets a ResNet's run on another course, so its gap is only shown.
    return int(any(not loss_gap(results) <= TOLERANCE for name, results in measured.items() if name != "resnet18"))


if __name__ == "__main__":
    sys.exit(main())
