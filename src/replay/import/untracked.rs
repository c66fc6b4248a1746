//! Imports the memory that operators hold outside the pool, as buffers with an expected size and an upper
//! bound. Memory with no bound makes its stage unvalidated.

use std::collections::BTreeSet;

use super::columns::is_list;
use super::context::StepContext;
use super::operators::BranchBuilder;
use crate::calibration::PYTHON_WORKER_BYTES;
use crate::consumers::{BytesToBytesMap, ShallowSizes};
use crate::eventlog::{Phase, PlanExpression, SqlMetric};
use crate::memory::MemoryLayout;
use crate::metrics::{FunctionKind, MemoryClass, OperatorKind};
use crate::scenario::imported::{BufferKind, BuildRelation, GroupBound, ImportedOperator, UntrackedBuffer};
use crate::units::MIB;

/// The excess of a logged hashed relation over its model that leaves a stage validated.
const RELATION_TOLERANCE_BYTES: f64 = 16.0 * MIB as f64;
/// Heap bytes per serialized byte: a boxed `long` takes 28 for 8, and a second copy exists during a merge.
pub const HEAP_EXPANSION: f64 = 8.0;
/// An `UnsafeRow`, its array header and a collection's entry for it, rounded up.
const ROW_OVERHEAD_BYTES: f64 = 128.0;
/// The factor by which rows can exceed an estimate that an exchange measured, and one that none did.
const ROW_SIZE_ERRORS: (f64, f64) = (1.25, 4.0);
/// The working memory of a sketch. `percentile_approx` has the largest, a buffer of 50,000 boxed values.
const SKETCH_BYTES: f64 = 2.0 * MIB as f64;
/// The values that fill that memory.
const SKETCH_ROW_COUNT: u64 = 50_000;
/// The rows that Spark pickles at a time for a Python function that does not use Arrow.
const PICKLED_BATCH_ROWS: u64 = 100;

/// The memory of one stage that the model omits.
#[derive(Default)]
pub struct UntrackedMemory {
    /// The display names of the consumers that make the stage unvalidated.
    pub unmodelled_names: BTreeSet<String>,
}

/// The upper bound on the heap that a row of `row_bytes` takes as JVM or Python objects.
pub fn estimate_object_bytes(row_bytes: f64) -> f64 {
    ROW_OVERHEAD_BYTES + HEAP_EXPANSION * row_bytes
}

