"""Random SQL queries over tables with declared columns. Each query has one correct answer.

Generation runs no engine, so the queries of a seed are independent of the engines' accuracy.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from random_scenarios import MIB, Options, ScenarioBuilder

QUERIES_PER_ANSWER_SCENARIO = 25
TYPICAL_ROW_BYTES = 72


class Kind(Enum):
    INTEGER = auto()
    DECIMAL = auto()
    DOUBLE = auto()
    DATE = auto()
    STRING = auto()
    ARRAY = auto()
    OPAQUE = auto()
    """Depends on the order of rows, as a list or a sum of doubles does, so it is only passed on."""


NUMERIC_KINDS = (Kind.INTEGER, Kind.DECIMAL, Kind.DOUBLE)
SCALAR_KINDS = (*NUMERIC_KINDS, Kind.DATE, Kind.STRING)
KIND_BY_TYPE = {"long": Kind.INTEGER, "int": Kind.INTEGER} | {kind.name.lower(): kind for kind in Kind}


@dataclass
class Relation:
    """The name of a table or a common table expression. `unique_key` orders its rows totally, unless empty."""

    name: str
    columns: dict[str, Kind]
    unique_key: list[str] = field(default_factory=list)

    def list_columns(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.columns.items() if kind in kinds]


class QueryBuilder(ScenarioBuilder):
    """Declares `orders`, `customers` and `stores`, and composes queries over them."""

    def __init__(self, seed: str, min_row_count: int, max_row_count: int) -> None:
        super().__init__(seed)
        self.version, self.executor_count = "4.3", 1
        self.heap_mib = self.choice([512, 640, 768, 1024])
        self.core_count = 2 if self.sample_bool(0.12) else 1
        self.partition_count = self.spark_conf["sql.shuffle.partitions"] = self.randint(2, 5)
        self.row_count = self.randint(min_row_count, max_row_count)
        self.definitions: list[tuple[str, str]] = []
        customer_count = int(self.row_count * self.sample_log_uniform(0.05, 0.6))
        self.orders = self.declare_table("orders", self.row_count, self.sample_order_columns(customer_count))
        self.customers = self.declare_table(
            "customers",
            int(customer_count * self.uniform(0.6, 1.2)),
            {
                "customer_id": {"type": "long", "unique": True},
                "region": {"type": "int", "distinct": self.randint(3, 60)},
                "name": {"type": "string", "bytes": self.randint(12, 60)},
                "balance": {"type": "decimal(12,2)", "distinct": 100_000, "null_share": 0.02},
            },
        )
        self.stores = self.declare_table(
            "stores",
            self.randint(2, 4),
            {"store_id": {"type": "int", "unique": True}, "city": {"type": "string", "bytes": 10}},
        )

    def sample_order_columns(self, customer_count: int) -> dict[str, Options]:
        skews: list[Options] = [{}, {}, {"hot_share": round(self.uniform(0.03, 0.4), 2)}]
        skews.append({"zipf": self.choice([0.5, 0.8, 1.1])})
        nulls: list[Options] = [{}, {}, {"null_share": round(self.uniform(0.01, 0.2), 2)}]
        comment_bytes = self.randint(16, 120)
        return {
            "order_id": {"type": "long", "unique": True},
            "customer": {"type": "long", "distinct": customer_count}
            | self.choice(skews)
            | self.choice(nulls),
            "product": {"type": "int", "distinct": int(self.sample_log_uniform(300, 80_000))}
            | self.choice(skews),
            "store": {"type": "int", "distinct": self.randint(4, 150)},
            "day": {"type": "date", "distinct": self.randint(20, 700)},
            "quantity": {"type": "int", "distinct": 100} | self.choice(nulls),
            "price": {
                "type": self.choice(["decimal(7,2)", "decimal(12,2)", "decimal(20,4)"]),
                "distinct": 50_000,
            },
            "score": {"type": "double", "distinct": self.choice([1000, 1_000_000])} | self.choice(nulls),
            "status": {"type": "string", "distinct": self.randint(3, 12), "bytes": self.randint(4, 12)},
            "comment": {
                "type": "string",
                "bytes": comment_bytes,
                "min_bytes": self.choice([12, comment_bytes]),
            },
            "tags": {
                "type": f"array<{self.choice(['long', 'int', 'string'])}>",
                "distinct": int(self.sample_log_uniform(50, 200_000)),
                "items": self.randint(2, 5),
                "min_items": self.randint(0, 2),
            }
            | self.choice(nulls),
        }

    def declare_table(self, name: str, row_count: int, columns: dict[str, Options]) -> Relation:
        """The first of `columns` is unique."""
        for options in columns.values():
            if options["type"] == "array<string>":
                options["bytes"] = 12
        self.tables[name] = {
            "rows": row_count,
            "partitions": self.randint(2, 4),
            "seed": self.randrange(1000),
        }
        self.tables[name] |= {f"columns.{column}": options for column, options in columns.items()}
        kinds = {
            column: KIND_BY_TYPE[options["type"].split("(")[0].split("<")[0]]
            for column, options in columns.items()
        }
        return Relation(name, kinds, [next(iter(columns))])

    def sample_columns(self, names: list[str], min_count: int, max_count: int) -> list[str]:
        return self.sample(names, min(len(names), self.randint(min_count, max_count)))

    def sample_keys(self, source: Relation, max_count: int = 3) -> list[str]:
        """Grouping columns. The unique key is left out where possible, since it makes groups of one row."""
        names = source.list_columns(*SCALAR_KINDS)
        return self.sample_columns(
            [name for name in names if [name] != source.unique_key] or names, 1, max_count
        )

    def sample_predicate(self) -> str:
        """A predicate on `orders` that keeps a third of its rows or more."""
        templates = [
            f"quantity < {self.randint(50, 95)}",
            f"quantity between {self.randint(0, 20)} and {self.randint(70, 99)}",
            f"store not in (1, 3, {self.randint(4, 20)})",
            f"day >= date '2020-01-{self.randint(2, 9):02}'",
            f"price * 2 > {self.choice(['0.5', '3', '4.25'])}",
            f"(score is null or score > {self.randint(1, 4)}.5)",
            f"product % {self.randint(3, 9)} <> 1",
            "customer is not null",
            "status >= '1'",
            f"not (quantity > {self.randint(60, 90)} and store < 10)",
            f"case when store < 2 then quantity else quantity - 30 end < {self.randint(40, 60)}",
        ]
        return " and ".join(self.sample(templates, self.choice([1, 1, 2])))

    def define(self, text: str, columns: dict[str, Kind], unique_key: list[str]) -> Relation:
        self.definitions.append((f"t{len(self.definitions)}", text))
        return Relation(self.definitions[-1][0], columns, unique_key)

    def select(
        self, source: Relation, names: list[str], values: list[tuple[str, Kind]], clauses: str = ""
    ) -> tuple[str, dict[str, Kind]]:
        """Returns a select of `names` and `values`, and its columns."""
        aliases = {f"v{len(self.definitions)}_{index}": value for index, value in enumerate(values)}
        items = names + [f"{text} as {alias}" for alias, (text, _) in aliases.items()]
        columns = {name: source.columns[name] for name in names}
        columns |= {alias: kind for alias, (_, kind) in aliases.items()}
        return f"select {', '.join(items)} from {source.name} {clauses}".rstrip(), columns

    def finish_query(self, prefix: str = "") -> str:
        """Joins the definitions into one statement, as common table expressions or as subqueries."""
        *inner_definitions, (_, text) = self.definitions
        self.definitions = []
        if inner_definitions and self.sample_bool(0.5):
            with_items = ",\n".join(f"{name} as ({body})" for name, body in inner_definitions)
            return f"with {with_items}\n{prefix}{text}"
        for name, body in reversed(inner_definitions):
            text = text.replace(f"from {name}", f"from (\n{body}\n) {name}")
        return prefix + text


def sample_source(builder: QueryBuilder) -> Relation:
    """`orders`, possibly filtered and with computed columns."""
    if builder.sample_bool(0.55):
        return builder.orders
    computed_values = [
        ("quantity * price", Kind.DECIMAL),
        ("price / (quantity + 1)", Kind.DECIMAL),
        ("score / 4 - quantity", Kind.OPAQUE),
        ("case when quantity > 50 then status else 'small' end", Kind.STRING),
        ("product * 100 + store", Kind.INTEGER),
        ("coalesce(customer, -1)", Kind.INTEGER),
    ]
    values = builder.sample(computed_values, builder.randint(0, 2))
    clauses = f"where {builder.sample_predicate()}"
    return builder.define(
        *builder.select(builder.orders, [*builder.orders.columns], values, clauses), ["order_id"]
    )


def sample_function(builder: QueryBuilder, source: Relation, modifier: str = "") -> tuple[str, Kind]:
    numeric_names = source.list_columns(*NUMERIC_KINDS)
    function = builder.choice(["count", "min", "max"] + ["sum", "sum", "avg"] * bool(numeric_names))
    if modifier and function in ("min", "max"):
        function = "count"
    name = builder.choice(numeric_names if function in ("sum", "avg") else source.list_columns(*SCALAR_KINDS))
    kind = Kind.INTEGER if function == "count" else source.columns[name]
    is_inexact = function == "avg" or (function == "sum" and kind == Kind.DOUBLE)
    argument = "*" if function == "count" and not modifier and builder.sample_bool(0.6) else modifier + name
    return f"{function}({argument})", Kind.OPAQUE if is_inexact else kind


def sample_functions(
    builder: QueryBuilder, source: Relation, min_count: int, max_count: int, modifier: str = ""
) -> list[tuple[str, Kind]]:
    return [sample_function(builder, source, modifier) for _ in range(builder.randint(min_count, max_count))]


def group_rows(
    builder: QueryBuilder, source: Relation, keys: list[str], functions: list[tuple[str, Kind]]
) -> Relation:
    clauses = f"group by {', '.join(keys)}" if keys else ""
    if keys and builder.sample_bool(0.1):
        clauses += " having count(*) <> 2"
    return builder.define(*builder.select(source, keys, functions, clauses), keys)


def build_aggregate(builder: QueryBuilder, source: Relation) -> Relation:
    keys = builder.sample_keys(source)
    if builder.sample_bool(0.15):
        text, columns = builder.select(source, keys, [])
        return builder.define(text.replace("select", "select distinct", 1), columns, keys)
    return group_rows(builder, source, keys, sample_functions(builder, source, 1, 4))


def build_distinct(builder: QueryBuilder, source: Relation) -> Relation:
    functions = sample_functions(builder, source, 1, 3, "distinct ") + sample_functions(builder, source, 0, 2)
    return group_rows(
        builder, source, builder.sample_keys(source, 2) if builder.sample_bool(0.8) else [], functions
    )


def build_grouping_sets(builder: QueryBuilder, source: Relation) -> Relation:
    keys = builder.sample_keys(source)
    key_list = ", ".join(keys)
    sets = builder.choice(
        [f"rollup({key_list})", f"cube({key_list})", f"grouping sets (({key_list}), ({keys[-1]}), ())"]
    )
    functions = sample_functions(builder, source, 1, 2) + [("grouping_id()", Kind.INTEGER)] * builder.randint(
        0, 1
    )
    return builder.define(*builder.select(source, keys, functions, f"group by {sets}"), [])


def build_collect(builder: QueryBuilder, source: Relation) -> Relation:
    names = builder.sample_columns(source.list_columns(*SCALAR_KINDS), 1, 2)
    item = names[0] if len(names) == 1 else f"struct({', '.join(names)})"
    functions = [(f"{builder.choice(['collect_list', 'collect_set'])}({item})", Kind.OPAQUE)]
    return group_rows(
        builder, source, builder.sample_keys(source, 2), functions + sample_functions(builder, source, 0, 1)
    )


def build_percentile(builder: QueryBuilder, source: Relation) -> Relation:
    name = builder.choice(source.list_columns(*NUMERIC_KINDS))
    function = builder.choice(["percentile", "percentile", "percentile_approx"])
    functions = [(f"{function}({name}, {builder.choice(['0.5', '0.9', 'array(0.25, 0.75)'])})", Kind.OPAQUE)]
    return group_rows(
        builder, source, builder.sample_keys(source, 2), functions + sample_functions(builder, source, 0, 1)
    )


def build_join(builder: QueryBuilder, source: Relation) -> Relation:
    """`source` has the columns of `orders`."""
    kind = builder.choice(
        ["inner", "inner", "left", "right", "full", "full", "left semi", "left anti", "cross"]
    )
    other = builder.stores if kind == "cross" else builder.customers
    hint = "" if kind == "cross" else builder.choice(["", "merge", "merge", "shuffle_hash", "broadcast"])
    clauses = f"{kind} join {other.name}"
    if kind != "cross":
        residual = builder.choice(
            ["", "", " and quantity > region", " and region < 40", " and store % 3 = region % 3"]
        )
        clauses += f" on customer = customer_id{residual}"
    is_filter = kind in ("left semi", "left anti")
    joined = Relation(source.name, source.columns | other.columns)
    unique_key = source.unique_key + ([] if is_filter else other.unique_key)
    names = unique_key + builder.sample_columns([*source.columns][1:], 2, 5)
    names += [] if is_filter else builder.sample_columns([*other.columns][1:], 1, 3)
    text, columns = builder.select(joined, names, [], clauses)
    return builder.define(
        text.replace("select", f"select /*+ {hint}({other.name}) */", 1) if hint else text,
        columns,
        unique_key,
    )


def sample_order(builder: QueryBuilder, source: Relation, is_total: bool) -> str:
    names = builder.sample_keys(source, 2)
    names += [name for name in source.unique_key if is_total and name not in names]
    return ", ".join(name + builder.choice(["", "", "", " desc", " nulls last"]) for name in names)


def build_window(builder: QueryBuilder, source: Relation) -> Relation:
    partition = (
        f"partition by {', '.join(builder.sample_keys(source, 2))} " if builder.sample_bool(0.75) else ""
    )
    is_total = bool(source.unique_key) and builder.sample_bool(0.6)
    window = f"{partition}order by {sample_order(builder, source, is_total)}"
    functions = [(f"{rank}() over ({window})", Kind.INTEGER) for rank in ("rank", "dense_rank")]
    aggregate, kind = sample_function(builder, source)
    functions += [(f"{aggregate} over ({window})", kind), (f"{aggregate} over ({partition.strip()})", kind)]
    if is_total:
        frame = f"rows between {builder.choice(['unbounded', 3])} preceding and current row"
        lagged = builder.choice(source.list_columns(*SCALAR_KINDS))
        functions += [
            (f"row_number() over ({window})", Kind.INTEGER),
            (f"{aggregate} over ({window} {frame})", kind),
            (f"lag({lagged}) over ({window})", source.columns[lagged]),
        ]
    chosen_functions = builder.sample(functions, builder.choice([1, 1, 2]))
    names = source.unique_key + builder.sample_columns(
        [name for name in source.columns if name not in source.unique_key], 1, 4
    )
    result = builder.define(*builder.select(source, names, chosen_functions), source.unique_key)
    if "() over" not in chosen_functions[-1][0] or builder.sample_bool(0.6):
        return result
    clauses = f"where {[*result.columns][-1]} <= {builder.choice([1, 3, 2000])}"
    return builder.define(*builder.select(result, [*result.columns], [], clauses), result.unique_key)


def build_sort(builder: QueryBuilder, source: Relation) -> Relation:
    order = sample_order(builder, source, is_total=False)
    clauses = [
        f"order by {order}",
        f"distribute by {', '.join(builder.sample_keys(source, 2))} sort by {order}",
    ] * 2
    if source.unique_key:
        clauses.append(
            f"order by {sample_order(builder, source, is_total=True)} limit {builder.choice([10, 1000])}"
        )
    return builder.define(
        *builder.select(source, [*source.columns], [], builder.choice(clauses)), source.unique_key
    )


def build_explode(builder: QueryBuilder, source: Relation) -> Relation:
    """`source` has the columns of `orders`."""
    is_string = builder.tables["orders"]["columns.tags"]["type"] == "array<string>"
    kind = Kind.STRING if is_string else Kind.INTEGER
    names = builder.sample_columns(source.list_columns(*SCALAR_KINDS), 2, 4)
    if builder.sample_bool(0.4):
        return builder.define(*builder.select(source, names, [("explode(tags)", kind)]), [])
    clauses = f"lateral view {builder.choice(['', 'outer '])}explode(tags) tag_rows as tag"
    exploded = Relation(source.name, source.columns | {"tag": kind})
    return builder.define(*builder.select(exploded, [*names, "tag"], [], clauses), [])


def build_union(builder: QueryBuilder, source: Relation) -> Relation:
    """`source` has the columns of `orders`."""
    names = builder.sample_columns(builder.orders.list_columns(*SCALAR_KINDS), 3, 5)
    first_text, columns = builder.select(source, names, [])
    second_text, _ = builder.select(builder.orders, names, [], f"where {builder.sample_predicate()}")
    return builder.define(f"{first_text} union all {second_text}", columns, [])


def build_write(builder: QueryBuilder, source: Relation) -> Relation:
    """Selects `status` last, as the partition column of an insert."""
    names = builder.sample_columns([name for name in source.columns if name != "status"], 3, 8)
    return builder.define(*builder.select(source, [*names, "status"], []), [])


Family = Callable[[QueryBuilder, Relation], Relation]

# Families are assigned round-robin, so that every sample has them in the same proportions.
FAMILY_CYCLE: list[Family] = [
    *(build_aggregate, build_join, build_distinct, build_window, build_collect, build_grouping_sets),
    *(build_sort, build_join, build_explode, build_distinct, build_window, build_percentile),
    *(build_aggregate, build_join, build_union, build_grouping_sets, build_write),
]
SECOND_OPERATORS: list[Family] = [build_aggregate, build_aggregate, build_distinct, build_window, build_sort]
SECOND_OPERATOR_PROBABILITIES: dict[Family, float] = {
    build_explode: 1,
    build_union: 1,
    build_join: 0.5,
    build_sort: 0,
    build_write: 0,
}


def add_query(builder: QueryBuilder, index: int) -> str:
    """Adds query `index` of the cycle as a step, and returns the name of its family."""
    build_family = FAMILY_CYCLE[index % len(FAMILY_CYCLE)]
    result = build_family(builder, sample_source(builder))
    if result.list_columns(*SCALAR_KINDS) and builder.sample_bool(
        SECOND_OPERATOR_PROBABILITIES.get(build_family, 0.2)
    ):
        builder.choice(SECOND_OPERATORS)(builder, result)
    prefix = "insert overwrite table archive partition (status)\n" if build_family is build_write else ""
    builder.steps.append({"op": "sql", "query": builder.finish_query(prefix)})
    return build_family.__name__.removeprefix("build_")


def add_hot_key_query(builder: QueryBuilder) -> None:
    """Adds a query that keeps one key's rows on the heap, sized from well below to well above its limit."""
    builder.heap_mib = 512
    comment_bytes = builder.choice([1000, 2000])
    query, max_heap_fraction = builder.choice(
        [
            ("select customer, collect_list(struct(day, comment)) from orders group by customer", 0.8),
            ("select customer, collect_set(comment), count(*) from orders group by customer", 0.8),
            ("select name, comment from customers full join orders on customer = customer_id", 1.8),
        ]
    )
    hot_bytes = builder.heap_mib * MIB * max_heap_fraction * builder.sample_log_uniform(0.15, 1)
    builder.tables["orders"] |= {
        "rows": int(hot_bytes / comment_bytes / 0.8),
        "columns.customer": {"type": "long", "distinct": 10_000, "hot_share": 0.8},
        "columns.comment": {"type": "string", "bytes": comment_bytes, "random_bytes": 16},
    }
    builder.steps.append({"op": "sql", "query": query})


