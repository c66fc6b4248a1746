//! The growth of an imported application's data under `data_scale` and `table_scale`.

use std::collections::HashMap;
use std::sync::Arc;

use super::distinct_keys::get_key_scale;
use crate::scenario::Scenario;
use crate::scenario::imported::{AnnotatedOperator, Imported, Lineage, UnionBranch};

/// The factor on the size of each table.
#[derive(Clone)]
pub struct TableGrowth {
    data_scale: f64,
    /// The tables whose factor is not `data_scale`.
    exceptions: Arc<HashMap<String, f64>>,
}

impl TableGrowth {
    /// The factors that `scenario` gives the tables of `imported`.
    pub fn new(scenario: &Scenario, imported: &Imported) -> Self {
        let scales = imported.tables.iter().map(|table| (table, scenario.get_table_scale(table)));
        let exceptions = scales.filter(|(_, scale)| *scale != scenario.data_scale);
        let exceptions = exceptions.map(|(table, scale)| (table.name.clone(), scale)).collect();
        Self { data_scale: scenario.data_scale, exceptions: Arc::new(exceptions) }
    }

    /// The factor on a row count of `lineage`. Without one, it is `data_scale`.
    pub fn compute(&self, lineage: Option<&Lineage>) -> f64 {
        let get_scale = |table: &str| self.exceptions.get(table).copied().unwrap_or(self.data_scale);
        lineage.map_or(self.data_scale, |lineage| lineage.compute_growth(get_scale))
    }

    /// The row count of the broadcast of `operator`, which had `logged_row_count` rows.
    pub fn scale_broadcast(&self, operator: AnnotatedOperator<'_>, logged_row_count: u64) -> f64 {
        logged_row_count as f64
            * match operator.get_broadcast_lineage() {
                None => get_key_scale(logged_row_count, self.data_scale),
                lineage => self.compute(lineage),
            }
    }

    /// The largest factor other than 1 on a source of `branches`, or else 1.
    pub fn compute_for_sources(&self, branches: &[UnionBranch]) -> f64 {
        let operators = branches.iter().flat_map(UnionBranch::iter_annotated);
        let scales = operators
            .filter(|source| source.operator.input_count() == 0)
            .map(|source| self.compute(source.lineage));
        scales.filter(|scale| *scale != 1.0).reduce(f64::max).unwrap_or(1.0)
    }
}
