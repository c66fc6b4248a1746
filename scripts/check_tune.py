#!/usr/bin/env python3
"""Runs the recommendations of `spillbench tune --objective no-spill` on Spark, and prints the table of docs/fidelity.md.

Usage: scripts/check_tune.py SPILLBENCH [SCENARIO...], with spark-submit on PATH.
The default scenarios are those of tests/fixtures/tune. The exit status is 1 if a tuned run spills or fails.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

SCENARIO_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/tune"
NO_SPILL = "fits"


def run_spillbench(*arguments: str) -> Any:
    command = [sys.argv[1], *arguments, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run_on_spark(scenario: Path, assignments: list[str]) -> str:
    """Returns the outcome of `scenario` under the KEY=VALUE `assignments`, as a table cell."""
    overrides = [f"--set={assignment}" for assignment in assignments]
    result = run_spillbench("run", str(scenario), "--engine=spark", *overrides)
    if result["outcome"] != "ok":
        return f"fails (`{result['outcome']}`)"
    tasks = [task for step in result["steps"] for stage in step["stages"] for task in stage["tasks"]]
    spilled_bytes = sum(task["disk_bytes_spilled"] for task in tasks)
    if spilled_bytes or any(task["spill_count"] for task in tasks):
        return f"spills {spilled_bytes / 2**20:.1f} MiB"
    return NO_SPILL


def check_scenario(scenario: Path) -> bool:
    """Prints the row of `scenario`. Returns whether the tuned runs, with and without headroom, avoid spill."""
    tune_result = run_spillbench("tune", str(scenario), "--objective=no-spill")
    conf = tune_result["advice"]["conf"]
    tables = tomllib.loads(scenario.read_text())["tables"]
    row_count_factor = 1 + tune_result["headroom"]
    row_count_overrides = [
        f"tables.{name}.rows={round(table['rows'] * row_count_factor)}" for name, table in tables.items()
    ]
    changes = [
        f"`{assignment}`"
        for assignment in conf
        if assignment.split("=")[0] in tune_result["advice"]["changed_keys"]
    ]
    baseline_outcome = run_on_spark(scenario, [])
    tuned_outcomes = [
        run_on_spark(scenario, assignments) for assignments in (conf, conf + row_count_overrides)
    ]
    cells = [f"`{scenario.stem}`", baseline_outcome, ", ".join(changes), *tuned_outcomes]
    print("| " + " | ".join(cells) + " |", flush=True)
    return all(outcome == NO_SPILL for outcome in tuned_outcomes)


def main() -> None:
    scenarios = [Path(name) for name in sys.argv[2:]] or sorted(SCENARIO_DIRECTORY.glob("*.toml"))
    print("| Scenario | As written | Changes | As advised | With 20% more rows |")
    print("| --- | --- | --- | --- | --- |")
    check_results = [check_scenario(scenario) for scenario in scenarios]
    sys.exit(0 if all(check_results) else 1)


if __name__ == "__main__":
    main()
