//! A stage with its settings, its hot key, and the recommendations that several findings share.

use crate::analysis::measure::{count_task_slots, saturating_sum};
use crate::analysis::recommendation::{Recommendation, RecommendedAction, Setting, SettingChange, StepConf};
use crate::analysis::skew::{SKEW_RATIO, Skew, find_skew};
use crate::consumers::OPEN_STREAM_BYTES;
use crate::metrics::{EngineKind, OperatorKind};
use crate::results::{HeavyKey, RunResult, StagePartitioning, StageResult, StepResult, Totals};
use crate::scenario::limits;

/// The multiplier for recommended values, because partition sizes and per-task memory vary.
pub(super) const SAFETY_FACTOR: f64 = 1.25;
/// A key with this fraction of a stage's input is the stage's only key.
const SINGLE_KEY_FRACTION: f64 = 0.99;
/// The bypass writer opens one file per partition, so it is recommended only up to this count.
const MAX_BYPASS_PARTITIONS: f64 = 2000.0;

/// A key whose rows all go to one task, whatever the partition count.
#[derive(Clone, Copy, Debug)]
pub struct HotKey<'a> {
    /// The key, if a sample of its table identified it. A log has no key values.
    pub sampled_key: Option<&'a HeavyKey>,
    /// Its estimated fraction of the largest task's input.
    pub task_fraction: f64,
    /// Its estimated fraction of the stage's input.
    pub stage_fraction: f64,
}

pub(super) struct StageContext<'a> {
    pub run: &'a RunResult,
    pub conf: StepConf<'a>,
    pub stage: &'a StageResult,
    pub totals: Totals,
    pub skew: Option<Skew<'a>>,
}

impl<'a> StageContext<'a> {
    pub fn new(run: &'a RunResult, step: &'a StepResult, stage: &'a StageResult) -> Self {
        Self { run, conf: StepConf { run, step }, stage, totals: stage.totals(), skew: find_skew(stage) }
    }

    pub fn has_operator(&self, kind: OperatorKind) -> bool {
        self.stage.plan.operators.contains(&kind)
    }

    /// What determines the stage's partitions, inferred from its shuffle read if the plan omits it.
    pub fn get_partitioning(&self) -> StagePartitioning {
        let plan = &self.stage.plan;
        let reads_shuffle = self.totals.shuffle_read_records > 0 || plan.get_operators_after_join().is_some();
        match plan.partitioning {
            // Spark also plans a repartition into one configured partition as `SinglePartition`.
            Some(StagePartitioning::Single)
                if self.conf.get(self.get_partition_setting()) == Some(1.0)
                    && !self.has_operator(OperatorKind::Window) =>
            {
                StagePartitioning::Configured
            }
            Some(partitioning) => partitioning,
            None if reads_shuffle => StagePartitioning::Configured,
            None => StagePartitioning::Input,
        }
    }

    /// The planned task count, or else the observed one. At least 1.
    pub fn count_tasks(&self) -> u64 {
        match self.stage.plan.task_count {
            0 => self.totals.tasks.max(1),
            count => count.into(),
        }
    }

    /// Scales `task_ms` of task time to the stage's wall time.
    pub fn estimate_wall_ms(&self, task_ms: u64) -> u64 {
        // The native engine measures a stage's wall time, but its tasks' start and end are logical.
        let is_native = self.run.engine_kind() == EngineKind::Native;
        let durations = self
            .stage
            .tasks
            .iter()
            .map(|task| if is_native { task.run_ms } else { task.duration_us() / 1000 });
        let total_ms = saturating_sum(durations);
        ((task_ms as f64 / total_ms.max(1) as f64).min(1.0) * self.stage.wall_ms as f64) as u64
    }

    fn get_max_read_bytes(&self) -> f64 {
        self.stage.tasks.iter().map(|task| task.shuffle_read_bytes).max().unwrap_or(0) as f64
    }

    /// Hash partitioning spreads many keys evenly, so one partition's excess over the others is a hot key.
    pub fn find_hot_key(&self) -> Option<HotKey<'a>> {
        let plan = &self.stage.plan;
        if matches!(self.get_partitioning(), StagePartitioning::Input | StagePartitioning::Single) {
            return None;
        }
        let max_records = self.stage.tasks.iter().map(|task| task.shuffle_read_records).max()?;
        let byte_fraction = self.get_max_read_bytes() / self.totals.shuffle_read_bytes.max(1) as f64;
        let record_fraction = max_records as f64 / self.totals.shuffle_read_records.max(1) as f64;
        let input_fraction = self.skew.map_or(byte_fraction.max(record_fraction), |skew| skew.input_fraction);
        let sampled_key =
            self.conf.step.heavy_keys.iter().max_by(|left, right| left.share.total_cmp(&right.share));

