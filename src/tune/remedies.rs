//! Mitigations outside the searched settings, each evaluated with a separate search.

use rayon::prelude::*;
use serde::Serialize;

use super::Advice;
use super::job::TuningJob;
use super::search::{MIN_GAIN, SettingsSearch};
use crate::datasource::{Datum, ProfileMode};
use crate::interrupt::Interrupt;
use crate::redact::NamePolicy;
use crate::scenario::imported::ImportedOperator;
use crate::scenario::{JoinStrategy, Op, Override, Step};

const SALT_COUNT: u32 = 32;
const MAX_LIST_LENGTH: u32 = 1000;
/// The multiplier of a step's explicit partition count.
const PARTITION_FACTOR: u32 = 16;
/// The multiplier of the input split count.
const SPLIT_FACTOR: u32 = 4;

/// A kind of change to the job's code, or to a setting that the search does not vary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mitigation {
    /// Sets `salts` on aggregates and joins.
    SaltKeys,
    /// Sets `broadcast_keys` to the hot key.
    BroadcastHotKey,
    /// Replaces hash join hints with `sort_merge`.
    UseSortMergeJoin,
    /// Multiplies each step's explicit `partitions`.
    RaiseExplicitPartitions,
    /// Changes the keys that the application sets on its session.
    ChangeSessionSettings,
    /// Multiplies the `partitions` of each table that has no file size.
    ReduceInputSplits,
    /// Sets `cap` on collected lists.
    CapLists,
    /// Sets `drop_keys` to the hot key.
    FilterHotKey,
    /// Sets `drop_null_keys`.
    FilterNullKeys,
    /// Enables and forces AQE's skew join.
    SplitSkewedPartitions,
}

impl Mitigation {
    /// Whether it changes the job's output.
    pub fn drops_rows(self) -> bool {
        matches!(self, Self::CapLists | Self::FilterHotKey | Self::FilterNullKeys)
    }

    /// An imperative phrase for reports.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::SaltKeys => "salt the keys",
            Self::BroadcastHotKey => "join the hot key by broadcast",
            Self::UseSortMergeJoin => "join by sort-merge",
            Self::RaiseExplicitPartitions => "raise the partition counts in the code",
            Self::ChangeSessionSettings => "change the session settings in the code",
            Self::ReduceInputSplits => "read the input in smaller splits",
            Self::CapLists => "cap each list (drops rows)",
            Self::FilterHotKey => "filter out the hot key (drops rows)",
            Self::FilterNullKeys => "filter out null keys (drops rows)",
            Self::SplitSkewedPartitions => "split skewed join partitions",
        }
    }
}

/// A mitigation, and the result of testing it.
#[derive(Clone, Debug, Serialize)]
pub struct Remedy {
    /// The mitigation that was evaluated.
    pub kind: Mitigation,
    /// [`Mitigation::get_name`] of `kind`.
    pub name: &'static str,
    /// Each is a `PATH=VALUE` for `--set`.
    pub changes: Vec<String>,
    /// Whether `changes` has `KEY` in place of a key value from the user's files.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_key_redacted: bool,
    /// The best settings after the change. `None` if they are no better than without it.
    pub advice: Option<Advice>,
}

/// Pairs of a Spark key or scenario path and its new value.
type SettingChanges = Vec<(String, String)>;

