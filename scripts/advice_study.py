#!/usr/bin/env python3
"""Check `tune`'s advice on real Spark. Run Spark on an otherwise idle machine.

record DATA [APPLICATION:CONFIGURATION...]         runs the grids and the failing configurations
follow BINARY DATA [APPLICATION:CONFIGURATION...]  tunes each starting point from its log, and runs the advice
repeat BINARY DATA                                 alternates the advice with each grid's cheapest point
score BINARY                                       prints the tables of results/advice.md

The applications are in tests/fixtures/advice/applications.py, and their logs are stored beside it. DATA/sf1 and
DATA/sf0.3 hold these TPC-DS tables: date_dim, item, reason, store, store_returns, store_sales and web_sales.
See record_applications.py for the packages to install.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

STUDY_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/advice"
TUNE_LIMITS = ["--nodes", "1", "--node-cores", "2", "--node-memory", "16g"]
MIB_PER_UNIT = {"m": 1, "g": 1024}


def build_settings(executor_count: int, core_count: int, heap_mib: int, partitions: int = 200) -> Settings:
    return {
        "spark.executor.instances": executor_count,
        "spark.executor.cores": core_count,
        "spark.executor.memory": f"{heap_mib}m",
        "spark.sql.shuffle.partitions": partitions,
    }


GRID_APPLICATIONS = ["etl", "warehouse", "sessions"]
SPILLING_STARTS = {
    "2x1-700m-tight": build_settings(2, 1, 700) | {"spark.memory.fraction": 0.15},
    "1x2-1024m-p8-tight": build_settings(1, 2, 1024, 8) | {"spark.memory.fraction": 0.1},
}
OVERSIZED_STARTS = {"1x2-8192m": build_settings(1, 2, 8192), "2x1-4096m": build_settings(2, 1, 4096)}
GRID = {
    **SPILLING_STARTS,
    **OVERSIZED_STARTS,
    "1x1-640m-p4": build_settings(1, 1, 640, 4),
    "1x1-1024m": build_settings(1, 1, 1024),
    "1x2-640m": build_settings(1, 2, 640),
    "1x2-640m-p4": build_settings(1, 2, 640, 4),
    "1x2-1024m": build_settings(1, 2, 1024),
    "1x2-1024m-p4": build_settings(1, 2, 1024, 4),
    "1x2-2048m": build_settings(1, 2, 2048),
    "2x1-1024m-p4": build_settings(2, 1, 1024, 4),
}
SMALL_DATA = "1x2-1024m-small-data"
ONE_RETRY = {"spark.task.maxFailures": 2}
FAILING_STARTS = {
    "hot-list": build_settings(1, 2, 640) | ONE_RETRY,
    "hash-join": build_settings(1, 2, 640, 2),
    "driver-broadcast": build_settings(1, 2, 2048) | {"spark.driver.memory": "512m"},
    "executor-broadcast": build_settings(1, 2, 512) | ONE_RETRY,
    "large-result": build_settings(1, 2, 1024) | {"spark.driver.maxResultSize": "16m"},
    "large-set": build_settings(1, 2, 512) | ONE_RETRY,
}
FAILING_RUNS = [f"{application}:failing" for application in FAILING_STARTS]
STARTING_POINTS = [
    *FAILING_RUNS,
    # A sixth start that spills, since `warehouse:2x1-700m-tight` does not.
    "sessions:1x2-640m-p4",
    *(
        f"{application}:{name}"
        for name in SPILLING_STARTS | OVERSIZED_STARTS
        for application in GRID_APPLICATIONS
    ),
]
REPEATED_ADVICE = "advised-1x2-8192m"
REPEAT_COUNT = 3
REPEATS_PATH = STUDY_DIRECTORY / "repeats.json"


def read_runs(application: str) -> dict[str, Any]:
    path = STUDY_DIRECTORY / application / "truth.json"
    return json.loads(path.read_text()) if path.exists() else {}


def run_application(data: str, application: str, run: dict[str, Any], log_path: Path) -> dict[str, Any]:
    """Runs `application` under `run`'s scale factor and settings, and returns `run` with its totals."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "suite.py").write_text(
            f"{(STUDY_DIRECTORY / 'applications.py').read_text()}\nJOBS = APPLICATIONS[{application!r}]\n"
            f"CONFIGURATIONS = {{'run': {(run['scale_factor'], run['settings'])!r}}}\n"
        )
        recorder = Path(__file__).with_name("record_applications.py")
        subprocess.run([sys.executable, recorder, scratch, data], capture_output=True, check=True)
        shutil.copy(Path(scratch, "run.zstd"), log_path)
        return {**run, **json.loads(Path(scratch, "truth.json").read_text())["run"]}


def record_run(data: str, application: str, name: str, run: dict[str, Any]) -> None:
    """Runs `application`, and stores its log and `run` as `name`."""
    directory = STUDY_DIRECTORY / application
    directory.mkdir(exist_ok=True)
    run = run_application(data, application, run, directory / f"{name}.zstd")
    (directory / "truth.json").write_text(json.dumps(read_runs(application) | {name: run}, indent=1) + "\n")
    print(application, name, run["settings"], "failed:", run["failed"], flush=True)