        // Ignore the sampled key after a partial aggregate or salting, or if no task is large enough to contain it.
        let is_combined = plan.operators.iter().any(|kind| kind.is_aggregate())
            && !plan.collects_groups
            && plan.get_operators_after_join().is_none();
        let known_fraction =
            sampled_key.filter(|_| !is_combined && !plan.is_salted).map_or(0.0, |key| key.share);
        let known_fraction = Some(known_fraction.max(plan.hot_key_fraction))
            .filter(|&fraction| fraction > 0.0 && fraction <= input_fraction * SAFETY_FACTOR);
        // AQE does not coalesce beyond the advisory size, so a larger task is a single partition.
        let is_one_partition = plan.is_coalesced()
            && self
                .conf
                .get(Setting::ADVISORY_SIZE)
                .is_some_and(|size| self.get_max_read_bytes() > size * SAFETY_FACTOR);
        let partition_ratio = Some(byte_fraction * f64::from(plan.read_partition_count))
            .filter(|&ratio| is_one_partition && ratio >= SKEW_RATIO as f64);
        let fractions = [
            known_fraction.map(|fraction| (fraction / input_fraction).min(1.0)),
            partition_ratio.or(self.skew.map(|skew| skew.ratio)).map(|ratio| 1.0 - 1.0 / ratio),
        ];
        let task_fraction = fractions.into_iter().flatten().reduce(f64::max)?;
        let stage_fraction = task_fraction * input_fraction;
        Some(HotKey {
            sampled_key: sampled_key.filter(|key| key.share * 2.0 >= stage_fraction),
            task_fraction,
            stage_fraction,
        })
    }

    /// Whether all rows of the stage go to one task, because it has one partition or one key.
    pub fn has_single_key(&self) -> bool {
        self.get_partitioning() == StagePartitioning::Single
            || self.find_hot_key().is_some_and(|key| key.stage_fraction >= SINGLE_KEY_FRACTION)
    }

    /// The change to the application that spreads or shrinks one key's rows in this stage.
    pub fn choose_hot_key_action(&self) -> RecommendedAction {
        let plan = &self.stage.plan;
        let has_join = plan.get_operators_after_join().is_some();
        let is_null = self.find_hot_key().and_then(|key| key.sampled_key).is_some_and(HeavyKey::is_null);
        if plan.collects_groups && plan.operators.is_empty() {
            RecommendedAction::UseReduceByKey
        } else if self.has_single_key() && self.has_operator(OperatorKind::Window) {
            RecommendedAction::PartitionWindow
        } else if self.get_partitioning() == StagePartitioning::Single {
            RecommendedAction::AvoidSinglePartition
        } else if has_join && is_null {
            RecommendedAction::FilterNullKeys
        } else if plan.is_salted {
            RecommendedAction::AddSalts
        } else if has_join {
            RecommendedAction::SaltJoin
        } else if plan.collects_groups {
            RecommendedAction::CapGroupSize
        } else if self.has_single_key() {
            RecommendedAction::UseDistinctKey
        } else {
            RecommendedAction::FilterHotKey
        }
    }

    /// The settings under which AQE splits the skewed partition of a join into `split_count` tasks or more.
    pub fn recommend_skew_join(&self, split_count: f64) -> Option<Recommendation> {
        let conf = self.conf;
        let plan = &self.stage.plan;
        let later_operators = plan.get_operators_after_join().filter(|_| !plan.has_full_outer_join)?;
        let skew = self.skew.filter(|_| self.get_partitioning() == StagePartitioning::Configured)?;
        // AQE does not split a join if a downstream operator requires its partitioning.
        let aggregate_count = later_operators.iter().filter(|kind| kind.is_aggregate()).count();
        let requires_partitioning = aggregate_count > usize::from(plan.has_partial_aggregate)
            || later_operators.contains(&OperatorKind::Window);
        // With two partitions, the skewed one is never a multiple of AQE's median.
        if plan.read_partition_count <= 2 {
            return None;
        }
        let bytes = skew.task.shuffle_read_bytes as f64;
        // AQE compares compressed sizes, which show less skew than row counts.
        let other_bytes =
            (self.totals.shuffle_read_bytes as f64 - bytes) / (self.count_tasks().max(2) - 1) as f64;
        RecommendedAction::SplitSkewedJoin.configure([
            conf.enable(Setting::ADAPTIVE),
            conf.enable(Setting::SKEW_JOIN),
            conf.enable(Setting::FORCE_SKEW_JOIN).filter(|_| requires_partitioning),
            conf.lower_to(Setting::SKEW_THRESHOLD, bytes / (split_count / 2.0).max(2.0)),
            conf.lower_to(Setting::SKEW_FACTOR, (bytes / other_bytes / 2.0).floor().max(1.0)),
            conf.lower_to(Setting::ADVISORY_SIZE, bytes / split_count),
            conf.lower_to(Setting::MIN_PARTITION_SIZE, bytes / split_count),
        ])
    }

    /// Divides each task's input by `factor`, through whatever determines this stage's partitions.
    pub fn recommend_smaller_tasks(&self, factor: f64) -> Option<Recommendation> {
        let conf = self.conf;
        let required_partitions =
            (self.count_tasks() as f64 * factor).ceil().min(limits::MAX_PARTITIONS.into());
        let partition_count = required_partitions as u64;
        match self.get_partitioning() {
            StagePartitioning::Single => return self.choose_hot_key_action().recommend(),
            StagePartitioning::Input => return RecommendedAction::SplitInput { partition_count }.recommend(),
            StagePartitioning::Explicit => {
                return RecommendedAction::RaiseExplicitPartitions { partition_count }.recommend();
            }
            StagePartitioning::Configured => {}
        }
        let is_coalescing = conf.is_enabled(Setting::ADAPTIVE) && conf.is_enabled(Setting::COALESCE);
        let partitions_change = conf.raise_to(self.get_partition_setting(), required_partitions);
        let threshold = conf.get(Setting::BYPASS_THRESHOLD);
        let exceeds_bypass_threshold = partitions_change
            .is_some_and(|change| change.current <= threshold && threshold < Some(required_partitions));
        let bypass_change =
            self.raise_bypass_threshold(required_partitions).filter(|_| exceeds_bypass_threshold);
        let task_bytes =
            Some(self.get_max_read_bytes()).filter(|&bytes| bytes > 0.0).or(conf.get(Setting::ADVISORY_SIZE));
        let lower_size = |setting| conf.lower_to(setting, task_bytes? / factor).filter(|_| is_coalescing);
        RecommendedAction::ShrinkTasks {
            starts_map_side_sort: exceeds_bypass_threshold && bypass_change.is_none(),
        }
        .configure([
            partitions_change,
            lower_size(Setting::ADVISORY_SIZE),
            lower_size(Setting::MIN_PARTITION_SIZE),
            bypass_change,
        ])
    }

    /// The setting that determines the partition count of a SQL shuffle.
    pub fn get_partition_setting(&self) -> Setting {
        let conf = self.conf;
        let is_coalescing = conf.is_enabled(Setting::ADAPTIVE) && conf.is_enabled(Setting::COALESCE);
        match conf.get(Setting::INITIAL_PARTITIONS) {
            Some(_) if is_coalescing => Setting::INITIAL_PARTITIONS,
            _ => Setting::SHUFFLE_PARTITIONS,
        }
    }

    /// `None` if the bypass writer's streams would take more than a tenth of the heap.
    pub fn raise_bypass_threshold(&self, partition_count: f64) -> Option<SettingChange> {
        let stream_bytes = partition_count * count_task_slots(self.run) as f64 * OPEN_STREAM_BYTES as f64;
        let heap_bytes = self.conf.get(self.get_heap_setting())?;
        let is_within_limits = partition_count <= MAX_BYPASS_PARTITIONS && stream_bytes <= heap_bytes / 10.0;
        self.conf.raise_to(Setting::BYPASS_THRESHOLD, partition_count).filter(|_| is_within_limits)
    }

    /// The setting for the heap in which tasks run. In Spark's local mode, that heap is the driver's.
    pub fn get_heap_setting(&self) -> Setting {
        if self.is_local_log() { Setting::DRIVER_MEMORY } else { Setting::EXECUTOR_MEMORY }
    }

    /// Lowers an executor's task slots to `slot_count`.
    pub fn recommend_fewer_slots(&self, slot_count: u64) -> Option<Recommendation> {
        let core_count = (slot_count as f64 * self.conf.get(Setting::TASK_CPUS)?).ceil();
        let change = self.conf.lower_to(Setting::EXECUTOR_CORES, core_count);
        RecommendedAction::ReduceConcurrency
            .configure([change.filter(|_| slot_count > 0 && !self.is_local_log())])
    }

    /// Multiplies the current value of `setting` by `factor`, which is above 1.
    pub fn scale_setting(&self, setting: Setting, factor: f64) -> Option<SettingChange> {
        self.conf.raise_to(setting, self.conf.get(setting)? * factor)
    }

    fn is_local_log(&self) -> bool {
        let master = self.run.settings.get("spark.master").filter(|_| self.run.is_event_log());
        master.is_some_and(|master| master == "local" || master.starts_with("local["))
    }
}
