//! Spark's three aggregate operators.

mod arguments;
mod fast_map;
mod fixed_buffers;
mod global;
mod group;
mod hash;
mod object;

use super::operator::{BoxedOperator, OperatorInput};
use super::resources::NativeResources;
use crate::consumers::Task;
use crate::plan::stage::{Aggregate, AggregateStrategy};
use arguments::CallArguments;
use fixed_buffers::{FixedBuffers, SortedBufferMerge};
use global::GlobalAggregate;
use hash::HashAggregateOperator;
use object::ObjectAggregate;

/// Creates the operator of `plan` over `input`. No memory is acquired until the first batch is requested.
pub fn open_aggregate<'a>(
    task: &mut Task,
    resources: &'a NativeResources,
    plan: &'a Aggregate,
    input: OperatorInput<'a>,
) -> BoxedOperator<'a> {
    let arguments = CallArguments::new(plan, task.settings().ansi_enabled);
    match plan.strategy {
        _ if plan.keys.is_empty() => Box::new(GlobalAggregate::new(task, plan, arguments, input)),
        AggregateStrategy::Hash => {
            let (buffers, records) = FixedBuffers::open(plan, arguments, input);
            Box::new(HashAggregateOperator::new(plan, resources, buffers, records))
        }
        AggregateStrategy::Sorted if arguments.is_additive => {
            let (buffers, records) = FixedBuffers::open(plan, arguments, input);
            Box::new(SortedBufferMerge::new(records, buffers))
        }
        AggregateStrategy::Sorted => {
            Box::new(ObjectAggregate::open_sorted(task, resources, plan, arguments, input))
        }
        AggregateStrategy::ObjectHash => {
            Box::new(ObjectAggregate::open_hashed(task, resources, plan, arguments, input))
        }
    }
}
