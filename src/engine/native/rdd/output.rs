//! A result stage task: combines its inputs by key and checksums the output.

use super::collection::CollectionLayout;
use super::external::ExternalCollection;
use super::source::PairSource;
use crate::consumers::{CollectionKind, CostKind, ExecutionResult, ObjectSizes, Task};
use crate::engine::native::operator::measure_batch;
use crate::engine::native::resources::NativeResources;
use crate::io::PairEncoding;
use crate::metrics::Answer;
use crate::plan::rdd::{Combiner, RddInput, RddJob};
use crate::row::{
    ChecksumBuilder, DataType, DigestMode, FieldValue, PairGroup, PairValue, PairValueType, RowBatch,
    RowGenerator, Schema, UnsafeArrayBuilder, UnsafeRowWriter,
};
use crate::scenario::KeyType;

/// Computes one partition of `job` and returns the checksum of its rows in `schema`.
pub async fn run_output_task(
    task: &mut Task,
    resources: &NativeResources,
    job: &RddJob,
    schema: &Schema,
) -> ExecutionResult<Answer> {
    let table = &job.inputs[0].rdd().table;
    let mut emitter = RddRowEmitter {
        key_type: table.key_type,
        field_count: schema.len(),
        batch: RowBatch::default(),
        checksum_builder: ChecksumBuilder::new(schema, DigestMode::Whole),
    };
    let Some(combiner) = job.combiner else {
        let mut source = PairSource::open(task, resources, &job.inputs[0], PairValueType::Row).await?;
        while source.next_batch(task).await? {
            source.batch.iter().try_for_each(|(key, item)| {
                emitter.emit_row(task, key, |row| write_item_fields(item, row))
            })?;
        }
        return emitter.finish(task);
    };

    let settings = task.settings();
    let pair_type = combiner.get_map_entry_type(table);
    let layout = CollectionLayout {
        pair_type,
        collection_kind: CollectionKind::Map,
        partition_count: None,
        sizes: ObjectSizes::new(settings),
        uses_box_cache: job
            .inputs
            .iter()
            .filter_map(RddInput::shuffle)
            .all(|shuffle| shuffle.shares_boxed_longs(settings)),
        version: settings.version,
    };
    let encoding = PairEncoding::for_map_spill(pair_type, settings);
    // A join opens, and therefore caches, both inputs before it reads either.
    let mut sources = Vec::new();
    for input in &job.inputs {
        sources.push(PairSource::open(task, resources, input, pair_type.item_type).await?);
    }
    let mut map = ExternalCollection::open(task, resources, layout, encoding);
    for (side, source) in sources.into_iter().enumerate() {
        map.insert_all(task, source, side).await?;
    }
    let item_type = if pair_type.item_type.has_text() { DataType::String } else { DataType::Long };
    let mut list = UnsafeArrayBuilder::new(item_type, false);
    map.drain(task, |task, group| emitter.emit_group(task, combiner, group, &mut list)).await?;
    emitter.finish(task)
}

/// Converts the output to the rows of the equivalent SQL step, so that their checksums are comparable.
struct RddRowEmitter {
    key_type: KeyType,
    field_count: usize,
    batch: RowBatch,
    checksum_builder: ChecksumBuilder,
}

impl RddRowEmitter {
    fn emit_group(
        &mut self,
        task: &mut Task,
        combiner: Combiner,
        group: &PairGroup,
        list: &mut UnsafeArrayBuilder,
    ) -> ExecutionResult<()> {
        let key = group.key;
        let [items, right_items] = &group.sides;
        match combiner {
            Combiner::Sum | Combiner::GroupAndSum => {
                self.emit_row(task, key, |row| row.write_long(items.iter().map(|item| item.number).sum()))
            }
            Combiner::Totals => self.emit_row(task, key, |row| {
                row.write_long(items.get(0).number);
                row.write_long(items.get(0).count);
            }),
            Combiner::GroupValues | Combiner::GroupPayloads => {
                list.clear();
                list.extend(items.iter().map(|item| match combiner {
                    Combiner::GroupValues => FieldValue::Long(item.number),
                    _ => FieldValue::Bytes(item.text),
                }));
                self.emit_row(task, key, |row| row.write_bytes_with(|output| list.write(output)))
            }
            Combiner::Join => items.iter().try_for_each(|item| {
                right_items.iter().try_for_each(|right_item| {
                    self.emit_row(task, key, |row| {
                        write_item_fields(item, row);
                        write_item_fields(right_item, row);
                    })
                })
            }),
        }
    }

    #[inline]
    fn emit_row(
        &mut self,
        task: &mut Task,
        key: i64,
        write_values: impl FnOnce(&mut UnsafeRowWriter<'_>),
    ) -> ExecutionResult<()> {
        self.batch.push_with(|output| {
            let mut row = UnsafeRowWriter::new(output, self.field_count);
            match self.key_type {
                KeyType::Long => row.write_long(key),
                KeyType::String => row.write_bytes_with(|output| RowGenerator::write_string_key(key, output)),
            }
            write_values(&mut row);
        });
        if self.batch.is_full() { self.flush(task) } else { Ok(()) }
    }

    fn flush(&mut self, task: &mut Task) -> ExecutionResult<()> {
        let row_stats = measure_batch(&self.batch);
        self.checksum_builder.add_batch(&self.batch);
        self.batch.clear();
        task.metrics.output_records += row_stats.count;
        task.metrics.output_bytes += row_stats.bytes;
        task.advance_clock(CostKind::Project, row_stats)
    }

    fn finish(mut self, task: &mut Task) -> ExecutionResult<Answer> {
        self.flush(task).map(|()| self.checksum_builder.checksum)
    }
}

#[inline]
fn write_item_fields(item: PairValue<'_>, row: &mut UnsafeRowWriter<'_>) {
    row.write_long(item.number);
    row.write_bytes(item.text);
}
