//! The results, errors and limits of SQL steps.

use std::path::Path;

use spillbench::RunOptions;
use spillbench::internals::{Location, build_jobs, native, run_model};
use spillbench::scenario::{Document, Override, Scenario};

use crate::support::Sandbox;

const TABLES: &str = r#"
    [tables.orders]
    rows = 100
    partitions = 2
    columns.id = { type = "long", unique = true }
    columns.store = { type = "int", distinct = 4 }
    columns.day = { type = "date", distinct = 60 }
    columns.tags = { type = "array<long>", distinct = 5, items = 3 }

    [tables.stores]
    rows = 4
    partitions = 1
    columns.store = { type = "int", unique = true }
    columns.city = { type = "string", distinct = 2, bytes = 10 }
"#;

const EQUIVALENT_QUERIES: [(&str, &str); 9] = [
    (
        "select store, count(distinct day), sum(distinct id % 7), count(*) from orders group by store",
        "select store, size(collect_set(day)), max(total), count(*) from orders join (select store, sum(n) as total \
         from (select distinct store, id % 7 as n from orders) group by store) using (store) group by store",
    ),
    (
        "select store, grouping(store), count(*) from orders group by rollup(store)",
        "select store, 0, count(*) from orders group by store union all select null, 1, count(*) from orders",
    ),
    (
        "select id from (select id, rank() over (partition by store order by day) as r from orders) where r < 3",
        "select id from (select id, rank() over (partition by store order by day) as r from orders) where r + 0 < 3",
    ),
    (
        "select * from (select id, row_number() over (order by day, id) as r from orders) where r <= 5",
        "select * from (select id, row_number() over (order by day, id) as r from orders) where r + 0 <= 5",
    ),
    (
        "select id, city from orders o full join stores s on o.store = s.store + 1 where id > 10",
        "select id, city from orders o full join stores s on o.store = s.store + 1 where coalesce(id, 0) > 10",
    ),
    (
        "select id from orders o where not exists (select 1 from stores s where s.store = o.store and s.store < 2)",
        "select id from orders where store >= 2",
    ),
    (
        "select id from orders where store in (select store from stores where store < 2)",
        "select id from orders where store between 0 and 1",
    ),
    (
        "select store, sum(n) from (select store, day, count(*) as n from orders group by 1, 2) group by 1",
        "select store, sum(1) from orders group by all",
    ),
    ("select count(*) from orders lateral view explode(tags) t as tag", "select sum(size(tags)) from orders"),
];

fn parse_steps(steps: &str) -> Scenario {
    Scenario::parse(&format!("steps = [{steps}]\nspark = {{ 'spark.sql.shuffle.partitions' = 2 }}\n{TABLES}"))
        .unwrap()
}

fn create_scenario(query: &str) -> Scenario {
    let mut scenario = parse_steps("{ op = 'sql', query = 'select * from orders, stores' }");
    scenario.steps[0].query = Some(query.to_owned());
    scenario
}

/// Returns the text at the error's span, and the error with its help.
#[track_caller]
fn get_error(query: &str) -> (&str, String) {
    let Err(error) = build_jobs(&create_scenario(query)) else { panic!("accepted: {query}") };
    let Location::Query { step: 0, span } = &error.location else { panic!("no span: {error}") };
    (&query[span.clone()], error.to_string())
}

#[test]
fn output_does_not_depend_on_physical_plan() {
    for name in ["syntax", "optimizer", "adaptive"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/sql/{name}.toml"));
        let document = Document::read(&path).unwrap();
        let list_outputs = |settings: &[(&str, &str)]| {
            let overrides = Vec::from_iter(settings.iter().map(|&(key, value)| Override::new(key, value)));
            let result =
                native::run(&document.scenario(&overrides).unwrap(), &RunOptions::default()).unwrap();
            assert!(result.failure.is_none(), "{name} with {settings:?}");
            assert!(
                result.steps.iter().all(|step| step.descents.unwrap_or(0) == 0),
                "{name} with {settings:?}"
            );
            Vec::from_iter(result.steps.iter().map(|step| step.answer))
        };
        let expected = list_outputs(&[]);
        for settings in [
            &[("spark.sql.adaptive.enabled", "true"), ("spark.sql.autoBroadcastJoinThreshold", "10m")][..],
            &[
                ("spark_version", "3.5"),
                ("spark.sql.ansi.enabled", "true"),
                ("spark.sql.shuffle.partitions", "1"),
            ],
        ] {
            assert_eq!(list_outputs(settings), expected, "{name} with {settings:?}");
        }
    }
}

