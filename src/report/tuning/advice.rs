//! The answer of `tune`: what to change and why, and the predicted time, cost and spill.

use super::{format_arguments, format_data_size, format_scope, format_verdict, has_failed};
use crate::conf::format_size;
use crate::redact::replace_control_characters;
use crate::report::format::{Millis, Money, format_count, format_percent, format_ratio};
use crate::report::table::TextTable;
use crate::report::terminal::wrap_text;
use crate::results::{Objective, Outcome, format_key};
use crate::tune::{Advice, Reason, Score, Tuning, Verdict};
use crate::units::ByteSize;

pub(super) fn format_advice(tuning: &Tuning) -> String {
    let Some(advice) = &tuning.advice else { return wrap_text("", &format_no_advice(tuning)) };
    let mut sections = vec![wrap_text("", &format_headline(tuning, advice))];
    if !advice.changes.is_empty() {
        sections.push(build_change_table(tuning, advice).to_text());
    }
    sections.push(build_prediction_table(tuning, advice).to_text());
    if !advice.changes.is_empty() {
        sections.push(format_arguments(tuning, &[], advice));
    }
    sections.join("\n")
}

/// The lines that a properties file needs in local mode, where Spark ignores the executor's heap and cores.
pub(super) fn format_local_mode_properties(tuning: &Tuning, advice: &Advice) -> String {
    if !tuning.is_local_mode || advice.score.executors > 1 {
        return String::new();
    }
    let Score { heap_bytes, cores: core_count, .. } = advice.score;
    format!("\nspark.driver.memory={}\nspark.master=local[{core_count}]", format_size(heap_bytes))
}

fn format_hot_key(tuning: &Tuning) -> String {
    tuning.heavy_keys.first().map_or_else(String::new, |top_key| {
        let key = format_key(&top_key.key);
        let fraction = format_percent(top_key.share);
        let table = &top_key.table;
        let text = format!(
            " In {table}, {key} holds {fraction} of the rows, and no partition count divides one key."
        );
        replace_control_characters(&text).to_string()
    })
}

fn format_no_advice(tuning: &Tuning) -> String {
    if tuning.current.verdict == Verdict::Dies(Outcome::Failed) {
        return "No setting helps: the job fails, and not for lack of memory. `spillbench run` shows its error.".to_owned();
    }
    let mut text = format!(
        "No setting within the limits helps. The containers take {} now, and {} the job {}{}.{}",
        ByteSize(tuning.current.memory_bytes),
        format_data_size(tuning),
        format_verdict(tuning.current_verdict_with_headroom),
        format_scope(tuning),
        format_hot_key(tuning)
    );
    if let Some(bytes) = tuning.min_memory_bytes {
        text += &format!(" The smallest containers that can be advised take {}.", ByteSize(bytes));
    }
    if let Some(Score { executors: executor_count, cores: core_count, heap_bytes, memory_bytes, .. }) =
        tuning.score_without_limits
    {
        text += &format!(
            " Without the limits it is safe on {} of {} with a heap of {}, which take {}.",
            format_count(executor_count.into(), "executor"),
            format_count(core_count.into(), "core"),
            format_size(heap_bytes),
            ByteSize(memory_bytes)
        );
    }
    if tuning.remedies.iter().all(|mitigation| mitigation.advice.is_none()) {
        text +=
            " Allow more memory, or change the job: if one key's group is too large, cap, salt or filter it.";
    }
    text
}

