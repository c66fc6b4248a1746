//! A query builder with the methods of Spark's DataFrame API.

use std::sync::Arc;

use super::errors::{create_option_error, format_names};
use crate::diagnostic::Diagnostic;
use crate::plan::expressions::{NamedExpression, combine_conjuncts, to_column_expressions};
use crate::plan::query::Query;
use crate::row::DataType;
use crate::row::aggregation::{AggregateFunction, Aggregation};
use crate::row::expression::{ComparisonOperator, Expression, SortOrder, Value};
use crate::row::window::{Window, WindowFunction};
use crate::scenario::{JoinStrategy, JoinType, Literal, Table};

/// The name of the column on which steps group, join and partition.
pub const KEY: &str = "key";

/// A logical plan under construction.
#[derive(Clone)]
pub struct DataFrame {
    pub query: Query,
}

impl DataFrame {
    /// A scan of all columns of `table`.
    pub fn from_table(name: &str, table: &Arc<Table>) -> Self {
        Self { query: Query::Table { name: name.to_owned(), table: table.clone() } }
    }

    /// Adds the parent node that `operator` builds from the current query.
    pub fn with_operator(self, operator: impl FnOnce(Box<Query>) -> Query) -> Self {
        Self { query: operator(Box::new(self.query)) }
    }

    /// The output column names, in order.
    pub fn column_names(&self) -> Vec<String> {
        self.query.column_names()
    }

    /// Whether the query is a `collect_list` or `collect_set` step.
    pub fn collects_lists(&self) -> bool {
        let query = if let Query::Select { input, .. } = &self.query { input } else { &self.query };
        let Query::Aggregate { functions, .. } = query else { return false };
        functions.iter().any(|(_, call)| call.function.has_object_buffer())
    }

    /// Whether the query is a statement that writes its rows.
    pub fn is_insert(&self) -> bool {
        matches!(&self.query, Query::Sql { plan: Some(plan), .. } if matches!(**plan, Query::Write { .. }))
    }

    /// Whether the query is a table scan with only filters above it.
    pub fn is_scan(&self) -> bool {
        let mut query = &self.query;
        while let Query::Filter { input, .. } = query {
            query = input;
        }
        matches!(query, Query::Table { .. })
    }

    /// Whether its string keys have the generated form `key-N`.
    fn has_generated_keys(&self) -> bool {
        let table = self.query.list_tables()[0].1;
        table.files.is_none() && table.is_keyed()
    }

    /// The type of column `name`, or an error at `option` if there is no such column.
    pub fn get_column_type(&self, option: &str, name: &str) -> Result<DataType, Diagnostic> {
        let found_field = self.query.schema().into_iter().find(|field| field.name == name);
        found_field.map(|field| field.data_type).ok_or_else(|| {
            let help = format!("its columns are {}", format_names(self.column_names()));
            create_option_error(option, format!("the step's input has no column `{name}`"), help)
        })
    }

    /// Prefixes `name` with `other_` until it differs from every column name.
    pub fn create_unique_name(&self, name: &str) -> String {
        make_name_unique(name, &self.column_names())
    }

    /// Checks that the column `name`, which `option` uses, has one of `data_types`, and returns its type.
    pub fn check_column_type(
        &self,
        option: &str,
        name: &str,
        data_types: &[DataType],
    ) -> Result<DataType, Diagnostic> {
        let data_type = self.get_column_type(option, name)?;
        if !data_types.contains(&data_type) {
            let expected_types = Vec::from_iter(data_types.iter().map(DataType::to_string)).join(" or ");
            let message = format!("`{name}` is {data_type}, but this step needs {expected_types}");
            return Err(create_option_error(option, message, "use `op = \"sql\"`"));
        }
        Ok(data_type)
    }

    /// The condition `key IN keys` for `option`, which is false for a null. For string keys, an integer denotes the
    /// key derived from it.
    pub fn build_key_condition(&self, option: &str, keys: &[Literal]) -> Result<NamedExpression, Diagnostic> {
        let key_type = self.check_column_type(option, KEY, &[DataType::Long, DataType::String])?;
        let values = keys.iter().map(|key| match (key, &key_type) {
            (Literal::Long(number), DataType::String) if self.has_generated_keys() => {
                Ok(Value::String(format!("key-{number}")))
            }
            (Literal::Long(number), DataType::String) => Ok(Value::String(number.to_string())),
            (Literal::String(text), DataType::Long) => Err(create_option_error(
                option,
                format!("{text:?} is a string, but this table's key type is long"),
                "write an integer without quotes; a generated table's hot key is 0",
            )),
            _ => Ok(key.clone().into()),
        });
        let is_listed = Expression::In {
            operand: Box::new(create_reference(KEY)),
            values: values.collect::<Result<_, _>>()?,
        };
        Ok(Expression::Coalesce(vec![is_listed, Expression::boolean(false)]))
    }

