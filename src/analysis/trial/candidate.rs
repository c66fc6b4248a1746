//! Expresses recommendations as overrides that the model can run.

use std::fmt;
use std::mem::discriminant;

use crate::analysis::finding::FindingGroup;
use crate::analysis::measure::saturating_sum;
use crate::analysis::recommendation::{Recommendation, RecommendedAction, Setting, SettingChange, StepConf};
use crate::conf::{Settings, key_names};
use crate::results::{RunResult, StepResult};
use crate::scenario::imported::ImportedOperator;
use crate::scenario::{JoinStrategy, Op, Scenario, Step, Table};

const SALT_COUNT: u64 = 8;
const MAX_LIST_LENGTH: u64 = 1000;

/// A change that the model can run.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// The action, with its setting changes.
    pub recommendation: Recommendation,
    /// Scenario paths or Spark keys with their values, which stand for a change to the code.
    rewrites: Vec<(String, RewriteValue)>,
}

#[derive(Clone, Debug, PartialEq)]
enum RewriteValue {
    /// A partition or salt count, of which more has more effect.
    Count(u64),
    Text(String),
}

impl fmt::Display for RewriteValue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(formatter, "{count}"),
            Self::Text(text) => formatter.write_str(text),
        }
    }
}

/// Divides the recommendations of `group` into the changes that `scenario` can run, and the changes to the code
/// that it cannot. A recommendation that several stages have is merged so that it covers all of them.
pub(super) fn list_candidates(
    run: &RunResult,
    group: &FindingGroup,
    scenario: Option<&Scenario>,
) -> (Vec<Candidate>, Vec<Recommendation>) {
    let empty_step = StepResult::default();
    let step = group.get_primary().step_index.map_or(&empty_step, |index| &run.steps[index]);
    let (mut candidates, mut untested) = (Vec::<Candidate>::new(), Vec::<Recommendation>::new());
    for (stage_id, recommendation) in group.iter_recommendations() {
        let kind = discriminant(&recommendation.action);
        let candidate = scenario.and_then(|scenario| {
            CandidateBuilder { scenario, conf: StepConf { run, step }, stage_id }.build(recommendation)
        });
        // The threshold does not remove a hint.
        let is_tested = candidate.as_ref().is_some_and(|candidate| {
            candidate.recommendation.action != RecommendedAction::DisableAutoBroadcast
        });
        if let Some(candidate) = candidate {
            match candidates.iter_mut().find(|existing| existing.has_same_action(&candidate)) {
                Some(existing) => existing.merge(candidate),
                None => candidates.push(candidate),
            }
        }
        if !is_tested
            && recommendation.changes.is_empty()
            && recommendation.action != RecommendedAction::KeepMemoryFraction
        {
            match untested.iter_mut().find(|existing| discriminant(&existing.action) == kind) {
                Some(existing) => existing.merge(recommendation),
                None => untested.push(recommendation.clone()),
            }
        }
    }
    for candidate in &mut candidates {
        if candidate.recommendation.action == RecommendedAction::AddMemory && group.sum_spill_bytes() > 0 {
            raise_low_fraction(StepConf { run, step }, &mut candidate.recommendation.changes);
        }
    }
    (candidates, untested)
}

/// If `changes` raises a heap for its pool, and `spark.memory.fraction` is below the default, reaches the same
/// pool with a higher fraction and a smaller heap. The heap outside the pool does not shrink.
fn raise_low_fraction(conf: StepConf, changes: &mut Vec<SettingChange>) -> Option<()> {
    let [heap] = changes[..] else { return None };
    let (fraction, reserved_bytes) =
        (conf.get(Setting::MEMORY_FRACTION)?, conf.get(Setting::RESERVED_MEMORY)?);
    let pool_bytes = (heap.recommended_value - reserved_bytes) * fraction;
    let user_bytes = (heap.current? - reserved_bytes) * (1.0 - fraction);
    let required_fraction = (pool_bytes / (pool_bytes + user_bytes)).min(Settings::default().memory_fraction);
    let fraction_change = conf
        .raise_to(Setting::MEMORY_FRACTION, required_fraction)
        .filter(|_| heap.setting != Setting::OFF_HEAP_SIZE)?;
    let new_fraction = fraction_change.recommended_value;
    let heap_bytes = reserved_bytes + (pool_bytes / new_fraction).max(user_bytes / (1.0 - new_fraction));
    let heap_change = conf.raise_to(heap.setting, heap_bytes)?;
    (heap_change.recommended_value < heap.recommended_value)
        .then(|| *changes = vec![heap_change, fraction_change])
}

