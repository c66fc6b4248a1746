#!/usr/bin/env python3
"""Benchmark every step type on varied inputs, natively and on warm Spark, and print the cost per row.

Needs `spark-submit` on PATH, a release build and an idle machine. The native time includes process startup.
Spark's covers only the step, after a warm-up run on a quarter of the rows. Both engines generate their rows.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

BINARY = Path(__file__).resolve().parent.parent / "target/release/spillbench"
ROW_COUNT = 2_000_000
MIN_SPEEDUP = 3

DEFAULT_SETTINGS = "'spark.executor.memory' = '2g'\n'spark.executor.cores' = 2\n'spark.memory.fraction' = 0.1"
MANY_SPILLS_SETTINGS = (
    "'spark.executor.memory' = '4g'\n'spark.shuffle.spill.numElementsForceSpillThreshold' = 7000"
)
MANY_CORES_SETTINGS = (
    "'spark.executor.memory' = '4g'\n'spark.executor.cores' = 32\n'spark.memory.fraction' = 0.1"
)

ORDER_COLUMNS = f"""columns.customer = {{ type = 'long', distinct = {ROW_COUNT // 10} }}
columns.product = {{ type = 'int', distinct = 20_000 }}
columns.day = {{ type = 'date', distinct = 365 }}
columns.price = {{ type = 'decimal(12,2)', distinct = 50_000 }}
columns.score = {{ type = 'double', distinct = 1_000_000, null_share = 0.05 }}
columns.status = {{ type = 'string', distinct = 8, bytes = 8 }}
columns.comment = {{ type = 'string', bytes = 48 }}
columns.tags = {{ type = 'array<long>', distinct = 5000, items = 3 }}"""
CUSTOMER_COLUMNS = """columns.customer_id = { type = 'long', unique = true }
columns.region = { type = 'int', distinct = 50 }"""


@dataclass(frozen=True)
class BenchmarkCase:
    """`step` and `table` are TOML. A join's `with` table has unique keys and `row_count // 10` rows."""

    name: str
    step: str
    table: str = ""
    row_count: int = ROW_COUNT
    partition_count: int = 4
    settings: str = DEFAULT_SETTINGS
    is_sql: bool = False
    """Whether `step` is a query on `orders` and `customers`."""

    def to_toml(self, seed: int, row_count: int) -> str:
        """A distinct `seed` prevents Spark from reusing another case's cached table."""
        name, common_options = f"t{seed}", f"partitions = {self.partition_count}\nseed = {seed}"
        text = f"[tables.{name}]\nrows = {row_count}\n{common_options}\n{self.table}\n"
        if self.is_sql:
            query = self.step.replace("orders", name).replace("customers", f"{name}b")
            text += f"[[steps]]\nop = 'sql'\nquery = '{query}'\n"
            return (
                text + f"[tables.{name}b]\nrows = {row_count // 10}\n{common_options}\n{CUSTOMER_COLUMNS}\n"
            )
        text += f"[[steps]]\ntable = '{name}'\n{self.step}\n"
        if "join" in self.step:
            text += f"with = '{name}b'\n"
            text += f"[tables.{name}b]\nrows = {row_count // 10}\n{common_options}\nunique_keys = true\n"
        return text


def format_step(name: str, *options: str) -> str:
    return "\n".join([f"op = '{name}'", *options])


JOIN_KEY_OPTION = f"keys = {ROW_COUNT // 10}"
TABLE_VARIANTS = {
    "8-byte payload": ("payload_bytes = 8", ROW_COUNT),
    "4 KB rows": ("payload_bytes = 4096", ROW_COUNT // 20),
    "one key": ("keys = 1", ROW_COUNT // 4),
    "distinct keys": ("unique_keys = true", ROW_COUNT),
    "Zipf": ("zipf = 1.1", ROW_COUNT),
    "string keys": ("key_type = 'string'", ROW_COUNT),
}
OPS_WITHOUT_OPTIONS = [
    "scan",
    "repartition",
    "sort",
    "aggregate",
    "count",
    "distinct",
    "collect_list",
    "collect_set",
]
OPS_WITHOUT_OPTIONS += [
    "row_number",
    "checkpoint",
    "reduce_by_key",
    "aggregate_by_key",
    "group_by_key",
    "partition_by",
]
JOIN_QUERY = "select {} customer, price, comment from orders {} join customers on customer = customer_id"
QUERIES = {
    "expressions": "select price * 2 + 1, case when score > 9 then product else 0 end "
    "from orders where product % 3 in (0, 1)",
    "several keys": "select customer, day, sum(price), avg(score), max(product) from orders group by 1, 2",
    "sort aggregate": "select customer, max(comment) from orders group by 1",
    "one distinct": "select product, count(distinct customer), sum(price) from orders group by 1",
    "several distincts": "select product, count(distinct customer), count(distinct day) "
    "from orders group by 1",
    "cube": "select product, day, status, sum(price) from orders group by cube(product, day, status)",
    "set of structs": "select customer, collect_set(struct(day, price)) from orders group by 1",
    "percentile": "select customer, percentile(score, 0.9) from orders group by 1",
    "approximate percentile": "select product, percentile_approx(score, 0.9) from orders group by 1",
    "full join": JOIN_QUERY.format("", "full"),
    "full hash join": JOIN_QUERY.format("/*+ shuffle_hash(customers) */", "full"),
    "semi join": JOIN_QUERY.format("/*+ merge(customers) */", "left semi"),
    "anti join": JOIN_QUERY.format("", "left anti") + " and region < product % 50",
    "cross join": "select customer, comment, region from orders cross join (select region "
    "from customers where customer_id < 4)",
    "rank": "select customer, rank() over (partition by product order by price desc) from orders",
    "running sum": "select day, sum(price) over (partition by customer order by day) from orders",
    "window, no partition": "select customer, dense_rank() over (order by score) from orders",
    "sort by several keys": "select * from orders order by status, day desc, price",
    "explode": "select customer, comment, explode(tags) from orders",
    "union": "select distinct * from (select customer from orders union all select customer_id "
    "from customers)",
    "partitioned write": "insert into archive partition (status) select customer, price, comment, status from orders",
}
CASES = [
    *(BenchmarkCase(f"SQL: {name}", query, ORDER_COLUMNS, is_sql=True) for name, query in QUERIES.items()),
    *(BenchmarkCase(name, format_step(name)) for name in OPS_WITHOUT_OPTIONS),
    BenchmarkCase("filter", format_step("filter", "max_value = 499")),
    BenchmarkCase("lookup", format_step("lookup", "entries = 100_000")),
    BenchmarkCase("coalesce", format_step("coalesce", "partitions = 2")),
    BenchmarkCase("collect", format_step("collect"), row_count=ROW_COUNT // 4),
    BenchmarkCase("top_n", format_step("top_n", "limit = 1000")),
    BenchmarkCase("global sort", format_step("sort", "order = 'global'")),
    BenchmarkCase("round robin", format_step("repartition", "partitions = 8", "round_robin = true")),
    *(
        BenchmarkCase(f"{strategy} join", format_step("join", f"strategy = '{strategy}'"), JOIN_KEY_OPTION)
        for strategy in ("sort_merge", "broadcast", "shuffled_hash")
    ),
    BenchmarkCase("rdd_join", format_step("rdd_join"), JOIN_KEY_OPTION),
    *(
        BenchmarkCase(f"{name}, {variant}", format_step(name), table, row_count)
        for variant, (table, row_count) in TABLE_VARIANTS.items()
        for name in ("sort", "aggregate", "collect_list")
    ),
    BenchmarkCase("1 partition", format_step("repartition", "partitions = 1")),
    BenchmarkCase("10,000 partitions", format_step("repartition", "partitions = 10_000")),
    BenchmarkCase("sort, ten times the rows", format_step("sort"), row_count=10 * ROW_COUNT),
    BenchmarkCase("cache", format_step("cache")),
    BenchmarkCase("rdd_cache", format_step("rdd_cache", "level = 'MEMORY_AND_DISK_SER'")),
    BenchmarkCase("sort, 280 spills", format_step("sort"), settings=MANY_SPILLS_SETTINGS),
    BenchmarkCase("sort, 32 cores", format_step("sort"), partition_count=32, settings=MANY_CORES_SETTINGS),
]


def run_scenario(engine: str, settings: str, fragments: list[str]) -> tuple[float, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        file.write("\n".join(["[spark]\n'spark.sql.shuffle.partitions' = 8", settings, *fragments]))
        file.flush()
        start_time = time.perf_counter()
        output = subprocess.check_output([str(BINARY), "run", file.name, "--json", "--engine", engine])
        seconds, result = time.perf_counter() - start_time, json.loads(output)
    if result["outcome"] != "ok":
        raise SystemExit(
            f"{engine} ended with {result['outcome']} in step {len(result['steps'])} of {fragments}"
        )
    return seconds, result


def measure_spark_seconds(settings: str, cases: list[BenchmarkCase]) -> list[float]:
    warmup_fragments = [case.to_toml(index, case.row_count // 4) for index, case in enumerate(cases)]
    measured_fragments = [
        case.to_toml(len(cases) + index, case.row_count) for index, case in enumerate(cases)
    ]
    fragments = [
        fragment for pair in zip(warmup_fragments, measured_fragments, strict=True) for fragment in pair
    ]
    return [step["wall_ms"] / 1000 for step in run_scenario("spark", settings, fragments)[1]["steps"][1::2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose name contains it")
    pattern = parser.parse_args().pattern
    print("| Case | Rows | spillbench ns per row | Spark's | Ratio |\n| --- | ---: | ---: | ---: | ---: |")
    for settings, group in groupby(
        [case for case in CASES if pattern in case.name], lambda case: case.settings
    ):
        cases = list(group)
        for case, spark_seconds in zip(cases, measure_spark_seconds(settings, cases), strict=True):
            native_seconds = min(
                run_scenario("native", settings, [case.to_toml(0, case.row_count)])[0] for _ in range(2)
            )
            speedup = spark_seconds / native_seconds
            ratio = f"{speedup:.1f}" if speedup >= MIN_SPEEDUP else f"**{speedup:.1f}**"
            costs = " | ".join(
                f"{seconds * 1e9 / case.row_count:,.0f}" for seconds in (native_seconds, spark_seconds)
            )
            print(f"| {case.name} | {case.row_count:,} | {costs} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
