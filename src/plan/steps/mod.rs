//! Converts steps to jobs: resolves names, fuses pipelines and substitutes cached data.

mod errors;
mod frame;
mod ops;
mod rdd;
mod reuse;
mod skew;
#[cfg(test)]
mod tests;

pub use skew::SALT;

use std::collections::{BTreeMap, BTreeSet};

use super::determinism::select_digest;
use super::logical::optimize_query;
use super::logical::properties::estimate_physical_depth;
use super::query::{Job, MAX_QUERY_NODES, Query, format_missing_table_help};
use super::sql::lower_statement;
use crate::conf::Settings;
use crate::diagnostic::{Diagnostic, Location};
use crate::row::DigestMode;
use crate::scenario::sql_tokens::trim_statement;
use crate::scenario::{Op, Scenario, Step};
use crate::units::MIB;
use errors::{create_option_error, format_names};
use frame::DataFrame;
use reuse::CacheManager;

/// The limit for a pipeline of steps other than `sql`, each of whose joins adds all columns of a table.
const MAX_COLUMN_COUNT: usize = 62;
/// The native engine opens nested operators recursively, with about 12 KiB of a 2 MiB stack for each.
const MAX_PHYSICAL_DEPTH: usize = 120;

/// Returns one job per step, except that a step that a later step reads is inlined into that step.
pub fn build_jobs(scenario: &Scenario) -> Result<Vec<Job>, Diagnostic> {
    JobBuilder::new(scenario, false).build_jobs(&scenario.steps)
}

/// As [`build_jobs`], but accepts any statement, and leaves it to Spark to report a mistake in it.
pub fn build_spark_jobs(scenario: &Scenario) -> Result<Vec<Job>, Diagnostic> {
    JobBuilder::new(scenario, true).build_jobs(&scenario.steps)
}

struct JobBuilder<'a> {
    settings: &'a Settings,
    accepts_any_statement: bool,
    frames: BTreeMap<String, DataFrame>,
    /// The index of the step that defines each frame that is not a table.
    step_indexes: BTreeMap<String, usize>,
    /// The indexes of the steps that a later step reads.
    read_step_indexes: BTreeSet<usize>,
    rdds: rdd::RddRegistry,
    cache_manager: CacheManager,
}

impl<'a> JobBuilder<'a> {
    fn new(scenario: &'a Scenario, accepts_any_statement: bool) -> Self {
        let tables = scenario.tables.iter();
        let frames = tables.map(|(name, table)| (name.clone(), DataFrame::from_table(name, table))).collect();
        Self {
            settings: &scenario.settings,
            accepts_any_statement,
            rdds: rdd::RddRegistry::new(&frames, scenario.settings.default_parallelism),
            frames,
            step_indexes: BTreeMap::new(),
            read_step_indexes: BTreeSet::new(),
            cache_manager: CacheManager::default(),
        }
    }