impl Candidate {
    /// Every Spark key and scenario path that it sets, with the value.
    pub fn list_assignments(&self) -> Vec<(String, String)> {
        let settings = self.recommendation.changes.iter().map(|change| {
            (change.setting.key.to_owned(), change.setting.format_value(change.recommended_value))
        });
        settings.chain(self.iter_rewrites()).collect()
    }

    /// The assignments that are not among the changes of `recommendation`.
    pub fn iter_rewrites(&self) -> impl Iterator<Item = (String, String)> {
        self.rewrites.iter().map(|(path, value)| (path.clone(), value.to_string()))
    }

    /// Whether it changes the job's output.
    pub fn drops_rows(&self) -> bool {
        use RecommendedAction::{CapGroupSize, FilterHotKey};
        matches!(self.recommendation.action, CapGroupSize | FilterHotKey)
    }

    /// The same change with each size and count a factor of 2 further. `None` if that has no further effect.
    pub(super) fn enlarge(&self) -> Option<Self> {
        use RecommendedAction::*;
        let mut candidate = self.clone();
        if matches!(
            self.recommendation.action,
            ShrinkTasks { .. }
                | SplitSkewedJoin
                | AddMemory
                | AddMinimumMemory
                | AddOverhead
                | AddCacheExecutors
                | ReduceConcurrency
                | ShrinkReaderBatch
        ) {
            candidate.recommendation.changes.iter_mut().for_each(|change| change.double_step());
        }
        for (_, value) in &mut candidate.rewrites {
            if let RewriteValue::Count(count) = value {
                *count = count.saturating_mul(2);
            }
        }
        (candidate != *self).then_some(candidate)
    }

    /// Whether `other` is the same kind of change, possibly with other values.
    pub(super) fn has_same_action(&self, other: &Self) -> bool {
        discriminant(&self.recommendation.action) == discriminant(&other.recommendation.action)
    }

    fn merge(&mut self, other: Self) {
        self.recommendation.merge(&other.recommendation);
        for (path, value) in other.rewrites {
            match (self.rewrites.iter_mut().find(|(existing_path, _)| *existing_path == path), value) {
                (Some((_, RewriteValue::Count(count))), RewriteValue::Count(other_count)) => {
                    *count = other_count.max(*count);
                }
                (Some(_), _) => {}
                (None, value) => self.rewrites.push((path, value)),
            }
        }
    }
}

struct CandidateBuilder<'a> {
    scenario: &'a Scenario,
    conf: StepConf<'a>,
    stage_id: Option<u32>,
}

