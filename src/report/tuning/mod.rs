//! The advice of `tune`, as text, plots and a properties file.

mod advice;
mod frontier;
mod no_spill;

use std::path::Path;

use super::finding::format_imported_failure;
use super::format::{Millis, Money, format_percent};
use super::labels::format_outcome;
use super::table::TextTable;
use super::terminal::wrap_text;
use crate::Result;
use crate::conf::format_size;
use crate::redact::replace_control_characters;
use crate::results::{Objective, OutputKind, OutputSet, PROPERTIES_HEADER, ReplayCoverage, write_atomically};
use crate::scenario::imported::format_stage_list;
use crate::shell::quote_word;
use crate::tune::{Advice, FixedSettings, MemoryKind, MemoryShortfall, Remedy, Score, Tuning, Verdict};
use crate::units::ByteSize;

const PROPERTIES_FILE_NAME: &str = "advice.properties";
const FRONTIER_STEM: &str = "cost-against-time";
const TRADE_OFF_STEM: &str = "memory-against-spill";

/// Formats the output of `tune`: the advice, what limits it, mitigations, and the frontier of cost against time.
pub fn format_tuning(tuning: &Tuning) -> String {
    let mut sections = vec![
        format_logged_limits(tuning),
        advice::format_advice(tuning),
        format_fixed_settings(&tuning.fixed),
        tuning.blind_spots.as_ref().map(format_coverage).unwrap_or_default(),
        format_mitigations(tuning),
        frontier::format_frontier(tuning),
    ];
    if tuning.goal.objective == Objective::NoSpill {
        sections.extend(no_spill::format_sections(tuning));
    }
    let prices = tuning.goal.prices;
    let footer = format!(
        "All figures are modelled, at the current data size, ${} a core-hour and ${} a GiB-hour.",
        prices.core_hour, prices.gib_hour
    );
    sections.push(wrap_text("", &footer));
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn get_properties_output(directory: &Path) -> OutputSet {
    OutputSet::new(directory, PROPERTIES_FILE_NAME, OutputKind::Properties)
}

/// Fails with [`Error::Input`](crate::Error::Input) if [`write_tuning`] could replace a user's file.
pub fn check_tuning_directory(directory: &Path, objective: Objective) -> Result<()> {
    get_properties_output(directory).check()?;
    let stems =
        [FRONTIER_STEM].into_iter().chain((objective == Objective::NoSpill).then_some(TRADE_OFF_STEM));
    stems.into_iter().try_for_each(|stem| OutputSet::for_plot(directory, stem).check())
}

/// Writes the advice as a properties file and each plot as SVG, PNG and CSV. Returns the main files' names.
pub fn write_tuning(tuning: &Tuning, directory: &Path, title: Option<&str>) -> Result<Vec<String>> {
    // Without advice the file has no key, so that an earlier advice does not remain.
    let lines =
        tuning.advice.as_ref().map_or("# No settings within the limits are safe.".to_owned(), |advice| {
            advice.conf.join("\n") + &advice::format_local_mode_properties(tuning, advice)
        });
    let text = format!("{PROPERTIES_HEADER} --objective {}`.\n{lines}\n", tuning.goal.objective);
    get_properties_output(directory).write(|| {
        write_atomically(&directory.join(PROPERTIES_FILE_NAME), |file| file.write_all(text.as_bytes()))
    })?;
    let mut chart = frontier::build_chart(tuning, FRONTIER_STEM);
    chart.title_override = title.map(str::to_owned);
    OutputSet::for_plot(directory, FRONTIER_STEM).write(|| chart.write(directory).map(drop))?;
    let mut names = vec![PROPERTIES_FILE_NAME.to_owned(), format!("{FRONTIER_STEM}.svg")];
    if tuning.goal.objective == Objective::NoSpill {
        no_spill::build_trade_off_plot(tuning).write(directory, TRADE_OFF_STEM, title)?;
        names.push(format!("{TRADE_OFF_STEM}.svg"));
    }
    Ok(names)
}

fn format_data_size(tuning: &Tuning) -> String {
    if tuning.headroom > 0.0 {
        format!("with {} more data", format_percent(tuning.headroom))
    } else {
        "with the current data".to_owned()
    }
}

/// The failure in an imported application's log, and the memory that its current settings lack.
fn format_logged_limits(tuning: &Tuning) -> String {
    let failure = tuning.blind_spots.as_ref().and_then(|coverage| coverage.logged_failure);
    let failure = failure.map(format_imported_failure);
    // Settings that pass say more than this lower bound.
    let shortfall =
        tuning.shortfall.filter(|_| tuning.advice.is_none() && tuning.score_without_limits.is_none());
    failure.into_iter().chain(shortfall.map(format_shortfall)).map(|text| wrap_text("", &text)).collect()
}

fn format_shortfall(MemoryShortfall { kind, bytes, logged_bytes, min_bytes }: MemoryShortfall) -> String {
    let name = match kind {
        MemoryKind::Heap => "heap",
        MemoryKind::PoolPerTask => "pool per task",
        MemoryKind::UserMemoryPerTask => "user memory per task",
        MemoryKind::DriverHeap => "driver heap",
        MemoryKind::MaxResultSize => "result size limit",
        MemoryKind::OverheadPerTask => "memory overhead per task",
    };
    let [size, logged_size, min_size] = [bytes, logged_bytes, min_bytes].map(|bytes| match bytes {
        u64::MAX => "unlimited".to_owned(),
        _ => ByteSize(bytes).to_string(),
    });
    if min_bytes > logged_bytes {
        format!(
            "The {name} is {size}. The log does not show how much is enough, so no less than {min_size} can be advised."
        )
    } else {
        format!(
            "The {name} is {size}, below the {logged_size} in the log. The prediction is not validated, so the job \
             may fail with less than it had, and that cannot be advised."
        )
    }
}

fn format_fixed_settings(fixed_settings: &FixedSettings) -> String {
    let mut sentences = Vec::new();
    if !fixed_settings.by_argument.is_empty() {
        sentences.push(format!("Fixed by an argument: {}.", fixed_settings.by_argument.join(", ")));
    }
    for key in &fixed_settings.in_code {
        sentences.push(format!("The application sets {key} in code, where spark-submit cannot override it."));
    }
    for index in &fixed_settings.explicit_partition_steps {
        sentences.push(format!("steps.{index}.partitions is set in code, and no Spark key changes it."));
    }
    if !fixed_settings.explicit_partition_stages.is_empty() {
        sentences.push(format!(
            "The shuffle partition count of {} is set in code, as by repartition(n), and no Spark key changes it.",
            format_stage_list(&fixed_settings.explicit_partition_stages)
        ));
    }
    sentences.iter().map(|text| wrap_text("", text)).collect()
}

/// A suffix that restricts a claim to the modelled stages. Empty if the log bounds all memory.
fn format_scope(tuning: &Tuning) -> &'static str {
    if tuning.blind_spots.as_ref().is_some_and(|coverage| !coverage.is_bounded()) {
        " in the modelled stages"
    } else {
        ""
    }
}

