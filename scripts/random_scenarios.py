"""Random scenarios over every step type, sized heuristically: most spill, some fail and all run quickly.

Generation runs no engine, so the scenarios of a seed are independent of the engines' accuracy.
"""

import json
import math
from collections.abc import Callable
from random import Random
from typing import Any

Options = dict[str, Any]

MIB = 2**20
RESERVED_MIB = 300
HEAP_SIZES_MIB = [512, 512, 640, 768, 1024, 1024, 1536, 2048, 3072, 4096]
MAX_TABLE_BYTES = 200 * MIB
MIN_POOL_BYTES_PER_CORE = (5 * MIB, 9 * MIB)
ROW_OVERHEAD_BYTES = 56
STORAGE_LEVELS = ["MEMORY_ONLY", "MEMORY_ONLY_SER", "MEMORY_AND_DISK", "MEMORY_AND_DISK_SER", "DISK_ONLY"]


class ScenarioBuilder(Random):
    """A seeded random generator that accumulates the settings, tables and steps of one scenario."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.version = "3.5" if self.sample_bool(0.35) else "4.3"
        self.heap_mib = self.choice(HEAP_SIZES_MIB)
        self.executor_count = 2 if self.sample_bool(0.08) else 1
        self.core_count = (
            1
            if self.sample_bool(0.6)
            else self.choice([2, 2, 3, 4, 4, 6, 8] if self.executor_count == 1 else [2])
        )
        self.slot_count = self.core_count * self.executor_count
        self.partition_count = self.randint(max(2, self.slot_count // 2), self.slot_count + 3)
        self.spark_conf: Options = {
            "sql.adaptive.enabled": self.sample_bool(0.5),
            "sql.shuffle.partitions": self.partition_count,
        }
        self.tables: dict[str, Options] = {}
        self.steps: list[Options] = []
        self.set_random_conf(0.1, "io.compression.codec", "zstd", "snappy")
        self.set_random_conf(0.04, "shuffle.spill.compress", False)
        self.set_random_conf(0.04, "shuffle.compress", False)
        self.set_random_conf(0.1, "buffer.pageSize", "256k", "1m", "2m")
        self.set_random_conf(0.15, "shuffle.sort.bypassMergeThreshold", 1)

    def sample_bool(self, probability: float) -> bool:
        return self.random() < probability

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Samples the log-uniform distribution between `low` and `high`."""
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def set_random_conf(self, probability: float, key: str, *values: Any) -> None:
        if self.sample_bool(probability):
            self.spark_conf[key] = self.choice(values)

    def add_table(self, name: str, max_row_count: int = 900_000, is_rdd_input: bool = False) -> Options:
        payload_bytes = self.choice([8, 20, 40, 64, 64, 100, 200, 400, 1000])
        row_count = int(
            min(max_row_count, MAX_TABLE_BYTES / (payload_bytes + ROW_OVERHEAD_BYTES)) * self.uniform(0.4, 1)
        )
        table: Options = {
            "rows": row_count,
            "partitions": self.randint(max(2, self.slot_count // 2), self.slot_count + 3),
            "keys": int(row_count * self.sample_log_uniform(0.02, 2)),
            "payload_bytes": payload_bytes,
            "payload_random_bytes": self.randint(4, min(payload_bytes, 48)),
            "seed": self.randrange(1000),
        }
        skew = self.choice(["none", "none", "hot", "zipf"])
        if skew == "hot":
            table["hot_share"] = round(self.sample_log_uniform(0.02, 0.5), 2)
        if skew == "zipf":
            table["zipf"] = self.choice([0.5, 0.8, 1, 1.2])
        if self.sample_bool(0.3):
            table["key_type"] = "string"
        if self.sample_bool(0.2):
            table["min_payload_bytes"] = self.randint(1, payload_bytes)
        if not is_rdd_input and self.sample_bool(0.12):
            table["null_share"] = round(self.sample_log_uniform(0.01, 0.3), 2)
        self.tables[name] = table
        return table

    def add_dimension_table(self, name: str, fact_table: Options, max_row_count: int) -> Options:
        """Adds a table of unique `fact_table` keys, so that a join's output is no larger than its input."""
        fact_table["keys"] = min(fact_table["keys"], max_row_count)
        self.tables[name] = {
            "rows": int(fact_table["keys"] * self.uniform(0.6, 1.1)),
            "partitions": self.randint(2, 4),
            "unique_keys": True,
            "key_type": fact_table.get("key_type", "long"),
            "payload_bytes": self.choice([8, 32, 64, 150]),
            "payload_random_bytes": 8,
            "seed": self.randrange(1000),
        }
        return self.tables[name]

    def constrain_pool(self, stage_bytes: float, task_count: int) -> None:
        """Sizes the pool at 1/6 to 1/0.9 of the memory that a stage's concurrent tasks need."""
        concurrent_bytes = stage_bytes / task_count * min(self.core_count, task_count)
        self.set_pool_size(concurrent_bytes / self.sample_log_uniform(0.9, 6))

    def set_pool_size(self, pool_bytes: float) -> None:
        pool_bytes = max(pool_bytes, self.uniform(*MIN_POOL_BYTES_PER_CORE) * self.core_count)
        fraction = pool_bytes / MIB / (self.heap_mib - RESERVED_MIB)
        self.spark_conf["memory.fraction"] = round(min(fraction, 0.8), 4)
        if self.sample_bool(0.06):
            self.spark_conf["memory.offHeap.enabled"] = True
            self.spark_conf["memory.offHeap.size"] = f"{int(pool_bytes / MIB)}m"

    def add_step(self, op: str, table: str = "events", **options: Any) -> Options:
        self.steps.append({"op": op, "table": table, **options})
        return self.steps[-1]

    def add_filtered_step(self, op: str, **options: Any) -> Options:
        filters: list[Options] = [
            {"max_value": self.randint(400, 900)},
            {"drop_keys": [0, 1]},
            {"drop_null_keys": True},
        ]
        return self.add_step(op, **options, **(self.choice(filters) if self.sample_bool(0.15) else {}))

    def to_toml(self, family: str) -> str:
        resources = {"executor.memory": f"{self.heap_mib}m", "executor.cores": self.core_count}
        if self.executor_count > 1:
            resources |= {"executor.instances": self.executor_count, "driver.memory": "640m"}
        spark_conf = {f'"spark.{key}"': value for key, value in (resources | self.spark_conf).items()}
        sections: list[tuple[str, Options]] = [
            ("", {"description": family, "spark_version": self.version}),
            ("[spark]\n", spark_conf),
        ]
        sections += [(f"[tables.{name}]\n", table) for name, table in self.tables.items()]
        sections += [("[[steps]]\n", step) for step in self.steps]
        return "\n".join(
            header + "".join(f"{key} = {format_toml_value(value)}\n" for key, value in options.items())
            for header, options in sections
        )


def format_toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {json.dumps(item)}" for key, item in value.items()) + " }"
    return f'"""\n{value}"""' if isinstance(value, str) and "\n" in value else json.dumps(value)


def estimate_table_bytes(table: Options) -> float:
    payload_bytes = (table["payload_bytes"] + table.get("min_payload_bytes", table["payload_bytes"])) / 2
    return float(table["rows"] * (payload_bytes + ROW_OVERHEAD_BYTES))


def add_salts(builder: ScenarioBuilder, step: Options) -> None:
    step["salts"] = builder.randint(2, 6)
    if builder.sample_bool(0.5):
        step["salt_keys"] = [0]


def add_non_spilling_step(builder: ScenarioBuilder) -> None:
    """With probability 0.3, inserts a step that cannot spill, since those have no scenario family."""
    candidate_steps: list[Options] = [
        {"op": "scan"},
        {"op": "filter", "max_value": builder.randint(10, 900)},
        {"op": "coalesce", "partitions": builder.randint(1, 3)},
        {"op": "top_n", "limit": builder.choice([10, 1000])},
        {"op": "collect", "max_value": builder.randint(5, 50)},
        {"op": "lookup", "entries": 200_000, "ship": builder.choice(["broadcast", "closure"])},
    ]
    if builder.sample_bool(0.3):
        builder.steps.insert(builder.randint(0, 1), {"table": "events", **builder.choice(candidate_steps)})


def build_sort(builder: ScenarioBuilder) -> None:
    builder.constrain_pool(estimate_table_bytes(builder.add_table("events")), builder.partition_count)
    builder.add_filtered_step("sort", order=builder.choice(["partition", "global"]))
    builder.set_random_conf(0.1, "sql.sort.enableRadixSort", False)
    builder.set_random_conf(0.1, "shuffle.spill.numElementsForceSpillThreshold", 30_000, 100_000)
    add_non_spilling_step(builder)


def build_shuffle(builder: ScenarioBuilder) -> None:
    events = builder.add_table("events")
    builder.constrain_pool(estimate_table_bytes(events), events["partitions"])
    step = builder.add_filtered_step("repartition", partitions=builder.choice([3, 8, 20, 210]))
    if builder.sample_bool(0.5):
        step["round_robin"] = True
    elif step["partitions"] <= 200:
        builder.spark_conf["shuffle.sort.bypassMergeThreshold"] = 2
    add_non_spilling_step(builder)


def build_aggregate(builder: ScenarioBuilder) -> None:
    events = builder.add_table("events", 1_200_000)
    events["keys"] = int(events["rows"] * builder.sample_log_uniform(0.3, 4))
    step = builder.add_filtered_step(builder.choice(["aggregate", "aggregate", "count", "distinct"]))
    stage_bytes = events["rows"] * 64
    if step["op"] != "distinct" and builder.sample_bool(0.3):
        add_salts(builder, step)
    if step["op"] == "distinct" and builder.sample_bool(0.5):
        step["columns"] = ["key", "value"]
    elif step["op"] == "distinct":
        stage_bytes = estimate_table_bytes(events)
    builder.constrain_pool(stage_bytes, events["partitions"])
    builder.set_random_conf(0.1, "sql.codegen.aggregate.map.twolevel.enabled", False)
    add_non_spilling_step(builder)


def build_lists(builder: ScenarioBuilder) -> None:
    events = builder.add_table("events", 500_000)
    column = builder.choice(["payload", "payload", "value"])
    builder.constrain_pool(
        estimate_table_bytes(events) if column == "payload" else events["rows"] * 100, events["partitions"]
    )
    step = builder.add_filtered_step(
        builder.choice(["collect_list", "collect_list", "collect_set"]), column=column
    )
    if builder.sample_bool(0.35):
        step[builder.choice(["limit", "cap"]) if step["op"] == "collect_list" else "limit"] = builder.choice(
            [5, 2000]
        )
    builder.set_random_conf(0.15, "sql.objectHashAggregate.sortBased.fallbackThreshold", 4096)


def build_window(builder: ScenarioBuilder) -> None:
    builder.constrain_pool(
        estimate_table_bytes(builder.add_table("events", 600_000)), builder.partition_count
    )
    if builder.sample_bool(0.25):
        builder.spark_conf["sql.execution.topKSortFallbackThreshold"] = 100
        builder.add_filtered_step("top_n", limit=builder.choice([100, 5000]))
    else:
        builder.add_filtered_step("row_number", **builder.choice([{}, {}, {"limit": 3}, {"limit": 2000}]))


def build_join(builder: ScenarioBuilder) -> None:
    events = builder.add_table("events", 700_000)
    users = builder.add_dimension_table("users", events, 150_000)
    builder.constrain_pool(
        estimate_table_bytes(events) + estimate_table_bytes(users), builder.partition_count
    )
    strategy = builder.choice(["sort_merge"] * 5 + ["shuffled_hash", "broadcast", "", ""])
    step = builder.add_filtered_step(
        "join", how=builder.choice(["inner", "inner", "left"]), **{"with": "users"}
    )
    if strategy:
        step["strategy"] = strategy
    else:
        builder.spark_conf["sql.autoBroadcastJoinThreshold"] = builder.choice([-1, "100k", "1m"])
    mitigation = builder.choice(["none", "none", "salts", "split", "adaptive", "buckets", "swap"])
    if mitigation == "salts":
        add_salts(builder, step)
    if mitigation == "split":
        step["broadcast_keys"] = [0]
    if mitigation == "adaptive":
        events.setdefault("hot_share", 0.4)
        builder.spark_conf["sql.adaptive.enabled"] = True
        builder.spark_conf["sql.adaptive.advisoryPartitionSizeInBytes"] = "2m"
        builder.spark_conf["sql.adaptive.skewJoin.skewedPartitionThresholdInBytes"] = "2m"
        builder.spark_conf["sql.adaptive.skewJoin.skewedPartitionFactor"] = 2
    if mitigation == "buckets":
        events["buckets"] = users["buckets"] = builder.partition_count
    if mitigation == "swap" and strategy == "sort_merge":
        step["table"], step["with"] = "users", "events"
        builder.set_random_conf(0.6, "sql.sortMergeJoinExec.buffer.in.memory.threshold", 4096)
    if strategy != "sort_merge" or builder.sample_bool(0.3):
        step["name"] = "joined"
        downstream_steps: list[Options] = [{"op": op} for op in ("aggregate", "sort", "row_number")]
        builder.add_step(
            table="joined", **builder.choice([*downstream_steps, {"op": "sort", "order": "global"}])
        )


def build_reuse(builder: ScenarioBuilder) -> None:
    events = builder.add_table("events", 500_000)
    events["partitions"] = builder.randint(4, 12)
    builder.set_pool_size(estimate_table_bytes(events) / builder.sample_log_uniform(1.2, 5))
    builder.set_random_conf(0.5, "memory.storageFraction", 0.1, 0.3, 0.7)
    is_cached = builder.sample_bool(0.85)
    if is_cached:
        builder.add_step(
            "cache",
            level=builder.choice(
                STORAGE_LEVELS + ["OFF_HEAP"] * ("memory.offHeap.size" in builder.spark_conf)
            ),
        )
    else:
        builder.add_step("checkpoint")
    builder.add_step(builder.choice(["sort", "sort", "aggregate", "collect_list"]))
    if builder.sample_bool(0.4):
        builder.add_step("scan", passes=2)
    if is_cached and builder.sample_bool(0.25):
        builder.add_step("unpersist")


def build_rdd(builder: ScenarioBuilder) -> None:
    events = builder.add_table("events", 500_000, is_rdd_input=True)
    builder.partition_count = max(2, builder.slot_count // 2)
    builder.set_random_conf(0.5, "serializer", "org.apache.spark.serializer.KryoSerializer")
    op = builder.choice(["reduce_by_key", "aggregate_by_key", "group_by_key", "group_by_key", "rdd_join"])
    source = "events"
    if builder.sample_bool(0.25):
        source = builder.add_step("partition_by", partitions=builder.partition_count, name="placed")["name"]
    if builder.sample_bool(0.3):
        builder.add_step("rdd_cache", source, level=builder.choice(STORAGE_LEVELS))
    step = builder.add_step(op, source, partitions=builder.partition_count)
    if op == "rdd_join":
        builder.add_dimension_table("users", events, 60_000)
        step["with"] = "users"
    if op in ("group_by_key", "rdd_join"):
        builder.constrain_pool(estimate_table_bytes(events), builder.partition_count)
    else:
        events["keys"] = events["rows"]
        builder.constrain_pool(events["rows"] * 64, builder.partition_count)


def build_limits(builder: ScenarioBuilder) -> None:
    """Adds one non-spillable consumer, sized from well below to well above its failure threshold."""
    kinds = [
        "list",
        "list",
        "broadcast",
        "hash",
        "hash",
        "collect",
        "result",
        "closure",
        "readers",
        "matches",
        "group",
    ]
    kind = builder.choice(kinds)
    if kind not in ("hash", "result"):
        builder.heap_mib = builder.choice([512, 512, 512, 640, 768, 1024])
    heap_bytes = builder.heap_mib * MIB
    builder.spark_conf["memory.fraction"] = builder.choice([0.2, 0.4, 0.6, 0.6, 0.8])
    events = builder.add_table("events", is_rdd_input=True)

    def resize_table(total_bytes: float) -> None:
        payload_bytes = builder.choice([500, 1000, 2000, 4000])
        events.pop("min_payload_bytes", None)
        events.update(
            rows=int(total_bytes / payload_bytes), payload_bytes=payload_bytes, payload_random_bytes=16
        )

    if kind in ("list", "matches", "group"):
        events.pop("zipf", None)
        events["hot_share"] = round(builder.uniform(0.6, 0.9), 2)
        heap_fraction = (
            builder.sample_log_uniform(0.12, 0.8) if kind == "list" else builder.sample_log_uniform(0.4, 1.5)
        )
        resize_table(heap_bytes * heap_fraction / events["hot_share"])
    if kind == "list":
        builder.add_step("collect_list").update(builder.choice([{}, {"limit": 10}]))
    if kind == "group":
        builder.add_step("group_by_key", partitions=builder.partition_count)
    if kind == "matches":
        builder.add_dimension_table("users", events, 10_000)
        builder.add_step("join", "users", strategy="sort_merge", **{"with": "events"})
    if kind == "broadcast":
        resize_table(heap_bytes * builder.sample_log_uniform(0.15, 0.9))
    if kind == "hash":
        builder.constrain_pool(estimate_table_bytes(events), builder.partition_count)
    if kind in ("broadcast", "hash"):
        builder.add_dimension_table("users", events, 2 * events["rows"])["rows"] = 5000
        strategy = "broadcast" if kind == "broadcast" else "shuffled_hash"
        builder.add_step("join", "users", strategy=strategy, **{"with": "events"})
    if kind == "collect":
        resize_table(heap_bytes * builder.sample_log_uniform(0.3, 1.3))
    if kind == "result":
        builder.spark_conf["driver.maxResultSize"] = f"{int(builder.sample_log_uniform(1, 15))}m"
    if kind in ("collect", "result"):
        builder.add_step("collect")
    if kind == "closure":
        entry_count = int(heap_bytes * builder.sample_log_uniform(0.5, 2.5) / 8 / (builder.core_count + 3))
        builder.add_step("lookup", entries=entry_count, ship="closure")
    if kind == "readers":
        spill_file_count = (
            builder.heap_mib
            / 6
            * builder.sample_log_uniform(0.7, 3)
            / min(builder.core_count, builder.partition_count)
        )
        builder.spark_conf["shuffle.spill.numElementsForceSpillThreshold"] = int(
            events["rows"] / builder.partition_count / spill_file_count
        )
        builder.add_step("sort")


# Families are assigned round-robin, so that every sample has them in the same proportions.
FAMILY_CYCLE: list[Callable[[ScenarioBuilder], None]] = [
    *(build_sort, build_aggregate, build_join, build_rdd, build_limits),
    *(build_shuffle, build_lists, build_join, build_reuse, build_limits),
    *(build_sort, build_aggregate, build_window, build_rdd, build_limits),
    *(build_shuffle, build_lists, build_join, build_reuse, build_limits),
    *(build_sort, build_aggregate, build_join, build_rdd, build_limits),
]


def generate_scenario(seed: int, index: int) -> tuple[str, str]:
    """Returns the name and TOML text of scenario `index` in the sample of `seed`."""
    builder = ScenarioBuilder(f"{seed}/{index}")
    build_family = FAMILY_CYCLE[index % len(FAMILY_CYCLE)]
    build_family(builder)
    family = build_family.__name__.removeprefix("build_")
    return f"{index:03}-{family}", builder.to_toml(family)
