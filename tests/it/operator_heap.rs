//! The heap that joins, windows and writes hold outside the pool, and the failures that it causes.

use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::Scenario;
use spillbench::{Engine, RunOptions};

use crate::support::{Sandbox, format_finding};

const ENGINES: [Engine; 2] = [Engine::Native, Engine::Model];
const ROW_BUFFER: &str = "buffer of one key's rows";
const JOIN_OUTPUT: &str = "join's queued output";

/// Runs `query` in a 512m heap. Every row of `hot` and `wide` has key 0, and `few` has four unique keys.
fn run_query(engine: Engine, query: &str) -> RunResult {
    let sandbox = Sandbox::with_job(&format!(
        r#"
        steps = [{{ op = "sql", query = "{query}" }}]
        [spark]
        "spark.executor.memory" = "512m"
        "spark.sql.adaptive.enabled" = false
        "spark.sql.shuffle.partitions" = 1
        [tables.hot]
        rows = 60_000
        partitions = 1
        columns.k = {{ type = "long", distinct = 1 }}
        columns.v = {{ type = "long", unique = true }}
        columns.s = {{ type = "string", bytes = 10_000, random_bytes = 0 }}
        [tables.wide]
        rows = 200
        partitions = 1
        columns.k = {{ type = "long", distinct = 1 }}
        columns.s = {{ type = "string", bytes = 10_000, random_bytes = 0 }}
        [tables.few]
        rows = 4
        partitions = 1
        columns.k = {{ type = "long", unique = true }}
        columns.s = {{ type = "string", bytes = 10_000, random_bytes = 0 }}
        "#
    ));
    engine.run(&Scenario::load(&sandbox.resolve_path("job.toml")).unwrap(), &RunOptions::default()).unwrap()
}

#[test]
fn full_outer_join_queues_all_pairs_unless_aggregated() {
    let join = "from wide a full join wide b on a.k = b.k";
    for engine in ENGINES {
        let failure = run_query(engine, &format!("select a.s, b.s as t {join}")).failure.unwrap();
        assert_eq!((failure.consumer.as_str(), failure.key.as_deref()), (JOIN_OUTPUT, Some("0")));
        let aggregated =
            run_query(engine, &format!("select count(case when a.s < b.s then 1 end) as n {join}"));
        assert_eq!(aggregated.outcome, Outcome::Ok);
    }
}

#[test]
fn heap_failure_names_consumer_and_hot_key() {
    for (query, expected) in [
        (
            "select /*+ merge(hot) */ hot.s from few left join hot on few.k = hot.k",
            Some((ROW_BUFFER, Some("0"))),
        ),
        (
            "select /*+ merge(hot) */ hot.s from hot right join few on few.k = hot.k",
            Some((ROW_BUFFER, Some("0"))),
        ),
        ("select /*+ merge(hot) */ hot.s from hot left join few on few.k = hot.k", None),
        (
            "select count(hot.s) from hot full join few on few.k = hot.k",
            Some(("full outer join's rows of one key", Some("0"))),
        ),
        (
            "select /*+ broadcast(hot) */ few.s, hot.v from few join hot on few.k = hot.k",
            Some((JOIN_OUTPUT, Some("0"))),
        ),
        ("select /*+ broadcast(hot) */ few.s, hot.v from few cross join hot", Some((JOIN_OUTPUT, None))),
        (
            "select /*+ shuffle_replicate_nl(few) */ few.k, hot.s from few cross join hot where few.k = 0",
            None,
        ),
        (
            "select s, sum(v) over (partition by k order by v rows between current row and 59000 following) from hot",
            Some(("buffered rows", Some("0"))),
        ),
    ] {
        // The native engine would write 600 MB for each query that reads `hot.s`.
        for engine in ENGINES.into_iter().filter(|&engine| engine == Engine::Model || query.contains("few.s"))
        {
            let result = run_query(engine, query);
            let failure = result.failure.as_ref();
            let actual = failure.map(|failure| (failure.consumer.as_str(), failure.key.as_deref()));
            assert_eq!(actual, expected, "{}: {query}", result.engine);
        }
    }
}

#[test]
fn advises_swapping_sides_only_for_inner_join() {
    for (join_type, expected) in [("inner", true), ("left", false)] {
        let query = format!("select /*+ merge(hot) */ hot.s from few {join_type} join hot on few.k = hot.k");
        let finding = format_finding(&run_query(Engine::Model, &query));
        assert_eq!(finding.contains("on the left of the join"), expected, "{finding}");
    }
}

#[test]
fn semi_join_buffers_one_row_unless_it_has_condition() {
    for engine in ENGINES {
        let [without_condition, with_condition] = ["", "and hot.v > few.k"].map(|condition| {
            let query = format!(
                "select /*+ merge(hot) */ k from few left semi join hot on few.k = hot.k {condition}"
            );
            let result = run_query(engine, &query);
            assert_eq!(result.outcome, Outcome::Ok);
            result.steps[0].stages.last().unwrap().tasks[0].untracked_heap_bytes
        });
        assert!(without_condition == 0 && with_condition >= 4 << 20, "{without_condition}, {with_condition}");
    }
}

#[test]
fn writer_heap_is_bounded_by_largest_file() {
    for engine in ENGINES {
        let [one_file, many_files] = ["k", "v"].map(|column| {
            let query =
                format!("insert into events partition ({column}) select v + 1 as w, {column} from hot");
            run_query(engine, &query).heap.unwrap().uncertain_bytes
        });
        assert!(one_file >= 1 << 20 && many_files == 0, "{one_file}, {many_files}");
    }
}
