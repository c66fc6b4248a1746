//! Pairs from the generator or from a shuffle.

use std::ops::Range;
use std::slice;

use crate::Result;
use crate::consumers::{CostKind, ExecutionResult, RowStats, Task};
use crate::engine::native::resources::NativeResources;
use crate::io::{MapOutput, PairEncoding, PairReader};
use crate::plan::rdd::{Rdd, RddShuffle};
use crate::row::{PairBatch, PairGenerator, PairValueType};

/// Pairs that are generated or fetched from a shuffle instead of read from the cache.
pub enum UncachedPairSource<'a> {
    Table {
        generator: Box<PairGenerator>,
        row_ids: Range<u64>,
    },
    Shuffle {
        encoding: PairEncoding,
        map_outputs: slice::Iter<'a, MapOutput>,
        reader: Option<Box<PairReader>>,
    },
}

impl<'a> UncachedPairSource<'a> {
    /// Opens the task's partition of `rdd`.
    pub fn new(task: &Task, resources: &'a NativeResources, rdd: &Rdd, item_type: PairValueType) -> Self {
        match &rdd.shuffle {
            Some(shuffle) => Self::from_shuffle(task, resources, shuffle),
            None => Self::Table {
                generator: Box::new(PairGenerator::new(&rdd.table, item_type)),
                row_ids: rdd.table.get_row_id_range(task.partition()),
            },
        }
    }

    /// Opens the task's partition of `shuffle`.
    pub fn from_shuffle(task: &Task, resources: &'a NativeResources, shuffle: &RddShuffle) -> Self {
        let encoding = PairEncoding::for_shuffle(shuffle, task.settings());
        Self::Shuffle { encoding, map_outputs: resources.rdd_shuffles[&shuffle.id].iter(), reader: None }
    }

    /// Appends up to `max_pair_count` pairs to the empty `output_batch`, or none at end of input.
    pub fn fill_batch(
        &mut self,
        task: &mut Task,
        output_batch: &mut PairBatch,
        max_pair_count: usize,
    ) -> ExecutionResult<()> {
        match self {
            Self::Table { generator, row_ids } => {
                while !output_batch.is_full()
                    && output_batch.keys.len() < max_pair_count
                    && let Some(id) = row_ids.next()
                {
                    let (key, item) = generator.generate_pair(id);
                    output_batch.push(key, item);
                }
                task.advance_clock(CostKind::Scan, measure_pairs(output_batch))
            }
            Self::Shuffle { encoding, map_outputs, reader } => {
                let partition = task.partition()..task.partition() + 1;
                loop {
                    if let Some(reader) = reader
                        && read_pairs(reader, output_batch, max_pair_count)?
                    {
                        break;
                    }
                    let Some(segment) = map_outputs.find_map(|map_output| map_output.get_segment(&partition))
                    else {
                        break;
                    };
                    task.metrics.shuffle_read_bytes += segment.compressed_size();
                    *reader = Some(Box::new(PairReader::new(*encoding, segment)));
                }
                task.metrics.shuffle_read_records += output_batch.keys.len() as u64;
                task.advance_clock(CostKind::ShuffleRead, measure_pairs(output_batch))
            }
        }
    }
}

/// Fills `output_batch` up to `max_pair_count` pairs. Returns false if `reader` ends first.
pub fn read_pairs(
    reader: &mut PairReader,
    output_batch: &mut PairBatch,
    max_pair_count: usize,
) -> Result<bool> {
    while !output_batch.is_full() && output_batch.keys.len() < max_pair_count {
        let Some(key) = reader.read_key()? else { return Ok(false) };
        output_batch.keys.push(key);
        reader.read_value(slice::from_mut(&mut output_batch.items))?;
    }
    Ok(true)
}

/// Returns the pair count and the size of `batch`, at 16 bytes per pair plus its text.
pub fn measure_pairs(batch: &PairBatch) -> RowStats {
    let pair_count = batch.keys.len() as u64;
    RowStats { count: pair_count, bytes: 16 * pair_count + batch.items.text_bytes() as u64 }
}
