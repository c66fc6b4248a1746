//! The settings in which the single runs of a report differ.

use std::collections::BTreeSet;

use super::table::TextTable;
use crate::analysis::diff::diff_settings;
use crate::analysis::sweep::ReportData;

/// One column for each result that has one point. Has no rows unless at least two of them differ.
pub(super) fn build_setting_table(report_data: &ReportData) -> TextTable {
    let sources = report_data.sweeps.iter().zip(&report_data.source_names);
    let (runs, names): (Vec<_>, Vec<_>) = sources
        .filter_map(|(sweep, name)| match &sweep.points[..] {
            [point] => Some((point.runs.first()?, name.as_str())),
            _ => None,
        })
        .unzip();
    let differences = runs.iter().skip(1).flat_map(|&run| diff_settings([runs[0], run]));
    let build_row = |key: &str| {
        let values = runs.iter().map(|run| run.settings.get(key).map_or("(not set)", String::as_str));
        std::iter::once(key).chain(values).map(str::to_owned).collect()
    };
    let rows =
        BTreeSet::from_iter(differences.map(|setting| setting.key)).into_iter().map(build_row).collect();
    TextTable { rows, ..TextTable::new(std::iter::once("Setting").chain(names), runs.len() + 1) }
}
