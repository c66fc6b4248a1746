//! Fits the storage memory that stale broadcast blocks took in each stage.
//!
//! It depends on when the driver collected garbage, which is not logged. But it lowers the limit at which a task
//! spills, so a task's peak measures it. The fit uses peaks and whether a task spilled, and never how much.

use std::collections::HashMap;

use rayon::prelude::*;

use super::tasks::find_finished;
use crate::engine::RunOptions;
use crate::eventlog::{Application, LoggedTask};
use crate::memory::MemoryLayout;
use crate::metrics::TaskResult;
use crate::replay::estimator::run_imported;
use crate::scenario::Scenario;
use crate::scenario::imported::{Imported, ImportedStep, StaleBlockSizes, UnionBranch};

/// The search resolves the storage region to `2^SEARCH_DEPTH` levels, each a quarter of a page or less.
const SEARCH_DEPTH: u32 = 6;
const MAX_LEVEL: u64 = 1 << SEARCH_DEPTH;
/// Cleaning the blocks in one stage changes later ones, which the next round fits.
const MAX_ROUND_COUNT: usize = 6;
/// A stage of more tasks gets one size for all of them.
const MAX_LISTED_TASK_COUNT: usize = 16;
/// Bounds the import time. A larger application keeps the default sizes.
const MAX_TASK_COUNT: usize = 20_000;
/// A smaller difference between two peaks, in pages, is no evidence.
const PEAK_TOLERANCE_PAGES: f64 = 0.1;
/// The excess of a task that spills in only one of the log and the replay, or that fails in the replay.
const MAX_EXCESS_PAGES: f64 = 1e6;

type SizesByStage = HashMap<u32, StaleBlockSizes>;

struct StorageFit<'a> {
    scenario: Scenario,
    /// The import without its steps.
    base: Imported,
    layout: MemoryLayout,
    /// The finished tasks of each stage, in partition order.
    logged_tasks: HashMap<u32, Vec<&'a LoggedTask>>,
    /// Whether a step can depend on the storage of an earlier one.
    has_caches: bool,
}

/// Sets the sizes of the stages of `imported` in which the default ones contradict the peaks of `application`.
/// `scenario` is the same application, loaded for a run.
pub fn fit_stale_blocks(imported: &mut Imported, application: &Application, scenario: Scenario) {
    let task_count: usize = application.stages().map(|stage| stage.tasks.len()).sum();
    if !scenario.settings.is_cluster() || task_count > MAX_TASK_COUNT {
        return;
    }
    let mut steps = std::mem::take(&mut imported.steps);
    let finished_steps = application.steps.iter().filter(|step| step.fault.is_none());
    let stages = finished_steps.flat_map(|step| step.group_stage_attempts());
    let fit = StorageFit {
        layout: MemoryLayout::new(&scenario.settings),
        scenario,
        base: imported.clone(),
        logged_tasks: stages
            .map(|attempts| (attempts[0].id, find_finished(attempts).into_values().collect()))
            .collect(),
        has_caches: application.stages().any(|stage| !stage.cache_accesses.is_empty()),
    };
    let sizes = fit.fit_sizes(&steps);
    assign_sizes(&mut steps, &sizes);
    imported.steps = steps;
}

fn assign_sizes(steps: &mut [ImportedStep], sizes: &SizesByStage) {
    for stage in steps.iter_mut().flat_map(|step| &mut step.stages) {
        stage.stale_blocks = sizes.get(&stage.id).cloned();
    }
}

fn sum_errors(excesses: &[f64]) -> f64 {
    excesses.iter().map(|excess| excess.abs()).sum()
}

