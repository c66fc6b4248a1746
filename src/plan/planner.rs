//! Returns an application's stages as they become ready, and replans after each, as adaptive execution does.

use std::collections::{BTreeMap, VecDeque};

use super::action::Action;
use super::adaptive::{MaterializedShuffle, plan_reads};
use super::logical::optimize_query;
use super::logical::properties::derive_order;
use super::physical::output_queue::mark_queued_output;
use super::physical::{Distribution, Exchange, ExchangeRegistry, ExchangeState, PhysicalPlanner};
use super::query::{Job, Query};
use super::rdd_ids::RddIdCounter;
use super::stage::{
    ExchangeId, OutputOrder, Partitioning, PhysicalOperator, PhysicalStage, PlanNode, QueuedOutput,
    ShuffleOrigin, StageOutput, StageSink,
};
use crate::conf::{Settings, StorageLevel};
use crate::row::DigestMode;

/// A state machine without I/O. For each job call [`begin_job`](Self::begin), then alternate
/// [`next_stages`](Self::next_stages) and a [`complete_stage`](Self::complete_stage) for each, until none is left.
/// A stage reads an exchange of an earlier job only to recompute a cached block.
pub struct Planner {
    settings: Settings,
    cache_bytes: BTreeMap<u32, u64>,
    /// The bound plan of each cache that an earlier job has filled from a shuffle or a broadcast.
    cached_plans: BTreeMap<u32, PlanNode>,
    rdd_ids: RddIdCounter,
    next_exchange_id: ExchangeId,
    job: Option<RunningJob>,
}

struct RunningJob {
    query: Query,
    digest: DigestMode,
    order: Option<OutputOrder>,
    plan: PlanNode,
    exchanges: ExchangeRegistry,
    /// The indexes of the pending exchanges, in execution order.
    queue: VecDeque<usize>,
    /// The sampled partition count of the range shuffle at the head of `queue`.
    range_partition_count: Option<u32>,
    /// The task count of each running exchange, which are at the head of `queue`.
    task_counts: VecDeque<u32>,
    /// Whether a stage that only materializes the cache must precede the output stage.
    fills_cache_first: bool,
}

impl Planner {
    /// Creates the planner for an application that runs `jobs` in order.
    pub fn new(settings: &Settings, jobs: &[Job]) -> Self {
        Self {
            settings: settings.clone(),
            cache_bytes: BTreeMap::new(),
            cached_plans: BTreeMap::new(),
            rdd_ids: RddIdCounter::new(settings.adaptive.enabled, jobs),
            next_exchange_id: 0,
            job: None,
        }
    }

    /// Optimizes `job`, and builds its initial physical plan.
    pub fn begin_job(&mut self, job: &Job) {
        let query = optimize_query(&job.query, &self.settings);
        let exchanges = ExchangeRegistry::default();
        let plan = self.create_physical_planner(&exchanges, false).plan_query(&query);
        let order = derive_output_order(&job.query);
        let queue = VecDeque::new();
        // Adaptive execution materializes a new cache in a separate stage, but not for a plain scan in 4.3.
        let fills_cache_first = self.settings.adaptive.enabled
            && self.settings.behavior().adapts_plain_cache_scan
            && job.action == Action::Discard
            && matches!(plan.operator, PhysicalOperator::CacheScan { cache_id, level, .. }
                if level != StorageLevel::Checkpoint && !self.cache_bytes.contains_key(&cache_id));
        self.job = Some(RunningJob {
            query,
            digest: job.digest.clone(),
            order,
            plan,
            exchanges,
            queue,
            range_partition_count: None,
            task_counts: VecDeque::new(),
            fills_cache_first,
        });
    }

    /// Records that `cache_id` is fully materialized with `bytes` of uncompressed columns, for size estimates.
    pub fn record_cache_size(&mut self, cache_id: u32, bytes: u64) {
        self.cache_bytes.insert(cache_id, bytes);
    }

    /// The exchanges from which later jobs recompute the missing blocks of a cache.
    pub fn list_cache_dependencies(&self) -> Vec<ExchangeId> {
        self.cached_plans.values().flat_map(list_read_exchanges).collect()
    }

    /// The stages of the current job that run next, or `None` after its output stage. Shuffle map stages run at
    /// once, except for two readers of caches, of which one would wait for the blocks that the other computes.
    pub fn next_stages(&mut self) -> Option<Vec<PhysicalStage>> {
        let mut stages = vec![self.next_stage()?];
        if let StageSink::Shuffle { .. } = stages[0].sink {
            while let Some(stage) = self.bind_queued_shuffle(stages.len())
                && !(stage.root.scans_cache() && stages.iter().any(|other| other.root.scans_cache()))
            {
                self.rdd_ids.count_stage(&stage);
                stages.push(stage);
            }
            self.job.as_mut()?.task_counts =
                stages.iter().map(|stage| stage.root.partition_count()).collect();
        }
        Some(stages)
    }

