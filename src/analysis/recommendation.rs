//! Recommendations. A setting change exists only if it differs from the current value, and its direction is
//! derived from the two values.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::conf::{Settings, SparkVersion, format_size, key_names, parse_size};
use crate::metrics::FailureCause;
use crate::results::{RunResult, StepResult};
use crate::units::{GIB, KIB, MIB};

/// A Spark setting that a finding can read or change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setting {
    pub key: &'static str,
    kind: ValueKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ValueKind {
    Count,
    Fraction,
    /// 1 for `true`, and 0 for `false`.
    Flag,
    /// Bytes. A value without a suffix is in the given unit.
    Size(u64),
}

macro_rules! declare_settings {
    ($($name:ident: $kind:expr;)*) => {
        impl Setting {
            $(pub(super) const $name: Self = Self { key: key_names::$name, kind: { use ValueKind::*; $kind } };)*
        }
    };
}

declare_settings! {
    EXECUTOR_MEMORY: Size(MIB);
    EXECUTOR_CORES: Count;
    EXECUTOR_INSTANCES: Count;
    TASK_CPUS: Fraction;
    MEMORY_OVERHEAD: Size(MIB);
    MEMORY_OVERHEAD_FACTOR: Fraction;
    PYSPARK_MEMORY: Size(MIB);
    DRIVER_MEMORY: Size(MIB);
    MAX_RESULT_SIZE: Size(1);
    TESTING_MEMORY: Count;
    RESERVED_MEMORY: Count;
    MEMORY_FRACTION: Fraction;
    STORAGE_FRACTION: Fraction;
    OFF_HEAP: Flag;
    OFF_HEAP_SIZE: Size(1);
    PAGE_SIZE: Size(1);
    DYNAMIC_ALLOCATION: Flag;
    SPECULATION: Flag;
    SHUFFLE_PARTITIONS: Count;
    BYPASS_THRESHOLD: Count;
    FORCE_SPILL_RECORDS: Count;
    FORCE_SPILL_SIZE: Size(1);
    FALLBACK_THRESHOLD: Count;
    BROADCAST_THRESHOLD: Size(1);
    JOIN_BUFFER_ROWS: Count;
    JOIN_SPILL_ROWS: Count;
    WINDOW_BUFFER_ROWS: Count;
    WINDOW_SPILL_ROWS: Count;
    READER_BATCH_ROWS: Count;
    MAX_PARTITION_BYTES: Size(1);
    ADAPTIVE: Flag;
    ADVISORY_SIZE: Size(1);
    COALESCE: Flag;
    MIN_PARTITION_SIZE: Size(1);
    INITIAL_PARTITIONS: Count;
    SKEW_JOIN: Flag;
    SKEW_FACTOR: Fraction;
    SKEW_THRESHOLD: Size(1);
    FORCE_SKEW_JOIN: Flag;
}

impl Setting {
    /// Formats `value` as Spark accepts it.
    pub fn format_value(self, value: f64) -> String {
        match self.kind {
            ValueKind::Count | ValueKind::Fraction => value.to_string(),
            ValueKind::Flag => (value > 0.0).to_string(),
            ValueKind::Size(_) => format_size(value as u64),
        }
    }

    /// Rounds `value` with `round` to a step that depends on its kind and magnitude.
    fn round_value(self, value: f64, round: fn(f64) -> f64) -> f64 {
        let step = match (self.kind, value as u64) {
            (ValueKind::Fraction, _) => return round(value * 20.0) / 20.0,
            (ValueKind::Count | ValueKind::Flag, _) => 1,
            (_, bytes) if bytes > 4 * GIB => GIB,
            (_, bytes) if bytes > 256 * MIB => 128 * MIB,
            (_, bytes) if bytes > 2 * MIB => MIB,
            _ => KIB,
        };
        round(value / step as f64).max(1.0) * step as f64
    }
}

/// The settings under which a step ran.
#[derive(Clone, Copy)]
pub(super) struct StepConf<'a> {
    pub run: &'a RunResult,
    pub step: &'a StepResult,
}

