//! Converts an [`Application`] to a scenario for the model engine.
//!
//! `tree` finds the operators of each stage, `columns` estimates row sizes, and `operators` derives the
//! per-task parameters. Logged spills are not an input: the engine recomputes them.

mod aggregate;
mod branch;
mod cache;
mod column_size;
mod columns;
mod conf;
mod context;
mod downsample;
mod evidence;
mod failure;
mod io_buffers;
mod join;
mod key_space;
mod lineage;
mod operators;
mod pages;
mod planned_join;
mod rdd;
mod recovery;
mod row_layout;
mod size_estimate;
mod sort;
mod stage;
mod storage_fit;
mod tables;
mod tasks;
mod time_fit;
mod timeline;
mod toml_writer;
mod totals;
mod tree;
mod unions;
mod untracked;
mod window;

use crate::engine::validate_scenario;
use crate::eventlog::{Application, LoggedStep, StageAttempt};
use crate::scenario::imported::{Imported, ImportedStep};
use crate::scenario::{Scenario, limits};
use crate::units::Count;
pub use cache::list_caches;
use columns::ColumnSizes;
use conf::ImportedConf;
use context::StepContext;
use rdd::LoggedShuffles;
use tasks::sum_task_ms;
use totals::MetricTotals;
use tree::PlanTree;

/// With about ten operators each, this many stages stay within the limits of a scenario file.
const MAX_STAGE_COUNT: usize = 2000;

/// Returns the scenario as TOML. The caller prefixes an error message with the log's path.
pub fn scenario_text(application: &Application) -> Result<String, String> {
    import_steps(application, &|_| true)
}

/// As [`scenario_text`], with only the steps whose index `is_selected`.
pub fn import_steps(
    application: &Application,
    is_selected: &dyn Fn(usize) -> bool,
) -> Result<String, String> {
    const HELP: &str = "\nhelp: `spillbench inspect` still shows what happened in it";
    if !application.has_unified_pool() {
        return Err(format!("used the memory model from before Spark 1.6, which is not modelled{HELP}"));
    }
    if let Some(name) = application.accelerators.first() {
        return Err(format!("used {name}, whose operators are not modelled{HELP}"));
    }
    let mut notes = application.notes();
    let recovered_application = recovery::recover_failed_steps(application);
    let application = recovered_application.as_ref().unwrap_or(application);
    let steps = select_longest_steps(application, is_selected, &mut notes);
    let conf =
        ImportedConf::new(application, &steps, &mut notes).map_err(|message| format!("{message}{HELP}"))?;
    let totals = MetricTotals::new(application);
    let columns = ColumnSizes::new(application, &totals);
    let shuffles = LoggedShuffles::new(application);
    let catalog = tables::TableCatalog::new(application, &totals, &columns);
    let is_local_mode = application.typical_executor().is_some_and(|executor| executor.is_driver);

    let import_step = |step: &&LoggedStep| {
        let (spark, settings) = conf.resolve_step(step);
        let context = StepContext {
            tree: PlanTree::new(step.operators()),
            lineage: lineage::PlanLineage::new(step.operators(), &totals, &columns, &catalog),
            joins: planned_join::StepJoins::new(step, &columns),
            step,
            totals: &totals,
            shuffles: &shuffles,
            columns: &columns,
            settings,
        };
        let attempts = step.group_stage_attempts();
        ImportedStep {
            name: step.name.clone(),
            op: if step.sql.is_some() { "sql" } else { "job" }.to_owned(),
            spark,
            job_span: None,
            stages: attempts.filter_map(|attempts| context.import_stage(attempts)).collect(),
        }
    };
    let mut imported = Imported {
        classifies_operators: true,
        java_version: application.java_version,
        usable_heap_share: conf.usable_heap_fraction,
        caches: false,
        is_incomplete: failure::has_unfinished_step(application)
            || !application.gaps.is_empty()
            || steps.len() < application.steps.iter().filter(|step| !step.stages.is_empty()).count(),
        failure: application.fault().map(|fault| fault.cause).filter(|cause| cause.is_memory()),
        failures: Vec::new(),
        is_local_mode,
        session_keys: conf::find_session_keys(&steps),
        tables: catalog.tables.iter().filter(|table| table.rows > 0).take(MAX_STAGE_COUNT).cloned().collect(),
        notes,
        spark: conf.keys.clone(),
        time: None,
        profiles: Vec::new(),
        steps: steps.iter().map(import_step).collect(),
    };
    failure::import_failures(&mut imported, &steps);
    imported.steps.retain(|step| !step.stages.is_empty());
    cache::import_caches(&mut imported, application, &steps);
    if imported.steps.is_empty() {
        return Err(format!("has no stage with a task{HELP}"));
    }
    evidence::apply_evidence(application, &conf.baseline.1, &mut imported);
    imported.notes.extend(list_assumptions(application, is_local_mode));
    downsample::downsample_stages(&mut imported, limits::MAX_FILE_ENTRIES / 2);
    timeline::import_timeline(&mut imported, application);
    let format_scenario =
        |imported: &Imported| toml_writer::format_scenario(&application.name, conf.version, imported);
    // The caller reports an invalid import when it loads the scenario.
    if let Ok(scenario) = Scenario::parse(&format_scenario(&imported))
        && validate_scenario(&scenario).is_empty()
    {
        time_fit::fit_costs(&mut imported, application, scenario.clone());
        storage_fit::fit_stale_blocks(&mut imported, application, scenario);
    }
    Ok(format_scenario(&imported))
}

/// The selected steps that ran a stage, in order. Above `MAX_STAGE_COUNT` stages, those with the most task time.
fn select_longest_steps<'a>(
    application: &'a Application,
    is_selected: &dyn Fn(usize) -> bool,
    notes: &mut Vec<String>,
) -> Vec<&'a LoggedStep> {
    let mut steps: Vec<_> = application
        .steps
        .iter()
        .enumerate()
        .filter(|&(index, step)| is_selected(index) && !step.stages.is_empty())
        .collect();
    let step_count = steps.len();
    let mut stage_count = 0;
    steps.sort_by_cached_key(|(_, step)| std::cmp::Reverse(sum_task_ms(step)));
    steps.retain(|(_, step)| {
        stage_count += step.stages.len();
        stage_count <= MAX_STAGE_COUNT.max(step.stages.len())
    });
    steps.sort_by_key(|(index, _)| *index);
    if steps.len() < step_count {
        let imported_count = Count(steps.len() as u64);
        let step_count = Count(step_count as u64);
        notes.push(format!(
            "Only the {imported_count} of {step_count} steps with the most task time were imported."
        ));
    }
    steps.into_iter().map(|(_, step)| step).collect()
}

fn list_assumptions(application: &Application, is_local_mode: bool) -> impl Iterator<Item = String> {
    let notes = [
        (
            is_local_mode,
            "The application ran in local mode, where spark.executor.memory stands for spark.driver.memory and \
             spark.executor.cores for the N of local[N].",
        ),
        (
            failure::has_unfinished_step(application),
            "The application failed. Unfinished tasks are estimated from the plan and the finished tasks, and \
             later jobs are missing.",
        ),
        (
            application.stages().any(StageAttempt::is_unstarted),
            "The stages that did not start after the application ran out of memory are estimated from the plan.",
        ),
    ];
    notes.into_iter().filter(|(is_applicable, _)| *is_applicable).map(|(_, note)| note.to_owned())
}
