//! Lowers each step `op` to a query.

use super::errors::create_option_error;
use super::frame::{DataFrame, KEY, create_key_list, create_reference, create_sum};
use super::skew;
use crate::diagnostic::Diagnostic;
use crate::plan::query::Query;
use crate::row::aggregation::{AggregateFunction, Aggregation};
use crate::row::expression::{Expression, SortOrder};
use crate::row::{DataType, DigestMode};
use crate::scenario::{Op, SortScope, Step, limits};

/// Spark stores a limit as an `Int`, and its maximum array length is slightly below `Int.MaxValue`.
const MAX_ROW_COUNT: u32 = 2_147_483_631;
const MAX_SALT_COUNT: u32 = 10_000;
const MAX_PASS_COUNT: u32 = 100;
/// A closure is serialized into one array, which is limited to 2 GiB.
const MAX_ENTRY_COUNT: u32 = 250_000_000;

/// Validates `step`, and returns its query over `input` and the kind of its output checksum.
pub fn lower_step(
    step: &Step,
    input: DataFrame,
    right_frame: Option<DataFrame>,
) -> Result<(DataFrame, DigestMode), Diagnostic> {
    check_counts(step)?;
    let source = apply_filters(step, input)?;
    let is_key_optional = matches!(step.op, Op::Scan | Op::Filter | Op::Coalesce | Op::TopN | Op::Distinct);
    if !is_key_optional && !step.op.always_runs() {
        source.get_column_type("table", KEY)?;
    }
    if !step.op.always_runs()
        && !matches!(step.op, Op::Scan | Op::Filter | Op::Coalesce)
        && let Some(field) = source.query.schema().iter().find(|field| !field.data_type.is_orderable())
    {
        let message = format!("`{}` contains a map, which `{}` cannot compare", field.name, step.op);
        return Err(create_option_error("table", message, "use `op = \"sql\"`"));
    }
    let frame = match step.op {
        Op::Filter
            if step.drop_keys.is_none() && step.drop_null_keys.is_none() && step.max_value.is_none() =>
        {
            let help = "add `drop_keys`, `drop_null_keys` or `max_value`";
            return Err(create_option_error("op", "`filter` needs a condition", help));
        }
        Op::Lookup if step.entries.is_none() => {
            return Err(create_missing_option_error(step, "entries", "1_000_000"));
        }
        Op::Scan | Op::Filter | Op::Cache | Op::Unpersist | Op::Checkpoint | Op::Collect | Op::Lookup => {
            source
        }
        Op::Repartition => {
            let keys = if step.round_robin == Some(true) { Vec::new() } else { create_key_list() };
            source.with_operator(|input| Query::Repartition {
                keys,
                partitions: step.partitions,
                is_rebalance: false,
                input,
            })
        }
        Op::Coalesce => {
            let partition_count =
                step.partitions.ok_or_else(|| create_missing_option_error(step, "partitions", "4"))?;
            source.with_operator(|input| Query::Coalesce { partitions: partition_count, input })
        }
        Op::Sort => lower_sort(source, step.order == Some(SortScope::Global)),
        Op::TopN => {
            let limit = step.limit.ok_or_else(|| create_missing_option_error(step, "limit", "100"))?;
            let order = build_rank_order(step, &source)?;
            source
                .with_operator(|input| Query::Sort { order, global: true, input })
                .with_operator(|input| Query::Limit { rows: limit.into(), global: true, input })
        }
        Op::Aggregate | Op::Count => lower_aggregate(step, source)?,
        Op::Distinct => lower_distinct(step, source)?,
        Op::CollectList | Op::CollectSet => lower_collect(step, source)?,
        Op::RowNumber => {
            let mut order = build_rank_order(step, &source)?;
            order.retain(|order| order.column != KEY);
            if order.is_empty() {
                return Err(create_option_error(
                    "column",
                    "`column` is `key`, the window's partition key",
                    "rank by another column",
                ));
            }
            source.with_row_number(order, step.limit)
        }
        Op::PartitionBy
        | Op::RddCache
        | Op::ReduceByKey
        | Op::AggregateByKey
        | Op::GroupByKey
        | Op::RddJoin => {
            unreachable!("an RDD step is lowered as its equivalent SQL op")
        }
        Op::Sql => unreachable!("a statement is lowered from its text"),
        Op::Join => {
            let right = right_frame.ok_or_else(|| create_missing_option_error(step, "with", "\"users\""))?;
            let (left_type, right_type) =
                (source.get_column_type("table", KEY)?, right.get_column_type("with", KEY)?);
            if left_type != right_type {
                let message =
                    format!("`table` and `with` have different key types: {left_type} and {right_type}");
                return Err(create_option_error("with", message, "give both tables the same `key_type`"));
            }
            let right = right.rename_conflicting_columns(&source);
            skew::build_join(step, source, right)?
        }
    };
    let truncates_lists = frame.collects_lists() && (step.limit.is_some() || step.cap.is_some());
    Ok((frame, if truncates_lists { DigestMode::ListLengths } else { DigestMode::Whole }))
}

/// The error for a required `option` that `step` lacks.
pub fn create_missing_option_error(step: &Step, option: &str, example: &str) -> Diagnostic {
    create_option_error(
        "op",
        format!("`{}` needs `{option}`", step.op),
        format!("add a line such as `{option} = {example}`"),
    )
}

