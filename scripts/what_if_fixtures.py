#!/usr/bin/env python3
"""Record the event logs in tests/fixtures/what-if on real Spark. Needs pyspark, Java 17 and zstd.

`what_if_fixtures.py shop`, with Spark 4.3: one application of ten queries runs on generated data under
three configurations, and truth.json records each query's spill. The model was developed against the queries
whose names start with `tune`; the errors on those that start with `held-out` led to one more rule.

`what_if_fixtures.py market`, with Spark 4.3: the same for other queries and settings, used only for evaluation.

`what_if_fixtures.py shapes`, with Spark 3.5: one small application whose plans are hard to split into stages.

`what_if_fixtures.py operators`, with Spark 4.3: operators and aggregate functions that use untracked heap, in
one application with a large input and one with a small input.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

from event_log_fixtures import anonymize_json

FIXTURE_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/what-if"
SETTING_KEYS = (
    "spark.executor.memory",
    "spark.executor.cores",
    "spark.memory.fraction",
    "spark.sql.shuffle.partitions",
    "spark.sql.adaptive.coalescePartitions.enabled",
)
SHOP_RUNS = {
    "roomy": ("1g", "2", "0.5", "200", "true"),
    "many-partitions": ("600m", "1", "0.2", "300", "true"),
    "few-partitions": ("700m", "2", "0.25", "3", "false"),
}
TABLES = {
    "sales": """select id, pmod(xxhash64(id, 1), 400000) as customer, int(pmod(xxhash64(id, 2), 2000)) as product,
        concat('user-', pmod(xxhash64(id, 1), 400000), '@example.com') as email,
        if(pmod(xxhash64(id, 3), 10) < 4, 0, pmod(xxhash64(id, 4), 400000)) as referrer,
        date_add(date'2020-01-01', int(id / 2000)) as day,
        cast(pmod(xxhash64(id, 5), 100000) / 100 as decimal(12, 2)) as price,
        repeat(hex(xxhash64(id, 6)), 1 + int(id % 3)) as remark from range(0, 2000000, 1, 2)""",
    "customers": """select id as customer, concat('user-', id, '@example.com') as email,
        concat('town ', pmod(xxhash64(id, 7), 5000)) as town, sha2(string(id), 256) as address
        from range(0, 400000, 1, 2)""",
    "products": "select int(id) as product, concat('kind ', id % 40) as kind from range(0, 2000, 1, 1)",
}
SHOP_QUERIES = {
    "tune-string-join": "select /*+ merge(c) */ id, price, town from sales join customers c using (email)",
    "tune-rank": "select id, remark, rank() over (partition by customer order by price) from sales",
    "tune-distinct": "select distinct email, product from sales",
    "tune-skewed-join": """select /*+ merge(c) */ id, remark, address
        from sales s join customers c on s.referrer = c.customer""",
    "tune-sets": "select email, collect_set(product), max(price) from sales group by email",
    "held-out-three-way": """select /*+ merge(c), broadcast(p) */ town, kind, day, sum(price), count(*)
        from sales join customers c using (customer) join products p using (product) group by all""",
    "held-out-skewed-window": """select id, email, sum(price) over (partition by referrer order by day, id)
        from sales""",
    "held-out-count-distinct": "select customer, count(distinct day), avg(price) from sales group by customer",
    "held-out-string-order": "select remark, email, price from sales order by remark",
    "held-out-dealt-outer-join": """select /*+ repartition(4) */ * from (select /*+ merge(s) */ town, id, remark
        from customers left join (select * from sales where product < 1500) s using (customer))""",
}
MARKET_RUNS = {
    "roomy": ("2g", "2", "0.6", "200", "true"),
    "one-core": ("560m", "1", "0.25", "200", "true"),
    "four-partitions": ("640m", "2", "0.2", "4", "false"),
}
MARKET_QUERIES = {
    "newest-first": "select id, day, price, email from sales order by day desc, price",
    "previous-sale": "select id, email, lag(price) over (partition by email order by id) from sales",
    "never-cheap": """select /*+ merge(s) */ id, remark from sales left anti join
        (select customer from sales where price < 100) s using (customer)""",
    "daily-ranking": """select customer, day, sum(price) as spent, count(*) from sales
        group by customer, day order by spent""",
    "joined-lists": """select /*+ merge(c) */ town, collect_list(remark)
        from sales join customers c using (customer) group by town""",
    "merged-keys": "select customer, product from sales union select referrer, product from sales",
}
SHAPE_SETTINGS = {
    "spark.executor.memory": "512m",
    "spark.memory.fraction": "0.06",
    "spark.sql.shuffle.partitions": "8",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.adaptive.advisoryPartitionSizeInBytes": "2m",
    "spark.sql.adaptive.coalescePartitions.minPartitionSize": "100k",
    "spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes": "1m",
    "spark.sql.adaptive.skewJoin.skewedPartitionFactor": "2",
}
SHAPE_QUERIES = {
    "split-join": "select text from rows join range(0, 240000, 1, 1) other on hot = other.id",
    "self-join": "select one.text, other.text from rows one join rows other using (id)",
    "union": "select id, count(*) from rows group by id union all select hot, sum(id) from rows group by hot",
    "rollup": "select hot, id % 3, count(*) from rows where id > (select min(id) from rows) group by rollup(1, 2)",
    "sort-aggregate": "select id % 100000, max(text) from rows group by 1",
    "one-window": "select text, sum(id) over () from rows",
}

OPERATOR_SETTINGS = {"spark.executor.memory": "2g", "spark.sql.shuffle.partitions": "2"}
# The heap usage of these queries is proportional to the size of `rows`.
SIZE_DEPENDENT_QUERIES = {
    "median": "select bucket, median(id) from rows group by bucket",
    "global-percentile": "select percentile(id, 0.9) from rows",
    "percentile-disc": "select percentile_disc(0.5) within group (order by id) from rows",
    "mode": "select bucket, mode(text) from rows group by bucket",
    "listagg": "select bucket, listagg(text) from rows group by bucket",
    "two-lists": "select bucket, collect_list(id), collect_set(text) from rows group by bucket",
    "list-of-structs": "select bucket, collect_list(struct(id, text)) from rows group by bucket",
    "window-set": "select size(collect_set(id) over (partition by id % 10000)) from rows",
    "range-frame": "select sum(id) over (order by id range between 3 preceding and current row) from rows",
    "nested-loop-join": "select /*+ broadcast(rows) */ * from range(2) other join rows on other.id > rows.id",
    "top-n": "select * from rows order by text limit 200000",
}
UNBOUNDED_QUERIES = {
    "grouped-sketch": "select id % 100, percentile_approx(id, 0.5) from rows group by 1",
    "cartesian-product": "select /*+ shuffle_replicate_nl(rows) */ * from range(2) other, rows",
    "python-udf": "select increment(id) from range(10)",
    "truncated-functions": f"select {', '.join(f'max(id + {n})' for n in range(30))}, mode(bucket) from rows",
}
BOUNDED_QUERIES = {
    "top-100": "select * from rows order by text limit 100",
    "one-row-nested-loop-join": "select * from rows, (select avg(id) as mean from rows) where id > mean",
    "global-sketch": "select percentile_approx(id, 0.5) from rows",
    "row-frame": "select avg(id) over (order by id rows between 6 preceding and current row) from rows",
    "fixed-buffers": "select bucket, mean(id), skewness(id), bit_or(id), covar_pop(id, id) from rows group by 1",
    "one-set": "select id % 1000, collect_set(text) from rows group by 1",
}


def create_session(directory: str, settings: dict[str, str]) -> SparkSession:
    local_settings = {
        "spark.driver.memory": settings.get("spark.executor.memory", "1g"),
        "spark.driver.extraJavaOptions": "-XX:+UseG1GC",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.warehouse.dir": f"{directory}/warehouse",
    }
    builder = SparkSession.builder.master(f"local[{settings.get('spark.executor.cores', 1)}]").appName("shop")
    return builder.config(map={**local_settings, **settings}).getOrCreate()


def generate_tables(directory: str) -> None:
    spark = create_session(directory, {})
    for name, query in TABLES.items():
        spark.sql(query).write.parquet(f"{directory}/{name}")
    spark.stop()


def create_logged_session(directory: str, name: str, settings: dict[str, str]) -> SparkSession:
    Path(directory, name).mkdir()
    event_log_settings = {
        "enabled": "true",
        "compress": "false",
        "rolling.enabled": "false",
        "dir": f"{directory}/{name}",
    }
    return create_session(
        directory,
        settings | {f"spark.eventLog.{key}": value for key, value in event_log_settings.items()},
    )


def run_queries(spark: SparkSession, queries: dict[str, str]) -> None:
    for description, query in queries.items():
        spark.sparkContext.setJobDescription(description)
        spark.sql(query).write.format("noop").mode("overwrite").save()


def record_run(directory: str, name: str, settings: dict[str, str], queries: dict[str, str]) -> None:
    spark = create_logged_session(directory, name, settings)
    for table in TABLES:
        spark.read.parquet(f"{directory}/{table}").createTempView(table)
    run_queries(spark, queries)
    spark.stop()


def save_event_log(directory: str, name: str, path: Path) -> list[Any]:
    """Writes the anonymized event log of session `name` to `path`, and returns its events."""
    (log,) = Path(directory, name).glob("local-*")
    events = [anonymize_json(json.loads(line)) for line in log.read_text().splitlines()]
    text = "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events)
    subprocess.run(["zstd", "-19qfo", path], input=text.encode(), check=True)
    return events


def sum_spill_by_query(events: list[Any], names: dict[str, str]) -> dict[str, dict[str, int]]:
    queries = {name: {"memory_bytes_spilled": 0, "disk_bytes_spilled": 0} for name in names}
    query_by_stage = {}
    for event in events:
        if event["Event"] == "SparkListenerStageSubmitted":
            query_by_stage[event["Stage Info"]["Stage ID"]] = event["Properties"].get("spark.job.description")
        elif event["Event"] == "SparkListenerTaskEnd" and (
            totals := queries.get(query_by_stage[event["Stage ID"]])
        ):
            totals["memory_bytes_spilled"] += event["Task Metrics"]["Memory Bytes Spilled"]
            totals["disk_bytes_spilled"] += event["Task Metrics"]["Disk Bytes Spilled"]
    return queries


def record_application(
    directory: str, output_directory: Path, runs: Mapping[str, tuple[str, ...]], queries: dict[str, str]
) -> None:
    ground_truth = {}
    output_directory.mkdir(exist_ok=True)
    # A JVM's heap size is fixed at startup, so each session runs in a separate process.
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.apply(generate_tables, (directory,))
        for name, values in runs.items():
            settings = dict(zip(SETTING_KEYS, values, strict=True))
            pool.apply(record_run, (directory, name, settings, queries))
            events = save_event_log(directory, name, output_directory / f"{name}.zstd")
            ground_truth[name] = {"settings": settings, "queries": sum_spill_by_query(events, queries)}
    (output_directory / "truth.json").write_text(json.dumps(ground_truth, indent=1) + "\n")


def record_shop(directory: str) -> None:
    record_application(directory, FIXTURE_DIRECTORY / "shop", SHOP_RUNS, SHOP_QUERIES)


def record_market(directory: str) -> None:
    record_application(directory, FIXTURE_DIRECTORY / "market", MARKET_RUNS, MARKET_QUERIES)


def record_shapes(directory: str) -> None:
    spark = create_logged_session(directory, "shapes", SHAPE_SETTINGS)
    columns = [
        "id",
        "if(id % 2 = 0, 0, id) as hot",
        "concat(hex(xxhash64(id)), repeat('x', 80)) as text",
    ]
    spark.range(0, 240_000, 1, 4).selectExpr(*columns).createTempView("rows")
    run_queries(spark, SHAPE_QUERIES)
    spark.conf.set("spark.sql.adaptive.skewJoin.enabled", "false")
    run_queries(spark, {"unsplit-join": SHAPE_QUERIES["split-join"]})
    spark.stop()
    save_event_log(directory, "shapes", FIXTURE_DIRECTORY / "shapes.zstd")


def create_rows_view(spark: SparkSession, row_count: int) -> None:
    columns = ["id", "id % 2 as bucket", "hex(xxhash64(id)) as text"]
    spark.range(0, row_count, 1, 2).selectExpr(*columns).createOrReplaceTempView("rows")


def record_operators(directory: str) -> None:
    spark = create_logged_session(directory, "unbounded", OPERATOR_SETTINGS)
    spark.udf.register("increment", lambda number: number + 1, "long")
    create_rows_view(spark, 300_000)
    run_queries(spark, SIZE_DEPENDENT_QUERIES | UNBOUNDED_QUERIES)
    rows = spark.table("rows")
    actions: dict[str, Callable[[], object]] = {
        "take": lambda: rows.take(200_000),
        "tail": lambda: rows.tail(200_000),
        "collect": rows.collect,
        "rdd-code": spark.sparkContext.parallelize(range(10), 1).glom().collect,
    }
    for description, action in actions.items():
        spark.sparkContext.setJobDescription(description)
        action()
    spark.stop()
    save_event_log(directory, "unbounded", FIXTURE_DIRECTORY / "unbounded-heap.zstd")

    spark = create_logged_session(directory, "bounded", OPERATOR_SETTINGS)
    create_rows_view(spark, 500)
    run_queries(spark, SIZE_DEPENDENT_QUERIES)
    create_rows_view(spark, 300_000)
    run_queries(spark, BOUNDED_QUERIES)
    spark.sparkContext.setJobDescription("parquet-write")
    spark.table("rows").write.parquet(f"{directory}/rows")
    spark.sparkContext.setJobDescription("take-20")
    spark.read.parquet(f"{directory}/rows").take(20)
    spark.stop()
    save_event_log(directory, "bounded", FIXTURE_DIRECTORY / "bounded-heap.zstd")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        recorders = {
            "shop": record_shop,
            "market": record_market,
            "shapes": record_shapes,
            "operators": record_operators,
        }
        recorders[sys.argv[1]](temp_directory)
