//! Cached blocks that were evicted, not stored or recomputed.

use super::context::StageContext;
use super::{AnalysisFinding, Evidence};
use crate::analysis::measure::{count_executors, count_task_slots, saturating_sum};
use crate::analysis::recommendation::{RecommendedAction, Setting, StepConf};
use crate::results::{RunResult, StepResult};

pub(super) fn find_cache_problems(run: &RunResult) -> Vec<AnalysisFinding<'_>> {
    let Some(last_step) = run.steps.last() else { return Vec::new() };
    let conf = StepConf { run, step: last_step };
    let totals = run.totals();
    let executor_count = count_executors(run) as f64;
    let mut findings = Vec::new();
    if totals.evicted_blocks > 0 {
        let evidence = Evidence::Eviction { block_count: totals.evicted_blocks, bytes: totals.evicted_bytes };
        findings.push(AnalysisFinding::new(evidence, []));
    }
    if let Some(step) = run.steps.iter().find(|step| step.totals().unstored_blocks > 0) {
        let cached_fraction = step.storage.memory_bytes as f64 / (run.pool_bytes as f64 * executor_count);
        let fits_another_block =
            cached_fraction + cached_fraction / step.storage.cached_blocks as f64 * executor_count <= 1.0;
        let is_unroll_limited =
            count_task_slots(run) > 1 && fits_another_block && !conf.is_enabled(Setting::OFF_HEAP);
        let pool_fraction = is_unroll_limited.then_some(cached_fraction);
        let evidence = Evidence::UnstoredBlocks { block_count: step.totals().unstored_blocks, pool_fraction };
        findings.push(AnalysisFinding::new(
            evidence,
            [pool_fraction.and(RecommendedAction::CacheSmallerBlocks.recommend())],
        ));
    }
    if totals.recomputed_blocks > 0 {
        let get_hit_rate =
            |hit_count: u64, miss_count: u64| hit_count as f64 / (hit_count as f64 + miss_count as f64);
        let scan_totals = run.steps.iter().map(StepResult::totals).filter(|scan| scan.cache_hits > 0);
        let min_hit_rate =
            scan_totals.map(|scan| get_hit_rate(scan.cache_hits, scan.recomputed_blocks)).fold(1.0, f64::min);
        let executors_change = conf
            .raise_to(Setting::EXECUTOR_INSTANCES, executor_count / min_hit_rate)
            .filter(|_| !conf.is_enabled(Setting::DYNAMIC_ALLOCATION));
        let hit_rate = get_hit_rate(totals.cache_hits, totals.recomputed_blocks);
        let finding = AnalysisFinding::new(
            Evidence::Recomputation { block_count: totals.recomputed_blocks, hit_rate },
            [
                RecommendedAction::CacheOnDisk.recommend(),
                RecommendedAction::AddCacheExecutors.configure([executors_change]),
            ],
        );
        findings.push(locate_recomputation(run, finding));
    } else if last_step.storage.disk_bytes > 0 {
        findings
            .push(AnalysisFinding::new(Evidence::CacheOnDisk { bytes: last_step.storage.disk_bytes }, []));
    }
    findings
}

/// Gives `finding` the time of the tasks that recomputed blocks, and the stage with most of that time.
fn locate_recomputation<'a>(run: &'a RunResult, mut finding: AnalysisFinding<'a>) -> AnalysisFinding<'a> {
    let mut max_cost_ms = None;
    for (step_index, step) in run.steps.iter().enumerate() {
        for stage in step.stages.iter().filter(|stage| stage.totals().recomputed_blocks > 0) {
            let tasks = stage.tasks.iter().filter(|task| task.recomputed_blocks > 0);
            let task_ms = saturating_sum(tasks.map(|task| task.run_ms));
            let cost_ms = StageContext::new(run, step, stage).estimate_wall_ms(task_ms);
            finding.cost_ms = finding.cost_ms.saturating_add(cost_ms);
            if Some(cost_ms) > max_cost_ms {
                max_cost_ms = Some(cost_ms);
                (finding.step_index, finding.stage) = (Some(step_index), Some(stage));
            }
        }
    }
    finding
}