/// Sorts effective mitigations first, then those that preserve the output, then by cost.
/// `baseline_rank` is that of the solution without a mitigation.
pub(super) fn evaluate_mitigations(job: &TuningJob<'_>, baseline_rank: Option<f64>) -> Vec<Remedy> {
    let find_advice = |job: &TuningJob<'_>| {
        let (search, solution) = SettingsSearch::solve(job)?;
        let is_better = baseline_rank.is_none_or(|rank| solution.rank < rank - MIN_GAIN);
        is_better.then(|| search.build_advice(&solution.candidate)).flatten()
    };
    let scenario = &job.get_primary().scenario;
    let redacts_keys = scenario.name_policy == NamePolicy::Redact
        && scenario.tables.values().any(|table| table.files.is_some());
    let evaluate_mitigation = |(kind, changes): (Mitigation, SettingChanges)| {
        let advice = find_advice(&apply_changes(job, &changes)?);
        let is_key_redacted =
            redacts_keys && matches!(kind, Mitigation::BroadcastHotKey | Mitigation::FilterHotKey);
        let format_change = |(path, value): &(String, String)| {
            format!("{path}={}", if is_key_redacted { "[KEY]" } else { value })
        };
        let changes = changes.iter().map(format_change).collect();
        Some(Remedy { kind, name: kind.get_name(), changes, is_key_redacted, advice })
    };
    let mut mitigations = list_rewrites(job);
    mitigations.push((Mitigation::SplitSkewedPartitions, list_skew_join_changes(job)));
    mitigations.retain_mut(|(_, changes)| {
        changes.retain(|(path, _)| !job.is_fixed(path));
        !changes.is_empty()
    });
    let mut results: Vec<_> = mitigations.into_par_iter().filter_map(evaluate_mitigation).collect();

    if !job.list_fixed_settings().in_code.is_empty()
        && let Some(mut editable_job) = apply_changes(job, &SettingChanges::new())
    {
        editable_job.session_keys.clear();
        let mut advice = find_advice(&editable_job);
        let changes = advice.as_mut().map(|advice| extract_session_changes(job, advice)).unwrap_or_default();
        let kind = Mitigation::ChangeSessionSettings;
        results.push(Remedy { kind, name: kind.get_name(), changes, is_key_redacted: false, advice });
    }
    let get_order = |result: &Remedy| (result.advice.is_none(), result.kind.drops_rows());
    let get_cost = |result: &Remedy| result.advice.as_ref().map_or(0.0, |advice| advice.score.cost);
    results.sort_by(|left, right| {
        get_order(left).cmp(&get_order(right)).then(get_cost(left).total_cmp(&get_cost(right)))
    });
    results
}

fn apply_changes<'a>(job: &TuningJob<'a>, changes: &SettingChanges) -> Option<TuningJob<'a>> {
    job.with_overrides(changes.iter().map(|(path, value)| Override::new(path, value))).ok()
}

/// Removes the session keys of `job` from `advice`, and returns the assignments of those that change.
fn extract_session_changes(job: &TuningJob<'_>, advice: &mut Advice) -> Vec<String> {
    let assigns_key = |assignment: &str, key: &str| assignment.split('=').next() == Some(key);
    let is_in_code =
        |assignment: &mut String| job.session_keys.iter().any(|key| assigns_key(assignment, key));
    let mut changes: Vec<_> = advice.conf.extract_if(.., is_in_code).collect();
    changes.retain(|assignment| advice.changed_keys.iter().any(|key| assigns_key(assignment, key)));
    advice.changed_keys.retain(|key| !job.session_keys.contains(*key));
    advice.changes.retain(|change| !job.session_keys.contains(change.key));
    changes
}

/// The most frequent key of a skewed table, and whether a table has null keys.
fn find_skewed_keys(job: &TuningJob<'_>) -> (Option<toml::Value>, bool) {
    let list_hot_keys = || job.get_primary().current_run.steps.iter().flat_map(|step| &step.heavy_keys);
    let mut hot_keys = Vec::new();
    let mut has_null_keys = false;
    for (name, table) in &job.get_primary().scenario.tables {
        let Some(source) = &table.files else {
            // The generator's most frequent key is 0.
            hot_keys.extend((table.hot_share > 0.0 || table.zipf > 0.0).then(|| (0.0, 0.into())));
            has_null_keys |= table.null_share > 0.0;
            continue;
        };
        if list_hot_keys().any(|hot_key| hot_key.table == *name)
            && let Ok(profile) = source.files.get_profile(ProfileMode::Full, &Interrupt::default())
        {
            has_null_keys |= profile.null_key_count > 0;
            hot_keys.extend(profile.hot_keys.first().and_then(|class| match class.sample_keys.first()? {
                Datum::Long(key) => Some((class.row_count, (*key).into())),
                Datum::Text(key) => Some((class.row_count, str::from_utf8(key).ok()?.into())),
            }));
        }
    }
    let max_frequency_key = hot_keys.into_iter().max_by(|left: &(f64, _), right| left.0.total_cmp(&right.0));
    (max_frequency_key.map(|(_, key)| key), has_null_keys)
}

