//! The RDDs that a stage's tasks computed, and the part of each task's input that reached each of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::OnceLock;

use crate::eventlog::{Application, IoMetrics, LoggedRdd, RddKind, StageAttempt};
use crate::replay::import::tasks::find_finished;

/// Both sides of one shuffle.
#[derive(Default)]
pub struct LoggedShuffle {
    /// The sum over the map tasks.
    pub size: IoMetrics,
    pub map_count: usize,
    /// The kind and the partition count of the RDD that reads it.
    pub reader: Option<(RddKind, u32)>,
    /// The heap size of a key and its combined value, once the import has fitted the map side.
    pub entry_bytes: OnceLock<f64>,
}

/// The shuffles of an application, by the id of the stage that wrote them.
pub struct LoggedShuffles(HashMap<u32, LoggedShuffle>);

impl LoggedShuffles {
    /// Sums the output of every stage, and finds its first reader.
    pub fn new(application: &Application) -> Self {
        let mut shuffles = HashMap::<_, LoggedShuffle>::new();
        for attempts in application.steps.iter().flat_map(|step| step.group_stage_attempts()) {
            let shuffle = shuffles.entry(attempts[0].id).or_default();
            for task in find_finished(attempts).values() {
                shuffle.size.records = shuffle.size.records.saturating_add(task.shuffle_write.records);
                shuffle.size.bytes = shuffle.size.bytes.saturating_add(task.shuffle_write.bytes);
                shuffle.map_count += 1;
            }
            for rdd in &attempts[0].rdds {
                for writer_id in rdd.shuffles.iter().filter_map(|dependency| dependency.stage_id) {
                    shuffles
                        .entry(writer_id)
                        .or_default()
                        .reader
                        .get_or_insert((rdd.kind, rdd.partition_count));
                }
            }
        }
        Self(shuffles)
    }

    /// `None` if `stage_id` is `None` or not in the log.
    pub fn get(&self, stage_id: Option<u32>) -> Option<&LoggedShuffle> {
        self.0.get(&stage_id?)
    }
}

/// An RDD that some tasks of a stage computed.
pub struct ActiveRdd {
    /// For an RDD that was read from the cache, a source without dependencies.
    pub rdd: LoggedRdd,
    /// The indexes of those tasks.
    pub tasks: Range<usize>,
}

impl ActiveRdd {
    /// Whether it reads a file, a cached block or a local collection.
    pub fn is_source(&self) -> bool {
        self.rdd.parents.is_empty() && self.rdd.shuffles.is_empty()
    }

    /// Whether it reads a shuffle that is not a SQL exchange.
    pub fn reads_rdd_shuffle(&self) -> bool {
        !self.rdd.shuffles.is_empty() && !matches!(self.rdd.kind, RddKind::Sql { .. })
    }
}

/// The active RDDs of one stage, by id.
pub struct RddGraph(BTreeMap<u32, ActiveRdd>);

impl RddGraph {
    /// Walks from the final RDD of `stage`, which has `task_count` tasks, to its sources and cached ancestors.
    pub fn new(stage: &StageAttempt, task_count: usize) -> Self {
        let rdds: HashMap<_, _> = stage.rdds.iter().map(|rdd| (rdd.id, rdd)).collect();
        let accesses = stage.cache_accesses.iter();
        let cached_ids: BTreeSet<_> =
            accesses.filter(|access| !access.is_computed).map(|access| access.rdd_id).collect();
        let mut pending = BTreeMap::from_iter(stage.rdds.last().map(|rdd| (rdd.id, 0..task_count)));
        let mut nodes = BTreeMap::new();
        while let Some((id, tasks)) = pending.pop_last() {
            let mut rdd = rdds[&id].clone();
            if cached_ids.contains(&id) {
                rdd =
                    LoggedRdd { kind: RddKind::Streaming, parents: Vec::new(), shuffles: Vec::new(), ..rdd };
            }
            rdd.parents.retain(|&parent_id| parent_id < id);
            let is_divided = rdd.kind == RddKind::Union && rdd.partition_count as usize == tasks.len();
            let mut start = tasks.start;
            for parent_id in &rdd.parents {
                let end = (start + rdds[parent_id].partition_count as usize).min(tasks.end);
                let parent_tasks =
                    if is_divided { std::mem::replace(&mut start, end)..end } else { tasks.clone() };
                let range = pending.entry(*parent_id).or_insert(parent_tasks.clone());
                *range = range.start.min(parent_tasks.start)..range.end.max(parent_tasks.end);
            }
            nodes.insert(id, ActiveRdd { rdd, tasks });
        }
        Self(nodes)
    }

    /// In order of id, so that an RDD follows its ancestors.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &ActiveRdd> + Clone {
        self.0.values()
    }

    /// The part of each task's `reads` of shuffles and `inputs` from sources that the RDD `id` received. A task
    /// logs one total of each, which is divided by the sizes of the shuffles, and evenly among the sources.
    pub fn divide_input(
        &self,
        id: u32,
        shuffles: &LoggedShuffles,
        reads: &[IoMetrics],
        inputs: &[IoMetrics],
    ) -> Vec<IoMetrics> {
        let mut ancestor_ids = BTreeSet::from([id]);
        // Per task: the weights of shuffled records, shuffled bytes and sources, of the ancestors and of all RDDs.
        let mut weights = vec![[[0.0; 3]; 2]; reads.len()];
        for node in self.iter().rev() {
            let is_ancestor = ancestor_ids.contains(&node.rdd.id);
            ancestor_ids.extend(node.rdd.parents.iter().filter(|_| is_ancestor));
            let mut node_weights = [0.0, 0.0, f64::from(node.is_source())];
            for dependency in &node.rdd.shuffles {
                let size = shuffles.get(dependency.stage_id).map(|shuffle| shuffle.size).unwrap_or_default();
                let partition_count = f64::from(node.rdd.partition_count.max(1));
                node_weights[0] += size.records.max(1) as f64 / partition_count;
                node_weights[1] += size.bytes.max(1) as f64 / partition_count;
            }
            for [ancestor_weights, total_weights] in &mut weights[node.tasks.clone()] {
                for (index, weight) in node_weights.into_iter().enumerate() {
                    ancestor_weights[index] += weight * f64::from(is_ancestor);
                    total_weights[index] += weight;
                }
            }
        }
        let divide_task =
            |(([ancestors, totals], read), input): ((&[[f64; 3]; 2], &IoMetrics), &IoMetrics)| {
                let scale = |amount: u64, index: usize| {
                    amount as f64 * ancestors[index] / totals[index].max(f64::MIN_POSITIVE)
                };
                IoMetrics {
                    records: (scale(read.records, 0) + scale(input.records, 2)).round() as u64,
                    bytes: (scale(read.bytes, 1) + scale(input.bytes, 2)).round() as u64,
                }
            };
        weights.iter().zip(reads).zip(inputs).map(divide_task).collect()
    }
}
