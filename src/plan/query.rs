//! The logical plan of a step, equivalent to calls of Spark's DataFrame API.
//!
//! The planner converts a query to stages, and the Spark engine passes it to Spark as JSON, so a rewrite
//! such as salting is implemented once.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::expressions::{NamedExpression, to_column_expressions};
use super::stage::{GeneratorSource, JoinKind};
use crate::conf::StorageLevel;
use crate::row::aggregation::Aggregation;
use crate::row::expression::SortOrder;
use crate::row::window::{RankKind, Window};
use crate::row::{DataType, DigestMode, Schema, SchemaField};
use crate::scenario::{JoinStrategy, Table};

/// A self-join doubles a query, so its size could otherwise grow exponentially.
pub(super) const MAX_QUERY_NODES: usize = 500;

/// A logical plan node, whose output columns have distinct names. The serde names are read by `scripts/spark-job`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "node", rename_all = "snake_case")]
pub enum Query {
    /// All columns of the table.
    Table {
        name: String,
        table: Arc<Table>,
    },
    /// `input.persist(level)`. Every query that reads the cache holds a node with the same `id`.
    Cached {
        id: u32,
        level: StorageLevel,
        input: Box<Self>,
    },
    /// A statement, which Spark runs as `text` over `views`, and the other engines as `plan`.
    Sql {
        text: String,
        /// The tables and named steps that the statement reads.
        views: Vec<(String, Self)>,
        /// `None` if only Spark can run the statement. The node's columns are then unknown.
        #[serde(skip)]
        plan: Option<Box<Self>>,
    },
    Select {
        columns: Vec<(String, NamedExpression)>,
        input: Box<Self>,
    },
    Filter {
        condition: NamedExpression,
        input: Box<Self>,
    },
    /// One row per item of `source`, with the added columns `position` and `item`.
    Generate {
        source: GeneratorSource<String>,
        is_outer: bool,
        position: Option<String>,
        item: String,
        input: Box<Self>,
    },
    /// One row per projection, each of which has a value for every one of `names`.
    Expand {
        names: Vec<String>,
        projections: Vec<Vec<NamedExpression>>,
        input: Box<Self>,
    },
    /// By hash, or round-robin without `keys`. `partitions` defaults to `spark.sql.shuffle.partitions`.
    Repartition {
        keys: Vec<String>,
        partitions: Option<u32>,
        /// Whether adaptive execution may split the partitions, as for the `rebalance` hint.
        is_rebalance: bool,
        input: Box<Self>,
    },
    Coalesce {
        partitions: u32,
        input: Box<Self>,
    },
    /// `orderBy` if global, else `sortWithinPartitions`.
    Sort {
        order: Vec<SortOrder<String>>,
        global: bool,
        input: Box<Self>,
    },
    /// The first `rows` rows of all partitions if global, else of each.
    Limit {
        rows: u64,
        global: bool,
        input: Box<Self>,
    },
    /// Outputs `keys`, then one column per function. Without `functions` this is `distinct`.
    Aggregate {
        keys: Vec<String>,
        functions: Vec<(String, Aggregation<String>)>,
        input: Box<Self>,
    },
    /// Adds one column per function of `window`, with the given `names`.
    Window {
        names: Vec<String>,
        window: Window<String>,
        /// The highest rank that the parent filter accepts, if the optimizer has inferred one.
        group_limit: Option<(RankKind, u64)>,
        input: Box<Self>,
    },
    /// Outputs the columns of `left`, and then those of `right` unless it is a semi or anti join.
    Join {
        join_type: JoinKind,
        condition: Option<NamedExpression>,
        /// The hints on the left and the right side.
        hints: [Option<JoinHint>; 2],
        /// Whether it implements `in` or `exists`, which Spark converts to joins after it has inferred filters.
        is_subquery: bool,
        left: Box<Self>,
        right: Box<Self>,
    },
    /// Matches columns by position, and takes their names from the first input.
    Union {
        inputs: Vec<Self>,
    },
    /// Writes its input as Parquet, with one directory per value of `partition_columns`.
    Write {
        partition_columns: Vec<String>,
        input: Box<Self>,
    },
}

/// Spark's `JoinStrategyHint`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JoinHint {
    Broadcast,
    SortMerge,
    ShuffledHash,
    CartesianProduct,
}