impl StepConf<'_> {
    /// The step's value, or else the application's, or else Spark's default.
    pub fn get(self, setting: Setting) -> Option<f64> {
        static DEFAULTS: LazyLock<BTreeMap<String, String>> =
            LazyLock::new(|| Settings { driver_memory: Some(GIB), ..Settings::default() }.resolved());
        let sources = [&self.step.settings, &self.run.settings, &*DEFAULTS];
        let text = sources.into_iter().find_map(|settings| settings.get(setting.key))?;
        match setting.kind {
            ValueKind::Count | ValueKind::Fraction => {
                text.parse().ok().filter(|value: &f64| value.is_finite())
            }
            ValueKind::Flag => Some(f64::from(text == "true")),
            ValueKind::Size(unit) => {
                parse_size(text, unit, SparkVersion::default()).ok().map(|bytes| bytes as f64)
            }
        }
    }

    pub fn is_enabled(self, flag: Setting) -> bool {
        self.get(flag) == Some(1.0)
    }

    /// `None` if the current value is at least `value`.
    pub fn raise_to(self, setting: Setting, value: f64) -> Option<SettingChange> {
        let change = self.create_change(setting, setting.round_value(value, f64::ceil));
        (value.is_finite() && change.current.is_none_or(|current| current < value)).then_some(change)
    }

    /// `None` if the setting has no value, or if its value is at most `value`.
    pub fn lower_to(self, setting: Setting, value: f64) -> Option<SettingChange> {
        let change = self.create_change(setting, setting.round_value(value, f64::floor));
        (change.current? > value.max(change.recommended_value)).then_some(change)
    }

    /// `None` if `flag` is enabled.
    pub fn enable(self, flag: Setting) -> Option<SettingChange> {
        self.raise_to(flag, 1.0)
    }

    fn create_change(self, setting: Setting, recommended_value: f64) -> SettingChange {
        let is_set_in_code = self.step.settings.contains_key(setting.key);
        SettingChange { setting, current: self.get(setting), recommended_value, is_set_in_code }
    }
}

/// A new value for a setting.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SettingChange {
    pub setting: Setting,
    /// `None` if the setting is unset and has no fixed default.
    pub current: Option<f64>,
    pub recommended_value: f64,
    /// The application sets it on the session, which overrides `--conf`.
    pub is_set_in_code: bool,
}

/// How a recommended value relates to the current one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Set,
    Enable,
    Raise,
    Lower,
}

impl SettingChange {
    /// Derives the direction from the current and the recommended value.
    pub fn get_direction(&self) -> Direction {
        match self.current {
            None => Direction::Set,
            Some(current) if self.recommended_value < current => Direction::Lower,
            Some(_) if self.setting.kind == ValueKind::Flag => Direction::Enable,
            Some(_) => Direction::Raise,
        }
    }

    /// Doubles a raised size or count, and halves a lowered one.
    pub(super) fn double_step(&mut self) {
        if matches!(self.setting.kind, ValueKind::Count | ValueKind::Size(_)) {
            self.recommended_value = match self.get_direction() {
                Direction::Lower => self.setting.round_value(self.recommended_value / 2.0, f64::floor),
                _ => self.setting.round_value(self.recommended_value * 2.0, f64::ceil),
            };
        }
    }
}

