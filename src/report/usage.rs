//! Spill, peak memory and time by query and by operator, and the caches, as tables.

use std::cmp::Reverse;

use super::finding::{format_cache, format_operator, format_query_with_id};
use super::format::{Millis, format_percent};
use super::table::TextTable;
use crate::analysis::measure::count_executors;
use crate::results::{CacheResult, OperatorResult, RunResult, StepResult};
use crate::units::{ByteSize, Count};

/// The row limit of each table on a page, and in a terminal without `--all`.
pub(super) const MAX_PAGE_ROW_COUNT: usize = 50;
pub(super) const MAX_TERMINAL_ROW_COUNT: usize = 10;

/// The tables of `run` that have rows, each with its heading.
pub(super) fn build_usage_tables(run: &RunResult) -> Vec<(&'static str, TextTable)> {
    build_limited_tables(run, MAX_PAGE_ROW_COUNT)
}

/// The same tables for a terminal, with at most `max_row_count` rows each.
pub(super) fn format_usage_tables(run: &RunResult, max_row_count: usize) -> String {
    let tables = build_limited_tables(run, max_row_count).into_iter();
    Vec::from_iter(tables.map(|(heading, table)| format!("{heading}\n{}", table.to_text()))).join("\n")
}

fn build_limited_tables(run: &RunResult, max_row_count: usize) -> Vec<(&'static str, TextTable)> {
    let tables = [
        ("Queries, by spill and time", build_query_table(run)),
        ("Operators, by spill and peak memory", build_operator_table(run)),
        ("Caches", build_cache_table(run)),
    ];
    let limit_rows = |(heading, mut table): (_, TextTable)| {
        if table.rows.len() > max_row_count {
            let mut last_row = vec![String::new(); table.header.len()];
            last_row[0] = format!("and {} more", Count((table.rows.len() - max_row_count) as u64));
            table.rows.truncate(max_row_count);
            table.rows.push(last_row);
        }
        (heading, table.without_empty_columns())
    };
    tables.into_iter().filter(|(_, table)| !table.rows.is_empty()).map(limit_rows).collect()
}

/// As in Spark's UI, a zero value is an empty cell.
pub(super) fn format_bytes(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { ByteSize(bytes).to_string() }
}

pub(super) fn format_time(time_ms: u64) -> String {
    if time_ms == 0 { String::new() } else { Millis(time_ms).to_string() }
}

/// The steps that ran a stage, by descending disk spill and then time.
pub(super) fn rank_steps(run: &RunResult) -> Vec<&StepResult> {
    let mut steps = Vec::from_iter(run.steps.iter().filter(|step| !step.stages.is_empty()));
    steps.sort_by_cached_key(|step| Reverse((step.totals().disk_bytes_spilled, step.wall_ms)));
    steps
}

/// Has no rows for a run of one step, whose stage table says the same.
fn build_query_table(run: &RunResult) -> TextTable {
    let header =
        ["Query", "Duration", "Task time", "Spill\n(memory)", "Spill\n(disk)", "Peak memory\nof a task"];
    let build_row = |step: &StepResult| {
        let totals = step.totals();
        // Spark's peak execution memory omits some operators, and adds up those that it has.
        let peak_bytes =
            if totals.true_peak_bytes > 0 { totals.true_peak_bytes } else { totals.peak_execution_memory };
        vec![
            format_query_with_id(run, step),
            format_time(step.wall_ms),
            format_time(totals.run_ms),
            format_bytes(totals.memory_bytes_spilled),
            format_bytes(totals.disk_bytes_spilled),
            format_bytes(peak_bytes),
        ]
    };
    let steps = if run.steps.len() > 1 { rank_steps(run) } else { Vec::new() };
    TextTable { rows: steps.into_iter().map(build_row).collect(), ..TextTable::new(header, 1) }
}

fn build_operator_table(run: &RunResult) -> TextTable {
    let header = ["Operator", "Query", "Stage", "Spill\n(memory)", "Peak\nmemory", "Own task\ntime"];
    let get_rank =
        |operator: &OperatorResult| (operator.memory_bytes_spilled, operator.peak_bytes.unwrap_or(0));
    let operators =
        run.steps.iter().flat_map(|step| step.operators.iter().map(move |operator| (step, operator)));
    let mut operators = Vec::from_iter(operators.filter(|(_, operator)| get_rank(operator) > (0, 0)));
    operators.sort_by_key(|(_, operator)| Reverse(get_rank(operator)));
    let build_row = |(step, operator): (&StepResult, &OperatorResult)| {
        vec![
            format_operator(operator),
            format_query_with_id(run, step),
            operator.stages.last().map(u32::to_string).unwrap_or_default(),
            format_bytes(operator.memory_bytes_spilled),
            format_bytes(operator.peak_bytes.unwrap_or(0)),
            format_time(operator.time_ms.unwrap_or(0)),
        ]
    };
    TextTable { rows: operators.into_iter().map(build_row).collect(), ..TextTable::new(header, 2) }
}

fn build_cache_table(run: &RunResult) -> TextTable {
    let pool_bytes = run.pool_bytes as f64 * count_executors(run) as f64;
    let mut caches = Vec::from_iter(&run.caches);
    caches.sort_by_key(|cache| Reverse(cache.bytes));
    let build_row = |cache: &CacheResult| {
        let step = run.find_step_index(cache.first_stage).map(|index| &run.steps[index]);
        let pool_fraction = cache
            .bytes
            .filter(|_| cache.level.uses_memory() && pool_bytes > 0.0)
            .map(|bytes| bytes as f64 / pool_bytes);
        vec![
            format_cache(cache),
            step.map(|step| format_query_with_id(run, step)).unwrap_or_default(),
            cache.level.to_string(),
            cache.first_stage.to_string(),
            cache.bytes.map_or("unknown".to_owned(), |bytes| ByteSize(bytes).to_string()),
            pool_fraction.map(format_percent).unwrap_or_default(),
        ]
    };
    let header = ["Cache", "Computed by", "Level", "Stage", "Size", "Share of\nall pools"];
    TextTable { rows: caches.into_iter().map(build_row).collect(), ..TextTable::new(header, 3) }
}