impl From<JoinStrategy> for JoinHint {
    fn from(strategy: JoinStrategy) -> Self {
        match strategy {
            JoinStrategy::Broadcast => Self::Broadcast,
            JoinStrategy::SortMerge => Self::SortMerge,
            JoinStrategy::ShuffledHash => Self::ShuffledHash,
        }
    }
}

/// One step of the application.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The step's `op`, as written in the scenario.
    pub op: String,
    /// The step's `name`, if any.
    pub name: Option<String>,
    #[serde(default)]
    pub action: Action,
    /// The Python worker memory per running task, or 0.
    #[serde(default)]
    pub python_worker_bytes: u64,
    /// The logical plan, whose output is fully evaluated.
    pub query: Query,
    pub digest: DigestMode,
    /// For a step on the RDD API: the job that runs instead of `query`, with the same output.
    pub rdd: Option<super::rdd::RddJob>,
}

/// The help for a reference to the undefined table `name`.
pub(super) fn format_missing_table_help(name: &str) -> String {
    format!("add `--table {name}=PATH`, or define it under [tables.{name}]")
}

pub(super) fn create_field(name: &str, data_type: DataType) -> SchemaField {
    SchemaField { name: name.to_owned(), data_type }
}

/// The type of the column `name`, which must be in `schema`.
pub(super) fn get_column_type(schema: &[SchemaField], name: &str) -> DataType {
    let field = schema.iter().find(|field| field.name == name);
    field.expect("a query references only columns of its input").data_type.clone()
}

/// A macro, so that `inputs` and `inputs_mut` share one definition.
macro_rules! list_inputs {
    ($query:expr) => {
        match $query {
            Query::Table { .. } => vec![],
            Query::Sql { plan: Some(input), .. }
            | Query::Cached { input, .. }
            | Query::Select { input, .. }
            | Query::Filter { input, .. }
            | Query::Generate { input, .. }
            | Query::Expand { input, .. }
            | Query::Repartition { input, .. }
            | Query::Coalesce { input, .. }
            | Query::Sort { input, .. }
            | Query::Limit { input, .. }
            | Query::Aggregate { input, .. }
            | Query::Window { input, .. }
            | Query::Write { input, .. } => vec![input],
            Query::Sql { views, .. } => views.into_iter().map(|(_, view)| view).collect(),
            Query::Join { left, right, .. } => vec![left, right],
            Query::Union { inputs } => inputs.into_iter().collect(),
        }
    };
}

impl Query {
    /// The direct children: for a join left then right, and for a statement its plan or else its views.
    pub fn inputs(&self) -> Vec<&Self> {
        list_inputs!(self)
    }

    pub(super) fn inputs_mut(&mut self) -> Vec<&mut Self> {
        list_inputs!(self)
    }

    /// Every table reference in the tree, with its name.
    pub fn list_tables(&self) -> Vec<(&String, &Arc<Table>)> {
        match self {
            Self::Table { name, table } => vec![(name, table)],
            _ => self.inputs().into_iter().flat_map(Self::list_tables).collect(),
        }
    }

    /// Whether `predicate` accepts any node of the tree.
    pub fn contains(&self, predicate: fn(&Self) -> bool) -> bool {
        predicate(self) || self.inputs().into_iter().any(|input| input.contains(predicate))
    }

    /// Whether the tree reads files, including checkpoints and bucketed tables, which are Parquet.
    pub fn scans_files(&self) -> bool {
        self.contains(|query| match query {
            Self::Table { table, .. } => table.buckets.is_some() || table.files.is_some(),
            Self::Cached { level, .. } => *level == StorageLevel::Checkpoint,
            _ => false,
        })
    }

    /// Whether any node of the tree is an aggregate.
    pub fn has_aggregate(&self) -> bool {
        self.contains(|query| matches!(query, Self::Aggregate { .. }))
    }

    /// Whether the tree has a statement that only Spark can run.
    pub fn is_spark_only(&self) -> bool {
        self.contains(|query| matches!(query, Self::Sql { plan: None, .. }))
    }

    /// Whether the tree has a statement.
    pub(super) fn has_statement(&self) -> bool {
        self.contains(|query| matches!(query, Self::Sql { .. }))
    }

    /// Replaces each statement that has a plan with that plan.
    pub(super) fn inline_statements(&mut self) {
        if let Self::Sql { plan: Some(plan), .. } = self {
            *self = plan.take();
        }
        self.inputs_mut().into_iter().for_each(Self::inline_statements);
    }

