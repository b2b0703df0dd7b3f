"""The command line of the fuzzers that run in several processes."""

import argparse
import os
import warnings

import torch
from strictness import raise_faults


def start_fuzzing(name, description, count):
    """Sets this process up. Gives the seeds, and how many processes are to share them."""
    parser = argparse.ArgumentParser(prog=name, description=description)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="how many processes; by default, one for each processor")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    raise_faults()
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHWICK_CACHE_MB", "0")  # with a size, a second run uses the captures of the first
    return range(options.first, options.first + options.count), options.jobs