    /// Spark's `filter`.
    pub fn filter(self, condition: NamedExpression) -> Self {
        Self { query: self.query.filter(Some(condition)) }
    }

    /// Retains the rows in which the long column `name` is at most `limit`.
    pub fn filter_at_most(self, name: &str, limit: i64) -> Self {
        self.filter(create_reference(name).compare(ComparisonOperator::LessOrEqual, Expression::long(limit)))
    }

    /// Spark's `select` of plain columns.
    pub fn select(self, names: Vec<String>) -> Self {
        Self { query: self.query.select(to_column_expressions(names)) }
    }

    /// Spark's `withColumn`, for a new `name`.
    pub fn with_column(self, name: &str, value: NamedExpression) -> Self {
        Self { query: self.query.append_columns(vec![(name.to_owned(), value)]) }
    }

    /// Renames the non-key columns whose names also occur in `other`, before a join.
    pub fn rename_conflicting_columns(self, other: &Self) -> Self {
        let mut used_names = other.column_names();
        let mut columns = to_column_expressions(self.column_names());
        for (name, _) in columns.iter_mut().filter(|(name, _)| name != KEY) {
            *name = make_name_unique(name, &used_names);
            used_names.push(name.clone());
        }
        self.with_operator(|input| Query::Select { columns, input })
    }

    /// Spark's `groupBy(keys).agg(functions)`.
    pub fn aggregate(self, keys: Vec<String>, functions: Vec<(String, Aggregation<String>)>) -> Self {
        self.with_operator(|input| Query::Aggregate { keys, functions, input })
    }

    /// Adds a long `row_number` column per key, and retains the rows numbered up to `limit`.
    pub fn with_row_number(self, order: Vec<SortOrder<String>>, limit: Option<u32>) -> Self {
        let name = self.create_unique_name("row_number");
        let mut columns = to_column_expressions(self.column_names());
        columns.push((name.clone(), create_reference(&name).cast(DataType::Long)));
        let window = Window { keys: create_key_list(), order, functions: vec![WindowFunction::RowNumber] };
        let frame = self.with_operator(|input| {
            Query::Window { names: vec![name.clone()], window, group_limit: None, input }.select(columns)
        });
        match limit {
            Some(limit) => frame.filter_at_most(&name, limit.into()),
            None => frame,
        }
    }

    /// Spark's `join(right.hint(strategy), keys, join_type)`: the keys, then the other columns of each side.
    pub fn join(
        self,
        right: Self,
        keys: Vec<String>,
        join_type: JoinType,
        strategy: Option<JoinStrategy>,
    ) -> Self {
        let all_names = [self.column_names(), right.column_names()].concat();
        let mut right_columns = to_column_expressions(right.column_names());
        let mut conjuncts = Vec::new();
        for key in &keys {
            // An id alone distinguishes the right key, so that the planner sees no alias.
            let right_key = make_name_unique(&format!("{key}#0"), &all_names);
            conjuncts
                .push(create_reference(key).compare(ComparisonOperator::Equal, create_reference(&right_key)));
            right_columns
                .iter_mut()
                .filter(|(name, _)| name == key)
                .for_each(|(name, _)| name.clone_from(&right_key));
        }
        let output_names =
            keys.iter().chain(all_names.iter().filter(|name| !keys.contains(name))).cloned().collect();
        self.with_operator(|left| Query::Join {
            join_type: join_type.into(),
            condition: combine_conjuncts(conjuncts),
            hints: [None, strategy.map(Into::into)],
            is_subquery: false,
            left,
            right: Box::new(right.query.select(right_columns)),
        })
        .select(output_names)
    }
}

/// A reference to the column `name`.
pub fn create_reference(name: &str) -> NamedExpression {
    Expression::Column(name.to_owned())
}

/// `sum(name)`.
pub fn create_sum(name: &str) -> Aggregation<String> {
    Aggregation::new(AggregateFunction::Sum, vec![create_reference(name)])
}

/// The key list that contains only [`KEY`].
pub fn create_key_list() -> Vec<String> {
    vec![KEY.to_owned()]
}

fn make_name_unique(name: &str, used_names: &[String]) -> String {
    let mut name = name.to_owned();
    while used_names.contains(&name) {
        name.insert_str(0, "other_");
    }
    name
}
