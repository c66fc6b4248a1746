//! Plans steps on the RDD API, and lowers each to the SQL query with the same output.

use std::collections::{BTreeMap, BTreeSet};

use super::errors::create_option_error;
use super::frame::{DataFrame, create_key_list, create_sum};
use super::ops;
use crate::conf::StorageLevel;
use crate::diagnostic::Diagnostic;
use crate::plan::query::Query;
use crate::plan::rdd::{Combiner, Rdd, RddInput, RddJob, RddShuffle};
use crate::row::DigestMode;
use crate::scenario::{Op, Step};

/// Above all cached table ids, since both share the block store.
const FIRST_ID: u32 = 1 << 30;
/// Each `partition_by` embeds its lineage, so the chain length bounds the size of every later job.
const MAX_CHAINED_SHUFFLES: usize = 16;

/// The RDDs that a scenario has defined so far, with their storage levels.
#[derive(Default)]
pub struct RddRegistry {
    /// The tables and step outputs that an RDD step can read. Their `level` is unset.
    rdds_by_name: BTreeMap<String, Rdd>,
    step_names: BTreeSet<String>,
    levels: BTreeMap<u32, StorageLevel>,
    id_count: u32,
    /// `spark.default.parallelism`, if it is set.
    parallelism: Option<u32>,
}

impl RddRegistry {
    /// Registers one RDD per table in `frames`.
    pub fn new(frames: &BTreeMap<String, DataFrame>, parallelism: Option<u32>) -> Self {
        let mut registry = Self { parallelism, ..Self::default() };
        for frame in frames.values() {
            if let Query::Table { name, table } = frame.query.clone() {
                let rdd =
                    Rdd { id: registry.allocate_id(), level: None, name: name.clone(), table, shuffle: None };
                registry.rdds_by_name.insert(name, rdd);
            }
        }
        registry
    }

    /// Whether `name` is a step on the RDD API.
    pub fn is_rdd_step(&self, name: &str) -> bool {
        self.step_names.contains(name)
    }

    /// Forgets `name`, which a statement has redefined.
    pub fn remove(&mut self, name: &str) {
        self.rdds_by_name.remove(name);
        self.step_names.remove(name);
    }

    /// Checks that `step` can read `name`: a pipeline cannot mix the RDD and DataFrame APIs.
    pub fn check_source(&self, step: &Step, option: &str, name: &str) -> Result<(), Diagnostic> {
        let reject =
            |message: &str, help| Err(create_option_error(option, format!("`{name}` {message}"), help));
        match self.rdds_by_name.get(name) {
            _ if !step.op.is_rdd() && self.is_rdd_step(name) => {
                reject("is an RDD, which only RDD steps can read", "read its table instead")
            }
            _ if !step.op.is_rdd() => Ok(()),
            None => {
                reject("is not an RDD of a table's rows", "read a table, a `partition_by` or an `rdd_cache`")
            }
            Some(rdd) if rdd.table.files.is_some() => reject(
                "is read from files, which RDD steps do not model",
                "use a SQL step, or a generated table",
            ),
            Some(rdd) if !rdd.table.is_keyed() => {
                reject("declares its own columns, which RDD steps do not model", "use a `sql` step")
            }
            Some(rdd) if rdd.table.null_per_million() > 0 => reject(
                "has null keys, which RDD steps do not model",
                "remove its `null_share`, or use a SQL step",
            ),
            Some(rdd) if rdd.table.buckets.is_some() => {
                reject("is bucketed, which an RDD cannot use", "remove its `buckets`, and use `partition_by`")
            }
            Some(_) => Ok(()),
        }
    }

    /// Requires that the sources and options of `step` are validated.
    pub fn build_job(&mut self, step: &Step, reads_cached_table: bool) -> Result<RddJob, Diagnostic> {
        if reads_cached_table {
            let message =
                "this step reads a table that is cached as a DataFrame, which is not modelled for RDDs";
            return Err(create_option_error(
                "table",
                message,
                "use `rdd_cache`, or give this step a table with another `seed`",
            ));
        }
        let mut inputs: Vec<_> = step.sources().map(|name| self.rdds_by_name[name].clone()).collect();
        let partition_count = step.partitions.unwrap_or_else(|| self.get_default_partition_count(&inputs));
        self.step_names.extend(step.name.clone());
        let Some(combiner) = select_combiner(step) else {
            let mut rdd = inputs.remove(0);
            if step.op == Op::RddCache {
                let level = step.level.unwrap_or(StorageLevel::MemoryOnly);
                if *self.levels.entry(rdd.id).or_insert(level) != level {
                    let message = format!(
                        "`{}` is already persisted, and Spark cannot change its storage level",
                        step.table
                    );
                    return Err(create_option_error("table", message, "give both steps the same `level`"));
                }
            } else if rdd.hash_partition_count() != Some(partition_count) {
                rdd = self.partition_by(rdd, partition_count)?;
            }
            self.rdds_by_name.extend(step.name.clone().map(|name| (name, rdd.clone())));
            self.set_storage_levels(&mut rdd);
            return Ok(RddJob {
                combiner: None,
                partitions: rdd.partition_count(),
                inputs: vec![RddInput::Narrow(rdd)],
            });
        };
        let inputs = inputs.into_iter().map(|mut input| {
            self.set_storage_levels(&mut input);
            if input.hash_partition_count() == Some(partition_count) {
                return RddInput::Narrow(input);
            }
            RddInput::Shuffled(RddShuffle {
                id: self.allocate_id(),
                partitions: partition_count,
                combiner: Some(combiner),
                input,
            })
        });
        Ok(RddJob { combiner: Some(combiner), partitions: partition_count, inputs: inputs.collect() })
    }