/// Each pair is a query that a rule rewrites, and an equivalent one to which the rule does not apply.
#[test]
fn rewritten_query_has_output_of_equivalent_query() {
    for (query, equivalent_query) in EQUIVALENT_QUERIES {
        let [actual, expected] = [query, equivalent_query].map(|query| {
            native::run(&create_scenario(query), &RunOptions::default()).unwrap().steps[0].answer.unwrap()
        });
        assert!(actual.rows > 0, "{query}");
        assert_eq!(actual, expected, "{query}");
    }
}

#[test]
fn reports_mistake_at_its_span() {
    for (query, expected_span, expected_message) in [
        ("select 'é',\n  stor from orders", "stor", "did you mean `store`?"),
        ("select o.dya from orders o", "o.dya", "did you mean `day`?"),
        ("select id from order_s", "order_s", "did you mean `orders`?"),
        ("select store from orders, stores", "store", "ambiguous"),
        ("select id from orders where day > id", "day > id", "date and bigint have no common type"),
        ("select id from orders where (id + 1) * 2", "(id + 1) * 2", "expected a boolean"),
        ("select id from orders where day = 'soon'", "day = 'soon'", "not a valid date"),
        ("select sum(tags) from orders", "tags", "does not take array<bigint>"),
        (
            "select store, id + 1 from orders group by store",
            "id + 1",
            "`id` is neither grouped nor aggregated",
        ),
        ("select id from orders where count(*) > 1", "count(*)", "use `having`"),
        ("select sum(max(id)) from orders", "max(id)", "not allowed in the argument"),
        ("select id from orders where rank() over (order by id) = 1", "rank()", "not allowed in `where`"),
        ("select rank() over w from orders", "w", "no window `w`"),
        ("select id from orders order by 2", "2", "not in the select list"),
        ("select distinct store from orders order by id", "id", "does not output"),
        ("select grouping(id) from orders group by rollup(store)", "grouping(id)", "not a grouping key"),
        ("select id from orders union select * from stores", "select * from stores", "has 2 columns"),
        (
            "select /*+ broadcast(store) */ id from orders, stores",
            "/*+ broadcast(store) */",
            "did you mean `stores`?",
        ),
        ("select id from orders sort by id distribute by id", "distribute by", "cannot follow `sort by`"),
        ("insert into stores select * from orders", "stores", "an input of the scenario"),
        ("select id from orders where id = = 1", "=", "syntax error"),
    ] {
        let (span, error) = get_error(query);
        assert!(error.contains(expected_message), "{query}: {error}");
        assert_eq!(span, expected_span, "{query}");
    }
}

#[test]
fn refers_unsupported_syntax_to_spark_engine() {
    for (query, expected_span) in [
        ("select upper(city) from stores", "upper(city)"),
        ("select extract(year from day) from orders", "extract(year from day)"),
        ("select * from stores where city like 'a%'", "city like 'a%'"),
        ("select (select max(id) from orders) from stores", "(select max(id) from orders)"),
        (
            "select * from stores where store not in (select store from orders)",
            "store not in (select store from orders)",
        ),
        ("select store from orders except select store from stores", "select store from stores"),
        ("select /*+ skew(orders) */ id from orders", "/*+ skew(orders) */"),
        ("select id from orders qualify id > 1", "id > 1"),
        ("select id from orders limit 1 offset 2", "1 offset 2"),
        ("select * from orders tablesample (10 percent)", "orders"),
        ("with recursive r as (select * from orders) select * from r", "with"),
    ] {
        let (span, error) = get_error(query);
        assert!(error.contains("do not support") && error.contains("`--engine spark`"), "{query}: {error}");
        assert_eq!(span, expected_span, "{query}");
    }
}

/// `t0` is a table, and each further common table expression is `body` with `{}` for the one before.
fn chain_common_tables(count: usize, body: &str) -> String {
    let format_table = |index| format!(", t{} as ({})", index + 1, body.replace("{}", &format!("t{index}")));
    format!(
        "with t0 as (select id from orders){} select * from t{count}",
        String::from_iter((0..count).map(format_table))
    )
}

