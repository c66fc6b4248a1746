#!/usr/bin/env python3
"""Record tests/fixtures/applications/caches on Spark 4.3. Needs pyspark, Java 17 and zstd.

One application that caches in several ways runs under each of RUNS. Only the run `tight` logs block updates.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession, functions

from what_if_fixtures import create_logged_session, save_event_log, sum_spill_by_query

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/applications/caches"
# The memory fraction and the shuffle partition count.
RUNS = {"roomy": ("0.6", "8"), "tight": ("0.05", "5")}
MEMORY_ONLY_DESERIALIZED = StorageLevel(useDisk=False, useMemory=True, useOffHeap=False, deserialized=True)


def generate_rows(spark: SparkSession) -> DataFrame:
    columns = [
        "id",
        "pmod(xxhash64(id), 100000) as key",
        "concat(hex(xxhash64(id, 1)), repeat('.', 64)) as text",
    ]
    return spark.range(0, 400_000, 1, 4).selectExpr(*columns)


def consume(frame: DataFrame) -> None:
    frame.write.format("noop").mode("overwrite").save()


def sort_cached(rows: DataFrame) -> None:
    rows.cache().count()
    consume(rows.repartition("key").sortWithinPartitions("key"))


def recompute_sorted(rows: DataFrame) -> None:
    sorted_rows = rows.repartition("key").sortWithinPartitions("key").persist(MEMORY_ONLY_DESERIALIZED)
    sorted_rows.count()
    consume(sorted_rows.sortWithinPartitions("id"))


def take_then_sort(rows: DataFrame) -> None:
    rows.cache().take(1)
    consume(rows.sortWithinPartitions("key"))


def union_nested(rows: DataFrame) -> None:
    half = rows.cache().where("id % 2 = 0").persist(StorageLevel.MEMORY_AND_DISK)
    half.count()
    consume(half.union(rows).repartition("key").sortWithinPartitions("key"))


def sort_after_unpersist(rows: DataFrame) -> None:
    rows.cache().count()
    rows.unpersist(blocking=True)
    consume(rows.repartition("key").sortWithinPartitions("key"))


def sort_checkpoint(rows: DataFrame) -> None:
    consume(rows.localCheckpoint().repartition("key").sortWithinPartitions(functions.desc("key")))


JOBS: dict[str, Callable[[DataFrame], None]] = {
    "sort-cached": sort_cached,
    "recompute-sorted": recompute_sorted,
    "take-then-sort": take_then_sort,
    "union-nested": union_nested,
    "sort-after-unpersist": sort_after_unpersist,
    "sort-checkpoint": sort_checkpoint,
}


def build_settings(name: str) -> dict[str, str]:
    fraction, partition_count = RUNS[name]
    return {
        "spark.executor.memory": "1g",
        "spark.executor.cores": "2",
        "spark.memory.fraction": fraction,
        "spark.sql.shuffle.partitions": partition_count,
    }


def record_run(directory: str, name: str) -> None:
    logging = {"spark.eventLog.logBlockUpdates.enabled": str(name == "tight").lower()}
    spark = create_logged_session(directory, name, build_settings(name) | logging)
    for description, run_job in JOBS.items():
        spark.sparkContext.setJobDescription(description)
        run_job(generate_rows(spark))
        spark.catalog.clearCache()
    spark.stop()


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    ground_truth = {}
    with tempfile.TemporaryDirectory() as directory:
        for name in RUNS:
            record_run(directory, name)
            events = save_event_log(directory, name, OUTPUT_DIRECTORY / f"{name}.zstd")
            queries = sum_spill_by_query(events, dict.fromkeys(JOBS, ""))
            ground_truth[name] = {"settings": build_settings(name), "queries": queries}
    (OUTPUT_DIRECTORY / "truth.json").write_text(json.dumps(ground_truth, indent=1) + "\n")


if __name__ == "__main__":
    main()