impl BranchBuilder<'_> {
    /// Adds the buffers of the operator at `index`. `rows` is the output of the last operator added: its
    /// input if it is unary, and otherwise its own output.
    pub fn add_buffers(&mut self, index: usize, rows: &[u64]) {
        let context @ StepContext { tree, .. } = self.context;
        let operator = &tree[index];
        let max_row_count = rows.iter().copied().max().unwrap_or(0);
        let buffers = match operator.kind.memory_class() {
            MemoryClass::Unvalidated => {
                self.untracked_memory.unmodelled_names.insert(operator.name.clone());
                return;
            }
            _ if operator.kind == OperatorKind::BroadcastNestedLoopJoin => {
                return self.add_row_broadcast(index);
            }
            _ if operator.kind.evaluates_aggregate_functions() => self.estimate_function_buffers(index, rows),
            MemoryClass::UntrackedHeap => Vec::from_iter(self.estimate_row_buffer(index, max_row_count)),
            class @ (MemoryClass::PythonBatch | MemoryClass::PythonGroup) => {
                vec![self.estimate_python_worker(index, class, max_row_count)]
            }
            MemoryClass::Streaming => context.estimate_reader_buffers(index, &self.tasks, rows),
            MemoryClass::Wrapper | MemoryClass::Modelled => return,
        };
        self.operators.extend(buffers.into_iter().map(ImportedOperator::Buffer));
    }

    fn add_row_broadcast(&mut self, join_index: usize) {
        let context @ StepContext { tree, totals, .. } = self.context;
        let mut inputs = tree.get_inputs(join_index).into_iter().filter_map(|input| {
            std::iter::once(input).chain(tree.iter_descendants(input)).find(|&index| !tree.is_wrapper(index))
        });
        let exchange = inputs.find(|&input| tree[input].kind == OperatorKind::BroadcastExchange);
        let broadcast = exchange.and_then(|index| {
            let build_rows = context.count_rows(index)?;
            let logged_bytes = totals.get_sum(&tree[index], SqlMetric::DataSize);
            Some(ImportedOperator::NestedLoopBroadcast {
                broadcast: tree[index].accumulator(SqlMetric::DataSize).unwrap_or(index as u64) as u32,
                build_rows,
                row_bytes: logged_bytes.map_or_else(
                    || context.estimate_row_bytes(index),
                    |bytes| bytes as f64 / build_rows.max(1) as f64,
                ),
            })
        });
        match broadcast {
            Some(broadcast) => self.operators.push(broadcast),
            None => drop(self.untracked_memory.unmodelled_names.insert(tree[join_index].name.clone())),
        }
    }

    /// The copies of `UnsafeRow`s that the operator at `index` retains.
    fn estimate_row_buffer(&mut self, index: usize, max_row_count: u64) -> Option<UntrackedBuffer> {
        let context @ StepContext { tree, .. } = self.context;
        let last_input = tree.get_inputs(index).last().copied().unwrap_or(index);
        let create_buffer =
            |kind, max_rows| UntrackedBuffer { max_rows, ..context.buffer_rows(kind, last_input) };
        let limit = tree[index].attributes.max_buffered_rows;
        Some(match tree[index].kind {
            OperatorKind::TakeOrderedAndProject => {
                // Guava's `TopKSelector` allocates an array of twice the limit, and trims it when it is full.
                let max_rows = limit.map(|limit| limit.saturating_mul(2));
                let reference_bytes = ShallowSizes::for_executor(&context.settings).reference as f64;
                let array_length = max_rows.filter(|&length| length < i32::MAX as u64).unwrap_or(0);
                let fixed_bytes = array_length as f64 * reference_bytes;
                // The task that merges the partitions' rows reads them from a shuffle within this operator.
                let is_merging = (self.tasks.find_finished()).any(|task| {
                    task.metric(&tree[index], SqlMetric::RecordsRead).is_some_and(|count| count > 0)
                });
                let input_row_count = context.count_rows(last_input).unwrap_or(0);
                let group = is_merging.then_some(GroupBound { max_rows: input_row_count, share: 0.0 });
                UntrackedBuffer { fixed_bytes, group, ..create_buffer(BufferKind::TopN, max_rows) }
            }
            OperatorKind::CollectTail => create_buffer(BufferKind::TopN, limit),
            OperatorKind::CartesianProduct => {
                // It has a task for each pair of input partitions.
                self.has_fixed_layout = true;
                create_buffer(BufferKind::BufferedRows, Some(context.settings.cartesian_buffer_heap_rows))
            }
            OperatorKind::LocalTableScan => create_buffer(BufferKind::SourceRows, Some(max_row_count)),
            OperatorKind::Scan => {
                let max_row_bytes = estimate_object_bytes(context.estimate_row_range(index).1);
                UntrackedBuffer::from_bound(BufferKind::SourceRows, max_row_bytes)
            }
            _ => return None,
        })
    }

    fn estimate_python_worker(
        &mut self,
        index: usize,
        class: MemoryClass,
        max_row_count: u64,
    ) -> UntrackedBuffer {
        let context @ StepContext { tree, .. } = self.context;
        let inputs = tree.get_inputs(index);
        let (row_bytes, max_row_bytes) = (inputs.iter().map(|&input| context.estimate_row_range(input)))
            .fold((0.0f64, 0.0f64), |max, range| (max.0.max(range.0), max.1.max(range.1)));
        let worker = UntrackedBuffer {
            row_bytes,
            fixed_bytes: PYTHON_WORKER_BYTES as f64,
            ..UntrackedBuffer::from_bound(BufferKind::PythonBatch, estimate_object_bytes(max_row_bytes))
        };
        if class == MemoryClass::PythonBatch {
            let is_pickled =
                matches!(tree[index].kind, OperatorKind::BatchEvalPython | OperatorKind::BatchEvalPythonUDTF);
            return UntrackedBuffer { max_rows: is_pickled.then_some(PICKLED_BATCH_ROWS), ..worker };
        }
        self.distribution_consumers.push(index);
        let read_row_count = self.tasks.find_finished().map(|task| task.shuffle_read.records).max();
        let max_rows = read_row_count.filter(|_| inputs.len() > 1).unwrap_or(max_row_count);
        UntrackedBuffer {
            kind: BufferKind::PythonGroup,
            group: Some(GroupBound { max_rows, share: 0.0 }),
            ..worker
        }
    }

    /// The heap buffers of the aggregate or window functions of the operator at `index`, whose input is `rows`.
    fn estimate_function_buffers(&mut self, index: usize, rows: &[u64]) -> Vec<UntrackedBuffer> {
        let context @ StepContext { tree, .. } = self.context;
        let (kind, attributes) = (tree[index].kind, &tree[index].attributes);
        // Spark plans a hash aggregate only if every buffer is a fixed-width field of its map.
        let Some(&input) = tree.get_inputs(index).first().filter(|_| kind != OperatorKind::HashAggregate)
        else {
            return Vec::new();
        };
        let group = GroupBound { max_rows: rows.iter().copied().max().unwrap_or(0), share: 0.0 };
        let mut buffers = Vec::from_iter(attributes.max_buffered_rows.map(|frame_rows| UntrackedBuffer {
            row_bytes: 0.0,
            max_rows: (frame_rows < u64::MAX).then_some(frame_rows),
            group: Some(group),
            ..context.buffer_rows(BufferKind::BufferedRows, input)
        }));
        let is_on_heap =
            |function: &&PlanExpression| get_kind(function).memory_class() != MemoryClass::Modelled;
        let functions = Vec::from_iter(attributes.values.iter().filter(is_on_heap));
        // Spark plans an object hash aggregate only for a function with an object buffer, whatever its name.
        let has_unnamed_function =
            attributes.hides_functions || functions.is_empty() && kind == OperatorKind::ObjectHashAggregate;
        // The model of an object aggregate has one collection of one column.
        let is_modelled =
            matches!(functions[..], [list] if kind.is_aggregate() && is_list(list) && list.inputs.len() == 1);
        if !has_unnamed_function && (functions.is_empty() || is_modelled) {
            return buffers;
        }

        let is_partial = attributes.values.iter().any(|function| function.phase != Phase::Final);
        // A shuffle of partial results measures the buffers. Without one the input rows bound them.
        let output_exchange =
            tree.iter_ancestors(index).next().filter(|&parent| is_partial && tree.is_shuffle(parent));
        let is_merging = kind.is_aggregate() && !is_partial && context.reads_partial_aggregate(index);
        let is_serialized = output_exchange.is_some() || is_merging;
        let (serialized_bytes, max_serialized_bytes) =
            context.estimate_row_range(output_exchange.unwrap_or(input));
        let has_kind = |kind| functions.iter().any(|function| get_kind(function) == kind);
        if has_kind(FunctionKind::Unknown) && !is_serialized {
            self.untracked_memory.unmodelled_names.insert(FunctionKind::UNKNOWN_NAME.to_owned());
            return buffers;
        }

        let group_counts = self.count_output_rows(index, rows);
        let max_group_count = match kind {
            OperatorKind::ObjectHashAggregate => group_counts.iter().copied().max().unwrap_or(0).max(1),
            _ => 1,
        };
        let fallback_count = context.settings.object_fallback_keys.max(1);
        let function_count = functions.len().max(1) as f64;
        if !has_unnamed_function
            && functions.iter().all(|function| get_kind(function) == FunctionKind::Sketch)
        {
            let is_keyed = kind == OperatorKind::ObjectHashAggregate && !attributes.keys.is_empty();
            let sketch_count = if is_keyed { fallback_count } else { 1 };
            let sketch_bytes =
                if is_serialized { 4.0 * max_serialized_bytes } else { function_count * SKETCH_BYTES };
            let max_row_bytes = function_count * SKETCH_BYTES / SKETCH_ROW_COUNT as f64;
            buffers.push(UntrackedBuffer {
                fixed_bytes: max_group_count.min(sketch_count) as f64 * sketch_bytes,
                max_rows: Some(sketch_count * SKETCH_ROW_COUNT),
                ..UntrackedBuffer::from_bound(BufferKind::Aggregation, max_row_bytes)
            });
            return buffers;
        }

        let sum_rows = |rows: &[u64]| rows.iter().map(|&count| count as f64).sum::<f64>().max(1.0);
        let copies_per_row = match output_exchange {
            Some(_) => sum_rows(&group_counts) / sum_rows(rows),
            None if is_merging => 1.0,
            None => function_count,
        };
        let holds_all_groups = kind == OperatorKind::ObjectHashAggregate && max_group_count < fallback_count;
        // A list is already in the model of the aggregate.
        let is_expected = is_serialized && !functions.iter().any(|function| is_list(function));
        let share = f64::from(holds_all_groups);
        buffers.push(UntrackedBuffer {
            row_bytes: if is_expected && (holds_all_groups || is_merging) {
                copies_per_row * serialized_bytes
            } else {
                0.0
            },
            // A partial aggregate's groups are divided with its input.
            group: (!is_partial && kind != OperatorKind::CollectMetrics)
                .then_some(GroupBound { share, ..group }),
            ..UntrackedBuffer::from_bound(
                BufferKind::Aggregation,
                copies_per_row * estimate_object_bytes(max_serialized_bytes),
            )
        });
        buffers
    }
}

