//! `ObjectHashAggregateExec`: a hash map on the heap, with a sort-based fallback above a key count. That
//! fallback builds one group at a time, as `SortAggregateExec` does.

use super::arguments::CallArguments;
use super::group::{Group, GroupAggregator};
use crate::consumers::{CostKind, ExecutionResult, SorterKind, Task};
use crate::engine::native::key_table::{KeyTable, hash_row, is_same_row};
use crate::engine::native::key_value::{self, KeyValueProjection, ValueProjection, ValueProjector};
use crate::engine::native::operator::{BatchOperator, OperatorInput, measure_batch};
use crate::engine::native::resources::NativeResources;
use crate::engine::native::sort::RowSorter;
use crate::plan::stage::Aggregate;
use crate::row::{RowBatch, UnsafeRow};

enum AggregatePhase<'a> {
    /// The values of the input records are entire rows. The payload computes their argument rows, if necessary.
    Initial(Option<Box<ValueProjector>>),
    /// All groups fit in the hash map. `live_bytes` is their total size.
    HashBased { groups: std::vec::IntoIter<Group>, live_bytes: u64 },
    /// The input is sorted by key, as are `hashed_groups`, the buffers built before the fallback.
    SortBased { hashed_groups: OperatorInput<'a>, group: Group },
}

/// Aggregates by a non-empty key with any functions.
pub struct ObjectAggregate<'a> {
    resources: &'a NativeResources,
    aggregator: GroupAggregator<'a>,
    /// Key-value records.
    input: OperatorInput<'a>,
    phase: AggregatePhase<'a>,
}

impl<'a> ObjectAggregate<'a> {
    /// Creates an `ObjectHashAggregateExec`.
    pub fn open_hashed(
        task: &mut Task,
        resources: &'a NativeResources,
        plan: &'a Aggregate,
        arguments: CallArguments<'a>,
        input: OperatorInput<'a>,
    ) -> Self {
        let (sources, projector) = arguments.bind_to_rows();
        Self {
            resources,
            aggregator: GroupAggregator::new(task, plan, sources),
            input: KeyValueProjection::open(input, &plan.input_schema, &plan.keys, None),
            phase: AggregatePhase::Initial(projector.map(ValueProjector::new).map(Box::new)),
        }
    }

    /// Creates a `SortAggregateExec`, whose `input` is sorted by the keys. `arguments` must not be additive.
    pub fn open_sorted(
        task: &mut Task,
        resources: &'a NativeResources,
        plan: &'a Aggregate,
        arguments: CallArguments<'a>,
        input: OperatorInput<'a>,
    ) -> Self {
        let (input, sources) = arguments.project_to_records(input);
        let aggregator = GroupAggregator::new(task, plan, sources);
        let group = aggregator.create_group(&[]);
        let phase = AggregatePhase::SortBased { hashed_groups: OperatorInput::default(), group };
        Self { resources, aggregator, input, phase }
    }

    async fn consume_input(
        &mut self,
        task: &mut Task,
        mut projector: Option<Box<ValueProjector>>,
    ) -> ExecutionResult<AggregatePhase<'a>> {
        let mut map = GroupMap::default();
        let mut projected_records = RowBatch::default();
        while self.input.next_batch(task).await? {
            let mut records = self.input.batch();
            if let Some(projector) = &mut projector {
                projected_records.clear();
                projector.project_records(records, &mut projected_records)?;
                records = &projected_records;
            }
            let inserted_count = map.insert_records(&self.aggregator, records);
            let needs_fallback = inserted_count < records.len();
            task.advance_clock(CostKind::Collect, measure_batch(self.input.batch()))?;
            self.aggregator.heap.set_max_input_bytes(if needs_fallback { 0 } else { map.max_row_bytes });
            if let Some(largest_group) = map.groups.get(map.largest_index) {
                self.aggregator.reserve_heap(task, map.live_bytes.into(), largest_group).await?;
            }
            if needs_fallback {
                (0..inserted_count).for_each(|_| self.input.skip_record());
                return self.fall_back_to_sort(task, map.groups, projector).await;
            }
        }
        Ok(AggregatePhase::HashBased { groups: map.groups.into_iter(), live_bytes: map.live_bytes })
    }

    /// The groups' sorter is opened for reading before the rows' sorter fills, which can force it to spill.
    async fn fall_back_to_sort(
        &mut self,
        task: &mut Task,
        groups: Vec<Group>,
        projector: Option<Box<ValueProjector>>,
    ) -> ExecutionResult<AggregatePhase<'a>> {
        let aggregator = &mut self.aggregator;
        let kind =
            SorterKind::KeyValue { is_radix_sortable: SorterKind::is_radix_key(aggregator.key.data_types()) };
        let order = key_value::create_record_order(&aggregator.key);
        let mut hashed_groups = RowSorter::open(task, self.resources, kind, order.clone()).await?;
        let mut record = Vec::new();
        for mut group in groups {
            task.check_sum_overflow(group.has_overflowed())?;
            record.clear();
            key_value::write_record(&mut record, |output| output.extend_from_slice(&group.key), |_| ());
            aggregator.write_buffer_row(&mut group, &mut record);
            let insert_result = hashed_groups.insert(task, &record).await;
            insert_result.map_err(|error| error.with_key(aggregator.format_key(&group)))?;
        }
        hashed_groups.finish(task).await?;
        aggregator.heap.reserve_heap(task, 0, None).await?;

        let mut row_sorter = RowSorter::open(task, self.resources, kind, order).await?;
        row_sorter.insert_all(task, &mut self.input).await?;
        row_sorter.finish(task).await?;
        let input = OperatorInput::new(Box::new(row_sorter));
        self.input = match projector {
            Some(projector) => OperatorInput::new(Box::new(ValueProjection { input, projector: *projector })),
            None => input,
        };
        Ok(AggregatePhase::SortBased {
            hashed_groups: OperatorInput::new(Box::new(hashed_groups)),
            group: aggregator.create_group(&[]),
        })
    }
}