def record_configurations(data: str, *labels: str) -> None:
    grid_runs = [f"{application}:{name}" for name in [*GRID, SMALL_DATA] for application in GRID_APPLICATIONS]
    for label in labels or grid_runs + FAILING_RUNS:
        application, name = label.split(":")
        settings = FAILING_STARTS.get(application) or GRID[name.removesuffix("-small-data")]
        run = {"scale_factor": 0.3 if name == SMALL_DATA else 1, "settings": settings}
        record_run(data, application, name, run)


def run_spillbench(binary: str, command: str, application: str, name: str, *options: str) -> Any:
    log_path = STUDY_DIRECTORY / application / f"{name}.zstd"
    return json.loads(subprocess.check_output([binary, command, log_path, "--json", *options]))


def follow_advice(binary: str, data: str, *labels: str) -> None:
    for label in labels or STARTING_POINTS:
        application, name = label.split(":")
        advice = run_spillbench(binary, "tune", application, name, *TUNE_LIMITS)["advice"]
        settings = read_runs(application)[name]["settings"] | dict(
            pair.split("=", 1) for pair in advice["conf"]
        )
        heap = settings["spark.executor.memory"]
        settings |= {key: int(settings[key]) for key in ("spark.executor.instances", "spark.executor.cores")}
        settings["spark.executor.memory"] = f"{int(heap[:-1]) * MIB_PER_UNIT[heap[-1]]}m"
        changes = [f"{change['key']}={change['to']}" for change in advice["changes"]]
        run = {"scale_factor": 1, "settings": settings, "changes": changes}
        run["predicted_job_ms"] = advice["score"]["wall_ms"]
        record_run(data, application, f"advised-{name}", run)


def measure_cost(binary: str, log_path: Path) -> float:
    return float(
        json.loads(subprocess.check_output([binary, "inspect", log_path, "--json"]))["cost"]["amount"]
    )


def find_cheapest_point(binary: str, application: str) -> str:
    return min(GRID, key=lambda name: measure_cost(binary, STUDY_DIRECTORY / application / f"{name}.zstd"))


def repeat_runs(binary: str, data: str) -> None:
    """Stores the cost of each run. The order within a pair alternates, so that drift favours neither."""
    costs: dict[str, dict[str, list[float]]] = {
        application: {REPEATED_ADVICE: [], find_cheapest_point(binary, application): []}
        for application in GRID_APPLICATIONS
    }
    for repeat_index in range(REPEAT_COUNT):
        for application, costs_by_name in costs.items():
            for name in sorted(costs_by_name, reverse=repeat_index % 2 == 1):
                with tempfile.NamedTemporaryFile(suffix=".zstd") as log:
                    run_application(data, application, read_runs(application)[name], Path(log.name))
                    costs_by_name[name].append(measure_cost(binary, Path(log.name)))
                REPEATS_PATH.write_text(json.dumps(costs, indent=1) + "\n")


def print_repeats() -> None:
    print("\n| Application | Cheapest grid point | Advice / grid point, per pair | Median |")
    print("| --- | --- | --- | ---: |")
    for application, costs_by_name in json.loads(REPEATS_PATH.read_text()).items():
        advised_costs = costs_by_name.pop(REPEATED_ADVICE)
        ((name, grid_costs),) = costs_by_name.items()
        ratios = [advised / grid for advised, grid in zip(advised_costs, grid_costs, strict=True)]
        formatted_ratios = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {application} | {name} | {formatted_ratios} | {statistics.median(ratios):.2f} |")


def print_scores(binary: str) -> None:
    print(
        "| Application | Start | Failed jobs | Job time | Predicted | GiB-hours | Cost | Cost / grid's best | Advice |"
    )
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | ---: | --- |")
    for label in STARTING_POINTS:
        application, name = label.split(":")
        runs = read_runs(application)
        start_run, advised_run = runs[name], runs[f"advised-{name}"]
        start, advised = (
            run_spillbench(binary, "inspect", application, log) for log in (name, f"advised-{name}")
        )
        ratios = ["", "", ""]
        if application in GRID_APPLICATIONS:
            ratios[:2] = [
                f"{advised['cost'][key] / start['cost'][key] - 1:+.0%}"
                for key in ("memory_gib_hours", "amount")
            ]
            cheapest_path = STUDY_DIRECTORY / application / f"{find_cheapest_point(binary, application)}.zstd"
            ratios[2] = f"{advised['cost']['amount'] / measure_cost(binary, cheapest_path):.2f}"
        cells = [
            application,
            name,
            f"{len(start_run['failed'])} → {len(advised_run['failed'])}",
            f"{advised['job_ms'] / 1000:.1f} s",
            f"{advised_run['predicted_job_ms'] / advised['job_ms'] - 1:+.0%}",
            *ratios,
            ", ".join(f"`{change.removeprefix('spark.')}`" for change in advised_run["changes"]),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", data_directory, *run_labels]:
            record_configurations(data_directory, *run_labels)
        case ["follow", binary_path, data_directory, *run_labels]:
            follow_advice(binary_path, data_directory, *run_labels)
        case ["repeat", binary_path, data_directory]:
            repeat_runs(binary_path, data_directory)
        case ["score", binary_path]:
            print_scores(binary_path)
            print_repeats()
        case _:
            sys.exit(__doc__)
