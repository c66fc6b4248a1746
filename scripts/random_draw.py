#!/usr/bin/env python3
"""Generates random scenarios, records Spark baselines, and prints the tables of results/fidelity.md.

random_draw.py draw DIRECTORY --seed 2 --count 50 [--kind queries]
SPARK_HOME=... random_draw.py record SPILLBENCH DIRECTORY/*.toml --spark-version 4.3
random_draw.py score SPILLBENCH DIRECTORY/*.toml
"""

import argparse
import json
import statistics
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from random_queries import generate_answer_scenario, generate_query_scenario
from random_scenarios import generate_scenario

GENERATORS = {
    "steps": generate_scenario,
    "queries": generate_query_scenario,
    "answers": generate_answer_scenario,
}
SPARK_TIMEOUT_SECONDS = 400
EXACT_METRICS = {
    *("shuffle records written", "shuffle records read"),
    *("memory spilled", "peak execution memory", "cached blocks"),
}
# The fields that validation reads. A full result is twenty times as large.
RETAINED_FIELDS = {
    *("engine", "outcome", "pool_bytes", "page_bytes", "failure", "consumer", "spark_message", "steps"),
    *("op", "answer", "rows", "digest", "storage", "cached_blocks", "memory_bytes", "disk_bytes", "stages"),
    *("tasks", "partition", "failed", "memory_bytes_spilled", "disk_bytes_spilled", "peak_execution_memory"),
    *("shuffle_write_bytes", "shuffle_write_records", "shuffle_read_bytes", "shuffle_read_records"),
}


def write_scenarios(arguments: argparse.Namespace) -> None:
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for index in range(arguments.count):
        name, text = GENERATORS[arguments.kind](arguments.seed, index)
        (arguments.directory / f"{name}.toml").write_text(text)


def has_concurrent_tasks(scenario: dict[str, Any]) -> bool:
    return bool(
        scenario["spark"]["spark.executor.cores"] * scenario["spark"].get("spark.executor.instances", 1) > 1
    )


def filter_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in RETAINED_FIELDS}


def record_baselines(arguments: argparse.Namespace) -> None:
    """Records only the runs that a baseline lacks, so an interrupted invocation can be resumed."""
    for path in arguments.cases:
        scenario = tomllib.loads(path.read_text())
        baseline_path, partial_path = path.with_suffix(".json"), path.with_suffix(".partial")
        runs = json.loads(baseline_path.read_text()) if baseline_path.exists() else []
        missing_run_count = (arguments.racing_runs if has_concurrent_tasks(scenario) else 1) - len(runs)
        if scenario["spark_version"] != arguments.spark_version or missing_run_count <= 0:
            continue
        options = [
            f"--repeat={missing_run_count}",
            f"--record={partial_path}",
            f"--timeout={SPARK_TIMEOUT_SECONDS}",
        ]
        subprocess.check_output([arguments.spillbench, "run", path, "--engine=spark", *options])
        runs += json.loads(partial_path.read_text(), object_hook=filter_fields)
        if not runs[-1]["engine"].startswith(f"spark {arguments.spark_version}."):
            raise SystemExit(f"found {runs[-1]['engine']}: set SPARK_HOME to Spark {arguments.spark_version}")
        partial_path.write_text(json.dumps(runs, separators=(",", ":")) + "\n")
        partial_path.replace(baseline_path)
        print(path.stem, *(run["outcome"] for run in runs), flush=True)


@dataclass
class CaseResult:
    """The validation result of one engine on one scenario, with the Spark baseline runs."""

    scenario: dict[str, Any]
    spark_runs: list[dict[str, Any]]
    validation: dict[str, Any]

    @classmethod
    def from_validation(cls, binary: str, path: Path, engine: str) -> "CaseResult":
        spark_runs = json.loads(path.with_suffix(".json").read_text())
        # A mismatch exits with status 1 but still prints the JSON result.
        command = [binary, "validate", str(path), f"--engine={engine}", "--json"]
        process = subprocess.run(command, check=False, capture_output=True, text=True)
        if not process.stdout:
            raise SystemExit(process.stderr)
        return cls(tomllib.loads(path.read_text()), spark_runs, json.loads(process.stdout))

    def is_within_tolerance(self) -> bool:
        return not self.validation["misses"]

    def has_wrong_outcome(self) -> bool:
        return any(mismatch.startswith("outcome") for mismatch in self.validation["misses"])

    def is_misclassified(self) -> bool:
        """Whether the outcome, or the presence of spill in a step, differs from Spark's."""
        spill_metrics = [
            metric for metric in self.validation["figures"] if metric["figure"] == "disk spilled"
        ]
        return self.has_wrong_outcome() or any(
            0 in (metric["ours"], clamp_to_spark_range(metric)) and compute_relative_error(metric)
            for metric in spill_metrics
        )

    def is_exact(self) -> bool:
        """Excludes compressed sizes, which depend on row order."""
        exact_metrics = [metric for metric in self.validation["figures"] if metric["figure"] in EXACT_METRICS]
        return self.is_within_tolerance() and not any(map(compute_relative_error, exact_metrics))

    def has_spark_failure(self) -> bool:
        return any(run["outcome"] != "ok" for run in self.spark_runs)

    def has_spark_spill(self) -> bool:
        stages = [stage for run in self.spark_runs for step in run["steps"] for stage in step["stages"]]
        return any(task["disk_bytes_spilled"] for stage in stages for task in stage["tasks"])

    def is_predicted_safe(self) -> bool:
        return self.validation["outcome"] == "ok" and not self.validation["at_risk"]


