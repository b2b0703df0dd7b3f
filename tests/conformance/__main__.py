"""Runs PyTorch's OpInfo database through torchwick, and prints how many entries got each verdict."""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import random
import sys
import traceback
import warnings

import torch
from checks import CHECKS
from samples import entries, unwrap_seeding

sys.path.append(str(pathlib.Path(__file__).parent.parent))
from strictness import raise_faults

WRONG = "WRONG"
SECONDS_PER_ENTRY = 600
BATCH = 20


def judge(check, ops, answer, options):
    for op in ops:
        try:
            answer.send((CHECKS[check](op, options.samples), ""))
        except Exception as error:
            if options.verbose:
                traceback.print_exc()
            answer.send((WRONG, " ".join(f"{type(error).__name__}: {error}".split())[:200]))


def start(check, batch, options):
    context = multiprocessing.get_context("fork")
    receiver, answer = context.Pipe(duplex=False)
    child = context.Process(target=judge, args=(check, batch, answer, options))
    child.start()
    answer.close()
    return receiver, child


def verdicts(check, ops, options):
    """Entries run in batches in child processes. After a crash, the rest of the batch goes to a new one."""
    pending, running = [ops[first : first + BATCH] for first in range(0, len(ops), BATCH)], {}
    while pending or running:
        while pending and len(running) < options.jobs:
            batch = pending.pop()
            receiver, child = start(check, batch, options)
            running[receiver] = batch, child
        for receiver in multiprocessing.connection.wait(running, SECONDS_PER_ENTRY) or list(running):
            batch, child = running[receiver]
            try:
                verdict = receiver.recv() if receiver.poll() else None
            except EOFError:
                verdict = None
            yield batch.pop(0).full_name, *(verdict or (WRONG, "the process crashed or hung"))
            if not batch or not verdict:
                pending += [batch] if batch else []
                del running[receiver]
                child.kill()
                child.join()


def main():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("names", nargs="*", help="the entries to run; all by default")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--entries", type=int, help="run a seeded choice of this many entries")
    parser.add_argument("--samples", type=int, help="run at most this many samples of each entry and dtype")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="run this many processes at once")
    parser.add_argument("--verbose", action="store_true", help="name the entries under each verdict")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["TORCHWICK_CACHE_MB"] = "0"
    unwrap_seeding()
    raise_faults()
    known = entries()
    if unknown := set(options.names) - known.keys():
        parser.error(f"no such entry: {', '.join(sorted(unknown))}")
    names = options.names or random.Random(0).sample(list(known), options.entries or len(known))
    failed = False
    for check in options.checks:
        groups = collections.defaultdict(list)
        for name, verdict, detail in verdicts(check, [known[name] for name in names], options):
            groups[verdict].append(name)
            if verdict == WRONG:
                print(f"{WRONG} {check} {name}: {detail}", flush=True)
        print(f"{check}, {len(names)} entries")
        for verdict, members in sorted(groups.items()):
            listed = f": {' '.join(sorted(members))}" if options.verbose else ""
            print(f"  {len(members):4} {len(members) / len(names):6.1%}  {verdict}{listed}", flush=True)
        failed |= WRONG in groups
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
