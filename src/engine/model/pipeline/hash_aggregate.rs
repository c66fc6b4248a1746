//! `HashAggregateExec`: the map grows with the distinct keys, and is reset after each spill.

use super::reader::PipelineReader;
use super::rows::scale_row_stats;
use super::sort::{PAIR_HEADER_BYTES, SpillSizeEstimator};
use super::{CompressionModel, EstimatedPipeline, KeyGrowth};
use crate::consumers::{BytesToBytesMap, CostKind, ExecutionResult, FastHashMap, RowStats, Task};

/// With two probes, inserting a random key at load factor `a` fails with probability about `1.3 a²`. This
/// is that coefficient averaged over the filling of the table.
const MISS_FACTOR: f64 = 0.43;
/// The key hash adds each column to about this multiple of the hash of the preceding columns.
const HASH_MULTIPLIER: f64 = 64.25;

/// The input and key growth of a `HashAggregateExec` in one task.
pub struct HashAggregateEstimate {
    pub input: EstimatedPipeline,
    pub key_growth: KeyGrowth,
    /// Whether an input that is merged from spills is sorted by the keys, so that they grow linearly.
    pub follows_input_order: bool,
    /// The size of a key row plus its buffer row.
    pub record_bytes: f64,
    /// `None` if Spark generates no first-level map for this aggregate.
    pub fast_map_keys: Option<FastMapKeys>,
    pub compression_model: CompressionModel,
}

/// The key properties that determine how many keys the first-level map admits.
#[derive(Clone, Debug, PartialEq)]
pub struct FastMapKeys {
    pub is_fixed_width: bool,
    /// The value range of each key column, if all are integers. Empty for any other key.
    pub key_spans: Vec<f64>,
    /// Keys with a null column, which the map never admits.
    pub null_key_count: f64,
}

impl FastMapKeys {
    fn count_admissible_keys(&self, key_count: f64, bucket_count: u64) -> u64 {
        let bucket_count = bucket_count as f64;
        // The buckets that the keys can hash to, and the fraction of the keys that can collide.
        let (reachable_count, colliding_fraction) = match self.key_spans[..] {
            [] => (bucket_count, 1.0),
            // A single integer hashes to itself.
            [span] => (bucket_count, (1.0 - bucket_count / span).max(0.0)),
            _ => {
                let hash_span = self
                    .key_spans
                    .iter()
                    .fold(1.0, |hash_span, span| (hash_span - 1.0) * HASH_MULTIPLIER + span);
                (bucket_count.min(hash_span + 1.0), 1.0)
            }
        };
        let load_factor = (key_count / reachable_count).min(0.5);
        let miss_count = MISS_FACTOR * key_count * (load_factor * colliding_fraction).powi(2);
        (key_count.round() - (miss_count + self.null_key_count).round()).min(reachable_count) as u64
    }
}

pub(super) struct HashAggregateState<'a> {
    aggregate: &'a HashAggregateEstimate,
    input: PipelineReader<'a>,
    fast_map: Option<FastHashMap>,
    map: Option<BytesToBytesMap>,
    spilled_rows: RowStats,
    /// The keys in the first-level map and in the pages read so far.
    reached_key_count: u64,
    position: f64,
}

impl<'a> HashAggregateState<'a> {
    /// Opens the input. The maps are allocated in `start`.
    pub async fn open(aggregate: &'a HashAggregateEstimate, task: &mut Task) -> ExecutionResult<Self> {
        let input = PipelineReader::open(&aggregate.input, task).await?;
        let spilled_rows = RowStats::default();
        Ok(Self {
            aggregate,
            input,
            fast_map: None,
            map: None,
            spilled_rows,
            reached_key_count: 0,
            position: 0.0,
        })
    }

    /// Whether the map spilled, so that the output is merged in key order.
    pub fn is_merged(&self) -> bool {
        self.spilled_rows.count > 0
    }