fn format_coverage(coverage: &ReplayCoverage) -> String {
    let consequence = if coverage.is_bounded() {
        "The advice allows for that error."
    } else {
        "The log does not bound all of the memory, so the advice gives no task less memory or more data than it had."
    };
    wrap_text("", &format!("{} {consequence}", coverage.warnings().join(" ")))
}

/// Formats `changes` and those of `advice` as `--set` and `--conf` shell arguments, with their local mode equivalents.
fn format_arguments(tuning: &Tuning, changes: &[String], advice: &Advice) -> String {
    let changes =
        changes.iter().map(|change| format!("  --set {}", quote_word(&replace_control_characters(change))));
    let conf = advice.changes.iter().map(|change| format!("  --conf {}={}", change.key, change.to));
    let arguments = changes.chain(conf).collect::<Vec<_>>().join(" \\\n") + "\n";
    let is_resized =
        (advice.score.heap_bytes, advice.score.cores) != (tuning.current.heap_bytes, tuning.current.cores);
    if tuning.is_local_mode && advice.score.executors > 1 {
        return arguments + "\nThe job ran in local mode: submit it to a cluster with `--master`.\n";
    }
    if !tuning.is_local_mode || !is_resized {
        return arguments;
    }
    let local_mode_text = format!(
        "In local mode, pass `--driver-memory {}` and `--master 'local[{}]'`: Spark ignores spark.executor.memory \
         and spark.executor.cores there.",
        format_size(advice.score.heap_bytes),
        advice.score.cores
    );
    format!("{arguments}\n{}", wrap_text("", &local_mode_text))
}

fn format_mitigations(tuning: &Tuning) -> String {
    let mitigations = &tuning.remedies;
    let Some(best_mitigation) = mitigations.first() else { return String::new() };
    let build_row = |mitigation: &Remedy| {
        let score = mitigation.advice.as_ref().map(|advice| advice.score);
        vec![
            mitigation.name.to_owned(),
            score.as_ref().map_or("does not help".to_owned(), format_status),
            score.map_or_else(String::new, |score| ByteSize(score.memory_bytes).to_string()),
            score.map_or_else(String::new, |score| format_time(&score)),
            score.map_or_else(String::new, |score| Money(score.cost).to_string()),
        ]
    };
    let table = TextTable {
        rows: mitigations.iter().map(build_row).collect(),
        ..TextTable::new(["Mitigation", "Result", "Total\nmemory", "Time", "Cost"], 2)
    };
    let instructions = best_mitigation.advice.as_ref().map_or_else(String::new, |advice| {
        let hint =
            if best_mitigation.is_key_redacted { " (--show-names prints the value of KEY)" } else { "" };
        format!(
            "\nTo {}{hint}:\n\n{}",
            best_mitigation.name,
            format_arguments(tuning, &best_mitigation.changes, advice)
        )
    });
    format!(
        "Mitigations, each with its best settings:\n\n{}{instructions}",
        table.without_empty_columns().to_text()
    )
}

fn format_status(score: &Score) -> String {
    match score.verdict {
        Verdict::Spills => format!("spills {}", ByteSize(score.disk_bytes_spilled)),
        verdict => format_verdict(verdict),
    }
}

fn format_verdict(verdict: Verdict) -> String {
    match verdict {
        Verdict::Fits => "fits".to_owned(),
        Verdict::LosesCache => "evicts cache".to_owned(),
        Verdict::AtRisk => "is at risk".to_owned(),
        Verdict::Spills => "spills".to_owned(),
        Verdict::Dies(outcome) => format!("fails ({})", format_outcome(outcome)),
    }
}

/// The application's time. Empty for a failed run, whose time is not comparable.
fn format_time(score: &Score) -> String {
    if has_failed(score) { String::new() } else { Millis(score.application_ms).to_string() }
}

fn has_failed(score: &Score) -> bool {
    matches!(score.verdict, Verdict::Dies(_))
}