def clamp_to_spark_range(metric: dict[str, Any]) -> int:
    return int(min(max(metric["ours"], metric["spark_lowest"]), metric["spark_highest"]))


def compute_relative_error(metric: dict[str, Any]) -> float:
    """Error relative to the nearest value in Spark's range; 100% if only Spark's value is 0."""
    return float(
        abs(metric["ours"] - clamp_to_spark_range(metric))
        / (clamp_to_spark_range(metric) or metric["ours"] or 1)
    )


def compute_relative_range(metric: dict[str, Any]) -> float:
    return float((metric["spark_highest"] - metric["spark_lowest"]) / (metric["spark_highest"] or 1))


def format_median_and_max(
    cases: list[CaseResult], compute_deviation: Callable[[dict[str, Any]], float]
) -> str:
    """Formats the median and maximum of each case's largest deviation. Failed jobs have no metrics."""
    case_maxima = [
        max(map(compute_deviation, metrics)) for case in cases if (metrics := case.validation["figures"])
    ]
    return f"{statistics.median(case_maxima):.1%} / {max(case_maxima):.0%}" if case_maxima else ""


def print_table(engine: str, results: list[CaseResult]) -> None:
    groups: dict[str, list[CaseResult]] = {}
    for case in sorted(results, key=lambda case: case.scenario["description"]):
        groups.setdefault(case.scenario["description"], []).append(case)
    groups["**one core**"] = [case for case in results if not has_concurrent_tasks(case.scenario)]
    groups["**several cores**"] = [case for case in results if has_concurrent_tasks(case.scenario)]
    headers = [engine.capitalize(), "Cases", "Spark spilled / failed", "Within tolerance", "Exact"]
    headers += [
        "Error: median / worst",
        "Wrong predictions",
        "Missed failures",
        "Spark's spread: median / worst",
    ]
    rows = [headers, ["---"] + ["---:"] * (len(headers) - 1)]
    for name, cases in groups.items():
        passed_count = sum(map(CaseResult.is_within_tolerance, cases))
        cells = [
            name,
            len(cases),
            f"{sum(map(CaseResult.has_spark_spill, cases))} / {sum(map(CaseResult.has_spark_failure, cases))}",
            f"{passed_count} ({passed_count / max(len(cases), 1):.0%})",
            f"{sum(map(CaseResult.is_exact, cases)) / max(len(cases), 1):.0%}",
            format_median_and_max(cases, compute_relative_error),
            sum(map(CaseResult.is_misclassified, cases)),
            sum(case.is_predicted_safe() and case.has_spark_failure() for case in cases),
            format_median_and_max(
                [case for case in cases if len(case.spark_runs) > 1], compute_relative_range
            ),
        ]
        rows.append([str(cell) for cell in cells])
    print(*(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")


def print_accuracy(arguments: argparse.Namespace) -> None:
    for engine in ("native", "model"):
        results = [CaseResult.from_validation(arguments.spillbench, path, engine) for path in arguments.cases]
        print_table(engine, results)
        for case in results:
            for mismatch in case.validation["misses"]:
                print(f"{engine}, {case.validation['name']}: {mismatch}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    draw_parser = commands.add_parser("draw")
    draw_parser.add_argument("directory", type=Path)
    draw_parser.add_argument("--seed", type=int, required=True)
    draw_parser.add_argument("--count", type=int, required=True)
    draw_parser.add_argument("--kind", choices=GENERATORS, default="steps")
    draw_parser.set_defaults(command=write_scenarios)
    record_parser = commands.add_parser("record")
    record_parser.add_argument("spillbench")
    record_parser.add_argument("cases", type=Path, nargs="+")
    record_parser.add_argument("--spark-version", required=True, help="cases of other versions are skipped")
    record_parser.add_argument("--racing-runs", type=int, default=3, help="runs of a case with several cores")
    record_parser.set_defaults(command=record_baselines)
    score_parser = commands.add_parser("score")
    score_parser.add_argument("spillbench")
    score_parser.add_argument("cases", type=Path, nargs="+")
    score_parser.set_defaults(command=print_accuracy)
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
