#!/usr/bin/env python3
"""Scores the heap verdict, and refits the costs in src/calibration.rs, on the runs in tests/fixtures.

Usage: scripts/refit_calibration.py SPILLBENCH, built from this source. It prints values and edits nothing.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
FIXTURE_DIRECTORY = ROOT / "tests/fixtures"
MIB = 1 << 20
PINNED_GROUP = "fitted: G1, Java 17"
# A smaller array changes the limit by less than the error of HEAP_BASE_BYTES.
MIN_ARRAY_BYTES = 32 * MIB
# The other baselines in tests/fixtures/timed are held out to validate the fit.
COST_TRAINING_CASES = [
    "aggregate-spills",
    "cache-bytes",
    "join-hash",
    "list-payloads",
    "shuffle-500",
    "sort-narrow",
    "sort-wide",
]


class HeapSample(NamedTuple):
    """The modelled heap at a run's peak heap pressure, and Spark's outcome."""

    group: str
    heap: dict[str, Any]
    verdict: str
    has_spark_failure: bool


def run_spillbench(*arguments: str | Path) -> str:
    return subprocess.run([sys.argv[1], *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def read_constant(name: str) -> float:
    (value,) = re.findall(rf"const {name}: \w+ = ([\d.]+)", (ROOT / "src/calibration.rs").read_text())
    return float(value)


def sample_heap(group: str, scenario: Path, overrides: list[str], has_spark_failure: bool) -> HeapSample:
    options = ["--engine=model", "--json", *(f"--set={item}" for item in overrides)]
    result = json.loads(run_spillbench("run", scenario, *options))
    verdict = "fails" if result["outcome"] != "ok" else "at risk" if result["heap"]["at_risk"] else "safe"
    return HeapSample(group, result["heap"], verdict, has_spark_failure)


def iter_heap_samples(directory: Path) -> Iterator[HeapSample]:
    """Samples each ladder up to its last finished step and up to its failed one, and each single run."""
    scenario = directory / "sample.toml"
    for run in tomllib.loads((FIXTURE_DIRECTORY / "heap-ladder.toml").read_text())["runs"]:
        header, steps = run["scenario"].split("steps = [\n")
        step_lines = steps.splitlines()[:-1]
        for step_count, has_spark_failure in [(run["survived"], False), (run["survived"] + 1, True)]:
            if 0 < step_count <= len(step_lines):
                scenario.write_text("\n".join([header, "steps = [", *step_lines[:step_count], "]"]))
                yield sample_heap(PINNED_GROUP, scenario, [], has_spark_failure)
    recordings = tomllib.loads((FIXTURE_DIRECTORY / "heap-runs.toml").read_text())
    for run in recordings["runs"]:
        scenario.write_text(recordings["shapes"][run["shape"]])
        usage = "held out" if run["jvm"].startswith("held-out") else "fitted"
        collector = "Parallel" if "UseParallelGC" in run["set"] else f"G1, Java {run['java']}"
        overrides = [f"java_version={run['java']}", *run["set"].split()]
        yield sample_heap(f"{usage}: {collector}", scenario, overrides, run["failed"])


def refit_heap(directory: Path) -> None:
    """Prints the verdicts by group, then the outcomes by free heap per array, which locate G1's factors."""
    samples = list(iter_heap_samples(directory))
    counts = Counter((sample.group, sample.verdict, sample.has_spark_failure) for sample in samples)
    for group in sorted({sample.group for sample in samples}):
        for verdict in ["safe", "at risk", "fails"]:
            failed, succeeded = counts[group, verdict, True], counts[group, verdict, False]
            print(f"{group}: {verdict}: {failed} failed, {succeeded} succeeded")
    base_bytes, factor = read_constant("HEAP_BASE_BYTES") * MIB, read_constant("FRAGMENTATION_FACTOR")
    points = []
    for sample in samples:
        usable_bytes = sample.heap["heap_bytes"] - base_bytes
        array_bytes = (usable_bytes - sample.heap["limit_bytes"]) / factor
        if sample.group == PINNED_GROUP and array_bytes > MIN_ARRAY_BYTES:
            points.append(
                ((usable_bytes - sample.heap["peak_bytes"]) / array_bytes, sample.has_spark_failure)
            )
    for label, outcome in [("failed", True), ("succeeded", False)]:
        ratios = sorted(ratio for ratio, has_spark_failure in points if has_spark_failure == outcome)
        print(f"arrays free in the runs that {label}:", *(f"{ratio:.2f}" for ratio in ratios))


def refit_costs(directory: Path) -> None:
    """Prints the geometric mean of what `spillbench calibrate` fits to each training case."""
    fits = []
    result = directory / "result.json"
    for name in COST_TRAINING_CASES:
        scenario = FIXTURE_DIRECTORY / f"timed/{name}.toml"
        result.write_text(json.dumps(json.loads(scenario.with_suffix(".json").read_text())[0]))
        fits.append(tomllib.loads(run_spillbench("calibrate", scenario, "--result", result))["costs"])
    print("WORK_COSTS_NS, refitted:")
    for cost_kind in fits[0]:
        columns = [[fit[cost_kind][unit] for fit in fits] for unit in ["record_ns", "byte_ns"]]
        record_ns, byte_ns = (geometric_mean(column) if all(column) else 0.0 for column in columns)
        print(f"    ({record_ns:.1f}, {byte_ns:.2f}), // {cost_kind}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        refit_heap(Path(temporary_directory))
        refit_costs(Path(temporary_directory))
