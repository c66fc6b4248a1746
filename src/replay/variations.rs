//! The variations of a what-if that its range covers: what a log only approximates, or does not record.

use std::collections::HashMap;
use std::sync::Arc;

use crate::Result;
use crate::calibration::MIN_REFERENCE_ROWS_PER_PARTITION;
use crate::conf::Settings;
use crate::results::Ranges;
use crate::scenario::Scenario;
use crate::scenario::imported::{
    Imported, ImportedOperator, ShufflePartitioning, ShuffleRead, TaskLayout, UnionBranch,
};

/// Each is a factor on `data_scale`, since spill is a step function of row sizes and task boundaries; the
/// position of a hot key; and the fraction of a coalesced task that one key is assumed to have.
const VARIATIONS: [(f64, Option<f64>, Option<f64>); 8] = [
    (1.0, None, None),
    (1.0, Some(0.0), Some(0.9)),
    (0.95, Some(1.0), None),
    (1.05, Some(0.0), None),
    (1.0, Some(0.88), Some(0.5)),
    (1.0, None, None),
    (0.95, Some(0.75), Some(0.2)),
    (1.05, Some(1.0), Some(0.9)),
];
/// A task of more partitions than this can hide a hot key.
const MIN_COALESCED_PARTITIONS: f64 = 1.5;

/// The variations of a what-if.
pub struct Variations {
    /// The unperturbed scenario comes first.
    pub scenarios: Vec<Scenario>,
    /// Empty ranges that say what `scenarios` vary.
    pub ranges: Ranges,
}

/// What a log leaves unknown about the hot key of one branch.
struct HotKeyUncertainty {
    /// The hash of a key gives it an unrelated partition under another partition count.
    is_rehashed: bool,
    /// The index of the shuffle read, and of the coalesced task of it, that may have more of one key than is known.
    coalesced_task: Option<(usize, usize)>,
}

/// Varies `scenario`, a what-if of `imported`.
pub fn list_variations(scenario: &Scenario, imported: &Arc<Imported>) -> Result<Variations> {
    let logged_settings = Settings::from_conf(scenario.settings.version, &imported.spark)?;
    let writers = imported.stages().filter_map(|stage| Some((stage.id, &stage.parts.first()?.operators[..])));
    let writers: HashMap<_, _> = writers.collect();
    let changes_tasks = super::estimator::changes_partitioning(scenario, imported)?;
    let changes_count = scenario.settings.initial_partitions() != logged_settings.initial_partitions();
    let branches = imported.stages().flat_map(|stage| &stage.parts);
    let uncertainties = Vec::from_iter(branches.map(|branch| {
        find_uncertainty(branch, &writers, changes_count)
            .filter(|_| changes_tasks && branch.tasks != TaskLayout::Fixed)
    }));
    let has_uncertainty = uncertainties.iter().any(Option::is_some);
    let create_scenario = |(offset, (factor, position, hot_fraction)): (u64, (f64, Option<f64>, _))| {
        let mut imported = Arc::clone(imported);
        if has_uncertainty && position.is_some() {
            let stages = Arc::make_mut(&mut imported).steps.iter_mut().flat_map(|step| &mut step.stages);
            for (branch, uncertainty) in stages.flat_map(|stage| &mut stage.parts).zip(&uncertainties) {
                let position = scenario.hot_key_position.or(position);
                uncertainty.iter().for_each(|uncertainty| uncertainty.apply(branch, position, hot_fraction));
            }
        }
        Scenario {
            imported: Some(imported),
            data_scale: scenario.data_scale * factor,
            schedule_seed: scenario.schedule_seed.wrapping_add(offset),
            ..scenario.clone()
        }
    };
    let ranges = Ranges {
        varies_hot_key_position: has_uncertainty && scenario.hot_key_position.is_none(),
        varies_hidden_hot_key: uncertainties.iter().flatten().any(|branch| branch.coalesced_task.is_some()),
        ..Ranges::default()
    };
    Ok(Variations { scenarios: (0..).zip(VARIATIONS).map(create_scenario).collect(), ranges })
}