def generate_query_scenario(seed: int, index: int) -> tuple[str, str]:
    """Returns the name and TOML text of a scenario with one query. Most spill, and every tenth may fail."""
    builder = QueryBuilder(f"query/{seed}/{index}", 250_000, 650_000)
    if index % 10 == 9:
        family = "hot_key"
        add_hot_key_query(builder)
    else:
        family = add_query(builder, index - index // 10)
        builder.constrain_pool(builder.row_count * TYPICAL_ROW_BYTES, builder.partition_count)
    builder.set_random_conf(0.6, "sql.autoBroadcastJoinThreshold", -1, "100k")
    return f"{index:03}-{family}", builder.to_toml(family)


def generate_answer_scenario(seed: int, index: int) -> tuple[str, str]:
    """Returns the name and TOML text of a scenario with many queries on small tables. Every other one spills."""
    builder = QueryBuilder(f"answers/{seed}/{index}", 3000, 8000)
    builder.core_count = 1
    builder.spark_conf["sql.autoBroadcastJoinThreshold"] = builder.choice([-1, "1k", "10m"])
    if index % 2 == 1:
        builder.spark_conf["shuffle.spill.numElementsForceSpillThreshold"] = 700
        builder.spark_conf["sql.windowExec.buffer.in.memory.threshold"] = 100
    for query_index in range(QUERIES_PER_ANSWER_SCENARIO):
        add_query(builder, index * QUERIES_PER_ANSWER_SCENARIO + query_index)
    return f"{index:03}-answers", builder.to_toml("answers")
