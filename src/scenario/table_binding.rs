//! Decides which columns each file table has: all stored ones for SQL, or a key, value and payload.

use std::collections::BTreeSet;

use super::{Op, Step};

/// Which forms of one file table the steps read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TableForm {
    Keyed,
    AllColumns,
    /// All columns under the table's name, and the keyed form under [`format_keyed_name`].
    Both,
}

/// The steps that need a key column, directly or through a later step that reads their output.
pub(super) struct KeyedSteps {
    indices: Vec<usize>,
    source_names: BTreeSet<String>,
}

/// The name of the keyed form of a table that SQL reads too.
pub(super) fn format_keyed_name(table_name: &str) -> String {
    format!("{table_name} (keyed)")
}

impl KeyedSteps {
    /// Finds the keyed steps among `steps`.
    pub fn new(steps: &[Step]) -> Self {
        let mut keyed_steps = Self { indices: Vec::new(), source_names: BTreeSet::new() };
        for (index, step) in steps.iter().enumerate().rev() {
            let accepts_any_columns = matches!(step.op, Op::Sql | Op::Cache | Op::Unpersist | Op::Checkpoint);
            if !accepts_any_columns
                || step.name.as_ref().is_some_and(|name| keyed_steps.source_names.contains(name))
            {
                keyed_steps.indices.push(index);
                keyed_steps.source_names.extend(step.sources().cloned());
            }
        }
        keyed_steps
    }

    /// The form of the file table `name` in a scenario that has SQL among its `steps`.
    pub fn choose_form(&self, name: &str, steps: &[Step]) -> TableForm {
        let is_read_by_sql = || steps.iter().any(|step| step.op == Op::Sql && step.reads_source(name));
        if !self.source_names.contains(name) {
            TableForm::AllColumns
        } else if is_read_by_sql() {
            TableForm::Both
        } else {
            TableForm::Keyed
        }
    }

    /// Makes the keyed steps read the keyed form of the table `name`.
    pub fn rename_source(&self, name: &str, steps: &mut [Step]) {
        for &index in &self.indices {
            let Step { table, with, .. } = &mut steps[index];
            for source in std::iter::once(table).chain(with).filter(|source| *source == name) {
                *source = format_keyed_name(name);
            }
        }
    }
}

/// Sets each step's `table` to the view or table that SQL's case-insensitive rules resolve it to.
pub(super) fn match_source_names<'a>(steps: &mut [Step], table_names: impl Iterator<Item = &'a str>) {
    let mut names = Vec::from_iter(table_names.map(str::to_owned));
    for step in steps {
        let is_match = |name: &&String| {
            name.rsplit('.').next().is_some_and(|name| name.eq_ignore_ascii_case(&step.table))
        };
        if let Some(name) = names.iter().rfind(is_match) {
            step.table.clone_from(name);
        }
        names.extend(step.name.clone());
    }
}
