//! Instantiates a stage's plan as the operators of one task.

use super::cache::CacheScan;
use super::file_write::FileWrite;
use super::generate::{GenerateOperator, ItemEmitter};
use super::join::JoinBuilder;
use super::operator::{BatchOperator, BoxedOperator, OperatorInput};
use super::parquet_scan::ParquetScan;
use super::resources::NativeResources;
use super::shuffle::SegmentReader;
use super::sort::{RowSorter, SortOperator, TopN};
use super::sort_buffer::RecordOrder;
use super::streaming::{GeneratorScan, LimitOperator};
use super::window::{GroupLimit, WindowOperator};
use super::{aggregate, streaming};
use crate::consumers::{ExecutionResult, HeapBuffer, SorterKind, Task};
use crate::plan::stage::{PhysicalOperator, PlanNode};
use crate::row::{FieldSource, FileRowReader, Projection, RowBatch, RowGenerator, RowKey, RowOrder};
use crate::scheduler::BoxFuture;

/// Creates the operators that compute `partition` of `node`. As in Spark, this allocates the sorters'
/// initial arrays, builds hash relations, starts windows and computes cached blocks.
pub fn open_operator<'t, 'a: 't>(
    task: &'t mut Task,
    resources: &'a NativeResources,
    node: &'a PlanNode,
    partition: u32,
) -> BoxFuture<'t, ExecutionResult<BoxedOperator<'a>>> {
    Box::pin(async move { OperatorBuilder { task, resources, partition }.open_node(node).await })
}

struct OperatorBuilder<'t, 'a> {
    task: &'t mut Task,
    resources: &'a NativeResources,
    partition: u32,
}

