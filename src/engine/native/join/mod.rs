//! The joins. Each pairs a row of its *streamed* side with candidate rows of the other side, which it has
//! buffered or built into a table, and passes the pairs to a `JoinOutput`.

mod condition;
mod full_outer;
mod hash;
mod hash_table;
mod nested_loop;
mod output;
mod sort_merge;

use std::borrow::Cow;

pub use hash_table::JoinHashTable;

use super::key_group_buffer::KeyGroupBuffer;
use super::open::open_operator;
use super::operator::{BoxedOperator, OperatorInput};
use super::resources::NativeResources;
use crate::consumers::{BufferOwner, ExecutionResult, InputSorters, RelationSpec, Task};
use crate::plan::stage::{BroadcastRead, Join, JoinAlgorithm, JoinKind, JoinSide, PlanNode};
use crate::row::RowKey;
use full_outer::FullOuterJoin;
use hash::HashJoin;
use nested_loop::NestedLoopJoin;
use output::JoinOutput;
use sort_merge::SortMergeJoin;

/// The rows of one side of a join.
struct JoinInput<'a> {
    rows: OperatorInput<'a>,
    key: RowKey,
    sorters: InputSorters,
}

/// Opens the operator of `node`, which computes `join` by `algorithm`.
pub struct JoinBuilder<'a> {
    pub resources: &'a NativeResources,
    pub node: &'a PlanNode,
    pub join: &'a Join,
    pub algorithm: JoinAlgorithm,
    pub partition: u32,
}

impl<'a> JoinBuilder<'a> {
    /// Opens the inputs. As in Spark, this builds a shuffled relation and buffers a Cartesian product's right side.
    pub async fn open(&self, task: &mut Task) -> ExecutionResult<BoxedOperator<'a>> {
        let streamed_side = self.algorithm.get_streamed_side(self.join.join_type);
        let other_side = streamed_side.opposite();
        let output = JoinOutput::new(task, self.node, self.join, self.algorithm);
        Ok(match self.algorithm {
            JoinAlgorithm::SortMerge if self.join.join_type == JoinKind::FullOuter => {
                let inputs = self.open_inputs(task, JoinSide::Left).await?;
                let buffers =
                    JoinSide::BOTH.map(|side| self.create_buffer(task, BufferOwner::FullOuterJoin, side));
                Box::new(FullOuterJoin::new(inputs, buffers, output))
            }
            JoinAlgorithm::SortMerge => {
                let [streamed, buffered] = self.open_inputs(task, streamed_side).await?;
                let matches = (self.create_buffer(task, BufferOwner::Join, other_side))
                    .with_first_row_only(self.join.needs_first_match_only());
                Box::new(SortMergeJoin::new(streamed, buffered, matches, output))
            }
            JoinAlgorithm::CartesianProduct => {
                let mut buffered = self.open_input(task, other_side).await?;
                let mut rows = self.create_buffer(task, BufferOwner::CartesianProduct, other_side);
                if buffered.rows.has_record(task).await? {
                    rows.load_group(task, &mut buffered.rows).await?;
                }
                Box::new(SortMergeJoin::new(
                    self.open_input(task, streamed_side).await?,
                    buffered,
                    rows,
                    output,
                ))
            }
            JoinAlgorithm::ShuffledHash(_) => {
                let [streamed, build] = self.open_inputs(task, streamed_side).await?;
                let schema = &self.node.children[other_side as usize].schema;
                let spec = RelationSpec::for_shuffled_join(self.join, other_side, schema);
                let table = hash::build_relation(task, build, spec).await?;
                Box::new(HashJoin::new(task, Cow::Owned(table), streamed, output))
            }
            JoinAlgorithm::Broadcast(_) => {
                let streamed = self.open_input(task, streamed_side).await?;
                let table = self.load_broadcast(task, other_side).await?;
                Box::new(HashJoin::new(task, Cow::Borrowed(table), streamed, output))
            }
            JoinAlgorithm::BroadcastNestedLoop(_) => {
                let streamed = self.open_input(task, streamed_side).await?;
                let table = self.load_broadcast(task, other_side).await?;
                Box::new(NestedLoopJoin::new(table, streamed.rows, output))
            }
        })
    }

    async fn open_input(&self, task: &mut Task, side: JoinSide) -> ExecutionResult<JoinInput<'a>> {
        let (child, partition) = match self.algorithm {
            JoinAlgorithm::CartesianProduct => self.node.list_input_partitions(self.partition)[side as usize],
            _ => (&self.node.children[side as usize], self.partition),
        };
        let sorters = InputSorters::begin(task);
        let rows = OperatorInput::new(open_operator(task, self.resources, child, partition).await?);
        Ok(JoinInput { rows, key: self.create_key(side), sorters: sorters.end(task) })
    }

    /// Opens `first_side`, then the other side.
    async fn open_inputs(
        &self,
        task: &mut Task,
        first_side: JoinSide,
    ) -> ExecutionResult<[JoinInput<'a>; 2]> {
        Ok([self.open_input(task, first_side).await?, self.open_input(task, first_side.opposite()).await?])
    }

    async fn load_broadcast(&self, task: &mut Task, side: JoinSide) -> ExecutionResult<&'a JoinHashTable> {
        let BroadcastRead { broadcast_id, sibling_broadcast_id } =
            self.node.children[side as usize].get_broadcast_read();
        let (broadcast, table) = &self.resources.broadcasts[broadcast_id];
        broadcast.load_in_task(task).await?;
        if let Some(sibling_id) = sibling_broadcast_id {
            self.resources.broadcasts[sibling_id].0.load_in_task(task).await?;
        }
        Ok(table)
    }

    fn create_key(&self, side: JoinSide) -> RowKey {
        RowKey::ascending(&self.node.children[side as usize].schema, self.join.get_keys(side))
    }

    fn create_buffer(&self, task: &mut Task, owner: BufferOwner, side: JoinSide) -> KeyGroupBuffer<'a> {
        KeyGroupBuffer::new(task, owner, self.resources, self.create_key(side))
    }
}
