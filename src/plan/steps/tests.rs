use super::*;
use crate::plan::query::Query;

fn lower_steps(steps: &str) -> Result<Vec<Job>, Diagnostic> {
    let scenario = Scenario::parse(&format!(
        "steps = [{steps}]
        [tables]
        orders = {{ rows = 100, partitions = 2 }}
        twin = {{ rows = 100, partitions = 2 }}
        words = {{ rows = 100, partitions = 2, key_type = 'string' }}"
    ))
    .unwrap();
    build_jobs(&scenario)
}

#[test]
fn step_error_names_option_and_cause() {
    let aggregate_step = "{ name = 'totals', op = 'aggregate', table = 'orders' }";
    for (step, option, expected_message) in [
        ("op = 'sort', table = 'order'", "table", "no table or earlier step is named `order`"),
        ("op = 'sort', table = 'orders', salts = 2", "salts", "`sort` has no option `salts`"),
        ("op = 'join', table = 'orders'", "op", "`join` needs `with`"),
        ("op = 'join', table = 'orders', with = 'words'", "with", "different key types"),
        ("op = 'join', table = 'orders', with = 'twin', salt_keys = [0]", "salt_keys", "needs `salts`"),
        ("op = 'count', table = 'orders', salts = 0", "salts", "out of range"),
        ("op = 'scan', table = 'orders', drop_keys = ['hot']", "drop_keys", "is a string"),
        ("op = 'filter', table = 'orders'", "op", "needs a condition"),
        ("op = 'aggregate', table = 'orders', column = 'payload'", "column", "cannot be summed"),
        ("op = 'collect_list', table = 'orders', column = 'price'", "column", "no column `price`"),
        ("op = 'distinct', table = 'orders', columns = ['key', 'key']", "columns", "twice"),
        ("op = 'aggregate', table = 'totals'", "op", "no column `value`"),
        ("op = 'checkpoint', table = 'totals'", "table", "not modelled"),
        ("op = 'scan', table = 'totals', name = 'orders'", "name", "already named"),
    ] {
        let error = lower_steps(&format!("{aggregate_step}, {{ {step} }}")).unwrap_err();
        assert!(
            matches!(&error.location, Location::StepOption { step: 1, option: name } if name == option),
            "{error}"
        );
        assert!(error.message.contains(expected_message), "{step}: {}", error.message);
    }
}

#[test]
fn inlines_step_into_its_consumer() {
    let jobs = lower_steps(
        "{ name = 'joined', op = 'join', table = 'orders', with = 'twin' },
         { name = 'again', op = 'join', table = 'joined', with = 'twin' }",
    )
    .unwrap();
    let [job] = &jobs[..] else { panic!("expected one job") };
    let expected_columns = ["other_value", "other_payload", "other_other_value", "other_other_payload"];
    assert_eq!(job.query.column_names()[3..], expected_columns);
}

#[test]
fn reuses_cache_for_tables_with_equal_definitions() {
    let jobs = lower_steps(
        "{ op = 'scan', table = 'orders' }, { op = 'cache', table = 'orders' },
         { op = 'cache', table = 'orders', level = 'DISK_ONLY' }, { op = 'scan', table = 'twin' }",
    )
    .unwrap();
    assert!(matches!(jobs[0].query, Query::Table { .. }));
    assert!(matches!(jobs[1].query, Query::Cached { id: 0, .. }));
    assert!(jobs[2..].iter().all(|job| job.query == jobs[1].query));
}

#[test]
fn rejects_exponentially_growing_pipeline() {
    for (first_op, expected_message) in
        [("'scan'", "62 columns"), ("'distinct', columns = ['key']", "500 operators")]
    {
        let format_self_join = |index| {
            format!("{{ name = 's{}', op = 'join', table = 's{index}', with = 's{index}' }},", index + 1)
        };
        let steps: String = (0..60).map(format_self_join).collect();
        let error = lower_steps(&format!("{{ name = 's0', op = {first_op}, table = 'orders' }}, {steps}"))
            .unwrap_err();
        assert!(error.message.contains(expected_message), "{}", error.message);
    }
}
