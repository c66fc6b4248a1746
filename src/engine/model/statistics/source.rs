//! The tables of a scenario, which select the representation of all statistics.

use std::sync::Arc;

use super::keyed::{KeyedPartitions, KeyedRows, KeyedSources};
use super::sampled::{Context, SampledPartitions, TaskSample};
use super::{EstimatedMapOutput, EstimatedShuffle, RangeBounds, RowStatistics, ShufflePartitions};
use crate::datasource::ProfileMode;
use crate::interrupt::Interrupt;
use crate::plan::stage::Partitioning;
use crate::row::Schema;
use crate::scenario::{Op, Scenario, Table};
use crate::{Result, plan};

/// The source of a run's [`RowStatistics`].
pub enum TableSources {
    Keyed(KeyedSources),
    Sampled(Arc<Context>),
}

impl TableSources {
    /// The tables of `scenario`. Those in files are profiled in `profile_mode`.
    pub fn new(scenario: &Scenario, profile_mode: ProfileMode, interrupt: &Interrupt) -> Result<Self> {
        let jobs = plan::build_jobs(scenario)?;
        let has_keyed_tables =
            jobs.iter().flat_map(|job| job.query.list_tables()).all(|(_, table)| table.is_keyed());
        Ok(if has_keyed_tables && scenario.steps.iter().all(|step| step.op != Op::Sql) {
            Self::Keyed(KeyedSources::new(&jobs, profile_mode, interrupt)?)
        } else {
            Self::Sampled(Arc::new(Context::new(
                scenario.settings.ansi_enabled,
                profile_mode,
                interrupt.clone(),
            )))
        })
    }

    /// `columns` of the rows that task `partition` of `table` scans.
    pub fn estimate_scan(&self, table: &Arc<Table>, columns: &[usize], partition: u32) -> RowStatistics {
        match self {
            Self::Keyed(sources) => {
                RowStatistics::Keyed(sources.estimate_scan(table, partition).select_columns(columns))
            }
            Self::Sampled(context) => {
                RowStatistics::Sampled(TaskSample::scan_table(context, table, columns, partition))
            }
        }
    }

    /// Whether the scan tasks of `table` differ only in their row count.
    pub fn has_uniform_tasks(&self, table: &Arc<Table>) -> bool {
        match self {
            Self::Keyed(sources) => sources.has_uniform_tasks(table),
            Self::Sampled(_) => table.buckets.is_none(),
        }
    }

    /// Returns the error of a table that could not be read, after which the statistics are incomplete.
    pub fn check_failure(&self) -> Result<()> {
        match self {
            Self::Keyed(_) => Ok(()),
            Self::Sampled(context) => context.check_failure(),
        }
    }

    /// Releases what only the step that has ended needed.
    pub fn end_step(&self) {
        if let Self::Sampled(context) = self {
            context.end_step();
        }
    }

    /// Concatenates the rows of several tasks, which have `schema`.
    pub fn merge_rows<'a>(
        &self,
        inputs: impl IntoIterator<Item = &'a RowStatistics>,
        schema: &Schema,
    ) -> RowStatistics {
        let inputs = inputs.into_iter();
        match self {
            Self::Keyed(_) => RowStatistics::Keyed(
                KeyedRows::merge_all(inputs.map(RowStatistics::as_keyed)).with_fallback_schema(schema),
            ),
            Self::Sampled(context) => {
                let inputs = Vec::from_iter(inputs.map(RowStatistics::as_sampled));
                RowStatistics::Sampled(TaskSample::merge_all(context, &inputs, schema))
            }
        }
    }

    /// Completes a shuffle of rows of `schema`. It has `range_bounds` if `partitioning` is by range.
    pub fn create_shuffle(
        &self,
        maps: Vec<EstimatedMapOutput>,
        schema: &Schema,
        partitioning: &Partitioning,
        range_bounds: Option<&RangeBounds>,
    ) -> EstimatedShuffle {
        let maps = Arc::<[EstimatedMapOutput]>::from(maps);
        let (keys, fractions) = match range_bounds {
            Some(RangeBounds::Keys(keys)) => (&keys[..], &[][..]),
            Some(RangeBounds::Fractions(fractions)) => (&[][..], &fractions[..]),
            None => (&[][..], &[][..]),
        };
        let partitions: Box<dyn ShufflePartitions> = match self {
            Self::Keyed(_) => Box::new(KeyedPartitions::new(Arc::clone(&maps), partitioning, keys)),
            Self::Sampled(_) => {
                let input = self.merge_rows(maps.iter().map(|map| &*map.statistics), schema);
                Box::new(SampledPartitions::new(input.as_sampled(), &maps, partitioning, fractions))
            }
        };
        EstimatedShuffle { maps, partitions }
    }
}
