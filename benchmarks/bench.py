"""Times workloads under torchwick and its peers, each in a process of its own, and prints a Markdown table.

A shared machine's speed drifts, so the contenders take turns over several rounds, and each gets its median round.
"""

import argparse
import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field

import systems
from workloads import MODELS, PROGRAMS

DEFAULT_WORKLOADS = ["minilm", "bert", "distilgpt2", "resnet50"]
TOLERANCE = 1e-4  # of eager's largest value
SETTLE_SECONDS = 0.3  # for the last contender's threads to stop spinning


@dataclass
class Result:
    first_call: float
    error: float
    rounds: list[float] = field(default_factory=list)

    @property
    def steady(self):
        return statistics.median(self.rounds)

    @property
    def cold_start(self):
        return self.first_call - self.steady


def start_process(arguments, cleanup):
    """A worker and its first answer, or None. Its caches are empty, and its files are removed afterwards."""
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    environment = os.environ | dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TORCHWICK_CACHE_DIR"], folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    command = [sys.executable, *arguments]
    worker = cleanup.enter_context(subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes))
    if answer := worker.stdout.readline():
        return worker, json.loads(answer)
    log.seek(0)
    print(f"  {' '.join(arguments[1:])} failed: {log.read().strip().splitlines()[-1:]}", file=sys.stderr)
    return None


def start_worker(workload, system, threads, cleanup):
    started = start_process([pathlib.Path(__file__).with_name("worker.py"), workload, system, str(threads)], cleanup)
    return started and (started[0], Result(**started[1]))


def measure(workload, options):
    print(f"{workload} ...", file=sys.stderr)
    with contextlib.ExitStack() as cleanup:
        started = {system: start_worker(workload, system, options.threads, cleanup) for system in options.systems}
        running = {system: pair for system, pair in started.items() if pair}
        for _ in range(options.rounds):
            for worker, result in running.values():
                time.sleep(SETTLE_SECONDS)
                print(file=worker.stdin)
                result.rounds.append(json.loads(worker.stdout.readline()))
    return {system: result for system, (_, result) in running.items()}


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def speedup(results):
    """Over the faster of eager and torch.compile."""
    rivals = [results[system].steady for system in ("eager", "torch.compile") if system in results]
    return min(rivals) / results["torchwick"].steady if rivals and "torchwick" in results else None


def print_table(table, names):
    compilers = [name for name in ("torch.compile", "torchwick") if name in names]
    header = ["Workload", *names, "Speed-up", *(f"Cold start, {name}" for name in compilers), "torchwick's error"]
    rows = [header, ["---"] * len(header)]
    for workload, results in table.items():
        steady = [duration(results[name].steady) if name in results else "failed" for name in names]
        cold = [duration(results[name].cold_start) if name in results else "" for name in compilers]
        ratio = f"{speedup(results):.2f}x" if speedup(results) else ""
        error = f"{results['torchwick'].error:.1e}" if "torchwick" in results else ""
        rows.append([workload, *steady, ratio, *cold, error])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    if ratios := list(filter(None, map(speedup, table.values()))):
        mean = statistics.geometric_mean(ratios)
        print(f"\nSpeed-up is over the faster of eager and torch.compile. Its geometric mean is {mean:.2f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*MODELS, *PROGRAMS], default=DEFAULT_WORKLOADS)
    parser.add_argument("--systems", nargs="+", choices=systems.SYSTEMS, default=systems.installed())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    table = {workload: measure(workload, options) for workload in options.workloads}
    print_table(table, options.systems)
    wrong = [f"{w} under {s}" for w, results in table.items() for s in results if not results[s].error <= TOLERANCE]
    if wrong:
        print(f"These differ from eager by more than {TOLERANCE} of its largest value: {', '.join(wrong)}")
    return int(bool(wrong) or any(len(results) < len(options.systems) for results in table.values()))


if __name__ == "__main__":
    sys.exit(main())