/// The purpose of a recommendation's setting changes, or a change to the application.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecommendedAction {
    /// Uses more partitions, so that each task reads fewer rows.
    ShrinkTasks {
        /// Whether the new count exceeds `spark.shuffle.sort.bypassMergeThreshold`, so map tasks can spill.
        starts_map_side_sort: bool,
    },
    /// Uses fewer partitions, so that fewer tasks are scheduled.
    MergeTasks,
    /// Configures AQE to split the join's skewed partition.
    SplitSkewedJoin,
    /// Selects `BypassMergeSortShuffleWriter`, which never spills but opens one file per partition.
    UseBypassWriter,
    /// Lowers `spark.shuffle.sort.bypassMergeThreshold`, to avoid one heap stream per partition.
    UseSortWriter,
    /// Lowers the rows in a batch of the vectorized reader.
    ShrinkReaderBatch,
    /// Raises a threshold that forces spills regardless of free memory.
    AvoidForcedSpills,
    /// Makes spills fewer and larger, since the merge opens every spill file at once.
    ReduceSpillCount,
    /// Lowers `spark.memory.storageFraction`, so that execution evicts more blocks and spills less often.
    EvictCache,
    /// Adds executors until every cached block fits in memory.
    AddCacheExecutors,
    /// Reduces the number of tasks that share an executor's memory.
    ReduceConcurrency,
    /// Lowers `spark.memory.fraction`, which leaves more heap for untracked objects.
    ShrinkPool,
    /// Lowers the object hash aggregate's sort fallback threshold, so it builds one group at a time.
    SortBeforeCollecting,
    /// Moves one key's rows in a join or a window from the heap to a buffer that can spill.
    SpillKeyBuffer,
    /// Enables `spark.speculation`, which helps if the cause is a slow host.
    Speculate,
    /// The new size is estimated from a complete run.
    AddMemory,
    /// The new size is a lower bound, since the run ended before its peak.
    AddMinimumMemory,
    /// Raises `spark.executor.memoryOverhead`.
    AddOverhead,
    /// The remaining actions have no setting changes.
    SplitInput {
        /// The approximate number of input partitions to use.
        partition_count: u64,
    },
    /// Raises a count that the code sets, as in `repartition(n)`, to which no setting applies.
    RaiseExplicitPartitions {
        /// The approximate number of shuffle partitions to use.
        partition_count: u64,
    },
    /// Reduces the partition count with `coalesce`, or by compacting small files.
    CoalesceInCode,
    /// Gives a window a `PARTITION BY` column with many distinct values.
    PartitionWindow,
    /// Removes `repartition(1)`, or gives a global aggregate a grouping key.
    AvoidSinglePartition,
    /// Partitions by a column with many distinct values, since every row has the same key.
    UseDistinctKey,
    /// Filters out or salts the hot key, which more partitions cannot divide.
    FilterHotKey,
    /// Removes rows with null keys before a join, in which they match nothing.
    FilterNullKeys,
    /// Salts the join's hot key, or joins it separately by broadcast.
    SaltJoin,
    /// Uses more salt values in a stage that is salted but still skewed.
    AddSalts,
    /// Puts the table with many rows per key on the left, since a sort-merge join buffers the right.
    SwapJoinSides,
    /// Limits the rows per key before `collect_list` or `collect_set`.
    CapGroupSize,
    /// Replaces `groupByKey` with an operation that combines values before the shuffle.
    UseReduceByKey,
    /// Replaces a hash join, whose build side cannot spill.
    UseSortMergeJoin,
    /// Removes the broadcast hint, so that an equi-join becomes a sort-merge join.
    RemoveBroadcast {
        /// Whether `spark.sql.autoBroadcastJoinThreshold` can also select the broadcast.
        may_be_automatic: bool,
    },
    /// Disables `spark.sql.autoBroadcastJoinThreshold`, which does not affect a hint.
    DisableAutoBroadcast,
    /// Makes a nested-loop join an equi-join, which needs no broadcast.
    AddJoinKey,
    /// Filters or aggregates before collecting to the driver, or writes the rows to files.
    CollectLess,
    /// Uses a broadcast variable, for one copy per executor instead of one per task.
    BroadcastClosureData,
    /// Caches at `MEMORY_AND_DISK`, so that blocks that do not fit are not recomputed.
    CacheOnDisk,
    /// Caches an RDD at a serialized storage level, such as `MEMORY_ONLY_SER`.
    CacheSerialized,
    /// Gives each task more heap, to lower GC time. The model has no GC time, so there is no value.
    AddHeapPerTask,
    /// Caches in more partitions.
    CacheSmallerBlocks,
    /// Advises checking for a join that multiplies one key's rows.
    CheckJoinFanOut,
    /// States that a higher `spark.memory.fraction` only reduces the spill count.
    KeepMemoryFraction,
    /// General advice for a failure cause that no memory setting fixes.
    Diagnose(FailureCause),
}

/// One alternative. Its setting changes are applied together.
#[derive(Clone, Debug, PartialEq)]
pub struct Recommendation {
    pub action: RecommendedAction,
    pub changes: Vec<SettingChange>,
}

impl RecommendedAction {
    /// A recommendation without setting changes.
    pub(super) fn recommend(self) -> Option<Recommendation> {
        Some(Recommendation { action: self, changes: Vec::new() })
    }

    /// `None` if every setting already has a suitable value.
    pub(super) fn configure(
        self,
        changes: impl IntoIterator<Item = Option<SettingChange>>,
    ) -> Option<Recommendation> {
        let changes = Vec::from_iter(changes.into_iter().flatten());
        (!changes.is_empty()).then_some(Recommendation { action: self, changes })
    }
}

impl Recommendation {
    /// Extends this recommendation so that it also covers `other`, which has the same kind of action.
    pub(super) fn merge(&mut self, other: &Self) {
        self.action = self.action.max(other.action);
        for &change in &other.changes {
            match self.changes.iter_mut().find(|existing| existing.setting == change.setting) {
                Some(existing)
                    if (change.recommended_value < existing.recommended_value)
                        == (change.get_direction() == Direction::Lower) =>
                {
                    *existing = change;
                }
                Some(_) => {}
                None => self.changes.push(change),
            }
        }
    }
}