#[test]
fn rejects_query_over_each_limit() {
    let nest = |count: usize, prefix: &str, suffix: &str| {
        format!("select {}id{} from orders", prefix.repeat(count), suffix.repeat(count))
    };
    let keys = Vec::from_iter((0..9).map(|index| format!("id + {index}"))).join(", ");
    for (query, expected_limit) in [
        (nest(1, "", &" ".repeat(70_000)), "bytes of text"),
        (nest(10_000, "(", ")"), "levels of nesting"),
        (format!("select * from {}orders", "(select * from ".repeat(1000)), "levels of nesting"),
        (nest(30_000, "", "+1"), "scalar operators"),
        (nest(1000, "", "+1"), "levels in an expression"),
        (nest(30, "abs(", ")"), "columns and expression nodes"),
        (format!("select count(*) from orders group by cube({keys})"), "grouping sets"),
        (chain_common_tables(40, "select * from {} union all select * from {}"), "plan operators"),
        (format!("select 1 from stores{}", " union all select 1 from stores".repeat(2000)), "plan operators"),
        (format!("select 1 from stores{}", ",stores".repeat(9000)), "plan operators"),
        (chain_common_tables(40, "select struct(id as a, id as b) as id from {}"), "fields in a struct"),
        (nest(1, "", &", *".repeat(300)), "fields in a row"),
    ] {
        let (_, error) = get_error(&query);
        assert!(
            error.contains("over the limit") && error.contains(expected_limit),
            "{expected_limit}: {error}"
        );
    }
}

#[test]
fn rejects_deeply_nested_operators() {
    let query = chain_common_tables(70, "select id from {} group by id having count(*) > 0");
    let error = build_jobs(&create_scenario(&query)).unwrap_err();
    assert!(error.message.contains("more than 120 nested operators"), "{error}");
}

#[test]
fn runs_query_just_below_limits() {
    for query in [
        format!("select id{} from orders", "+1".repeat(250)),
        format!("{} where id >= 0", chain_common_tables(25, "select id + id - id as id from {}")),
        chain_common_tables(50, "select id from {} order by id limit 99 + 1"),
        chain_common_tables(29, "select id from {} where id >= 0 group by id having count(*) > 0"),
    ] {
        let scenario = create_scenario(&query);
        let result = native::run(&scenario, &RunOptions::default()).unwrap();
        assert_eq!(result.steps[0].answer.as_ref().map(|answer| answer.rows), Some(100), "{query}");
        assert!(run_model(&scenario, &RunOptions::default()).unwrap().failure.is_none());
    }
}

#[test]
fn statements_and_other_steps_read_each_other() {
    let scenario = parse_steps(
        "{ name = 'recent', op = 'sql', query = 'select id as value, store as key from orders where id >= 40' },
         { op = 'cache', table = 'recent' },
         { name = 'totals', op = 'count', table = 'recent' },
         { name = 'unread', op = 'sql', query = 'select store from stores' },
         { op = 'sql', query = 'select key as unread from totals' }",
    );
    let result = native::run(&scenario, &RunOptions::default()).unwrap();
    let row_counts = Vec::from_iter(result.steps.iter().map(|step| step.answer.as_ref().unwrap().rows));
    assert_eq!(row_counts, [60, 4, 4]);
    assert!(result.steps[2].stages[0].name.contains("Cache"), "{}", result.steps[2].stages[0].name);
}

#[test]
fn checksum_omits_columns_that_depend_on_ties_or_approximations() {
    for (query, expected) in [
        ("select store, day from orders order by day, id limit 5", "Whole"),
        ("select store, day from orders order by day limit 5", "Columns([1])"),
        ("select store, day from orders limit 5", "Columns([])"),
        ("select day, row_number() over (order by id) from orders", "Whole"),
        ("select day, store, row_number() over (order by store) from orders", "Columns([1, 2])"),
        ("select store, first(day), count(*) from orders group by store", "Columns([0, 2])"),
    ] {
        assert_eq!(
            format!("{:?}", build_jobs(&create_scenario(query)).unwrap()[0].digest),
            expected,
            "{query}"
        );
    }
}

#[test]
fn finds_hot_values_of_shuffle_keys_in_files() {
    let sandbox = Sandbox::new();
    let lines = (0..1000).map(|id| format!("{id},{},same\n", if id % 2 == 0 { 7 } else { 1000 + id }));
    sandbox.write_file("sales.csv", format!("id,customer,note\n{}", String::from_iter(lines)));
    let query = "select *, rank() over (partition by customer order by id) from sales";
    sandbox.write_file(
        "job.toml",
        format!("tables.sales.path = 'sales.csv'\nsteps = [{{ op = 'sql', query = '{query}' }}]"),
    );
    let scenario = Scenario::load(&sandbox.resolve_path("job.toml")).unwrap();
    let result = native::run(&scenario, &RunOptions::default()).unwrap();
    assert_eq!(Vec::from_iter(result.steps[0].heavy_keys.iter().map(|key| key.share)), [0.5]);
}
