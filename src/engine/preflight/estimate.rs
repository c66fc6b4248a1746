//! The host memory and disk that a native run needs, from a model run of the same scenario.
//!
//! Each term is an underestimate, so a run that fits is not rejected. The watchdog stops one that does not.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Result;
use crate::conf::Settings;
use crate::consumers::{BufferSizes, Task};
use crate::datasource::ProfileMode;
use crate::engine::{Progress, RunOptions, model};
use crate::io::CompressionFormat;
use crate::plan::build_jobs;
use crate::plan::query::{Job, Query};
use crate::plan::stage::GeneratorSource;
use crate::scenario::Scenario;
use crate::units::{KIB, MIB};

/// The batches and the file buffer of a running task.
const TASK_BYTES: u64 = 256 * KIB;
/// An open stream buffers up to one uncompressed block and one compressed chunk.
const STREAM_BYTES: u64 = 128 * KIB;
/// The decompressed blocks of one spill file in a merge.
const SPILL_READER_BYTES: u64 = 48 * KIB;
/// One non-empty block in the index of a map output.
const SHUFFLE_BLOCK_BYTES: u64 = 24;
/// The ratio of peak usage to table size that only a join with many matches per row exceeds.
const MAX_EXPANSION: u64 = 16;
const MAX_MODEL_ZSTD_LEVEL: i32 = 3;

/// Amounts of host memory, disk and time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HostResources {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// The sum of all tasks' run times.
    pub task_ms: u64,
}

/// A loose upper bound that needs no model run.
pub(super) fn compute_upper_bound(scenario: &Scenario) -> Result<HostResources> {
    let settings = &scenario.settings;
    let executor_count = if settings.dynamic_allocation.enabled {
        settings.dynamic_allocation.most
    } else {
        settings.executor_instances
    };
    let slot_count = u64::from(executor_count) * u64::from(settings.slots_per_executor());
    let task_bytes = MIB
        + (16 << settings.fast_map_capacity_bits)
        + CompressionFormat::new(settings, true).encoder_bytes();
    let get_plan_bytes = |job: &Job| match &job.query {
        Query::Sql { plan: Some(plan), .. } => bound_output(plan).bytes as u64,
        _ => 0,
    };
    let input_bytes =
        build_jobs(scenario)?.iter().map(get_plan_bytes).fold(sum_table_bytes(scenario), u64::max);
    let disk_bytes = input_bytes.saturating_mul(MAX_EXPANSION);
    Ok(HostResources {
        memory_bytes: disk_bytes.saturating_add(slot_count.saturating_mul(task_bytes)),
        disk_bytes,
        task_ms: 0,
    })
}

/// The size of the largest intermediate result of a query.
#[derive(Clone, Copy, Default)]
struct OutputBound {
    row_count: f64,
    bytes: f64,
}

/// Assumes that filters and aggregates retain every row, and that a join matches every pair.
fn bound_output(query: &Query) -> OutputBound {
    let inputs = Vec::from_iter(query.inputs().into_iter().map(bound_output));
    let multiply_rows = |factor: f64| OutputBound {
        row_count: inputs[0].row_count * factor,
        bytes: inputs[0].bytes * factor,
    };
    match query {
        Query::Table { table, .. } => {
            OutputBound { row_count: table.rows.max(1) as f64, bytes: table.value_bytes().max(1) as f64 }
        }
        Query::Join { .. } => OutputBound {
            row_count: inputs[0].row_count * inputs[1].row_count,
            bytes: inputs[0].bytes * inputs[1].row_count + inputs[1].bytes * inputs[0].row_count,
        },
        Query::Expand { projections, .. } => multiply_rows(projections.len() as f64),
        // Each item takes at least one byte of the input.
        Query::Generate { source: GeneratorSource::Array(_), .. } => {
            multiply_rows(inputs[0].bytes / inputs[0].row_count)
        }
        Query::Generate { .. } => multiply_rows(i32::MAX.into()),
        _ => inputs.iter().fold(OutputBound::default(), |sum, input| OutputBound {
            row_count: sum.row_count + input.row_count,
            bytes: sum.bytes + input.bytes,
        }),
    }
}

