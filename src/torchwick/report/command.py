"""The `torchwick` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.filesize import decimal

from torchwick import __version__
from torchwick.errors import Error
from torchwick.host import cache
from torchwick.ops.quantized import BITS
from torchwick.report import benchmarking, scripts, showing
from torchwick.report.doctor import cache_contents, doctor
from torchwick.report.terminal import BadInput

_EXIT_CODES = """exit codes:
  0    it worked
  1    a model failed, its results differ from eager's, or `doctor` found no working native code
  2    a wrong argument, or a file that cannot be opened
  130  interrupted
`run` gives the script's own code."""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be outside the console's code page
    try:
        code: int = options.action(options)
        sys.stdout.flush()
        return code
    except (BadInput, Error) as error:
        print(f"torchwick {options.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchwick",
        description="A graph-capture stack and CPU compiler for PyTorch programs.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"torchwick {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, action: object, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        added.set_defaults(action=action)
        return added

    run = command("run", scripts.run, "run a script unedited, with torch.compile meaning torchwick.compile")
    run.add_argument("--check", action="store_true", help="compare every compiled call with eager")
    run.add_argument("script", nargs=argparse.PARSER, metavar="script.py", help="a Python file, and its arguments")

    bench = command("bench", benchmarking.bench, "time a saved program or a Hugging Face model against eager")
    bench.add_argument("model", help="a saved program, or the name or folder of a Hugging Face model")
    bench.add_argument("--batch", type=_positive, help="for a Hugging Face model (default: 1)")
    bench.add_argument("--length", type=_positive, help="its number of tokens (default: 128, or its most)")
    bench.add_argument(
        "--size", type=_size, action="append", default=[], metavar="s0=N", help="a dynamic size of a saved program"
    )
    bench.add_argument(
        "--precisions", nargs="*", choices=BITS, help="also compare its time, size and error at these (default: all)"
    )
    bench.add_argument("--runs", type=_positive, default=20, help="timed calls of each (default: %(default)s)")
    bench.add_argument("--threads", type=_positive, help="(default: PyTorch's)")

    show = command("show", showing.show, "describe a saved program")
    show.add_argument("file", help="what torchwick.save wrote")
    show.add_argument("--graph", action="store_true", help="print each method's graph too")
    show.add_argument("--weights", action="store_true", help="list every parameter and buffer too")

    kept = command("cache", _cache, "show or clear the disk cache")
    kept.add_argument("what", nargs="?", choices=("show", "clear"), default="show", help="(default: show)")

    command("doctor", doctor, "describe this installation for a bug report, and try native code")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    name, equals, number = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like s0=8; `torchwick show` gives the names")
    return name, _positive(number)


def _cache(options: argparse.Namespace) -> int:
    before = cache_contents()
    if options.what == "show":
        limit = decimal(cache.limit()) if cache.limit() else "0, which turns it off"
        lines = [f"Folder: {cache.folder()}", f"Holds:  {before}", f"Limit:  {limit}"]
        Console().out(*lines, "TORCHWICK_CACHE_DIR and TORCHWICK_CACHE_MB change these.", sep="\n", highlight=False)
        return 0
    cache.shrink_to(0)
    if cache.entries():
        raise Error(f"{cache_contents()} could not be removed from {cache.folder()}")
    print(f"Removed {before} from {cache.folder()}")
    return 0