/// The changes to steps and tables, omitting mitigations that a step already has.
fn list_rewrites(job: &TuningJob<'_>) -> Vec<(Mitigation, SettingChanges)> {
    let scenario = &job.get_primary().scenario;
    let steps = || scenario.steps.iter().enumerate();
    let build_changes =
        |option: &str, value: &dyn ToString, is_applicable: &dyn Fn(&Step) -> bool| -> SettingChanges {
            let steps =
                steps().filter(|(_, step)| step.op.list_options().contains(&option) && is_applicable(step));
            steps.map(|(index, _)| (format!("steps.{index}.{option}"), value.to_string())).collect()
        };
    let (hot_key, has_null_keys) = find_skewed_keys(job);
    let has_hot_key = hot_key.is_some();
    let hot_keys = toml::Value::Array(hot_key.into_iter().collect());
    let explicit_counts = steps().filter_map(|(index, step)| {
        Some((
            format!("steps.{index}.partitions"),
            step.partitions?.saturating_mul(PARTITION_FACTOR).to_string(),
        ))
    });
    let splits = scenario
        .tables
        .iter()
        .filter(|(name, table)| table.files.is_none() && !job.get_primary().splits_by_size(name))
        .map(|(name, table)| {
            (format!("tables.{name}.partitions"), table.partitions.saturating_mul(SPLIT_FACTOR).to_string())
        });
    let is_hash_join =
        |step: &Step| step.strategy.is_some_and(|strategy| strategy != JoinStrategy::SortMerge);
    vec![
        (
            Mitigation::SaltKeys,
            build_changes("salts", &SALT_COUNT, &|step| step.salts.is_none_or(|salts| salts == 1)),
        ),
        (
            Mitigation::BroadcastHotKey,
            build_changes("broadcast_keys", &hot_keys, &|step| has_hot_key && step.broadcast_keys.is_none()),
        ),
        (Mitigation::UseSortMergeJoin, build_changes("strategy", &"sort_merge", &is_hash_join)),
        (Mitigation::RaiseExplicitPartitions, explicit_counts.collect()),
        (Mitigation::ReduceInputSplits, splits.collect()),
        (
            Mitigation::CapLists,
            build_changes("cap", &MAX_LIST_LENGTH, &|step| step.cap.is_none_or(|cap| cap > MAX_LIST_LENGTH)),
        ),
        (
            Mitigation::FilterHotKey,
            build_changes("drop_keys", &hot_keys, &|step| has_hot_key && step.drop_keys.is_none()),
        ),
        (
            Mitigation::FilterNullKeys,
            build_changes("drop_null_keys", &true, &|step| {
                has_null_keys && step.drop_null_keys != Some(true)
            }),
        ),
    ]
}

/// The keys that force AQE's skew join. Empty if the job has no join.
fn list_skew_join_changes(job: &TuningJob<'_>) -> SettingChanges {
    let scenario = &job.get_primary().scenario;
    let branches =
        scenario.imported.iter().flat_map(|imported| imported.stages()).flat_map(|stage| &stage.parts);
    let has_logged_join = branches.flat_map(|branch| &branch.operators).any(|operator| {
        matches!(operator, ImportedOperator::SortMergeJoin { .. } | ImportedOperator::ShuffledHashJoin { .. })
    });
    let may_join = has_logged_join || scenario.steps.iter().any(|step| step.op == Op::Join);
    let conf = [
        ("spark.sql.adaptive.enabled", "true"),
        ("spark.sql.adaptive.skewJoin.enabled", "true"),
        ("spark.sql.adaptive.forceOptimizeSkewedJoin", "true"),
        ("spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes", "16m"),
    ];
    conf.into_iter().filter(|_| may_join).map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}
