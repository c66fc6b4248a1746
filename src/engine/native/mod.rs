//! The native engine: real rows, spill files and measured times. Memory consumers decide when to spill.
//!
//! In-memory layouts are chosen for speed. Only data written to files must match Spark byte for byte.

mod aggregate;
mod block;
mod cache;
mod file_write;
mod generate;
mod join;
mod key_group_buffer;
mod key_table;
mod key_value;
mod merge;
mod open;
mod operator;
mod parquet_scan;
mod radix;
mod rdd;
mod record_pages;
mod resources;
mod shared_shuffles;
mod shuffle;
mod shuffle_stage;
mod sink;
mod sort;
mod sort_buffer;
mod spill_runs;
mod streaming;
mod task_sink;
mod window;

pub use shared_shuffles::SharedShuffles;
pub use sort_buffer::{RecordOrder, SortBuffer};

use super::RunOptions;
use super::application::{SparkApplication, StageRunner};
use crate::Result;
use crate::consumers::ExecutionResult;
use crate::io::{CompressionPool, SpillDirectory};
use crate::metrics::EngineKind;
use crate::plan::rdd::RddStage;
use crate::plan::stage::{ExchangeId, PhysicalStage, StageOutput};
use crate::results::RunResult;
use crate::row::Schema;
use crate::scenario::Scenario;
use resources::NativeResources;

/// Runs `scenario`. A job that would fail in Spark returns `Ok`, with the failure in `outcome`.
pub fn run(scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
    super::require_unscaled(scenario)?;
    let mut directory = SpillDirectory::create(options.spill_dir.as_deref(), options.sync_files)?;
    directory.compression_pool = CompressionPool::new(options.thread_count()).into();
    let mut resources = NativeResources::new(directory, &scenario.settings);
    // With `sync_files`, only the first run would read a shared file from disk instead of the page cache.
    resources.shared_shuffles = options.shared_shuffles.clone().filter(|_| !options.sync_files);
    let mut result =
        SparkApplication::new(scenario, options, EngineKind::Native).run(scenario, &mut resources)?;
    resources.update_histograms(|histograms| result.histograms.merge(histograms));
    Ok(result)
}

impl StageRunner for NativeResources {
    fn run_stages(
        &mut self,
        application: &mut SparkApplication,
        stages: &[PhysicalStage],
    ) -> ExecutionResult<Vec<StageOutput>> {
        stages
            .iter()
            .try_for_each(|stage| self.write_bucketed_tables(&stage.root, &application.context.interrupt))?;
        sink::run_stages(self, application, stages)
    }

    fn run_rdd_stages(
        &mut self,
        application: &mut SparkApplication,
        stages: &[RddStage<'_>],
        output: &Schema,
    ) -> ExecutionResult<()> {
        rdd::run_stages(self, application, stages, output)
    }

    fn end_step(&mut self, retained_ids: &[ExchangeId]) -> Vec<(u32, u64)> {
        self.shuffles.retain(|id, _| retained_ids.contains(id));
        self.broadcasts.retain(|id, _| retained_ids.contains(id));
        self.range_bounds.clear();
        self.cache_sizes.list_complete_caches()
    }
}
