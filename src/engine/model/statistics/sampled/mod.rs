//! Statistics of any plan on any columns, at a cost that does not depend on the row count of a generated table.
//!
//! Each operator's output is a `Relation` with two parts:
//!
//! - a weighted *sample* of real rows, on which the real expressions give selectivities, nulls and widths;
//! - a function that returns the `GroupFrequency` of any values in any columns. It follows from the declaration
//!   of a generated table and from a pass over files, and each operator derives its own from those of its inputs.
//!
//! Together they give the groups by any columns (`groups`), and from those every distinct count, match count
//! and hot key. A `TaskSample` is one task's part of a relation: a fraction of its rows, plus the frequent keys
//! that Spark's hash or order assigns to that task, which are called *pins*.

mod accumulate;
mod aggregate;
mod column;
mod compression;
mod context;
mod density;
mod distribution;
mod exact;
mod exchange;
mod filter;
mod frequency;
mod generate;
mod generated;
mod group_table;
mod groups;
mod join;
mod limit;
mod matches;
mod pairs;
mod partitions;
mod projection;
mod relation;
mod restriction;
mod rows;
mod sampler;
mod scan;
mod strata;
mod summary;
mod synthesis;
mod task;
mod task_groups;
mod union;
mod window;

pub use compression::SampleCompression;
pub use context::Context;
pub use generate::GenerateOptions;
pub use limit::GroupLimitOptions;
pub use partitions::SampledPartitions;
pub use task::TaskSample;