impl StorageFit<'_> {
    fn fit_sizes(&self, steps: &[ImportedStep]) -> SizesByStage {
        let mut fitted_sizes = SizesByStage::new();
        // The best sizes of each searched stage, and their error without the blocks of earlier stages.
        let mut results = HashMap::<u32, (Vec<u64>, f64)>::new();
        for _ in 0..MAX_ROUND_COUNT {
            let excesses = self.replay_steps(steps, &fitted_sizes).into_iter();
            let errors: HashMap<_, _> = excesses.map(|(id, excesses)| (id, sum_errors(&excesses))).collect();
            let needs_search =
                |id: &u32| errors.get(id).is_some_and(|error| *error > 0.0) && !results.contains_key(id);
            let search_group = |steps: &[ImportedStep]| {
                // The sizes of an RDD's collections are fitted to the same peaks, which then do not measure storage.
                let stages = steps.iter().flat_map(|step| &step.stages);
                let ids = stages
                    .filter(|stage| !stage.parts.iter().any(UnionBranch::has_collection))
                    .map(|stage| stage.id);
                self.search_sizes(steps, ids.filter(needs_search))
            };
            let step_groups = steps.par_chunks(if self.has_caches { steps.len().max(1) } else { 1 });
            let new_results: Vec<_> = step_groups.flat_map_iter(search_group).collect();
            results.extend(new_results);

            // A stage first gets its sizes. If that is not enough, it also loses the blocks of earlier stages.
            let previous_sizes = fitted_sizes.clone();
            for (id, (min_bytes, best_error)) in &results {
                if errors.get(id).is_some_and(|error| error > best_error) {
                    let is_cleaned = fitted_sizes.contains_key(id);
                    fitted_sizes.insert(*id, StaleBlockSizes { min_bytes: min_bytes.clone(), is_cleaned });
                }
            }
            if fitted_sizes == previous_sizes {
                break;
            }
        }
        fitted_sizes
    }

    /// The best sizes of the stages `ids` of `steps`, each with its error. Tasks get different sizes only if no
    /// common one explains them.
    fn search_sizes(
        &self,
        steps: &[ImportedStep],
        ids: impl Iterator<Item = u32>,
    ) -> HashMap<u32, (Vec<u64>, f64)> {
        let mut results = self.bisect_levels(steps, ids.map(|id| (id, 1)));
        // Concurrent tasks share the storage of their executor, so their own sizes are not identifiable.
        if self.scenario.settings.slots_per_executor() > 1 {
            return results;
        }
        let inexact_stages = results.iter().filter(|(_, (_, error))| *error > 0.0);
        let task_counts = inexact_stages.map(|(&id, _)| (id, self.logged_tasks[&id].len()));
        let task_results = self.bisect_levels(
            steps,
            task_counts.filter(|(_, count)| (2..=MAX_LISTED_TASK_COUNT).contains(count)),
        );
        for (id, result) in task_results {
            if result.1 < results[&id].1 {
                results.insert(id, result);
            }
        }
        results
    }

    /// Finds the lowest levels at which no peak exceeds the log's, for each `(stage_id, level_count)` of `stages`.
    /// Returns the best sizes that it tried, with their error.
    fn bisect_levels(
        &self,
        steps: &[ImportedStep],
        stages: impl Iterator<Item = (u32, usize)>,
    ) -> HashMap<u32, (Vec<u64>, f64)> {
        let mut bounds: HashMap<_, _> =
            stages.map(|(id, level_count)| (id, vec![(0, MAX_LEVEL); level_count])).collect();
        let mut results = HashMap::<_, (_, f64)>::new();
        if bounds.is_empty() {
            return results;
        }
        // After the search has converged, one more run tries a level inside the range that gives this peak.
        for depth in 0..=SEARCH_DEPTH + 1 {
            let get_bytes = |&(low, high): &(u64, u64)| {
                let level = low.midpoint(high) + u64::from(depth > SEARCH_DEPTH && low > 0);
                self.layout.on_heap.storage_region_bytes / MAX_LEVEL * level
            };
            let create_sizes = |bounds: &Vec<_>| StaleBlockSizes {
                min_bytes: bounds.iter().map(get_bytes).collect(),
                is_cleaned: true,
            };
            let sizes: SizesByStage = bounds.iter().map(|(&id, bounds)| (id, create_sizes(bounds))).collect();
            let excesses = self.replay_steps(steps, &sizes);
            for (id, bounds) in &mut bounds {
                let Some(excesses) = excesses.get(id) else { continue };
                let error = sum_errors(excesses);
                if results.get(id).is_none_or(|(_, best_error)| error <= *best_error) {
                    results.insert(*id, (sizes[id].min_bytes.clone(), error));
                }
                let group_excesses = excesses.chunks((excesses.len() / bounds.len()).max(1));
                for ((low, high), excesses) in bounds.iter_mut().zip(group_excesses) {
                    let middle = low.midpoint(*high);
                    if excesses.iter().sum::<f64>() > 0.0 {
                        *low = (middle + 1).min(*high)
                    } else {
                        *high = middle
                    }
                }
            }
        }
        results
    }

    /// Replays `steps` with `sizes`. For each stage whose tasks correspond to the log's, returns the pages by
    /// which each task's memory limit exceeds the logged task's.
    fn replay_steps(&self, steps: &[ImportedStep], sizes: &SizesByStage) -> HashMap<u32, Vec<f64>> {
        let mut steps = steps.to_vec();
        assign_sizes(&mut steps, sizes);
        let result =
            run_imported(&self.scenario, &Imported { steps, ..self.base.clone() }, &RunOptions::default());
        let stages = result.iter().flat_map(|result| &result.steps).flat_map(|step| &step.stages);
        let compare_stage = |id: u32, tasks: &[TaskResult]| {
            let logged_tasks = self.logged_tasks.get(&id)?;
            if tasks.iter().any(|task| task.failed) {
                return Some((id, vec![-MAX_EXCESS_PAGES; logged_tasks.len()]));
            }
            let excesses = tasks
                .iter()
                .zip(logged_tasks)
                .map(|(task, logged_task)| self.compare_task(task, logged_task));
            (tasks.len() == logged_tasks.len()).then(|| (id, excesses.collect()))
        };
        stages.filter_map(|stage| compare_stage(stage.id, &stage.tasks)).collect()
    }

    fn compare_task(&self, task: &TaskResult, logged_task: &LoggedTask) -> f64 {
        let (bytes, logged_bytes) =
            match (task.memory_bytes_spilled > 0, logged_task.memory_bytes_spilled > 0) {
                (false, false) => return 0.0,
                (false, true) => return MAX_EXCESS_PAGES,
                (true, false) => return -MAX_EXCESS_PAGES,
                _ if logged_task.true_peak_bytes > 0 => (task.true_peak_bytes, logged_task.true_peak_bytes),
                _ => (task.peak_execution_memory, logged_task.peak_execution_memory),
            };
        let page_count = (bytes as f64 - logged_bytes as f64) / self.layout.page_bytes as f64;
        if page_count.abs() > PEAK_TOLERANCE_PAGES { page_count } else { 0.0 }
    }
}