/// Runs the model engine, profiling file tables in `profile_mode`. One process hosts all executors.
pub(super) fn estimate_host_resources(
    scenario: &Scenario,
    profile_mode: ProfileMode,
    options: &RunOptions,
) -> Result<HostResources> {
    let settings = scenario.settings.clone();
    let mut scenario = scenario.clone();
    scenario.settings.speculation.enabled = false;
    // The model compresses samples, and must not itself need the compressor of a high level.
    scenario.settings.zstd_level = settings.zstd_level.min(MAX_MODEL_ZSTD_LEVEL);
    let partition_counts = scenario.steps.iter().filter_map(|step| step.partitions);
    let min_partition_count = partition_counts.fold(settings.shuffle_partitions, u32::min);

    let steps = Arc::new(Mutex::new(BTreeMap::<usize, StepMemory>::new()));
    let observed_steps = Arc::clone(&steps);
    let on_task_end = move |progress: Progress, task: &Task| {
        let mut steps = observed_steps.lock().unwrap_or_else(PoisonError::into_inner);
        steps.entry(progress.step).or_default().add_task(task, &settings, min_partition_count);
    };
    let options = RunOptions { on_progress: None, ..options.clone() };
    let result =
        model::run_with_profile_mode(profile_mode, &scenario, &options, Some(Arc::new(on_task_end)))?;

    let mut peak = HostResources { task_ms: result.totals().run_ms, ..HostResources::default() };
    let table_bytes = sum_table_bytes(&scenario);
    for (&step_index, memory) in steps.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        let step = &result.steps[step_index];
        // Spark's storage metrics include object headers, and count a block once per eviction.
        let cache_memory_bytes = step.storage.memory_bytes.min(table_bytes);
        let cache_disk_bytes = step.storage.disk_bytes.min(table_bytes);
        peak.memory_bytes = peak.memory_bytes.max(memory.compute_peak_bytes() + cache_memory_bytes);
        peak.disk_bytes = peak.disk_bytes.max(step.replay_disk_usage(&mut [cache_disk_bytes], |_| 0));
    }
    Ok(peak)
}

fn sum_table_bytes(scenario: &Scenario) -> u64 {
    scenario.tables.values().fold(0, |sum, table| sum.saturating_add(table.value_bytes()))
}

/// The memory of one step's tasks. All running tasks are suspended, except for one per host thread.
#[derive(Default)]
struct StepMemory {
    /// The change in the memory of suspended tasks and shuffle indexes at each logical time.
    deltas_by_time_us: BTreeMap<u64, i64>,
    /// The maximum additional memory of one task while it runs, above its suspended size.
    running_bytes: u64,
    broadcast_bytes: u64,
}

impl StepMemory {
    fn add_task(&mut self, task: &Task, settings: &Settings, partition_count: u32) {
        let Task { metrics, buffer_usage: usage, .. } = task;
        let spill_format = CompressionFormat::new(settings, settings.spill_compress);
        let reader_limit = SPILL_READER_BYTES + spill_format.window_bytes();
        let reader_bytes: u64 = metrics.spills.iter().map(|spill| spill.disk_bytes.min(reader_limit)).sum();
        let get_task_bytes = |sizes| TASK_BYTES + reader_bytes + compute_buffer_bytes(sizes, settings);

        let suspended_bytes = usage.suspended_peak.map_or(0, get_task_bytes);
        let block_count = metrics.shuffle_write_records.min(partition_count.into());
        *self.deltas_by_time_us.entry(metrics.start_us).or_default() += suspended_bytes.cast_signed();
        *self.deltas_by_time_us.entry(metrics.end_us).or_default() +=
            (block_count * SHUFFLE_BLOCK_BYTES).cast_signed() - suspended_bytes.cast_signed();

        let shuffle_format = CompressionFormat::new(settings, settings.shuffle_compress && block_count > 0);
        let peak_bytes = get_task_bytes(usage.peak()) + shuffle_format.encoder_bytes();
        self.running_bytes = self.running_bytes.max(peak_bytes - suspended_bytes);
        self.broadcast_bytes = self.broadcast_bytes.max(usage.broadcast_bytes);
    }

    fn compute_peak_bytes(&self) -> u64 {
        let totals = self.deltas_by_time_us.values().scan(0u64, |total, &delta_bytes| {
            *total = total.saturating_add_signed(delta_bytes);
            Some(*total)
        });
        totals.max().unwrap_or(0) + self.running_bytes + self.broadcast_bytes
    }
}

fn compute_buffer_bytes(sizes: BufferSizes, settings: &Settings) -> u64 {
    let format = CompressionFormat::new(settings, settings.shuffle_compress).to_interleaved_format();
    // A compressor touches its window only as data passes through it.
    let encoder_bytes = sizes.stream_bytes.min(sizes.stream_count * format.encoder_bytes());
    sizes.row_bytes + sizes.stream_bytes.min(sizes.stream_count * STREAM_BYTES) + encoder_bytes
}
