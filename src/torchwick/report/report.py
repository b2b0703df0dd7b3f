"""What `explain` returns."""

from __future__ import annotations

import os

from torchwick.report.findings import Observations
from torchwick.report.page import page
from torchwick.report.text import report_text


class Report(Observations):
    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file and no network. It is also written to `path`, if that is given."""
        text = page(self)
        if path is not None:
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        return text

    def __str__(self) -> str:
        return report_text(self)