impl BatchOperator for ObjectAggregate<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output_batch: &mut RowBatch) -> ExecutionResult<()> {
        if let AggregatePhase::Initial(projector) = &mut self.phase {
            let projector = projector.take();
            self.phase = self.consume_input(task, projector).await?;
        }
        let Self { aggregator, input, phase, .. } = self;
        match phase {
            AggregatePhase::Initial(_) => unreachable!("the input has been consumed"),
            AggregatePhase::HashBased { groups, live_bytes } => {
                while !output_batch.is_full()
                    && let Some(mut group) = groups.next()
                {
                    aggregator.reserve_output_heap(task, *live_bytes, &group).await?;
                    aggregator.emit_group(&mut group, output_batch);
                    task.check_sum_overflow(group.has_overflowed())?;
                }
            }
            AggregatePhase::SortBased { hashed_groups, group } => {
                while !output_batch.is_full()
                    && build_next_group(task, aggregator, input, hashed_groups, group).await?
                {
                    if aggregator.needs_reservation(group) {
                        let live_bytes = aggregator.measure_group(group);
                        aggregator.reserve_output_heap(task, live_bytes, group).await?;
                    }
                    aggregator.emit_group(group, output_batch);
                }
                task.check_sum_overflow(group.has_overflowed())?;
            }
        }
        if output_batch.is_empty() {
            aggregator.heap.reserve_heap(task, 0, None).await?;
        }
        task.advance_clock(CostKind::Collect, measure_batch(output_batch))
    }
}

/// Spark's `ObjectAggregationMap`. Its groups are in insertion order, and are measured after each batch.
#[derive(Default)]
struct GroupMap {
    table: KeyTable,
    groups: Vec<Group>,
    is_modified: Vec<bool>,
    modified_indexes: Vec<usize>,
    largest_index: usize,
    live_bytes: u64,
    max_row_bytes: u64,
}

impl GroupMap {
    /// Inserts `records` until the map reaches the fallback threshold, and returns the inserted count.
    fn insert_records(&mut self, aggregator: &GroupAggregator<'_>, records: &RowBatch) -> usize {
        let mut inserted_count = 0;
        for record in records.iter() {
            if aggregator.heap.should_fall_back(self.groups.len() as u64) {
                break;
            }
            let (key, row) = key_value::split_record(record);
            let hash = hash_row(key);
            let (slot_index, index) =
                self.table.find_slot(hash, |index| is_same_row(&self.groups[index as usize].key, key));
            let index = index.map_or(self.groups.len(), |index| index as usize);
            if index == self.groups.len() {
                self.table.set_slot(slot_index, hash, index as u64);
                self.groups.push(aggregator.create_group(key));
                self.is_modified.push(false);
            }
            if !std::mem::replace(&mut self.is_modified[index], true) {
                self.modified_indexes.push(index);
            }
            aggregator.add_row(&mut self.groups[index], UnsafeRow(row));
            self.max_row_bytes = self.max_row_bytes.max(row.len() as u64);
            inserted_count += 1;
        }
        for index in self.modified_indexes.drain(..) {
            self.is_modified[index] = false;
            self.live_bytes -= self.groups[index].retained_bytes;
            let retained_bytes = aggregator.measure_group(&mut self.groups[index]);
            self.live_bytes += retained_bytes;
            if retained_bytes > self.groups[self.largest_index].retained_bytes {
                self.largest_index = index;
            }
        }
        inserted_count
    }
}

/// Builds the group of the smallest key from its sorted rows, then its pre-fallback buffer. False at the end.
#[inline]
async fn build_next_group(
    task: &mut Task,
    aggregator: &mut GroupAggregator<'_>,
    rows: &mut OperatorInput<'_>,
    hashed_groups: &mut OperatorInput<'_>,
    group: &mut Group,
) -> ExecutionResult<bool> {
    let has_row = rows.has_record(task).await?;
    let has_hashed_group = hashed_groups.has_record(task).await?;
    let row_key = has_row.then(|| key_value::split_record(rows.current_record()).0);
    let hashed_key = has_hashed_group.then(|| key_value::split_record(hashed_groups.current_record()).0);
    let (key, has_buffer) = match (row_key, hashed_key) {
        (Some(row_key), Some(hashed_key))
            if aggregator.key.compare(UnsafeRow(row_key), UnsafeRow(hashed_key)).is_lt() =>
        {
            (row_key, false)
        }
        (_, Some(hashed_key)) => (hashed_key, true),
        (Some(row_key), None) => (row_key, false),
        (None, None) => return Ok(false),
    };
    group.reset(key);

    while !rows.consume_while(|record| {
        let (key, row) = key_value::split_record(record);
        let is_same_key = is_same_row(key, &group.key);
        if is_same_key {
            aggregator.add_row(group, UnsafeRow(row));
        }
        is_same_key
    }) {
        let live_bytes = aggregator.measure_group(group);
        aggregator.reserve_heap(task, live_bytes.into(), group).await?;
        if !rows.next_batch(task).await? {
            break;
        }
    }
    if has_buffer {
        aggregator
            .merge_buffer_row(group, UnsafeRow(key_value::split_record(hashed_groups.current_record()).1));
        hashed_groups.skip_record();
    }
    Ok(true)
}
