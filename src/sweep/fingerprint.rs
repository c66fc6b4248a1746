//! The hash that identifies the stored runs of a sweep.
//!
//! It covers Spark keys, stored formats and plain values only, so no Rust identifier affects it.

use rayon::prelude::*;
use serde::Serialize;
use twox_hash::XxHash64;

use super::SweepOptions;
use crate::conf::CostKind;
use crate::engine::spark::SparkOptions;
use crate::redact::NamePolicy;
use crate::results::{Axis, Machine};
use crate::scenario::{Grid, Scenario, Table};

/// Resolved scenarios are hashed, not their text, so an edited comment keeps the stored runs.
/// The spill directory and the timeout are left out, so a sweep that they stopped can resume with others.
pub(super) fn compute_fingerprint(
    grid: &Grid<'_>,
    axes: &[Axis],
    machine: &Machine,
    options: &SweepOptions,
) -> String {
    let SparkOptions { spark_submit, master, event_log_dir, submit_arguments, timeout: _ } = &options.spark;
    let spark_submit = spark_submit.as_ref().map(|path| path.to_string_lossy());
    let spark = (spark_submit, master, event_log_dir, submit_arguments);
    let engine = (options.engine.name(), options.run_options.threads, options.run_options.sync_files, spark);
    let points: Vec<_> =
        (0..grid.points()).into_par_iter().map(|point| hash_scenario(&grid.scenario(point))).collect();
    // No axis changes an imported application's stages, so they are hashed once.
    let imported = grid.scenario(0).imported;
    format!("{:016x}", hash_json(&(engine, machine, axes, points, imported.as_deref())))
}

fn hash_scenario(scenario: &Scenario) -> u64 {
    // There is no rest pattern, so a new field does not compile until it is hashed or ignored here.
    let Scenario {
        name,
        settings,
        conf,
        tables,
        steps,
        data_scale,
        table_scales,
        schedule_seed,
        hot_key_position,
        name_policy,
        imported: _,
        notes: _,
    } = scenario;
    let tables = tables.iter().map(|(name, table)| {
        let files = table.files.as_ref().map(|source| (source.files.get_fingerprint(), source.key_scale));
        (name, Table { files: None, ..Table::clone(table) }, files)
    });
    let costs = CostKind::all().map(|cost_kind| settings.costs[cost_kind]);
    let costs = Vec::from_iter(costs.map(|cost| [cost.compute_ns(1, 0), cost.compute_ns(0, 1)]));
    let task_costs = Some(settings.task_costs).filter(|costs| *costs != Default::default());
    let costs =
        [costs, task_costs.iter().flat_map(|costs| costs.to_terms()).map(|term| [term, 0.0]).collect()]
            .concat();
    let settings = (settings.version, settings.resolved(), conf, costs);
    let shows_names = *name_policy == NamePolicy::Show;
    hash_json(&(
        name,
        settings,
        Vec::from_iter(tables),
        steps,
        (data_scale, table_scales),
        (schedule_seed, hot_key_position),
        shows_names,
    ))
}

fn hash_json(value: &impl Serialize) -> u64 {
    XxHash64::oneshot(0, &serde_json::to_vec(value).expect("every map has string keys"))
}
