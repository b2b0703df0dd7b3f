"""Models that are narrow without `quantize`, beside the same model in eager."""

import argparse
import functools
import importlib.util
import warnings

import torch
import training
from processes import alternating
from reporting import report, table
from workloads import MODELS

import torchwick

THREADS, ROUNDS = 2, 9
WORKLOADS = "minilm", "bert", "smollm2", "resnet50"


def converted(model, args, dtype):
    return model.to(dtype), [each.to(dtype) if each.is_floating_point() else each for each in args]


def under_autocast(model, args):
    def run(*args):
        with torch.autocast("cpu"):
            return model(*args)

    return run, args


def by_torchao(model, args, config):
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, config)())
    return model, args


def by_torch_ao(model, args):
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True), args


WAYS = {
    "bfloat16": functools.partial(converted, dtype=torch.bfloat16),
    "float16": functools.partial(converted, dtype=torch.float16),
    "autocast": under_autocast,
    "torchao weights": functools.partial(by_torchao, config="Int8WeightOnlyConfig"),
    "torchao dynamic": functools.partial(by_torchao, config="Int8DynamicActivationInt8WeightConfig"),
    "torch.ao": by_torch_ao,
}


def gain(eager, ours, rounds=ROUNDS):
    for _ in range(training.WARM_UP_STEPS):
        ours()
    theirs, own = alternating([eager, ours], rounds)
    torchwick.reset()
    return f"{theirs / own:.2f}x"


@torch.no_grad()
def inference(way, workload):
    if workload == "resnet50" and way not in ("bfloat16", "autocast"):
        return ""  # only linear layers are quantized, and eager's float16 convolution takes seconds
    run, args = WAYS[way](*MODELS[workload]())
    return gain(*(functools.partial(each, *args) for each in (run, torchwick.compile(run, fullgraph=True))))


class Autocast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        with torch.autocast("cpu"):
            return self.model(inputs).float()


def training_step(workload):
    (eager, batch), (ours, _) = (training.prepare(workload, Autocast) for _ in range(2))
    inputs = batch()
    return gain(*(functools.partial(step, *inputs) for step in (eager, training.compiled(ours, "torchwick"))), 5)


def main():
    ways = [way for way in WAYS if not way.startswith("torchao") or importlib.util.find_spec("torchao")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="*", choices=ways, default=ways)
    parser.add_argument("--workloads", nargs="+", choices=MODELS, default=WORKLOADS)
    parser.add_argument("--training", nargs="*", choices=training.WORKLOADS, default=training.WORKLOADS)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    warnings.simplefilter("ignore")  # `torch.ao` is deprecated
    rows = [[way, *(inference(way, workload) for workload in options.workloads)] for way in options.ways]
    steps = ", ".join(f"{workload} {training_step(workload)}" for workload in options.training)
    report("narrow models", table(["Model", *options.workloads], rows), f"A training step under autocast: {steps}.")


if __name__ == "__main__":
    main()