    /// The map stage at `position` in the queue, unless it needs a range sample or may be skipped.
    fn bind_queued_shuffle(&self, position: usize) -> Option<PhysicalStage> {
        let job = self.job.as_ref()?;
        let Exchange { id, plan, .. } = &job.exchanges.started_exchanges[*job.queue.get(position)?];
        let PhysicalOperator::Shuffle { partitioning, origin } = &plan.operator else { return None };
        if matches!(partitioning, Partitioning::Range { .. }) || matches!(origin, ShuffleOrigin::Gather) {
            return None;
        }
        let sink = StageSink::Shuffle { id: *id, partitioning: partitioning.clone() };
        Some(PhysicalStage { root: self.bind_stage(&plan.children[0], &job.exchanges), sink })
    }

    fn next_stage(&mut self) -> Option<PhysicalStage> {
        let mut job = self.job.take()?;
        let stage = loop {
            job.start_ready_exchanges(&mut self.next_exchange_id);
            let Some(&index) = job.queue.front() else {
                let root = self.bind_stage(&job.plan, &job.exchanges);
                let only_fills_cache = std::mem::take(&mut job.fills_cache_first);
                let sink = StageSink::Output {
                    digest: job.digest.clone(),
                    order: job.order.clone(),
                    only_fills_cache,
                };
                let stage = PhysicalStage { root, sink };
                if only_fills_cache {
                    self.job = Some(job);
                } else {
                    self.rdd_ids.count_stage(&stage);
                    self.record_cached_plan(&stage.root);
                }
                return Some(stage);
            };
            let Exchange { id, plan, .. } = &job.exchanges.started_exchanges[index];
            let root = self.bind_stage(&plan.children[0], &job.exchanges);
            let id = *id;
            let sink = match plan.operator.clone() {
                PhysicalOperator::Broadcast { keys } => StageSink::Broadcast { id, keys },
                PhysicalOperator::Shuffle { origin: ShuffleOrigin::Gather, .. }
                    if root.partition_count() == 1 =>
                {
                    job.finish_exchange(ExchangeState::Skipped(Box::new(root)));
                    continue;
                }
                PhysicalOperator::Shuffle {
                    partitioning: Partitioning::Range { order, partition_count },
                    ..
                } => match job.range_partition_count {
                    Some(partition_count) => StageSink::Shuffle {
                        id,
                        partitioning: Partitioning::Range { order, partition_count },
                    },
                    None if partition_count == 1 => {
                        StageSink::Shuffle { id, partitioning: Partitioning::Single }
                    }
                    None => StageSink::RangeSample {
                        shuffle_id: id,
                        order,
                        partition_count,
                        rdd_id: self.rdd_ids.predict_sample_id(&root),
                    },
                },
                PhysicalOperator::Shuffle { partitioning, .. } => StageSink::Shuffle { id, partitioning },
                _ => unreachable!("only exchanges are queued"),
            };
            break PhysicalStage { root, sink };
        };
        self.rdd_ids.count_stage(&stage);
        self.job = Some(job);
        Some(stage)
    }

    /// A cache is first filled by the output stage of its own job.
    fn record_cached_plan(&mut self, root: &PlanNode) {
        if let PhysicalOperator::CacheScan { cache_id, .. } = root.operator
            && !list_read_exchanges(root).is_empty()
        {
            let mut plan = root.child().clone();
            if self.settings.adaptive.enabled && self.settings.behavior().adapts_cached_partitioning {
                plan.layout.distribution = Distribution::Unknown;
            }
            self.cached_plans.entry(cache_id).or_insert(plan);
        }
    }

    /// Records the `output` of the first of the running stages.
    pub fn complete_stage(&mut self, output: StageOutput) {
        let Some(mut job) = self.job.take() else { return };
        match output {
            StageOutput::RangePartitions { partition_count, is_resampled } => {
                job.range_partition_count = Some(partition_count);
                if is_resampled {
                    self.rdd_ids.count_second_sample();
                }
            }
            StageOutput::Empty if job.queue.is_empty() => {}
            StageOutput::Empty => job.finish_exchange(ExchangeState::Broadcast),
            StageOutput::Shuffle(statistics) => {
                let task_count = job.task_counts.pop_front().expect("a map stage is running");
                job.finish_exchange(ExchangeState::Shuffled(MaterializedShuffle::new(
                    statistics, task_count,
                )));
                if self.settings.adaptive.enabled {
                    self.replan_job(&mut job);
                }
                job.start_ready_exchanges(&mut self.next_exchange_id);
            }
        }
        self.job = Some(job);
    }