/// Checks that each count option of `step` is between 1 and its maximum.
pub fn check_counts(step: &Step) -> Result<(), Diagnostic> {
    for (option, count, max_count) in [
        ("partitions", step.partitions, limits::MAX_PARTITIONS),
        ("limit", step.limit, MAX_ROW_COUNT),
        ("cap", step.cap, MAX_ROW_COUNT),
        ("passes", step.passes, MAX_PASS_COUNT),
        ("entries", step.entries, MAX_ENTRY_COUNT),
        ("salts", step.salts, MAX_SALT_COUNT),
    ] {
        if let Some(count) = count.filter(|count| !(1..=max_count).contains(count)) {
            return Err(create_option_error(
                option,
                format!("`{option}` = {count} is out of range"),
                format!("use 1 to {max_count}"),
            ));
        }
    }
    Ok(())
}

fn apply_filters(step: &Step, mut frame: DataFrame) -> Result<DataFrame, Diagnostic> {
    if let Some(keys) = step.drop_keys.as_ref().filter(|keys| !keys.is_empty()) {
        let drop_condition = frame.build_key_condition("drop_keys", keys)?;
        frame = frame.filter(drop_condition.negate());
    }
    if step.drop_null_keys == Some(true) {
        frame.get_column_type("drop_null_keys", KEY)?;
        frame = frame.filter(create_reference(KEY).is_null().negate());
    }
    if let Some(limit) = step.max_value {
        frame.check_column_type("max_value", "value", &[DataType::Long])?;
        frame = frame.filter_at_most("value", limit);
    }
    Ok(frame)
}

fn lower_sort(mut frame: DataFrame, is_global: bool) -> DataFrame {
    if !is_global {
        frame = frame.with_operator(|input| Query::Repartition {
            keys: create_key_list(),
            partitions: None,
            is_rebalance: false,
            input,
        });
    }
    frame.with_operator(|input| Query::Sort {
        order: vec![SortOrder::ascending(KEY.to_owned())],
        global: is_global,
        input,
    })
}

/// The name and type of the step's `column`, which defaults to `default_name`.
fn resolve_column(
    step: &Step,
    frame: &DataFrame,
    default_name: &str,
) -> Result<(String, DataType), Diagnostic> {
    let name = step.column.as_deref().unwrap_or(default_name);
    let data_type = frame.get_column_type("column", name).map_err(|error| match step.column {
        Some(_) => error,
        None => create_option_error("op", error.message, format!("set `column`; {}", error.help.join("; "))),
    })?;
    Ok((name.to_owned(), data_type))
}

/// Descending by `column`. The other columns break ties, so that all engines retain the same rows.
fn build_rank_order(step: &Step, frame: &DataFrame) -> Result<Vec<SortOrder<String>>, Diagnostic> {
    let (column, _) = resolve_column(step, frame, "value")?;
    let tie_breakers =
        frame.column_names().into_iter().filter(|name| *name != column).map(SortOrder::ascending);
    Ok(std::iter::once(SortOrder::new(column.clone(), true)).chain(tie_breakers).collect())
}

fn lower_aggregate(step: &Step, frame: DataFrame) -> Result<DataFrame, Diagnostic> {
    let mut functions = vec![("count".to_owned(), Aggregation::new(AggregateFunction::Count, Vec::new()))];
    if step.op == Op::Aggregate {
        let (column, data_type) = resolve_column(step, &frame, "value")?;
        if !data_type.is_numeric() {
            let message = format!("`{column}` is a {data_type} column, which cannot be summed");
            return Err(create_option_error("column", message, "choose a numeric column, such as `value`"));
        }
        functions.insert(0, ("sum".to_owned(), create_sum(&column)));
    }
    skew::build_aggregate(step, frame, functions)
}

fn lower_distinct(step: &Step, frame: DataFrame) -> Result<DataFrame, Diagnostic> {
    let columns = step.columns.clone().unwrap_or_else(|| frame.column_names());
    if columns.is_empty() {
        return Err(create_option_error(
            "columns",
            "`columns` is empty",
            "list a column, or remove `columns` to use all",
        ));
    }
    for (index, name) in columns.iter().enumerate() {
        frame.get_column_type("columns", name)?;
        if columns[..index].contains(name) {
            return Err(create_option_error("columns", format!("`{name}` is listed twice"), "remove one"));
        }
    }
    Ok(frame.aggregate(columns, Vec::new()))
}

fn lower_collect(step: &Step, mut frame: DataFrame) -> Result<DataFrame, Diagnostic> {
    let (column, _) = resolve_column(step, &frame, "payload")?;
    if step.cap.is_some() {
        frame = frame.with_row_number(vec![SortOrder::ascending(column.clone())], step.cap);
    }
    let function = if step.op == Op::CollectSet {
        AggregateFunction::CollectSet
    } else {
        AggregateFunction::CollectList
    };
    let function = Aggregation::new(function, vec![create_reference(&column)]);
    let list_column = "items".to_owned();
    let lists = frame.aggregate(create_key_list(), vec![(list_column.clone(), function)]);
    let Some(limit) = step.limit else { return Ok(lists) };
    let columns = vec![
        (KEY.to_owned(), create_reference(KEY)),
        (list_column.clone(), Expression::Slice { list: list_column, length: limit.into() }),
    ];
    Ok(lists.with_operator(|input| Query::Select { columns, input }))
}
