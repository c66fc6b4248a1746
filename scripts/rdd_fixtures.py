#!/usr/bin/env python3
"""Record tests/fixtures/applications/rdd on Spark 4.3. Needs pyspark, numpy, Java 17 and zstd.

One application of MLlib routines and JVM RDD operations runs with three pool sizes, and truth.json records
each job's spill. Arguments select the configurations; by default all are recorded. The fixture
has only `tiny-pool`.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyspark.ml.feature import CountVectorizer, VectorAssembler
from pyspark.ml.stat import Correlation
from pyspark.sql import DataFrame, SparkSession

from what_if_fixtures import create_logged_session, save_event_log, sum_spill_by_query

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/applications/rdd"
MEMORY_FRACTIONS = {"tiny-pool": "0.008", "large-pool": "0.6", "small-pool": "0.025"}


def generate_rows(spark: SparkSession, row_count: int, *columns: str) -> DataFrame:
    return spark.range(0, row_count, 1, 2).selectExpr(*columns)


def to_jvm_rdd(frame: DataFrame) -> Any:
    """A `JavaRDD` of the strings in the only column of `frame`."""
    jvm: Any = frame.sparkSession.sparkContext._jvm
    return getattr(frame._jdf, "as")(jvm.org.apache.spark.sql.Encoders.STRING()).javaRDD()


def generate_keys(spark: SparkSession, row_count: int, key_count: int) -> Any:
    return to_jvm_rdd(generate_rows(spark, row_count, f"hex(xxhash64(pmod(xxhash64(id), {key_count})))"))


def correlate_ranks(spark: SparkSession) -> None:
    """sortByKey, then groupByKey."""
    rows = generate_rows(spark, 120_000, "double(xxhash64(id)) as x", "double(xxhash64(id, 1)) as y")
    Correlation.corr(
        VectorAssembler(inputCols=["x", "y"], outputCol="v").transform(rows), "v", "spearman"
    ).head()


def count_words(spark: SparkSession) -> None:
    """flatMap, then reduceByKey into a cached RDD."""
    words = "transform(sequence(1, 4), n -> hex(pmod(xxhash64(id, n), 400000))) as words"
    CountVectorizer(inputCol="words", vocabSize=10).fit(generate_rows(spark, 120_000, words))


def join_pairs(spark: SparkSession) -> None:
    """A cogroup of two shuffles."""
    left, right = (
        generate_keys(spark, row_count, 100_000).zipWithUniqueId() for row_count in (200_000, 60_000)
    )
    left.join(right).count()


def deduplicate_twice(spark: SparkSession) -> None:
    """The second stage reads one map while it fills another."""
    generate_keys(spark, 400_000, 300_000).distinct().zipWithUniqueId().distinct().count()


def sort_then_group(spark: SparkSession) -> None:
    """A SQL shuffle and sort under an RDD shuffle."""
    rows = (
        generate_rows(spark, 300_000, "hex(xxhash64(id % 5000)) as key")
        .repartition(2)
        .sortWithinPartitions("key")
    )
    to_jvm_rdd(rows).zipWithUniqueId().groupByKey().count()


def group_in_python(spark: SparkSession) -> None:
    spark.sparkContext.range(0, 20_000, 1, 2).map(lambda number: (number % 100, number)).groupByKey().count()


JOBS: dict[str, Callable[[SparkSession], None]] = {
    "spearman": correlate_ranks,
    "count-words": count_words,
    "join": join_pairs,
    "distinct-twice": deduplicate_twice,
    "sort-then-group": sort_then_group,
    "python-group": group_in_python,
}


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    truth_path = OUTPUT_DIRECTORY / "truth.json"
    truth = json.loads(truth_path.read_text()) if truth_path.exists() else {}
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or MEMORY_FRACTIONS:
            fraction = MEMORY_FRACTIONS[name]
            settings = {
                "spark.executor.memory": "1g",
                "spark.executor.cores": "2",
                "spark.memory.fraction": fraction,
            }
            spark = create_logged_session(directory, name, settings)
            for description, run_job in JOBS.items():
                spark.sparkContext.setJobDescription(description)
                run_job(spark)
            spark.stop()
            events = save_event_log(directory, name, OUTPUT_DIRECTORY / f"{name}.zstd")
            truth[name] = {
                "settings": settings,
                "queries": sum_spill_by_query(events, dict.fromkeys(JOBS, "")),
            }
            truth_path.write_text(json.dumps(truth, indent=1) + "\n")


if __name__ == "__main__":
    main()