impl StepContext<'_> {
    /// Whether Spark's hashed relation, of `logged_bytes`, was far larger than `row_count` rows of `relation` explain.
    pub(super) fn exceeds_modelled_relation(
        &self,
        relation: BuildRelation,
        row_count: u64,
        logged_bytes: u64,
    ) -> bool {
        // A relation takes at least one page, and both its pages and its index grow by doubling.
        let page_bytes = MemoryLayout::for_broadcast(&self.settings).page_bytes as f64;
        let record_bytes = relation.row_bytes + relation.key_bytes + BytesToBytesMap::RECORD_OVERHEAD as f64;
        let data_bytes = page_bytes.max(2.0 * row_count as f64 * record_bytes);
        logged_bytes as f64
            > data_bytes + BytesToBytesMap::estimate_array_bytes(row_count) as f64 + RELATION_TOLERANCE_BYTES
    }

    /// The estimated mean size of the output rows of the operator at `index`, and its upper bound.
    pub(super) fn estimate_row_range(&self, index: usize) -> (f64, f64) {
        let (row_bytes, is_measured) = self.columns.estimate_row_bytes(&self.tree, index, self.totals);
        if is_measured {
            return (row_bytes, ROW_SIZE_ERRORS.0 * row_bytes);
        }
        (row_bytes, ROW_SIZE_ERRORS.1 * row_bytes.max(self.find_unmeasured_scan_bytes(index).unwrap_or(0.0)))
    }

    /// The rows that the operator at `index` emitted in all tasks, or else the rows of its inputs.
    pub(super) fn count_rows(&self, index: usize) -> Option<u64> {
        let inputs = self.tree.get_inputs(index).into_iter();
        let get_sum = |metric| self.totals.get_sum(&self.tree[index], metric);
        get_sum(SqlMetric::OutputRows).or_else(|| {
            inputs
                .map(|input| self.count_rows(input))
                .reduce(|sum, count| Some(sum?.saturating_add(count?)))?
        })
    }

    /// A buffer of copies of the output rows of the operator at `index`.
    fn buffer_rows(&self, kind: BufferKind, index: usize) -> UntrackedBuffer {
        let overhead_bytes = ShallowSizes::for_executor(&self.settings).get_row_overhead_bytes() as f64;
        let (row_bytes, max_row_bytes) = self.estimate_row_range(index);
        UntrackedBuffer {
            row_bytes: row_bytes + overhead_bytes,
            ..UntrackedBuffer::from_bound(kind, max_row_bytes + ROW_OVERHEAD_BYTES)
        }
    }

    /// Whether the input of the aggregate at `index` is the shuffled buffers of another.
    fn reads_partial_aggregate(&self, index: usize) -> bool {
        let mut inputs =
            self.tree.iter_descendants(index).filter(|&input| self.tree[input].kind != OperatorKind::Sort);
        inputs.next().is_some_and(|input| self.tree.is_shuffle(input))
            && inputs.next().is_some_and(|input| self.tree[input].kind.is_aggregate())
    }
}

/// A Python function prints like a column.
fn get_kind(function: &PlanExpression) -> FunctionKind {
    function.function.unwrap_or(FunctionKind::Unknown)
}