fn format_headline(tuning: &Tuning, advice: &Advice) -> String {
    let objective = match tuning.goal.objective {
        _ if !advice.meets_deadline => "the shortest time",
        Objective::Cost => "the lowest cost",
        Objective::Time => "the shortest time",
        Objective::NoSpill => "the lowest cost without spill",
    };
    let is_bounded = format_scope(tuning).is_empty();
    let adverb = if advice.changes.is_empty() { "" } else { "then " };
    let hazard = match tuning.goal.objective {
        Objective::NoSpill => format!("{adverb}neither spills nor fails"),
        _ if is_bounded => format!("is {adverb}not at risk of failure"),
        // The log may show a failure with another cause.
        _ => format!("is {adverb}not at risk of a memory failure"),
    };
    let action = match advice.changes.len() as u64 {
        0 if is_bounded => {
            "change nothing, since no safe change gains more than the model's noise".to_owned()
        }
        0 => "change nothing, since less memory or fewer cores cannot be advised from this log".to_owned(),
        change_count => format!("change {}", format_count(change_count, "setting")),
    };
    let inputs =
        if tuning.input_count > 1 { format!(" in all {} logs", tuning.input_count) } else { String::new() };
    let mut text = format!(
        "For {objective}, {action}. The job {hazard}{}{inputs} {}.",
        format_scope(tuning),
        format_data_size(tuning)
    );
    match tuning.goal.deadline_ms.map(Millis) {
        Some(deadline) if advice.meets_deadline => text += &format!(" It meets the deadline of {deadline}."),
        Some(deadline) => {
            text += &format!(" No settings found are sure to meet the deadline of {deadline}.");
        }
        None => {}
    }
    if let Some(node_count) = advice.score.nodes {
        text += &format!(" It needs {}.", format_count(node_count.into(), "node"));
    }
    if advice.idles_cores {
        text += " It uses fewer cores, since no safe setting with all of them fits the limits.";
    }
    if advice.score.verdict == Verdict::LosesCache {
        text += " Not all of its cache stays in memory.";
    }
    if !tuning.remedies.is_empty() {
        text += &format_hot_key(tuning);
    }
    text
}

fn build_change_table(tuning: &Tuning, advice: &Advice) -> TextTable {
    let rows = advice.changes.iter().map(|change| {
        let from = change.from.as_deref().unwrap_or("default");
        vec![change.key.to_owned(), from.to_owned(), change.to.clone(), format_reason(tuning, change.reason)]
    });
    TextTable { rows: rows.collect(), ..TextTable::new(["Setting", "From", "To", "Otherwise the job"], 4) }
}

fn format_reason(tuning: &Tuning, reason: Reason) -> String {
    let format_increase = |ratio: f64| {
        if ratio < 2.0 {
            format!("{} more", format_percent(ratio - 1.0))
        } else {
            format!("{} as much", format_ratio(ratio))
        }
    };
    match reason {
        Reason::ExceedsLimits => "exceeds the limits".to_owned(),
        Reason::BelowMinimum => "lacks a margin".to_owned(),
        Reason::Verdict(verdict) => format_verdict(verdict),
        Reason::VerdictWithHeadroom(verdict) => format!("{} as data grows", format_verdict(verdict)),
        Reason::Ratios { cost, time }
            if time > 1.0 && (cost <= 1.0 || tuning.goal.objective == Objective::Time) =>
        {
            format!("takes {} time", format_increase(time))
        }
        Reason::Ratios { cost, .. } => format!("costs {}", format_increase(cost.max(1.0))),
    }
}

fn build_prediction_table(tuning: &Tuning, advice: &Advice) -> TextTable {
    let (current, advised, ranges) = (&tuning.current, &advice.score, &advice.ranges);
    let build_row = |name: &str, [current_value, value, min, max]: [String; 4]| {
        let current_value = if has_failed(current) { "fails".to_owned() } else { current_value };
        let range = if min == max { String::new() } else { format!("{min} to {max}") };
        vec![name.to_owned(), current_value, value, range]
    };
    let ([min_ms, max_ms], [min_cost, max_cost], [min_bytes, max_bytes]) =
        (ranges.application_ms, ranges.cost, ranges.disk_bytes_spilled);
    let format_size = |bytes: u64| ByteSize(bytes).to_string();
    let rows = vec![
        build_row(
            "Time",
            [current.application_ms, advised.application_ms, min_ms, max_ms]
                .map(|time_ms| Millis(time_ms).to_string()),
        ),
        build_row(
            "Cost",
            [current.cost, advised.cost, min_cost, max_cost].map(|cost| Money(cost).to_string()),
        ),
        build_row(
            "Disk spill",
            [current.disk_bytes_spilled, advised.disk_bytes_spilled, min_bytes, max_bytes].map(format_size),
        ),
        vec![
            "Containers".to_owned(),
            format_size(current.memory_bytes),
            format_size(advised.memory_bytes),
            String::new(),
        ],
    ];
    TextTable { rows, ..TextTable::new(["", "Now", "Advised", "Range"], 1) }.without_empty_columns()
}
