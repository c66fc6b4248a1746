#!/usr/bin/env python3
"""Record the event logs in tests/fixtures/what-if/joins on Spark 4.3. Needs pyspark, Java 17 and zstd.

One application of joins runs under two broadcast thresholds, so that Spark plans each join
as a static broadcast, as an adaptive broadcast or as a sort-merge join.
"""

import tempfile

from what_if_fixtures import (
    FIXTURE_DIRECTORY,
    create_logged_session,
    create_session,
    run_queries,
    save_event_log,
)

SETTINGS = {
    "spark.executor.memory": "800m",
    "spark.executor.cores": "2",
    "spark.memory.fraction": "0.15",
    "spark.sql.shuffle.partitions": "16",
}
THRESHOLD_KEYS = ("spark.sql.autoBroadcastJoinThreshold", "spark.sql.adaptive.autoBroadcastJoinThreshold")
RUNS = {"default": "10m", "disabled": "-1"}
QUERIES = {
    "join": "select id, remark, address from sales join customers using (customer)",
    "other-key-aggregate": """select town, day, max(length(remark) + length(address))
        from sales join customers using (customer) group by all""",
    "join-key-window": """select id, remark, address, rank() over (partition by customer order by id)
        from sales join customers using (customer)""",
    "star": """select id, remark, address, kind, note
        from sales join customers using (customer) join products using (product) join orders using (purchase)""",
    "filtered-side": "select id, remark, note from sales join orders using (purchase) where priority = 0",
    "union": """select id, remark, address from (select * from sales where day < 100 union all
        select * from sales where day > 200) join customers using (customer)""",
    "preserved-small-side": "select id, remark, address from customers left join sales using (customer)",
    "merge-hint": "select /*+ merge(c) */ id, remark, address from sales join customers c using (customer)",
    "broadcast-hint": "select /*+ broadcast(o) */ id, remark, note from sales join orders o using (purchase)",
}
TABLES = {
    "sales": """select id, pmod(xxhash64(id, 1), 40000) as customer, pmod(xxhash64(id, 2), 2000) as product,
        pmod(xxhash64(id, 3), 200000) as purchase, int(pmod(xxhash64(id, 4), 300)) as day,
        sha2(string(id), 256) as remark from range(0, 600000, 1, 2)""",
    "orders": """select id as purchase, int(pmod(xxhash64(id, 5), 10)) as priority, sha2(string(-id), 256) as note
        from range(0, 200000, 1, 2)""",
    "customers": """select id as customer, int(pmod(xxhash64(id, 6), 500)) as town, sha2(string(id), 256) as address
        from range(0, 40000, 1, 1)""",
    "products": "select id as product, concat('kind ', id % 40) as kind from range(0, 2000, 1, 1)",
}


def main() -> None:
    (FIXTURE_DIRECTORY / "joins").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        spark = create_session(directory, SETTINGS)
        for table, query in TABLES.items():
            spark.sql(query).write.parquet(f"{directory}/{table}")
        spark.stop()
        for name, threshold in RUNS.items():
            spark = create_logged_session(
                directory, name, SETTINGS | dict.fromkeys(THRESHOLD_KEYS, threshold)
            )
            for table in TABLES:
                spark.read.parquet(f"{directory}/{table}").createTempView(table)
            run_queries(spark, QUERIES)
            spark.stop()
            save_event_log(directory, name, FIXTURE_DIRECTORY / f"joins/{name}.zstd")


if __name__ == "__main__":
    main()