    fn build_jobs(mut self, steps: &[Step]) -> Result<Vec<Job>, Diagnostic> {
        let set_index = |mut error: Diagnostic, index| {
            if let Location::StepOption { step, .. } | Location::Query { step, .. } = &mut error.location {
                *step = index;
            }
            error
        };
        let mut step_jobs = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            step_jobs.push(self.build_job(step).map_err(|error| set_index(error, index))?);
            self.step_indexes.extend(step.name.clone().map(|name| (name, index)));
        }
        let mut jobs = Vec::new();
        for (index, (step, job)) in steps.iter().zip(step_jobs).enumerate() {
            if step.op.always_runs() || !self.read_step_indexes.contains(&index) {
                jobs.extend(std::iter::repeat_n(job, step.passes.unwrap_or(1) as usize));
            } else if step.passes.is_some() || step.python_worker_mib.is_some() {
                let option = if step.passes.is_some() { "passes" } else { "python_worker_mib" };
                let message =
                    format!("`{option}` has no effect: this step is inlined into a later step that reads it");
                return Err(set_index(
                    create_option_error(option, message, "move the line to that step"),
                    index,
                ));
            }
        }
        Ok(jobs)
    }

    fn build_job(&mut self, step: &Step) -> Result<Job, Diagnostic> {
        if let Some(option) = step.find_unsupported_option() {
            let op = step.op;
            let help = format!("remove it; `{op}` takes {}", format_names(step.op.list_options()));
            return Err(create_option_error(&option, format!("`{op}` has no option `{option}`"), help));
        }
        let (frame, mut digest) = match &step.query {
            Some(text) => (self.lower_sql_step(step, text)?, DigestMode::Whole),
            None => self.lower_step(step)?,
        };
        self.check_size(step, &frame.query)?;
        if digest == DigestMode::Whole && frame.query.has_statement() && !frame.query.is_spark_only() {
            digest = select_digest(&frame.query);
        }
        if let Some(name) = &step.name
            && self.frames.insert(name.clone(), frame.clone()).is_some()
        {
            // A statement may redefine a name, as `create or replace temp view` does.
            if step.op != Op::Sql {
                let message = format!("a table or an earlier step is already named `{name}`");
                return Err(create_option_error("name", message, "choose another name"));
            }
            self.rdds.remove(name);
        }

        let (query, action) = self.cache_manager.apply_step(step, &frame)?;
        let rdd = step.op.is_rdd().then(|| self.rdds.build_job(step, query != frame.query)).transpose()?;
        let python_worker_bytes = u64::from(step.python_worker_mib.unwrap_or(0)) * MIB;
        Ok(Job {
            op: step.op.to_string(),
            name: step.name.clone(),
            query,
            digest,
            rdd,
            action,
            python_worker_bytes,
        })
    }

    fn check_size(&self, step: &Step, query: &Query) -> Result<(), Diagnostic> {
        let excess = if query.count_nodes() > MAX_QUERY_NODES {
            format!("{MAX_QUERY_NODES} operators")
        } else if !self.accepts_any_statement
            && estimate_physical_depth(&optimize_query(query, self.settings)) > MAX_PHYSICAL_DEPTH
        {
            format!("{MAX_PHYSICAL_DEPTH} nested operators")
        } else {
            return Ok(());
        };
        let option = if step.op == Op::Sql { "query" } else { "table" };
        Err(create_option_error(
            option,
            format!("this pipeline has more than {excess}"),
            "split it into shorter pipelines",
        ))
    }

    fn lower_step(&mut self, step: &Step) -> Result<(DataFrame, DigestMode), Diagnostic> {
        let right_frame =
            step.with.as_ref().map(|name| self.resolve_source(step, "with", name)).transpose()?;
        let input = self.resolve_source(step, "table", &step.table)?;
        let max_column_count = MAX_COLUMN_COUNT.max(input.column_names().len());
        let lower_step = if step.op.is_rdd() { rdd::lower_to_sql } else { ops::lower_step };
        let (frame, digest) = lower_step(step, input, right_frame)?;
        if frame.column_names().len() > max_column_count {
            let message = format!("this step's rows have more than {max_column_count} columns");
            return Err(create_option_error("table", message, "list fewer columns in the tables' `payload`"));
        }
        Ok((frame, digest))
    }

    fn lower_sql_step(&mut self, step: &Step, text: &str) -> Result<DataFrame, Diagnostic> {
        ops::check_counts(step)?;
        let frames =
            self.frames.iter().filter(|(name, frame)| !frame.is_insert() && !self.rdds.is_rdd_step(name));
        let frames: BTreeMap<_, _> = frames.map(|(name, frame)| (name.clone(), &frame.query)).collect();
        let (plan, view_names) = match lower_statement(text, &frames, self.settings) {
            Ok(statement) => (Some(Box::new(statement.plan)), statement.view_names),
            Err(_) if self.accepts_any_statement => {
                (None, frames.keys().filter(|name| step.reads_source(name)).cloned().collect())
            }
            Err(error) => return Err(error),
        };
        let views = view_names.iter().map(|name| (name.clone(), frames[name].clone())).collect();
        self.read_step_indexes.extend(view_names.iter().filter_map(|name| self.step_indexes.get(name)));
        Ok(DataFrame { query: Query::Sql { text: trim_statement(text).to_owned(), views, plan } })
    }

    fn resolve_source(&mut self, step: &Step, option: &str, name: &str) -> Result<DataFrame, Diagnostic> {
        let Some(frame) = self.frames.get(name) else {
            let message = format!("no table or earlier step is named `{name}`");
            let choices = (!self.frames.is_empty())
                .then(|| format!("or use one of {}", format_names(self.frames.keys())));
            return Err(
                create_option_error(option, message, format_missing_table_help(name)).with_help(choices)
            );
        };
        self.rdds.check_source(step, option, name)?;
        let reject = |cause: &str, help| Err(create_option_error(option, format!("`{name}` {cause}"), help));
        if frame.is_insert() {
            return reject("is an insert, which has no output", "read a step that only selects");
        }
        if frame.collects_lists() {
            return reject("outputs a list column, which only a `sql` step can read", "use `op = \"sql\"`");
        }
        if frame.query.is_spark_only() && !step.op.always_runs() {
            return reject(
                "is a query that only Spark runs, so its columns are unknown",
                "use `op = \"sql\"`",
            );
        }
        self.read_step_indexes.extend(self.step_indexes.get(name));
        Ok(frame.clone())
    }
}