    pub(super) fn count_nodes(&self) -> usize {
        1 + self.inputs().into_iter().map(Self::count_nodes).sum::<usize>()
    }

    /// Moves the query out, and leaves an empty union.
    pub(super) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Union { inputs: Vec::new() })
    }

    /// Adds a parent `Select`.
    pub(super) fn select(self, columns: Vec<(String, NamedExpression)>) -> Self {
        Self::Select { columns, input: Box::new(self) }
    }

    /// Adds a parent `Select` of `names`, unless they are the output already.
    pub(super) fn select_names(self, names: Vec<String>) -> Self {
        if self.column_names() == names { self } else { self.select(to_column_expressions(names)) }
    }

    /// Adds a parent `Select` of all columns and then `columns`, unless there are none.
    pub(super) fn append_columns(self, columns: Vec<(String, NamedExpression)>) -> Self {
        if columns.is_empty() {
            return self;
        }
        let all_columns = [to_column_expressions(self.column_names()), columns].concat();
        self.select(all_columns)
    }

    /// Adds a parent `Filter`, if there is a `condition`.
    pub(super) fn filter(self, condition: Option<NamedExpression>) -> Self {
        match condition {
            Some(condition) => Self::Filter { condition, input: Box::new(self) },
            None => self,
        }
    }

    pub(super) fn column_names(&self) -> Vec<String> {
        match self {
            Self::Table { table, .. } => table.schema().into_iter().map(|field| field.name).collect(),
            Self::Sql { plan: None, .. } => Vec::new(),
            Self::Select { columns, .. } => columns.iter().map(|(name, _)| name.clone()).collect(),
            Self::Expand { names, .. } => names.clone(),
            Self::Aggregate { keys, functions, .. } => {
                keys.iter().chain(functions.iter().map(|(name, _)| name)).cloned().collect()
            }
            Self::Generate { position, item, input, .. } => {
                input.column_names().into_iter().chain(position.clone()).chain([item.clone()]).collect()
            }
            Self::Window { names, input, .. } => [input.column_names(), names.clone()].concat(),
            Self::Join { join_type, left, right, .. } if !join_type.is_semi_or_anti() => {
                [left.column_names(), right.column_names()].concat()
            }
            _ => self.inputs()[0].column_names(),
        }
    }

    /// The output columns. Panics if the query references a missing column.
    pub fn schema(&self) -> Schema {
        self.derive_schema(self.inputs().into_iter().map(Self::schema).collect())
    }

    /// The output columns, given those of each input.
    pub(super) fn derive_schema(&self, input_schemas: Vec<Schema>) -> Schema {
        let mut input_schemas = input_schemas.into_iter();
        let input = input_schemas.next().unwrap_or_default();
        let get_type = |name: &String| get_column_type(&input, name);
        let added_fields: Schema = match self {
            Self::Table { table, .. } => return table.schema(),
            Self::Sql { plan: None, .. } => return Vec::new(),
            Self::Select { columns, .. } => {
                let fields =
                    columns.iter().map(|(name, value)| create_field(name, value.resolve_type(&get_type)));
                return fields.collect();
            }
            Self::Expand { names, projections, .. } => {
                let values = names.iter().zip(&projections[0]);
                return values
                    .map(|(name, value)| create_field(name, value.resolve_type(&get_type)))
                    .collect();
            }
            Self::Aggregate { keys, functions, .. } => {
                let result_fields = functions
                    .iter()
                    .map(|(name, function)| create_field(name, function.resolve_type(&get_type)));
                return keys
                    .iter()
                    .map(|key| create_field(key, get_type(key)))
                    .chain(result_fields)
                    .collect();
            }
            Self::Generate { source, position, item, .. } => {
                let source_type = source.get_expression().resolve_type(&get_type);
                let item_type = source_type.item_type().cloned().unwrap_or(DataType::Long);
                let position_field = position.iter().map(|name| create_field(name, DataType::Int));
                position_field.chain([create_field(item, item_type)]).collect()
            }
            Self::Window { names, window, .. } => (names.iter().zip(&window.functions))
                .map(|(name, function)| create_field(name, function.resolve_type(&get_type)))
                .collect(),
            Self::Join { join_type, .. } if !join_type.is_semi_or_anti() => input_schemas.flatten().collect(),
            _ => Vec::new(),
        };
        [input, added_fields].concat()
    }
}
