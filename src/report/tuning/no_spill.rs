//! The tables and the plot of the objective `no-spill`.

use super::frontier::{format_plot_caveat, format_plot_settings};
use super::{format_scope, format_status, format_time};
use crate::metrics::Unit;
use crate::report::LinePlot;
use crate::report::table::TextTable;
use crate::report::terminal::wrap_text;
use crate::tune::{ONSET_RANGE, Onset, Score, TradeOff, Tuning, Verdict};
use crate::units::{ByteSize, Count};

/// The spill thresholds, the scores of heuristics, and the spill by heap size.
pub(super) fn format_sections(tuning: &Tuning) -> [String; 4] {
    [
        format_cache_executors(tuning),
        format_spill_thresholds(tuning),
        format!("Compared with common heuristics:\n\n{}", build_score_table(tuning).to_text()),
        format!("Memory against spill:\n\n{}", build_trade_off_table(&tuning.trade_off).to_text()),
    ]
}

fn format_cache_executors(tuning: &Tuning) -> String {
    let Some(executor_count) = tuning.executors_for_cache else { return String::new() };
    let Score { executors: current_count, heap_bytes, .. } = tuning.current;
    let heap_size = ByteSize(heap_bytes);
    wrap_text(
        "",
        &format!(
            "With no other change, {executor_count} executors of {heap_size} instead of {current_count} store every cached block."
        ),
    )
}

fn format_spill_thresholds(tuning: &Tuning) -> String {
    let Some(current_onset) = tuning.current_onset.filter(|&onset| onset != Onset::Unknown) else {
        return String::new();
    };
    let format_threshold = |threshold| match threshold {
        Onset::Unknown => "at an unknown data size".to_owned(),
        Onset::BelowRange => format!("below 1/{ONSET_RANGE} of the current data"),
        Onset::AboveRange => format!("only beyond {ONSET_RANGE}× the current data, if at all"),
        Onset::At(scale) => {
            let size =
                tuning.data_bytes.map(|bytes| format!(" ({})", ByteSize((bytes as f64 * scale) as u64)));
            format!("at {scale:.2}× the current data{}", size.unwrap_or_default())
        }
    };
    let recommended = tuning
        .advice
        .as_ref()
        .and_then(|advice| advice.onset)
        .map(|onset| format!(", and as advised {}", format_threshold(onset)));
    let current = format_threshold(current_onset);
    let keeps_cache = tuning.advice.as_ref().is_some_and(|advice| advice.keeps_cache);
    let subject = if keeps_cache { "Spill, failure or cache eviction" } else { "Spill or failure" };
    wrap_text(
        "",
        &format!("{subject} begins under the current settings {current}{}.", recommended.unwrap_or_default()),
    )
}

fn build_score_table(tuning: &Tuning) -> TextTable {
    let build_row = |(name, score): (&str, &Score)| {
        vec![
            name.to_owned(),
            format_status(score),
            format!("{} × {}", score.executors, score.cores),
            ByteSize(score.heap_bytes).to_string(),
            Count(score.partitions).to_string(),
            ByteSize(score.memory_bytes).to_string(),
            format_time(score),
        ]
    };
    let recommended = tuning.advice.iter().map(|advice| ("advised", &advice.score));
    let rules = tuning.rules.iter().map(|rule| (rule.name, &rule.score));
    let header = ["Settings", "Result", "Executors\n× cores", "Heap", "Partitions", "Total\nmemory", "Time"];
    let rows = recommended.chain([("current", &tuning.current)]).chain(rules).map(build_row).collect();
    TextTable { rows, ..TextTable::new(header, 2) }
}

fn build_trade_off_table(points: &[TradeOff]) -> TextTable {
    let build_row = |point: &TradeOff| {
        let cells = [point.current, point.advised]
            .map(|score| score.map(|score| [format_status(&score), format_time(&score)]).unwrap_or_default());
        std::iter::once(ByteSize(point.heap_bytes).to_string()).chain(cells.into_iter().flatten()).collect()
    };
    let header = ["Heap", "Other settings\nunchanged", "Time", "Other settings\nas advised", "Time"];
    TextTable { rows: points.iter().map(build_row).collect(), ..TextTable::new(header, 0) }
        .without_empty_columns()
}

/// The plot of memory against spill.
pub(super) fn build_trade_off_plot(tuning: &Tuning) -> LinePlot {
    let series = |name: &str, get_score: fn(&TradeOff) -> Option<Score>| {
        let successful_scores = tuning
            .trade_off
            .iter()
            .filter_map(get_score)
            .filter(|score| !matches!(score.verdict, Verdict::Dies(_)));
        let points: Vec<_> = successful_scores
            .map(|score| (score.memory_bytes as f64, score.disk_bytes_spilled as f64))
            .collect();
        (!points.is_empty()).then(|| (name.to_owned(), points))
    };
    let title = tuning.advice.as_ref().map_or(
        "No setting within the limits prevents the spill or failure".to_owned(),
        |advice| {
            format!(
                "With the advised settings, {} is enough not to spill{}",
                ByteSize(advice.score.memory_bytes),
                format_scope(tuning)
            )
        },
    );
    let series = [
        series("current settings", |point| point.current),
        series("advised settings", |point| point.advised),
    ];
    LinePlot {
        title,
        subtitle: "Modelled. Only the heap varies along a line, and failed runs are omitted.".to_owned(),
        settings: format_plot_settings(tuning),
        caveat: format_plot_caveat(tuning),
        x: ("Memory of all executors".to_owned(), Unit::Bytes),
        y: ("Spilled to disk".to_owned(), Unit::Bytes),
        series: series.into_iter().flatten().collect(),
    }
}
