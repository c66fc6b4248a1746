#!/usr/bin/env python3
"""Records the live heap of operators that hold memory outside the pool, with the application's event log.

Usage: record_buffers.py. It writes tests/fixtures/what-if/buffers.{zstd,json}.

A thread runs full collections during each query, and the largest heap that remains is its live heap.
That is a lower bound on the peak. Requires pyspark and the zstd command.
"""

import json
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from what_if_fixtures import FIXTURE_DIRECTORY, create_logged_session, save_event_log

SAMPLE_INTERVAL_SECONDS = 0.25
SETTINGS = {
    "spark.executor.memory": "2g",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.buffer.pageSize": "2m",
    "spark.executor.metrics.pollingInterval": "50ms",
    "spark.executor.processTreeMetrics.enabled": "true",
}
# Values that repeat often enough to stay in a dictionary until it is full.
DICTIONARY_COLUMNS = ", ".join(
    f"xxhash64(id div 4, {seed}) as long_{seed}, hex(xxhash64(id div 8, {seed})) as text_{seed}"
    for seed in range(5)
)
WIDE_COLUMNS = "id, repeat(hex(xxhash64(id)), 1250) as text"
QUERIES = {
    "top-n": "select id, repeat(hex(id), 20) text from range(0, 600000, 1, 2) order by hash(id) limit 250000",
    "percentile": "select percentile(xxhash64(id), 0.5) from range(0, 400000, 1, 2)",
    "nested-loop-join": "select /*+ broadcast(big) */ * from range(20) small join "
    "(select id, hex(id) from range(0, 1000000, 1, 2)) big on small.id > big.id",
}


def measure_live_bytes(jvm: Any) -> int:
    jvm.System.gc()
    pools = jvm.java.lang.management.ManagementFactory.getMemoryPoolMXBeans()
    return sum(usage.getUsed() for pool in pools if (usage := pool.getCollectionUsage()) is not None)


def measure_action(jvm: Any, action: Callable[[], object]) -> dict[str, int]:
    """The live heap before `action`, and the largest sample during it."""
    samples = [measure_live_bytes(jvm)]
    is_finished = threading.Event()

    def sample_heap() -> None:
        while not is_finished.wait(SAMPLE_INTERVAL_SECONDS):
            samples.append(measure_live_bytes(jvm))

    sampler = threading.Thread(target=sample_heap)
    sampler.start()
    try:
        action()
    finally:
        is_finished.set()
        sampler.join()
    return {"idle_bytes": samples[0], "live_bytes": max(samples)}


def record_buffers(directory: str) -> None:
    spark = create_logged_session(directory, "buffers", SETTINGS)
    truth: dict[str, dict[str, int]] = {}

    def record_action(name: str, action: Callable[[], object]) -> None:
        spark.sparkContext.setJobDescription(name)
        truth[name] = measure_action(spark._jvm, action)
        print(name, truth[name], flush=True)

    def discard_rows(frame: Any) -> Callable[[], object]:
        return frame.write.format("noop").mode("overwrite").save  # type: ignore[no-any-return]

    for name, file_format, columns, row_count in [
        ("dictionaries", "parquet", DICTIONARY_COLUMNS, 500_000),
        ("wide", "parquet", WIDE_COLUMNS, 6000),
        ("stripes", "orc", DICTIONARY_COLUMNS, 200_000),
    ]:
        path = f"{directory}/{name}"
        writer = spark.sql(f"select {columns} from range(0, {row_count}, 1, 1)").write.format(file_format)
        record_action(f"write-{name}", lambda: writer.save(path))  # noqa: B023
        # The filter slows the scan down, so that it is sampled.
        rows = spark.read.format(file_format).load(path).where("length(sha2(to_json(struct(*)), 512)) > 0")
        record_action(f"scan-{name}", discard_rows(rows))
    for name, query in QUERIES.items():
        record_action(name, discard_rows(spark.sql(query)))
    rows = spark.sql("select id, hex(xxhash64(id)) as text from range(0, 500000, 1, 2)")
    collected = []
    record_action("collect", lambda: collected.append((rows._jdf.collect(), threading.Event().wait(0.5))))
    spark.stop()
    save_event_log(directory, "buffers", FIXTURE_DIRECTORY / "buffers.zstd")
    (FIXTURE_DIRECTORY / "buffers.json").write_text(json.dumps(truth, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        record_buffers(temporary_directory)
