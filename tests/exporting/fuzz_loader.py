"""Loads seeded mutations of saved programs, with their checksums made to match, and calls those that load.

A load must end in a program or a `LoadError`, and a call in a result or an exception, within the caps on memory and
time. The cases run in a child process, which is started again after each crash or hang.
"""

import argparse
import collections
import faulthandler
import io
import json
import os
import pathlib
import random
import resource
import signal
import subprocess
import sys
import tempfile
import warnings

MEMORY = 6 << 30  # of address space, of which importing PyTorch takes a good part
SECONDS = 30  # for one case, on a machine that may be busy
LOOP_SECONDS = 2  # a changed `while` may be a valid program that never ends, and is interrupted

INTEGERS = [-1, 0, 1, 2, 3, 5, 64, 10**4, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63), 2**64, 10**30]
ODDITIES = [None, True, False, 0.5, -0.0, 1e308, [], {}, [[]], "", "..", "/dev/zero:1", "__class__", "\ud800", "a\nb"]
ODDITIES += ["x=exit(77),y", "'+str(exit(77))+'", "aten.from_file.default", "aten.save.default", "os:system"]
ODDITIES += [{"float": "nan"}, {"dtype": "bool"}, {"dtype": "float16"}, {"device": "cuda"}, {"complex": [1.0, 2.0]}]
OPERATIONS = "add sub mul truediv floordiv mod pow lshift rshift and_ max min eq lt round float abs".split()  # noqa: SIM905
OPERATIONS += ["sqrt", "exp", "log", "cos", "sin", "tanh"]


def places_in(tree):
    for key, part in tree.items() if type(tree) is dict else enumerate(tree):
        yield tree, key
        if type(part) in (dict, list):
            yield from places_in(part)


def mutate(tree, rng):
    places = list(places_in(tree))
    owner, key = rng.choice(places)
    if rng.random() < 0.5:  # the parts that decide what is computed
        lists = [owner[key] for owner, key in places if key in ("args", "of") and type(owner[key]) is list]
        owner, key = rng.choice([place for each in lists for place in places_in(each)] or places)
    old, way = owner[key], rng.random()
    if way < 0.45 and type(old) is int:
        owner[key] = rng.choice([old + 1, old - 1, old * 2, -old, rng.randrange(12), rng.choice(INTEGERS)])
    elif way < 0.45 and type(old) is bool:
        owner[key] = not old
    elif way < 0.3 and type(old) is str and old in OPERATIONS:
        owner[key] = rng.choice(OPERATIONS)
    elif way < 0.7:  # something that is valid in a like place
        like = [o[k] for o, k in places if type(o[k]) is type(old) and (k == key or type(key) is int)]
        owner[key] = json.loads(json.dumps(rng.choice(like)))
    elif way < 0.8:
        del owner[key]
    elif way < 0.88 and type(owner) is list:
        owner.insert(rng.randrange(len(owner) + 1), json.loads(json.dumps(old)))
    elif way < 0.88:
        owner[rng.choice([odd for odd in ODDITIES if type(odd) is str])] = owner.pop(key)
    else:
        owner[key] = json.loads(json.dumps(rng.choice(ODDITIES + INTEGERS)))


def mutated(contents, rng):
    import specimens

    (header, weights, program), way = specimens.opened(contents), rng.random()
    if way < 0.07:
        return specimens.sealed(header, weights, program, lambda header: mutate(header, rng))
    if way < 0.15:
        damaged = bytearray(contents[:-4])
        for _ in range(rng.choice([1, 1, 2, 8])):
            start = rng.randrange(len(damaged))
            damaged[start : start + rng.choice([1, 1, 1, 1, 0, 9])] = rng.choice([rng.randbytes(1), b"7", b"["])
        return specimens.with_checksum(bytes(damaged))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        mutate(program, rng)
    return specimens.sealed(header, weights, program)


class Endless(BaseException):
    pass


def interrupt(*_):
    raise Endless


def outcome(file, calls, keywords):
    import torchwick

    try:
        program = torchwick.load(file, allow_ops=["specimens::halved"])
    except torchwick.LoadError as error:
        return "out of memory" if isinstance(error.__cause__, MemoryError) else "refused"
    result = "ran"
    for name, args in calls().items():
        try:
            method = program.methods[name]
            signal.setitimer(
                signal.ITIMER_VIRTUAL, LOOP_SECONDS * any(op.endswith("_loop") for op in method.graph.ops())
            )
            str(method.graph)
            method(*args, **keywords)
        except Endless:
            return "looped"
        except Exception:
            result = "raised"
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return result


def work(start, stop):
    import specimens
    import torch

    import torchwick

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGVTALRM, interrupt)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    path, originals = pathlib.Path(os.environ["TORCHWICK_CACHE_DIR"], "program"), []
    for program, calls, keywords in specimens.programs():
        torchwick.save(program, path)
        originals.append((path.read_bytes(), calls, keywords))
    for seed in range(start, stop):
        rng = random.Random(seed)
        contents, calls, keywords = rng.choice(originals)
        path.unlink()  # an earlier program may still map it
        path.write_bytes(mutated(contents, rng))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        with torch.no_grad():
            print(outcome(io.BytesIO(path.read_bytes()) if seed % 2 else path, calls, keywords), flush=True)


def fuzz(start, count):
    """The number of cases with each outcome, and the seeds that failed."""
    outcomes, failures, seed = collections.Counter(), [], start
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TORCHWICK_CACHE_DIR": folder, "TORCHWICK_CACHE_MB": "256"}
        while seed < start + count and len(failures) < 20:
            command = [sys.executable, __file__, "--work", "--start", str(seed), "--count", str(start + count - seed)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as worker:
                for line in worker.stdout:
                    outcomes[line.strip()] += 1
                    failures += [seed] if line.strip() == "out of memory" else []
                    if (seed := seed + 1) % 1000 == 0:
                        print(f"{seed}: {dict(outcomes)}", file=sys.stderr)
            if seed < start + count:
                print(f"seed {seed} crashed or hung, with status {worker.returncode}", file=sys.stderr)
                failures.append(seed)
                seed += 1
    return outcomes, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.start, options.start + options.count)
    outcomes, failures = fuzz(options.start, options.count)
    print(f"{dict(outcomes)}, and {len(failures)} failures {failures or ''}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
