#!/usr/bin/env python3
"""Predicts the job time of each recorded run from the log of every other, and prints the errors as Markdown.

Usage: scripts/time_accuracy.py SPILLBENCH [SUITE_DIRECTORY...]

A suite has one event log for each configuration in its truth.json. The defaults are the grids of
tests/fixtures/advice. The exit status is 1 if a median error is above MAX_MEDIAN_ERROR.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

SUITE_ROOT = Path(__file__).resolve().parent.parent / "tests/fixtures/advice"
MIN_RUN_COUNT = 4
# These runs have settings that `tune` chose, and are not part of a grid.
ADVISED_PREFIX = "advised-"
MAX_MEDIAN_ERROR = 0.1
CLOSE_ERROR = 0.2
# A key that only some configurations set has this value in the others.
DEFAULT_SETTINGS = {"spark.memory.fraction": 0.6, "spark.executor.instances": 1}


class Run(NamedTuple):
    scenario: Path
    scale_factor: float
    settings: dict[str, Any]
    job_ms: int
    startup_ms: int
    """The application's time outside its jobs. The settings hardly change it, so it shows the host's speed."""

    def get_data_per_slot(self) -> float:
        slot_count: int = self.settings["spark.executor.instances"] * self.settings["spark.executor.cores"]
        return self.scale_factor / slot_count


class Pair(NamedTuple):
    """The relative errors of one prediction and of the two baselines."""

    error: float
    is_in_range: bool
    unchanged_error: float
    proportional_error: float
    equal_speed_error: float
    """`error` after scaling the prediction by the ratio of the two runs' start-up times."""


def run_spillbench(*arguments: str | Path) -> bytes:
    return subprocess.run([sys.argv[1], *arguments], check=True, capture_output=True).stdout


def import_runs(suite: Path, scratch: Path) -> list[Run]:
    """Imports the log of each configuration of `suite` in which no job failed."""
    runs = []
    for name, truth in json.loads((suite / "truth.json").read_text()).items():
        if not truth.get("failed") and not name.startswith(ADVISED_PREFIX):
            log, scenario = suite / f"{name}.zstd", scratch / f"{suite.name}-{name}.toml"
            run_spillbench("import", log, "--out", scenario)
            result = json.loads(run_spillbench("inspect", log, "--json"))
            times = (result["job_ms"], result["application_ms"] - result["job_ms"])
            runs.append(
                Run(scenario, truth.get("scale_factor", 1), DEFAULT_SETTINGS | truth["settings"], *times)
            )
    return runs


def predict_pair(source: Run, target: Run) -> Pair:
    settings = target.settings | {"data_scale": target.scale_factor / source.scale_factor}
    overrides = [f"--set={key}={value}" for key, value in settings.items()]
    result = json.loads(run_spillbench("run", source.scenario, "--json", "--schedules=1", *overrides))
    ratio = result["job_ms"] / target.job_ms
    unchanged_ratio = source.job_ms / target.job_ms
    return Pair(
        error=abs(ratio - 1),
        is_in_range=max(ratio, 1 / ratio) <= result["time_uncertainty"],
        unchanged_error=abs(unchanged_ratio - 1),
        proportional_error=abs(unchanged_ratio * target.get_data_per_slot() / source.get_data_per_slot() - 1),
        equal_speed_error=abs(ratio * target.startup_ms / source.startup_ms - 1),
    )


def print_row(label: str, pairs: list[Pair]) -> float:
    """Prints the statistics of `pairs`, and returns the median error."""
    median_error = statistics.median(pair.error for pair in pairs)
    fractions = [
        median_error,
        statistics.mean(pair.error <= CLOSE_ERROR for pair in pairs),
        statistics.mean(pair.is_in_range for pair in pairs),
        statistics.median(pair.unchanged_error for pair in pairs),
        statistics.median(pair.proportional_error for pair in pairs),
        statistics.median(pair.equal_speed_error for pair in pairs),
    ]
    print(
        "| " + " | ".join([label, str(len(pairs)), *(f"{value:.1%}" for value in fractions)]) + " |",
        flush=True,
    )
    return median_error


def main() -> None:
    suites = [Path(name) for name in sys.argv[2:]] or sorted(
        path.parent for path in SUITE_ROOT.glob("*/truth.json")
    )
    headers = ["Application", "Pairs", "Median error", "Within 20%", "In range", "Nothing changes"]
    headers += ["Data over slots", "Median error at equal host speed"]
    print(f"| {' | '.join(headers)} |\n{'| --- ' * len(headers)}|")
    median_errors = []
    with tempfile.TemporaryDirectory() as scratch:
        for suite in suites:
            runs = import_runs(suite, Path(scratch))
            if len(runs) < MIN_RUN_COUNT:
                continue
            pairs = list(itertools.starmap(predict_pair, itertools.permutations(runs, 2)))
            median_errors.append(print_row(f"`{suite.name}`", pairs))
    sys.exit(0 if max(median_errors) <= MAX_MEDIAN_ERROR else 1)


if __name__ == "__main__":
    main()