impl CandidateBuilder<'_> {
    /// `None` if the scenario has no option for the action of `recommendation`.
    fn build(&self, recommendation: &Recommendation) -> Option<Candidate> {
        use RecommendedAction::*;
        use RewriteValue::Count;
        // Smaller tasks in different stages of a step are one change.
        const SHRINK_TASKS: RecommendedAction = ShrinkTasks { starts_map_side_sort: false };
        let mut recommendation = recommendation.clone();
        let create_text = |text: &str| RewriteValue::Text(text.to_owned());
        let is_hash_join =
            |step: &Step| step.strategy.is_some_and(|strategy| strategy != JoinStrategy::SortMerge);
        let rewrites = match recommendation.action {
            SplitInput { partition_count } => {
                let split_bytes = self.sum_file_bytes().map(|bytes| bytes as f64 / partition_count as f64);
                let change =
                    split_bytes.and_then(|bytes| self.conf.lower_to(Setting::MAX_PARTITION_BYTES, bytes));
                recommendation = Recommendation { action: SHRINK_TASKS, changes: Vec::from_iter(change) };
                let tables = self.iter_scanned_tables().filter(|(_, table)| get_file_bytes(table).is_none());
                tables
                    .map(|(name, _)| (format!("tables.{name}.partitions"), Count(partition_count)))
                    .collect()
            }
            RaiseExplicitPartitions { partition_count } => {
                recommendation.action = SHRINK_TASKS;
                let has_count = |step: &Step| step.partitions.is_some() || step.op.is_rdd();
                self.set_option("partitions", Count(partition_count), &has_count)
            }
            SaltJoin => self.set_option("salts", Count(SALT_COUNT), &|step| step.op == Op::Join),
            AddSalts => {
                let salt_count = self.scenario.steps.iter().filter_map(|step| step.salts).max().unwrap_or(1);
                self.set_option("salts", Count(u64::from(salt_count) * 4), &|step| step.salts.is_some())
            }
            FilterNullKeys => {
                self.set_option("drop_null_keys", create_text("true"), &|step| step.op == Op::Join)
            }
            // The generator's most frequent key is 0.
            FilterHotKey => self.set_option("drop_keys", create_text("[0]"), &|step| {
                self.scenario
                    .tables
                    .get(&step.table)
                    .is_some_and(|table| table.files.is_none() && table.has_hot_key())
            }),
            CapGroupSize => self.set_option("cap", create_text(&MAX_LIST_LENGTH.to_string()), &|_| true),
            UseSortMergeJoin => self.set_option("strategy", create_text("sort_merge"), &is_hash_join),
            RemoveBroadcast { may_be_automatic } => {
                let mut rewrites = self.set_option("strategy", create_text("sort_merge"), &is_hash_join);
                if may_be_automatic && rewrites.is_empty() {
                    recommendation.action = DisableAutoBroadcast;
                    rewrites.push((key_names::BROADCAST_THRESHOLD.to_owned(), create_text("-1")));
                }
                rewrites
            }
            SwapJoinSides => self.swap_join_sides(),
            BroadcastClosureData => self.set_option("ship", create_text("broadcast"), &|_| true),
            CacheOnDisk => self.set_option("level", create_text("MEMORY_AND_DISK"), &|step| {
                step.level.is_none_or(|level| !level.uses_disk())
            }),
            _ => Vec::new(),
        };
        (!rewrites.is_empty() || !recommendation.changes.is_empty())
            .then_some(Candidate { recommendation, rewrites })
    }

    /// Sets `option` in each step that accepts it and `is_applicable`.
    fn set_option(
        &self,
        option: &str,
        value: RewriteValue,
        is_applicable: &dyn Fn(&Step) -> bool,
    ) -> Vec<(String, RewriteValue)> {
        let steps = self.scenario.steps.iter().enumerate();
        let steps = steps.filter(|(_, step)| step.op.list_options().contains(&option) && is_applicable(step));
        steps.map(|(index, _)| (format!("steps.{index}.{option}"), value.clone())).collect()
    }

    /// Swaps the tables of each inner join.
    fn swap_join_sides(&self) -> Vec<(String, RewriteValue)> {
        let joins =
            self.scenario.steps.iter().enumerate().filter_map(|(index, step)| {
                let other_table = step.with.as_ref().filter(|_| step.op == Op::Join && step.how.is_none())?;
                Some([("table", other_table), ("with", &step.table)].map(|(option, name)| {
                    (format!("steps.{index}.{option}"), RewriteValue::Text(name.clone()))
                }))
            });
        joins.flatten().collect()
    }

    /// The tables with as many partitions as the stage has tasks.
    fn iter_scanned_tables(&self) -> impl Iterator<Item = (&String, &Table)> {
        let stage = self.conf.step.stages.iter().find(|stage| Some(stage.id) == self.stage_id);
        let task_count = stage.map(|stage| stage.plan.task_count);
        let tables = self.scenario.tables.iter().map(|(name, table)| (name, &**table));
        tables.filter(move |(_, table)| Some(table.partitions) == task_count)
    }

    /// The size of the files that the stage scans. `None` if it scans none.
    fn sum_file_bytes(&self) -> Option<u64> {
        let Some(imported) = &self.scenario.imported else {
            return self.iter_scanned_tables().filter_map(|(_, table)| get_file_bytes(table)).max();
        };
        let stage = imported.stages().find(|stage| Some(stage.id) == self.stage_id)?;
        let sizes = stage.parts.iter().flat_map(|branch| &branch.operators).map(|operator| match operator {
            ImportedOperator::Scan { files: Some(files), .. } => files.bytes,
            _ => 0,
        });
        let bytes = saturating_sum(sizes) as f64 * self.scenario.data_scale;
        (bytes > 0.0).then_some(bytes as u64)
    }
}

/// `None` for a generated table without a stored size, whose `partitions` are its splits.
fn get_file_bytes(table: &Table) -> Option<u64> {
    let sum_files = || Some(saturating_sum(table.files.as_ref()?.files.file_lengths()));
    table.parquet_size.map(|size| size.bytes).or_else(sum_files)
}
