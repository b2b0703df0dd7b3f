"""Times workloads under torchwick and its peers, each in a process of its own, and prints Markdown tables.

A shared machine's speed drifts, so the contenders take turns over several rounds, and each gets its median round.
"""

import argparse
import concurrent.futures
import contextlib
import statistics
import sys

import machine
import systems
from processes import Worker, in_turns
from reporting import draw_chart, duration, report, table
from workloads import MODELS, PROGRAMS

TOLERANCE = 1e-4  # of eager's largest value
OURS = "torchwick"
COMPILERS = ("torch.compile", OURS)


def measure(workload, options):
    print(f"{workload} ...", file=sys.stderr)
    with contextlib.ExitStack() as cleanup:

        def start(system, like=None):
            worker = Worker(["worker.py", workload, system, options.threads], like and like.folder)
            return cleanup.enter_context(worker)

        workers = {}
        for system in (system for system in options.systems if system in COMPILERS):  # their starts are timed, so alone
            workers[system] = start(system)
            with Worker(["worker.py", workload, system, options.threads], workers[system].folder) as again:
                workers[system].facts["warm_call"] = again.facts.get("first_call")
        others = [system for system in options.systems if system not in COMPILERS]
        with concurrent.futures.ThreadPoolExecutor(options.threads) as pool:
            workers |= zip(others, pool.map(lambda system: start(system, workers.get(COMPILERS[0])), others))
        running = {system: workers[system] for system in options.systems if not workers[system].failed}
        for worker in running.values():
            worker.ask("warm up")
        for worker, steady in zip(running.values(), in_turns(running.values(), options.rounds)):
            worker.facts |= worker.ask("memory") | {"steady": steady}
    return {system: worker.facts for system, worker in running.items()}


def fastest_peer(results):
    return min((system for system in results if system != OURS), key=lambda system: results[system]["steady"])


def speedup(results, peer=None):
    return results[peer or fastest_peer(results)]["steady"] / results[OURS]["steady"]


def is_compared(results):
    return OURS in results and len(results) > 1


def report_speed(section, measured, names, *notes):
    rows = [
        [
            workload,
            *(duration(results[name]["steady"]) if name in results else "failed" for name in names),
            f"**{speedup(results):.2f}x**" if is_compared(results) else "",
            f"{results[OURS]['error']:.0e}" if OURS in results else "",
        ]
        for workload, results in measured.items()
    ]
    ratios = [speedup(results) for results in measured.values() if is_compared(results)]
    mean = (
        ratios and f"Over the fastest peer of each, the geometric mean is **{statistics.geometric_mean(ratios):.2f}x**."
    )
    if rows:
        report(section, table(["Workload", *names, "Over the fastest", "Error"], rows), " ".join([mean or "", *notes]))


def report_starts(measured):
    def starts(results, call):
        theirs, ours = (max(results[system][call] - results[system]["steady"], 1e-3) for system in COMPILERS)
        return duration(theirs), duration(ours), f"1/{theirs / ours:.0f}"

    rows = [
        [
            workload,
            *starts(results, "first_call"),
            *starts(results, "warm_call"),
            f"{(results[OURS]['peak'] - results['eager']['peak']) / 1e6:+.0f} MB",
        ]
        for workload, results in measured.items()
        if results.keys() >= {"eager", *COMPILERS}
    ]
    header = ["Workload", "Cold, `torch.compile`", "ours", "Share", "Warm, `torch.compile`", "ours", "Share"]
    if rows:
        report("starts", table([*header, "Peak memory over eager's"], rows))


def bars(results):
    shown = dict.fromkeys([COMPILERS[0], fastest_peer(results), OURS])
    return [(system, results["eager"]["steady"] / results[system]["steady"]) for system in shown if system in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*MODELS, *PROGRAMS], default=[*MODELS, *PROGRAMS])
    parser.add_argument("--systems", nargs="+", choices=systems.SYSTEMS, default=systems.installed())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    peak, measured = 0, {}
    for workload in options.workloads:
        peak, measured[workload] = max(peak, machine.peak(options.threads)), measure(workload, options)
    models, programs = ({w: r for w, r in measured.items() if w in kind} for kind in (MODELS, PROGRAMS))
    shares = [
        f"{workload} {results['eager']['operations'] / results[OURS]['steady'] / peak:.0%}"
        for workload, results in models.items()
        if results.keys() >= {"eager", OURS}
    ]
    limits = f"{peak / 1e9:.0f} GFLOP/s, and memory gives {machine.bandwidth(options.threads) / 1e9:.0f} GB/s."
    usage = f"Of that peak, a whole forward pass reaches: {', '.join(shares)}." if shares else ""
    report_speed("models", models, options.systems, f"The multiply-add peak is {limits}", usage)
    report_speed("programs", programs, options.systems)
    report_starts(measured)
    if charted := [(workload, bars(r)) for workload, r in models.items() if r.keys() >= {"eager", OURS}]:
        draw_chart(charted)
    wrong = [
        f"{w} under {s}" for w, results in measured.items() for s in results if not results[s]["error"] <= TOLERANCE
    ]
    if wrong:
        print(f"These differ from eager by more than {TOLERANCE} of its largest value: {', '.join(wrong)}")
    return int(bool(wrong) or any(len(results) < len(options.systems) for results in measured.values()))


if __name__ == "__main__":
    sys.exit(main())
