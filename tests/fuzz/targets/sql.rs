//! Fuzzes the SQL front end, and runs each accepted query in both engines on small tables.

use spillbench::Engine;
use spillbench::internals::{Location, build_jobs};
use spillbench::scenario::Scenario;

use super::get_test_path;
use super::model::run_engine;

const SCENARIO: &str = r#"
    spark = { "spark.sql.shuffle.partitions" = 2 }
    steps = [{ op = "sql", query = "select * from stores" }]

    [tables.orders]
    rows = 20
    partitions = 2
    columns.id = { type = "long", unique = true }
    columns.customer = { type = "long", distinct = 8, hot_share = 0.2, null_share = 0.2 }
    columns.store = { type = "int", distinct = 4 }
    columns.quantity = { type = "int", distinct = 100, null_share = 0.2 }
    columns.price = { type = "decimal(12,2)", distinct = 5000 }
    columns.score = { type = "double", distinct = 1000 }
    columns.day = { type = "date", distinct = 60 }
    columns.status = { type = "string", distinct = 3, bytes = 8, null_share = 0.2 }
    columns.tags = { type = "array<long>", distinct = 5, items = 3, min_items = 0, null_share = 0.2 }

    [tables.customers]
    rows = 6
    partitions = 2
    columns.customer = { type = "long", distinct = 8 }
    columns.region = { type = "int", distinct = 4 }
    columns.name = { type = "string", distinct = 6, bytes = 20 }

    [tables.stores]
    rows = 3
    partitions = 1
    columns.store = { type = "int", distinct = 4 }
    columns.city = { type = "string", distinct = 2, bytes = 10 }
"#;

pub fn check_input(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut scenario = Scenario::parse(SCENARIO).unwrap();
    scenario.steps[0].query = Some(text.to_string());
    match build_jobs(&scenario) {
        Ok(_) => {
            run_engine(if input.len().is_multiple_of(2) { Engine::Model } else { Engine::Native }, scenario);
        }
        Err(error) => {
            if let Location::Query { span, .. } = &error.location {
                assert!(text.get(span.clone()).is_some(), "{span:?} is not a range of the text: {error}");
            }
        }
    }
}

/// Returns the queries of the fixtures with one word per line, so that the mutations of lines apply to words.
pub fn create_seeds() -> Vec<Vec<u8>> {
    let load_steps =
        |name| Scenario::load(&get_test_path(&format!("fixtures/sql/{name}.toml"))).unwrap().steps;
    let steps = ["syntax", "optimizer", "adaptive"].into_iter().flat_map(load_steps);
    steps.filter_map(|step| step.query).map(|query| query.replace(' ', "\n").into_bytes()).collect()
}
