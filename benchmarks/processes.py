"""A contender in a process of its own. It is asked in lines of text, and answers in lines of JSON."""

import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

SETTLE_SECONDS = 0.15  # for the last contender's threads to stop spinning
WARM_UP_CALLS = 24  # TorchScript and torchwick both refine their code after the first calls
ROUND_SECONDS = 0.4
BATCH_SECONDS = 1e-3  # short calls are timed in batches, so that the clock's own cost does not count


class Worker(contextlib.ExitStack):
    """Its caches are in `folder`, which by default is new, and removed afterwards. `facts` is its first answer."""

    def __init__(self, arguments, folder=None):
        super().__init__()
        self.folder = folder or self.enter_context(tempfile.TemporaryDirectory())
        log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        caches = dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TORCHWICK_CACHE_DIR"], self.folder)
        command = [sys.executable, pathlib.Path(__file__).with_name(arguments[0]), *map(str, arguments[1:])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        self._process = subprocess.Popen(command, env=os.environ | caches, text=True, bufsize=1, **pipes)
        self.callback(self._process.communicate)
        self.callback(self._process.kill)
        self.facts = json.loads(self._process.stdout.readline() or "{}")
        self.failed = not self.facts
        if self.failed:
            log.seek(0)
            print(f"  {arguments[1:]} failed: {log.read().strip().splitlines()[-1:]}", file=sys.stderr)

    def ask(self, request):
        time.sleep(SETTLE_SECONDS)
        print(request, file=self._process.stdin)
        return json.loads(self._process.stdout.readline())


def answering():
    """In a worker: a function that sends an answer. Whatever libraries print goes elsewhere."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return lambda answer: print(json.dumps(answer), file=answers)


def memory():
    """In bytes. The peak that `getrusage` gives would include the parent's."""
    status = dict(line.split(":") for line in pathlib.Path("/proc/self/status").read_text().splitlines())
    return {name: int(status[field].split()[0]) * 1024 for name, field in (("peak", "VmHWM"), ("now", "VmRSS"))}


def seconds_per_call(run, args=(), calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        run(*args)
    return (time.perf_counter() - start) / calls


def one_round(run, args):
    calls = max(1, int(BATCH_SECONDS / seconds_per_call(run, args)))
    samples, end = [], time.perf_counter() + ROUND_SECONDS
    while len(samples) < 2 or time.perf_counter() < end:
        samples.append(seconds_per_call(run, args, calls))
    return statistics.median(samples)


def alternating(contenders, rounds):
    """The median time of each function, in this process."""
    times = [[seconds_per_call(run) for run in contenders] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times)))


def in_turns(workers, rounds):
    """The median round of each worker."""
    times = [[worker.ask("round") for worker in workers] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times)))