    /// Consumes the input. The first-level map never spills its keys, so after each spill the main map
    /// grows along the key growth curve from `prefix_fraction`, where the first-level map became full.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let HashAggregateEstimate { input: pipeline, key_growth, record_bytes, fast_map_keys, .. } =
            self.aggregate;
        if let Some(fast_map_keys) = fast_map_keys
            && let Some(mut fast_map) = FastHashMap::allocate_page(task, fast_map_keys.is_fixed_width).await?
        {
            let admissible_count =
                fast_map_keys.count_admissible_keys(key_growth.total_key_count(), fast_map.bucket_count());
            self.reached_key_count = fast_map.capacity.insert_up_to(admissible_count, *record_bytes);
            self.fast_map = Some(fast_map);
        }
        let mut map = BytesToBytesMap::open(task).await?;
        self.input.start(task).await?;

        let sorted_growth = KeyGrowth::from_curve(|fraction| fraction * key_growth.total_key_count());
        let is_sorted = self.aggregate.follows_input_order && self.input.is_merged();
        let key_growth = if is_sorted { &sorted_growth } else { key_growth };
        let spill_sizes = self.create_spill_sizes();
        let fast_key_count = self.reached_key_count as f64;
        let prefix_fraction = key_growth.estimate_input_fraction(fast_key_count);
        let get_input_fraction = |entry_count: u64| {
            key_growth.estimate_input_fraction(fast_key_count + entry_count as f64) - prefix_fraction
        };
        let mut start = prefix_fraction;
        let mut position = 0.0;
        let spilled_rows = &mut self.spilled_rows;
        let mut write_spill = |row_stats: RowStats| {
            *spilled_rows += row_stats;
            spill_sizes.estimate_partial_file(row_stats, get_input_fraction(row_stats.count))
        };
        let mut target_count = (key_growth.total_key_count().round() - fast_key_count).max(0.0) as u64;
        while position < 1.0 {
            let entry_count = map.capacity.buffered_rows().count;
            if entry_count < target_count {
                map.ensure_capacity(task, record_bytes.ceil() as u64, &mut write_spill).await?;
                if map.capacity.buffered_rows().count < entry_count {
                    start += get_input_fraction(entry_count);
                    target_count = (key_growth.estimate_key_count(prefix_fraction + 1.0 - start)
                        - fast_key_count)
                        .round()
                        .max(1.0) as u64;
                }
            }
            let entry_count = map.capacity.buffered_rows().count;
            let entry_count =
                entry_count + map.capacity.insert_up_to(target_count - entry_count, *record_bytes);
            let progress = if entry_count < target_count {
                (start + get_input_fraction(entry_count)).min(1f64.next_down())
            } else {
                1.0
            };
            self.input.advance(task, progress).await?;
            task.advance_clock(
                CostKind::HashLookup,
                scale_row_stats(pipeline.rows.total, progress - position),
            )?;
            position = progress;
        }
        map.finish(task, &mut write_spill).await?;
        self.map = Some(map);
        Ok(())
    }

    /// Emits groups up to `progress`, and frees each page once it is read.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        let spill_sizes = self.create_spill_sizes();
        let emitted_count = (progress * self.aggregate.key_growth.total_key_count().round()) as u64;
        let delta = progress - std::mem::replace(&mut self.position, progress);
        task.advance_clock(CostKind::SpillRead, scale_row_stats(self.spilled_rows, delta))?;
        if emitted_count < self.reached_key_count && progress < 1.0 {
            return Ok(());
        }
        if let Some(fast_map) = self.fast_map.take() {
            fast_map.close(task).await;
        }
        let map = self.map.as_mut().expect("a reader starts before it advances");
        while (emitted_count >= self.reached_key_count || progress >= 1.0)
            && let Some(key_count) = map
                .next_page(task, &mut |unread_rows| spill_sizes.estimate_partial_file(unread_rows, 1.0))
                .await?
        {
            self.reached_key_count += key_count;
        }
        if progress >= 1.0 { map.close(task).await } else { Ok(()) }
    }

    fn create_spill_sizes(&self) -> SpillSizeEstimator<'a> {
        let HashAggregateEstimate { input, compression_model: spill_sizes, .. } = self.aggregate;
        SpillSizeEstimator {
            compression: &**spill_sizes,
            header_bytes: PAIR_HEADER_BYTES,
            input_row_count: input.rows.total.count,
        }
    }
}