    fn partition_by(&mut self, input: Rdd, partition_count: u32) -> Result<Rdd, Diagnostic> {
        let chain = std::iter::successors(input.shuffle.as_ref(), |shuffle| shuffle.input.shuffle.as_ref());
        if chain.count() >= MAX_CHAINED_SHUFFLES {
            let message =
                format!("this pipeline has more than {MAX_CHAINED_SHUFFLES} `partition_by` shuffles");
            return Err(create_option_error("table", message, "read the table itself"));
        }
        let id = self.allocate_id();
        let name = input.name.clone();
        let table = input.table.clone();
        let shuffle = Some(Box::new(RddShuffle { id, partitions: partition_count, combiner: None, input }));
        Ok(Rdd { id, level: None, name, table, shuffle })
    }

    /// Spark's `Partitioner.defaultPartitioner`: reuses the largest input partitioner, unless it has at most
    /// a tenth of the largest input's partitions and fewer than the default.
    fn get_default_partition_count(&self, inputs: &[Rdd]) -> u32 {
        let max_count = inputs.iter().map(Rdd::partition_count).fold(1, u32::max);
        let default_count = self.parallelism.unwrap_or(max_count);
        let existing_count = inputs.iter().filter_map(Rdd::hash_partition_count).max();
        existing_count
            .filter(|&existing_count| max_count / 10 < existing_count || default_count <= existing_count)
            .unwrap_or(default_count)
    }

    /// `persist` mutates the RDD, so it also applies to pipelines that were defined earlier.
    fn set_storage_levels(&self, rdd: &mut Rdd) {
        rdd.level = self.levels.get(&rdd.id).copied();
        rdd.shuffle.iter_mut().for_each(|shuffle| self.set_storage_levels(&mut shuffle.input));
    }

    fn allocate_id(&mut self) -> u32 {
        self.id_count += 1;
        FIRST_ID + self.id_count
    }
}

fn select_combiner(step: &Step) -> Option<Combiner> {
    Some(match step.op {
        Op::ReduceByKey => Combiner::Sum,
        Op::AggregateByKey => Combiner::Totals,
        Op::GroupByKey if step.sum == Some(true) => Combiner::GroupAndSum,
        Op::GroupByKey if step.column.as_deref() == Some("value") => Combiner::GroupValues,
        Op::GroupByKey => Combiner::GroupPayloads,
        Op::RddJoin => Combiner::Join,
        _ => return None,
    })
}

/// Lowers an RDD step to the SQL query with the same output.
pub fn lower_to_sql(
    step: &Step,
    frame: DataFrame,
    right_frame: Option<DataFrame>,
) -> Result<(DataFrame, DigestMode), Diagnostic> {
    ops::check_counts(step)?;
    let columns: &[_] = if step.sum == Some(true) { &["value"] } else { &["value", "payload"] };
    if let Some(column) = step.column.as_deref().filter(|column| !columns.contains(column)) {
        let message = format!("this step cannot group `{column}`");
        return Err(create_option_error("column", message, format!("use {}", super::format_names(columns))));
    }
    let op = match select_combiner(step) {
        None => Op::Scan,
        Some(Combiner::Sum | Combiner::GroupAndSum) => {
            let sum = ("sum".to_owned(), create_sum("value"));
            return Ok((frame.aggregate(create_key_list(), vec![sum]), DigestMode::Whole));
        }
        Some(Combiner::Totals) => Op::Aggregate,
        Some(Combiner::GroupValues | Combiner::GroupPayloads) => Op::CollectList,
        Some(Combiner::Join) if right_frame.is_none() => {
            return Err(ops::create_missing_option_error(step, "with", "\"users\""));
        }
        Some(Combiner::Join) => Op::Join,
    };
    ops::lower_step(&Step { op, ..step.clone() }, frame, right_frame)
}
