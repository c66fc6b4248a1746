"""The results of the commands: their JSON, their tables, and their display in a notebook."""

import base64
import html
import json
import re
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from spillbench._command import PathLike, run_command
from spillbench._table import Table

MAX_DISPLAYED_PLOT_COUNT = 3


class OutputDirectory:
    """The directory `path`, or else a temporary one that is removed with this object."""

    def __init__(self, path: PathLike | None = None) -> None:
        if path is None:
            path = tempfile.mkdtemp(prefix="spillbench-")
            weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        self.path = Path(path).expanduser().absolute()


class Result(ABC):
    """Prints as its summary. A notebook also shows its first plots."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """The conclusion, as the command prints it."""

    @property
    def plots(self) -> list[Path]:
        """SVG files, each beside a PNG and a CSV. Temporary ones are removed with this result."""
        return []

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        images = [
            f'<img src="data:image/svg+xml;base64,{base64.b64encode(path.read_bytes()).decode()}" '
            f'alt="{html.escape(path.stem)}" style="display: block; max-width: 100%">'
            for path in self.plots[:MAX_DISPLAYED_PLOT_COUNT]
        ]
        return f"<pre>{html.escape(self.summary)}</pre>{''.join(images)}"


class StoredResult(Result):
    """A result in the file or directory `path`, which other commands accept."""

    def __init__(self, directory: OutputDirectory, path: Path) -> None:
        self._directory = directory
        self.path = path

    def _run_command(self, command: str, *arguments: str) -> str:
        # The stored result already has only the names that its own command was allowed to show.
        return run_command([command, str(self.path), *arguments, "--show-names"])

    def _export_table(self, name: str) -> Table:
        return Table(json.loads(self._run_command("export", name)))

    @cached_property
    def summary(self) -> str:
        return self._run_command("export", "summary")

    @cached_property
    def stages(self) -> Table:
        """One row for each stage attempt."""
        return self._export_table("stages")

    @cached_property
    def tasks(self) -> Table:
        """One row for each task attempt. A large sweep stores only each stage's extreme tasks."""
        return self._export_table("tasks")

    @cached_property
    @abstractmethod
    def report(self) -> Path:
        """The HTML report."""

    @property
    def plots(self) -> list[Path]:
        # The Markdown summary links the plots in the order of their importance.
        links = re.findall(
            r"\]\((plots/[\w.-]+\.svg)\)", self.report.with_name("summary.md").read_text("utf-8")
        )
        return [self.report.parent / link for link in dict.fromkeys(links)]


class Run(StoredResult):
    """One run of a scenario, one prediction, or one logged application."""

    def __init__(self, text: str, data: dict[str, Any]) -> None:
        directory = OutputDirectory()
        super().__init__(directory, directory.path / "result.json")
        self.path.write_text(text, "utf-8")
        self.data = data
        """The output of `--json`."""
        self.outcome: str = data["outcome"]
        """`ok`, or the kind of failure, such as `oom_heap`."""

    @cached_property
    def operators(self) -> Table:
        """One row for each operator, with its spill and peak memory."""
        return self._export_table("operators")

    @cached_property
    def findings(self) -> Table:
        """One row for each finding, the costliest first."""
        return self._export_table("findings")

    @cached_property
    def report(self) -> Path:
        directory = self._directory.path / "report"
        self._run_command("report", f"--out={directory}")
        return directory / "index.html"


class Sweep(StoredResult):
    """The runs of a sweep. Its tables have one column for each axis."""

    def __init__(self, directory: OutputDirectory) -> None:
        super().__init__(directory, directory.path)

    @cached_property
    def points(self) -> Table:
        """One row for each run, with its outcome, time, cost and totals."""
        return self._export_table("points")

    @cached_property
    def report(self) -> Path:
        return self.path / "index.html"


class SummarizedResult(Result):
    """A result whose JSON, `data`, has its summary."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    @property
    def summary(self) -> str:
        return str(self.data["summary"])


class Comparison(SummarizedResult):
    """The changes from one result to another."""


class Ranking(SummarizedResult):
    """Many applications, the costliest first."""

    @property
    def applications(self) -> Table:
        """One row for each application."""
        return Table(self.data["applications"])


class Tuning(SummarizedResult):
    """The advice of `tune`. Its times and costs are modelled."""

    def __init__(self, data: dict[str, Any], directory: OutputDirectory) -> None:
        super().__init__(data)
        self._directory = directory

    @property
    def settings(self) -> dict[str, str] | None:
        """The advised Spark settings, or None if no settings within the limits are safe."""
        advice = self.data["advice"]
        return dict(pair.split("=", 1) for pair in advice["conf"]) if advice else None

    @property
    def frontier(self) -> Table:
        """The trade-off between cost and time, by ascending time."""
        return Table(
            {**point["score"], "is_advised": point["is_advised"], "conf": point["conf"]}
            for point in self.data["frontier"]
        )

    @property
    def plots(self) -> list[Path]:
        return sorted(self._directory.path.glob("*.svg"))
