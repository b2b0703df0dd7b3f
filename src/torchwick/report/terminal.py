"""What the commands share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from torchwick.errors import LoadError
from torchwick.exporting.saving.api import load
from torchwick.report.listing import printable
from torchwick.runtime.program import Program


class BadInput(Exception):
    """The command cannot start on what it was given."""


class Steps:
    """Progress on standard error: a live line in a terminal, and a line for each step elsewhere."""

    def __init__(self) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self._console = Console(stderr=True)
        is_live = self._console.is_terminal
        self._progress = Progress(*columns, console=self._console, transient=True, disable=not is_live)

    def __enter__(self) -> Steps:
        if self._console.is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def begin(self, step: str, total: int | None = None) -> None:
        for task in self._progress.task_ids:
            self._progress.remove_task(task)
        self._task = self._progress.add_task(printable(step), total=total)
        if not self._console.is_terminal:
            self._console.out(f"{printable(step)}...", highlight=False)

    def each(self, step: str, items: Sequence[Any]) -> Iterator[Any]:
        self.begin(step, len(items))
        for item in items:
            yield item
            self._progress.advance(self._task)


def opened(path: str) -> Program:
    try:
        return load(path)
    except LoadError as error:
        raise BadInput(str(error)) from None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The cells are text, whatever they hold."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    console.line()
    console.print(table)
