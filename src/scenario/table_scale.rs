//! `table_scale.NAME`, which multiplies one table of an imported application.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::imported::{Imported, ImportedTable};
use super::options::OptionMap;
use super::{Override, Scenario};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::redact::get_table_alias;
use crate::units::{ByteSize, Count};

/// The values of `data_scale` and `table_scale.NAME`.
pub(super) const SCALE_RANGE: RangeInclusive<f64> = 1e-6..=1e6;
const MAX_LISTED_TABLES: usize = 30;

impl Scenario {
    /// Whether any table of an imported application has another size than in its log.
    pub fn scales_data(&self) -> bool {
        self.data_scale != 1.0 || self.table_scales.values().any(|&scale| scale != 1.0)
    }

    /// The upper bound on the factor by which any table of an imported application grows.
    pub fn get_max_scale(&self) -> f64 {
        let tables = self.imported.iter().flat_map(|imported| &imported.tables);
        let scaled_tables = tables.filter(|table| self.table_scales.contains_key(&table.name));
        scaled_tables.map(|table| self.get_table_scale(table)).fold(self.data_scale, f64::max)
    }

    /// The factor on the size of `table`.
    pub fn get_table_scale(&self, table: &ImportedTable) -> f64 {
        self.table_scales.get(&table.name).unwrap_or(&1.0)
            * if table.is_dimension { 1.0 } else { self.data_scale }
    }
}

/// Returns the factors of `assignments`, by the names in `imported.tables`.
pub(super) fn resolve_table_scales(
    assignments: &OptionMap<'_>,
    imported: Option<&Imported>,
    diagnostics: &mut Diagnostics,
) -> BTreeMap<String, f64> {
    let mut scales = BTreeMap::new();
    for assignment in assignments.values() {
        let Override { key: name, key_span, value_span, .. } = assignment;
        let Some(Imported { tables, .. }) = imported else {
            let message = "`table_scale` is for an imported application\nhelp: change the table's rows";
            diagnostics.add(key_span, message);
            continue;
        };
        let Some(scale) = assignment.text().parse().ok().filter(|scale| SCALE_RANGE.contains(scale)) else {
            let message = format!("`table_scale.{name}` must be a number from 0.000001 to 1,000,000");
            diagnostics.add(value_span, message);
            continue;
        };
        let alias = get_table_alias(name.rsplit('.').next().unwrap_or(name));
        let mut matches =
            tables.iter().filter(|table| table.name == *name || table.name.starts_with(&alias)).peekable();
        if matches.peek().is_none() {
            diagnostics.add(key_span, report_unknown_table(name, tables));
        }
        for table in matches {
            if scales.insert(table.name.clone(), scale).is_some() {
                diagnostics.add(
                    key_span,
                    format!("`{}` is scaled twice, by two names\nhelp: remove one", table.name),
                );
            }
        }
    }
    scales
}

fn report_unknown_table(name: &str, tables: &[ImportedTable]) -> Diagnostic {
    let error = Diagnostic::from(format!("the application has no table `{name}`"));
    if tables.is_empty() {
        return error
            .with_help(["it has no SQL scan, or an earlier release imported it: import the log again"]);
    }
    let format_table = |table: &ImportedTable| {
        let kind = if table.is_dimension { ", a dimension" } else { "" };
        format!("\n  {}: {} rows, {}{kind}", table.name, Count(table.rows), ByteSize(table.bytes))
    };
    let mut list: String = tables.iter().take(MAX_LISTED_TABLES).map(format_table).collect();
    if tables.len() > MAX_LISTED_TABLES {
        list += &format!("\n  and {} more in `imported.tables`", tables.len() - MAX_LISTED_TABLES);
    }
    error.with_help([format!(
        "use the table's name in the catalog, the last part of its path without extension, or one of:{list}"
    )])
}
