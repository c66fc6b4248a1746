#!/usr/bin/env python3
"""Record tests/fixtures/what-if/row-widths.zstd on Spark 4.3. Needs pyspark, Java 17 and zstd.

Each query runs twice: `sort NAME` sorts its rows within one page, so that no metric gives their size, and
`shuffle NAME` repartitions them, which measures it. `write` is a partitioned write planned as before Spark 3.4.
"""

import tempfile

from what_if_fixtures import FIXTURE_DIRECTORY, create_logged_session, run_queries, save_event_log

NUMBER_COLUMNS = ", ".join(
    f"cast(id + {index} as decimal({7 + index % 2 * 20}, 2)) c{index}" for index in range(40)
)
TABLES = {
    "sales": """select id, cast(id % 7 as int) store, cast(id as decimal(7, 2)) price,
        cast(id as decimal(15, 2)) total, md5(string(id)) token, concat_ws(' ', id, id + 1, id + 2) words,
        named_struct('x', id, 'y', named_struct('z', cast(id as decimal(30, 2)))) position from range(2000)""",
    "wide": f"select id, {NUMBER_COLUMNS} from range(2000)",
}
QUERIES = {
    "strings": "select id, token from sales",
    "decimals": "select id, price + price a, price * price b, total * total c, total / price d from sales",
    "casts": "select id, cast(price as decimal(25, 2)) a, cast(token as int) b, length(token) c, id > 3 d from sales",
    "text": "select id, upper(token) a, substr(token, 1, 5) b, concat(token, token) c, 'warehouse' d from sales",
    "case": "select id, case when token > 'a' then price else 0 end a, if(store > 3, token, null) b from sales",
    "structs": "select id, position, named_struct('a', id, 'b', token) other from sales",
    "explode": "select id, token, explode(split(words, ' ')) word from sales",
    "rollup": "select id, token, store, sum(price) a, sum(total) b, avg(total) c from sales group by rollup(1, 2, 3)",
    "window": "select id, sum(total) over w a, max(token) over w b, rank() over w c from sales window w as (order by id)",
    "truncated": "select * from wide",
    "truncated-join": "select /*+ broadcast(sales) */ wide.*, token from wide join sales using (id)",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        settings = {
            "spark.sql.ansi.enabled": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.optimizer.plannedWrite.enabled": "false",
        }
        spark = create_logged_session(directory, "events", settings)
        for name, query in TABLES.items():
            spark.sql(query).write.parquet(f"{directory}/{name}")
            spark.read.parquet(f"{directory}/{name}").createTempView(name)
        for name, query in QUERIES.items():
            sort, shuffle = (
                f"select * from ({query}) sort by id desc",
                f"select /*+ repartition(3, id) */ * from ({query})",
            )
            run_queries(spark, {f"sort {name}": sort, f"shuffle {name}": shuffle})
        spark.sparkContext.setJobDescription("write")
        spark.table("sales").select("id", "store", "total").write.partitionBy("store").parquet(
            f"{directory}/output"
        )
        spark.stop()
        save_event_log(directory, "events", FIXTURE_DIRECTORY / "row-widths.zstd")


if __name__ == "__main__":
    main()