/// `writers` has the operators of each stage. `changes_count` is true if the shuffle partition count differs.
fn find_uncertainty(
    branch: &UnionBranch,
    writers: &HashMap<u32, &[ImportedOperator]>,
    changes_count: bool,
) -> Option<HotKeyUncertainty> {
    let reads = Vec::from_iter(branch.shuffle_reads());
    let sum_bytes = |&(_, read): &(usize, &&ShuffleRead)| branch.sum_over_tasks(&read.bytes) as u64;
    let (read_index, read) = reads.iter().enumerate().max_by_key(sum_bytes)?;
    let [.., source, ImportedOperator::ShuffleWrite { partitioning, partitions, .. }] =
        *writers.get(&read.stage?)?
    else {
        return None;
    };
    let has_hot_key = reads.iter().any(|read| !read.hot_share.is_empty());
    let is_rehashed =
        has_hot_key && changes_count && partitions.is_none() && *partitioning == ShufflePartitioning::Hash;

    // A partial aggregate leaves a key one row per map task. A join's other side shows each task's width.
    let is_aggregated = match source {
        ImportedOperator::ObjectAggregate(aggregate) => aggregate.list.is_none(),
        other => matches!(other, ImportedOperator::HashAggregate { .. }),
    };
    let partition_count: f64 =
        branch.iter_task_entries().filter_map(|index| branch.partitions.get(index)).sum();
    let has_reference = reads.len() > 1
        && (reads.iter()).all(|read| {
            branch.sum_over_tasks(&read.rows) >= MIN_REFERENCE_ROWS_PER_PARTITION * partition_count
        });
    let is_by_key = *partitioning != ShufflePartitioning::RoundRobin && !branch.is_local_read;
    let get_sizes = |&index: &usize| {
        ((get_hot_fraction(read, index) * read.bytes[index] as f64) as u64, read.bytes[index])
    };
    let coalesced_task = (0..branch.partitions.len())
        .filter(|&index| branch.repeats.get(index).is_none_or(|&count| count == 1))
        .max_by_key(get_sizes)
        .filter(|&index| branch.partitions[index] > MIN_COALESCED_PARTITIONS)
        .filter(|_| is_by_key && !is_aggregated && !has_reference)
        .map(|task_index| (read_index, task_index));
    (is_rehashed || coalesced_task.is_some()).then_some(HotKeyUncertainty { is_rehashed, coalesced_task })
}

fn get_hot_fraction(read: &ShuffleRead, task_index: usize) -> f64 {
    read.hot_share.get(task_index).copied().unwrap_or(0.0)
}

impl HotKeyUncertainty {
    /// Gives the hot key of `branch` the `position`, and `hot_fraction` of its coalesced task, where unknown.
    fn apply(&self, branch: &mut UnionBranch, position: Option<f64>, hot_fraction: Option<f64>) {
        let hidden_key = self.coalesced_task.zip(hot_fraction);
        if self.is_rehashed || hidden_key.is_some() {
            branch.hot_key_position = branch.hot_key_position.or(position);
        }
        let Some(((read_index, task_index), hot_fraction)) = hidden_key else { return };
        let mut reads = branch.operators.iter_mut().filter_map(|operator| match operator {
            ImportedOperator::ShuffleRead(read) => Some(read),
            _ => None,
        });
        let read = reads.nth(read_index).expect("the index is of this branch's reads");
        // A key that the import detected is estimated midway between its lower bound and the whole task.
        let min_fraction = 2.0 * get_hot_fraction(read, task_index) - 1.0;
        read.hot_share.resize(read.rows.len(), 0.0);
        read.hot_share[task_index] = hot_fraction.max(min_fraction);
    }
}