impl<'a> OperatorBuilder<'_, 'a> {
    async fn open_input(&mut self, node: &'a PlanNode) -> ExecutionResult<OperatorInput<'a>> {
        open_operator(self.task, self.resources, node, self.partition).await.map(OperatorInput::new)
    }

    async fn open_node(&mut self, node: &'a PlanNode) -> ExecutionResult<BoxedOperator<'a>> {
        let resources = self.resources;
        let partition = self.partition;
        Ok(match &node.operator {
            PhysicalOperator::Scan { name, table, columns } if table.buckets.is_some() => {
                let rows = SegmentReader::new(&resources.bucket_files[name], partition..partition + 1, false);
                let sources = columns
                    .iter()
                    .zip(&node.schema)
                    .map(|(&field, column)| FieldSource::new(0, field, &column.data_type));
                streaming::select_columns(OperatorInput::new(Box::new(rows)), Projection::new(sources))
            }
            PhysicalOperator::Scan { table, columns, .. } => {
                let rows: BoxedOperator = match &table.files {
                    Some(source) => Box::new(FileRowReader::new(
                        &source.files,
                        &source.tasks[partition as usize],
                        columns,
                    )),
                    None => Box::new(GeneratorScan {
                        generator: RowGenerator::new(table, columns),
                        row_ids: table.get_row_id_range(partition),
                    }),
                };
                let buffers = HeapBuffer::list_for_scan(table, columns, partition, self.task.settings());
                ParquetScan::wrap_scan(rows, buffers)
            }
            PhysicalOperator::CacheScan { cache_id, level, columns } => Box::new(
                CacheScan::open(self.task, resources, (*cache_id, partition), *level, node.child(), columns)
                    .await?,
            ),
            PhysicalOperator::ShuffleRead { shuffle_id: shuffle, slices } => {
                let slice = &slices[partition as usize];
                let map_outputs = &resources.shuffles[shuffle].map_outputs
                    [slice.map_range.start as usize..slice.map_range.end as usize];
                Box::new(SegmentReader::new(map_outputs, slice.partition_range.clone(), true))
            }
            PhysicalOperator::Project(expressions) => {
                let input = self.open_input(node.child()).await?;
                streaming::project_rows(
                    input,
                    &node.child().schema,
                    expressions,
                    self.task.settings().ansi_enabled,
                )
            }
            PhysicalOperator::Filter(condition) => {
                let input = self.open_input(node.child()).await?;
                streaming::filter_rows(
                    input,
                    &node.child().schema,
                    condition,
                    self.task.settings().ansi_enabled,
                )
            }
            PhysicalOperator::Expand(projections) => {
                let input = self.open_input(node.child()).await?;
                streaming::expand_rows(
                    input,
                    &node.child().schema,
                    projections,
                    self.task.settings().ansi_enabled,
                )
            }
            PhysicalOperator::Generate { source, columns, is_outer, has_position } => {
                let input = self.open_input(node.child()).await?;
                let (schema, is_ansi) = (&node.child().schema, self.task.settings().ansi_enabled);
                let emitter = ItemEmitter::new(schema, columns, *has_position, &node.schema);
                Box::new(GenerateOperator::new(input, schema, source, emitter, *is_outer, is_ansi))
            }
            PhysicalOperator::Sort(order) => {
                let key = RowKey::from_sort_order(&node.child().schema, order);
                self.open_sort(
                    node.child(),
                    SorterKind::Rows { is_radix_sortable: SorterKind::is_radix_key(key.data_types()) },
                    RowOrder::RowKey(key),
                )
                .await?
            }
            PhysicalOperator::RoundRobinSort => {
                self.open_sort(node.child(), SorterKind::RoundRobin, RowOrder::RowHash).await?
            }
            PhysicalOperator::TopN { row_count: rows, order } => {
                let order = RecordOrder {
                    order: RowOrder::RowKey(RowKey::from_sort_order(&node.child().schema, order)),
                    row_start: 0,
                };
                Box::new(TopN::new(self.open_input(node.child()).await?, order, *rows))
            }
            PhysicalOperator::Limit(rows) => {
                let hides_shuffle_read =
                    matches!(node.child().operator, PhysicalOperator::ShuffleRead { .. });
                Box::new(LimitOperator {
                    input: self.open_input(node.child()).await?,
                    remaining_row_count: *rows,
                    hides_shuffle_read,
                })
            }
            PhysicalOperator::Aggregate(plan) => {
                let input = self.open_input(node.child()).await?;
                aggregate::open_aggregate(self.task, resources, plan, input)
            }
            PhysicalOperator::Window(window) => {
                let input = self.open_input(node.child()).await?;
                Box::new(WindowOperator::open(self.task, resources, window, &node.schema, input).await?)
            }
            PhysicalOperator::GroupLimit { keys, order, rank, row_count } => {
                let input = self.open_input(node.child()).await?;
                Box::new(GroupLimit::new(input, &node.schema, keys, order, *rank, *row_count))
            }
            PhysicalOperator::Write { partition_columns } => {
                let input = open_operator(self.task, resources, node.child(), partition).await?;
                Box::new(FileWrite::new(self.task, input, &node.schema, partition_columns))
            }
            PhysicalOperator::Join { join, algorithm } => {
                JoinBuilder { resources, node, join, algorithm: *algorithm, partition }
                    .open(self.task)
                    .await?
            }
            PhysicalOperator::Shuffle { .. }
            | PhysicalOperator::Broadcast { .. }
            | PhysicalOperator::BroadcastRead(_)
            | PhysicalOperator::Coalesce(_)
            | PhysicalOperator::Union { .. } => unreachable!("not an input of a bound stage"),
            PhysicalOperator::Concat(tasks) => Box::new(Concat {
                resources,
                inputs: &node.children,
                partitions: tasks[partition as usize].iter(),
                current_operator: None,
            }),
        })
    }

    async fn open_sort(
        &mut self,
        input: &'a PlanNode,
        kind: SorterKind,
        order: RowOrder,
    ) -> ExecutionResult<BoxedOperator<'a>> {
        let input = Some(self.open_input(input).await?);
        let sorter =
            RowSorter::open(self.task, self.resources, kind, RecordOrder { order, row_start: 0 }).await?;
        Ok(Box::new(SortOperator { input, sorter }))
    }
}

/// Concatenates partitions, opening each only after the previous one ends, as Spark's iterators do.
struct Concat<'a> {
    resources: &'a NativeResources,
    inputs: &'a [PlanNode],
    partitions: std::slice::Iter<'a, (usize, u32)>,
    current_operator: Option<BoxedOperator<'a>>,
}

impl BatchOperator for Concat<'_> {
    async fn fill_batch(&mut self, task: &mut Task, output: &mut RowBatch) -> ExecutionResult<()> {
        loop {
            if let Some(current_operator) = &mut self.current_operator {
                current_operator.fill_batch_boxed(task, output).await?;
                if !output.is_empty() {
                    return Ok(());
                }
            }
            let Some(&(input, partition)) = self.partitions.next() else { return Ok(()) };
            self.current_operator =
                Some(open_operator(task, self.resources, &self.inputs[input], partition).await?);
        }
    }
}
