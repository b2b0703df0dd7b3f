"""`torchwick run`."""

from __future__ import annotations

import argparse
import functools
import os
import runpy
import sys
from typing import Any

import torch

from torchwick.report.terminal import BadInput
from torchwick.runtime.api import compile


def run(options: argparse.Namespace) -> int:
    script = options.script[0]
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise BadInput(f"{script} is not a file that can be read")
    earlier = torch.compile, sys.argv, list(sys.path)
    torch.compile = _checking if options.check else compile
    sys.argv = list(options.script)
    sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))]
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    finally:
        torch.compile, sys.argv, sys.path[:] = earlier
    return 0


@functools.wraps(compile)
def _checking(model: Any = None, *, options: Any = None, **settings: Any) -> Any:
    return compile(model, options={**(options or {}), "check": True}, **settings)
