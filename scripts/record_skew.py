#!/usr/bin/env python3
"""Record skewed queries on Spark 4.3, in tests/fixtures/applications. Needs pyspark, Java 17 and zstd.

Usage: record_skew.py SUITE, where SUITE is `skew-fitted` or `skew-held-out`.

Each query has the rows of a scenario's generated table, except that its hot key is a random one instead of 0.
It runs under each of the suite's runs, of which `coalesced` can hide the key in a large task.
truth.json has each run's spill, and the scenario that describes the query.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from what_if_fixtures import create_logged_session, run_queries, save_event_log, sum_spill_by_query

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/applications"
KEY_COUNT, PAYLOAD_BYTES, SCAN_PARTITION_COUNT = 20_000, 496, 4
SETTING_KEYS = (
    "spark.executor.cores",
    "spark.memory.fraction",
    "spark.sql.shuffle.partitions",
    "spark.sql.adaptive.coalescePartitions.enabled",
)


class Suite(NamedTuple):
    seed: int
    query_count: int
    # By run name, the values of SETTING_KEYS.
    runs: dict[str, tuple[str, ...]]


SUITES = {
    "skew-fitted": Suite(
        0,
        12,
        {
            "coalesced": ("2", "0.06", "80", "true"),
            "four-slots": ("4", "0.04", "32", "false"),
            "three-slots": ("3", "0.04", "12", "false"),
        },
    ),
    "skew-held-out": Suite(
        1,
        10,
        {
            "coalesced": ("3", "0.05", "60", "true"),
            "four-slots": ("4", "0.045", "20", "false"),
            "two-slots": ("2", "0.03", "28", "false"),
        },
    ),
}
# By scenario `op`: the query, and the step's other options.
OPERATIONS = {
    "sort": ("select * from ({events}) order by key", 'order = "global"'),
    "row_number": (
        "select *, row_number() over (partition by key order by value desc, payload) from ({events})",
        "",
    ),
    "join": (
        "select /*+ merge(users) */ * from ({events}) join ({users}) users using (key)",
        'with = "users", strategy = "sort_merge"',
    ),
    "collect_list": ("select key, collect_list(payload) from ({events}) group by key", ""),
}


class Workload(NamedTuple):
    name: str
    query: str
    scenario: str
    hot_key: int


def format_table(key: str, row_count: int) -> str:
    payload = f"concat(hex(xxhash64(id, 4L) | {-(2**63)}L), repeat('.', {PAYLOAD_BYTES - 16}))"
    columns = f"{key} as key, pmod(xxhash64(id, 2L), 1000L) as value, {payload} as payload"
    return f"select {columns} from range(0, {row_count}, 1, {SCAN_PARTITION_COUNT})"


def sample_workload(index: int, generator: random.Random) -> Workload:
    operation = list(OPERATIONS)[index % len(OPERATIONS)]
    query, step_options = OPERATIONS[operation]
    row_count, hot_percent = generator.randrange(130_000, 200_000, 10_000), generator.randrange(12, 42)
    if operation == "collect_list":
        # One map task's list must fit in its share of the pool.
        row_count //= 2
    hot_key = generator.randrange(KEY_COUNT)
    is_hot = f"pmod(xxhash64(id, 1L), 1000000L) < {hot_percent * 10_000}"
    events = format_table(f"if({is_hot}, {hot_key}L, pmod(xxhash64(id, 0L), {KEY_COUNT}L))", row_count)
    table = f"partitions = {SCAN_PARTITION_COUNT}, payload_bytes = {PAYLOAD_BYTES}, payload_random_bytes = 16"
    step = ", ".join(filter(None, [f'op = "{operation}"', 'table = "events"', step_options]))
    scenario = (
        f"tables.events = {{ rows = {row_count}, keys = {KEY_COUNT}, hot_share = {hot_percent / 100}, {table} }}\n"
        f"tables.users = {{ rows = {KEY_COUNT}, unique_keys = true, {table} }}\n"
        f"steps = [{{ {step} }}]\n"
    )
    name = f"{operation.replace('_', '-')}-{index}"
    return Workload(name, query.format(events=events, users=format_table("id", KEY_COUNT)), scenario, hot_key)


def list_workloads(suite: Suite) -> list[Workload]:
    generator = random.Random(suite.seed)
    return [sample_workload(index, generator) for index in range(suite.query_count)]


def build_settings(values: tuple[str, ...]) -> dict[str, str]:
    return {"spark.executor.memory": "1g"} | dict(zip(SETTING_KEYS, values, strict=True))


def record_runs(suite: Suite, directory: str) -> None:
    for name, values in suite.runs.items():
        spark = create_logged_session(directory, name, build_settings(values))
        run_queries(spark, {workload.name: workload.query for workload in list_workloads(suite)})
        spark.stop()


def save_runs(suite: Suite, directory: str, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    workloads = list_workloads(suite)
    ground_truth = {}
    for name, values in suite.runs.items():
        events = save_event_log(directory, name, output_directory / f"{name}.zstd")
        spills = sum_spill_by_query(events, {workload.name: workload.query for workload in workloads})
        queries = {
            workload.name: {
                **spills[workload.name],
                "hot_key": workload.hot_key,
                "scenario": workload.scenario,
            }
            for workload in workloads
        }
        ground_truth[name] = {"settings": build_settings(values), "queries": queries}
    (output_directory / "truth.json").write_text(json.dumps(ground_truth, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as log_directory:
        record_runs(SUITES[sys.argv[1]], log_directory)
        save_runs(SUITES[sys.argv[1]], log_directory, OUTPUT_DIRECTORY / sys.argv[1])
