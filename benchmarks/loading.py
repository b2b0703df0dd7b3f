"""Times a saved BERT-base from `load` to its first answer, beside `torch.export.load` and a warm `torch.compile`.

Each start is a new process that has imported PyTorch. A first start fills the system's disk cache, and is shown apart.
"""

import argparse
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from reporting import duration, report, table
from workloads import MODELS

TOLERANCE = 1e-4  # of eager's largest value


def save(folder, workload):
    import torchwick

    model, args = MODELS[workload]()
    torch.save((args, model(*args)), folder / "answer.pt")
    torchwick.save(torchwick.export(model, args), folder / "static.torchwick")
    torchwick.save(torchwick.export(model, args, dynamic=True), folder / "dynamic.torchwick")
    torch.export.save(torch.export.export(model, args), folder / "program.pt2")


def with_torchwick(path):
    import torchwick

    return torchwick.load(path)


SYSTEMS = {
    "`torch.export.load` and `torch.compile`": lambda at: torch.compile(torch.export.load(at / "program.pt2").module()),
    "`torchwick.load`": lambda at: with_torchwick(at / "static.torchwick"),
    "`torchwick.load`, any batch and length": lambda at: with_torchwick(at / "dynamic.torchwick"),
}


def start(folder, system):
    args, wanted = torch.load(folder / "answer.pt")
    began = time.perf_counter()
    result = SYSTEMS[system](folder)(*args)
    print(time.perf_counter() - began)
    assert (result - wanted).abs().max() <= TOLERANCE * wanted.abs().max()


def seconds(folder, system, threads):
    caches = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TORCHWICK_CACHE_DIR"], f"{folder}/{[*SYSTEMS].index(system)}")
    command = [sys.executable, __file__, "--threads", str(threads), "--start", folder, system]
    return float(subprocess.check_output(command, env=os.environ | caches, text=True).split()[-1])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=MODELS, default="bert")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.start:
        return start(pathlib.Path(options.start[0]), options.start[1])
    with tempfile.TemporaryDirectory() as folder:
        save(pathlib.Path(folder), options.workload)
        cold, *warm = [[seconds(folder, name, options.threads) for name in SYSTEMS] for _ in range(1 + options.rounds)]
    medians = [statistics.median(times) for times in zip(*warm)]
    rows = [[name, duration(a), duration(b), f"{b / medians[0]:.2f}"] for name, a, b in zip(SYSTEMS, cold, medians)]
    report("loading", table(["From the file to the first answer", "Empty cache", "Warm cache", "Share, warm"], rows))


if __name__ == "__main__":
    main()