    /// Spark adopts a new plan, or a skew split, only if it adds no shuffle.
    fn replan_job(&self, job: &mut RunningJob) {
        let adaptive = &self.settings.adaptive;
        for splits_skew in [false, true].into_iter().filter(|is_split| !is_split || adaptive.skew_join) {
            let plan = self.create_physical_planner(&job.exchanges, splits_skew).plan_query(&job.query);
            let is_forced = splits_skew && adaptive.force_skew_join;
            if is_forced
                || job.exchanges.count_pending_shuffles(&plan)
                    <= job.exchanges.count_pending_shuffles(&job.plan)
            {
                job.plan = plan;
            }
        }
    }

    fn create_physical_planner<'a>(
        &'a self,
        exchanges: &'a ExchangeRegistry,
        splits_skew: bool,
    ) -> PhysicalPlanner<'a> {
        PhysicalPlanner {
            settings: &self.settings,
            exchanges,
            cache_bytes: &self.cache_bytes,
            cached_plans: &self.cached_plans,
            splits_skew,
        }
    }

    fn bind_stage(&self, stage: &PlanNode, exchanges: &ExchangeRegistry) -> PlanNode {
        let mut stage = stage.clone();
        if self.settings.adaptive.enabled {
            let adapts_cached_plan = self.settings.behavior().adapts_cached_partitioning;
            let root = match stage.operator {
                PhysicalOperator::CacheScan { .. } if adapts_cached_plan => &mut stage.children[0],
                _ => &mut stage,
            };
            plan_reads(root, exchanges, &self.settings);
        }
        // Spark skips a join with an empty side, and with it the sort of the other side.
        let is_skipped = self.settings.adaptive.enabled && has_join(&stage) && exchanges.is_empty(&stage);
        exchanges.bind_node(&mut stage);
        mark_queued_output(&mut stage, QueuedOutput::All);
        if is_skipped { stage.select_partitions(&[]) } else { stage }
    }
}

impl RunningJob {
    /// Spark submits every exchange whose inputs are complete, broadcasts first.
    fn start_ready_exchanges(&mut self, next_id: &mut ExchangeId) {
        let first_index = self.exchanges.started_exchanges.len();
        start_exchanges(&self.plan, &mut self.exchanges, next_id);
        let mut new_indexes: Vec<_> = (first_index..self.exchanges.started_exchanges.len()).collect();
        new_indexes.sort_by_key(|index| {
            !matches!(
                self.exchanges.started_exchanges[*index].plan.operator,
                PhysicalOperator::Broadcast { .. }
            )
        });
        self.queue.extend(new_indexes);
    }

    fn finish_exchange(&mut self, state: ExchangeState) {
        let index = self.queue.pop_front().expect("an exchange is running");
        self.exchanges.started_exchanges[index].state = state;
        self.range_partition_count = None;
    }
}

/// Starts the ready exchanges in `plan`. Returns whether all its exchanges are complete.
fn start_exchanges(plan: &PlanNode, exchanges: &mut ExchangeRegistry, next_id: &mut ExchangeId) -> bool {
    if exchanges.find_exchange(plan).is_none() {
        let pending_count =
            plan.children.iter().filter(|input| !start_exchanges(input, exchanges, next_id)).count();
        if pending_count > 0 || !plan.is_exchange() {
            return pending_count == 0;
        }
        exchanges.started_exchanges.push(Exchange {
            id: *next_id,
            plan: plan.clone(),
            state: ExchangeState::Pending,
        });
        *next_id += 1;
    }
    if let Some(link) = plan.link {
        exchanges.nodes_by_link.insert(link, PlanNode { slices: None, ..plan.clone() });
    }
    exchanges.find_exchange(plan).is_some_and(|exchange| !matches!(exchange.state, ExchangeState::Pending))
}

fn list_read_exchanges(node: &PlanNode) -> Vec<ExchangeId> {
    match &node.operator {
        PhysicalOperator::ShuffleRead { shuffle_id, .. } => vec![*shuffle_id],
        PhysicalOperator::BroadcastRead(read) => vec![read.broadcast_id],
        _ => node.children.iter().flat_map(list_read_exchanges).collect(),
    }
}

fn has_join(plan: &PlanNode) -> bool {
    matches!(plan.operator, PhysicalOperator::Join { .. })
        || !plan.is_exchange() && plan.children.iter().any(has_join)
}

fn derive_output_order(query: &Query) -> Option<OutputOrder> {
    let (order, is_global) = derive_order(query);
    if order.is_empty() {
        return None;
    }
    let columns = query.column_names();
    let mut find_index =
        |name: &String| columns.iter().position(|column| column == name).expect("a sort keeps its columns");
    Some(OutputOrder {
        order: order.iter().map(|order| order.map_columns(&mut find_index)).collect(),
        is_global,
    })
}
