"""Runs programs of a module that the test writes. It prints, for each, whether its capture came from the disk cache."""

import importlib
import json
import sys

import torch
from oracle import assert_compiled, assert_same

import torchwick


def main(folder):
    sys.path.insert(0, folder)
    module = importlib.import_module("subject")
    loaded = {}
    for name, build in module.PROGRAMS.items():
        torch.manual_seed(0)
        with module.setting(name):
            function, calls = build()
            compiled = torchwick.compile(function)
            for args in calls:
                assert_same(*(module.observed(each, args) for each in (compiled, function)), atol=1e-4, rtol=1e-4)
        assert_compiled(compiled)
        stats = torchwick.stats(compiled)
        loaded[name] = stats.loaded == stats.compiles
    print(json.dumps([loaded, "torchwick.schedule.pipeline" in sys.modules]))


if __name__ == "__main__":
    main(*sys.argv[1:])
