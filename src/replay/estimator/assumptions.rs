//! The assumptions of a prediction whose settings or data scale differ from the log's.

use std::collections::BTreeSet;

use super::ReplayConfig;
use super::distinct_keys::MIN_SCALED_KEY_COUNT;
use super::replan::JoinStrategy;
use crate::Result;
use crate::scenario::Scenario;
use crate::scenario::imported::{Imported, ImportedStage, UnionBranch, format_stage_list};
use crate::units::Count;

/// Settings by which Spark selects physical operators. An imported plan keeps the logged operators.
const PLANNER_KEYS: [&str; 3] = [
    "spark.sql.join.preferSortMergeJoin",
    "spark.sql.execution.replaceHashWithSortAgg",
    "spark.sql.execution.topKSortFallbackThreshold",
];
const JOIN_STRATEGY_KEYS: [&str; 3] = [
    "spark.sql.autoBroadcastJoinThreshold",
    "spark.sql.adaptive.autoBroadcastJoinThreshold",
    "spark.sql.adaptive.enabled",
];
const CODEC_KEY_PREFIX: &str = "spark.io.compression.";

/// One sentence for each assumption that applies to `scenario`.
pub fn list_assumptions(scenario: &Scenario, imported: &Imported) -> Result<Vec<String>> {
    let config = &ReplayConfig::new(scenario, imported)?;
    let mut notes = Vec::new();
    let (current_conf, logged_conf) = (config.settings.resolved(), config.logged_settings.resolved());
    let changed_keys: BTreeSet<_> =
        current_conf.keys().filter(|key| current_conf.get(*key) != logged_conf.get(*key)).collect();
    let planner_keys =
        PLANNER_KEYS.iter().filter(|key| changed_keys.iter().any(|changed_keys| changed_keys == *key));
    notes.extend(
        planner_keys
            .map(|key| format!("{key} can change the plan. The prediction keeps the logged operators.")),
    );
    let is_set_in_code = |key: &str| {
        imported.session_keys.contains(key) || imported.steps.iter().any(|step| step.spark.contains_key(key))
    };
    notes.extend(changed_keys.iter().filter(|key| is_set_in_code(key)).map(|key| {
        format!(
            "The application sets {key} in code, where --conf has no effect: make this change in the code."
        )
    }));
    if changed_keys.iter().any(|key| key.starts_with(CODEC_KEY_PREFIX)) {
        notes.push("The prediction keeps the logged compression ratio for every codec.".to_owned());
    }
    if config.changes_partitioning() || scenario.scales_data() {
        let has_hot_key = |stage: &&ImportedStage| {
            stage.parts.iter().flat_map(UnionBranch::shuffle_reads).any(|read| !read.hot_share.is_empty())
        };
        let skewed_stages: Vec<_> = imported.stages().filter(has_hot_key).collect();
        let exception = match skewed_stages[..] {
            [] => String::new(),
            _ => format!(
                ", except that the excess input of each skewed task in {} is one hot key",
                format_stage_ids(&skewed_stages)
            ),
        };
        notes.push(format!(
            "An event log has no key frequencies, so keys are assumed to be uniform{exception}."
        ));
    }
    if scenario.scales_data() {
        notes.push(format!(
            "File, row and distinct key counts are assumed to scale together, except for key counts below {}.",
            Count(MIN_SCALED_KEY_COUNT)
        ));
    }
    notes.extend(describe_dimensions(imported).filter(|_| scenario.data_scale != 1.0));
    let branches = || imported.stages().flat_map(|stage| &stage.parts);
    if (scenario.scales_data() || changed_keys.iter().any(|key| JOIN_STRATEGY_KEYS.contains(&key.as_str())))
        && branches().any(UnionBranch::lacks_planned_joins)
    {
        notes.push(
            "The prediction keeps the logged joins. To let their strategy change, import the log again."
                .to_owned(),
        );
    }
    notes.extend(describe_join_changes(scenario, imported, config)?);
    Ok(notes)
}

fn describe_dimensions(imported: &Imported) -> Option<String> {
    let dimensions = Vec::from_iter(imported.tables.iter().filter(|table| table.is_dimension));
    let largest = dimensions.first()?;
    let tables = format!("{} ({} rows)", largest.name, Count(largest.rows));
    let tables = match dimensions.len() {
        1 => format!("the dimension table {tables}"),
        count => format!("{count} dimension tables, the largest {tables},"),
    };
    Some(format!("data_scale leaves {tables} unchanged. table_scale.NAME scales any one table."))
}

fn describe_join_changes(
    scenario: &Scenario,
    imported: &Imported,
    config: &ReplayConfig,
) -> Result<Vec<String>> {
    let (mut shuffled_stages, mut broadcast_stages) = (Vec::new(), Vec::new());
    for step in &imported.steps {
        let config = config.with_step_overrides(scenario, imported, step)?;
        for stage in &step.stages {
            let operators = stage.parts.iter().flat_map(UnionBranch::iter_annotated);
            let changes =
                Vec::from_iter(operators.filter_map(|operator| JoinStrategy::find_change(operator, &config)));
            shuffled_stages.extend(changes.contains(&JoinStrategy::Shuffled).then_some(stage));
            broadcast_stages
                .extend(changes.iter().any(|change| *change != JoinStrategy::Shuffled).then_some(stage));
        }
    }
    let describe_change = |(stages, change): (Vec<_>, &str)| {
        (!stages.is_empty()).then(|| format!("A join in {} {change}", format_stage_ids(&stages)))
    };
    let changes = [
        (
            shuffled_stages,
            "becomes a sort-merge join. This assumes that it has no broadcast hint, no hot key and no dynamic partition pruning.",
        ),
        (
            broadcast_stages,
            "is planned again as a broadcast join. This assumes that it has no hint. Spark's size estimate, which a log lacks, can differ by a factor of 2.",
        ),
    ];
    Ok(changes.into_iter().filter_map(describe_change).collect())
}

fn format_stage_ids(stages: &[&ImportedStage]) -> String {
    format_stage_list(&Vec::from_iter(stages.iter().map(|stage| stage.id)))
}
