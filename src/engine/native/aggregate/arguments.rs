//! Binds the calls of an aggregate to the columns that they read.

use crate::engine::native::key_value::KeyValueProjection;
use crate::engine::native::operator::OperatorInput;
use crate::engine::native::streaming;
use crate::plan::stage::{Aggregate, AggregateCall, AggregateInput};
use crate::row::aggregation::AggregateFunction;
use crate::row::expression::Expression;
use crate::row::{
    DataType, FieldSource, FieldValue, Projection, RowProjector, Schema, SchemaField, UnsafeRow,
};

/// The fields that share the first word of a null bitmap.
const MAX_ADDITIVE_CALL_COUNT: usize = 64;

/// Where a call finds its input in a row.
#[derive(Clone, Debug)]
pub enum CallSource {
    /// The argument, if `filter_column` is absent or true. `count(*)` has no `argument`.
    Value {
        argument: Option<(usize, DataType)>,
        filter_column: Option<usize>,
    },
    Buffer {
        first_column: usize,
    },
}

/// The input of a call in one row.
pub enum CallInput<'a> {
    Value(FieldValue<'a>),
    Buffer { first_column: usize },
    Filtered,
}

impl CallSource {
    /// Returns the call's input in `row`.
    #[inline(always)]
    pub fn read_input<'a>(&self, row: UnsafeRow<'a>) -> CallInput<'a> {
        match self {
            &Self::Buffer { first_column } => CallInput::Buffer { first_column },
            // The slot of a null is zero.
            &Self::Value { filter_column: Some(column), .. } if row.get_long(column) == 0 => {
                CallInput::Filtered
            }
            Self::Value { argument: Some((column, data_type)), .. } => {
                CallInput::Value(row.get_value(*column, data_type))
            }
            Self::Value { argument: None, .. } => CallInput::Value(FieldValue::Long(1)),
        }
    }

    fn remap_columns(&mut self, columns: &[usize]) {
        match self {
            Self::Buffer { first_column } => *first_column = columns[*first_column],
            Self::Value { argument, filter_column } => {
                for column in argument.iter_mut().map(|(column, _)| column).chain(filter_column) {
                    *column = columns[*column];
                }
            }
        }
    }
}

/// The *argument row* of an aggregate: the arguments, filters and input buffers of its calls.
pub struct CallArguments<'a> {
    plan: &'a Aggregate,
    is_ansi: bool,
    /// The fields of the argument row, as expressions over the input.
    expressions: Vec<Expression<usize>>,
    sources: Vec<CallSource>,
    /// Whether the calls are all `count(*)` or sums of longs, so that buffers merge by adding their words.
    pub is_additive: bool,
}

impl<'a> CallArguments<'a> {
    /// Lays out the argument row of `plan`. `is_ansi` makes an overflow in an argument an error.
    pub fn new(plan: &'a Aggregate, is_ansi: bool) -> Self {
        let is_additive =
            plan.functions.len() <= MAX_ADDITIVE_CALL_COUNT && plan.functions.iter().all(is_additive);
        let mut arguments = Self { plan, is_ansi, expressions: Vec::new(), sources: Vec::new(), is_additive };
        arguments.sources = plan.functions.iter().map(|call| arguments.bind_call(call)).collect();
        arguments
    }

    /// Converts `input` to key-value records, and returns where each call's input is in the value.
    /// If [`Self::is_additive`], the value is the buffer of the single row.
    pub fn project_to_records(self, input: OperatorInput<'a>) -> (OperatorInput<'a>, Vec<CallSource>) {
        let Aggregate { keys, input_schema, .. } = self.plan;
        let (input, schema, keys, columns) = match self.find_input_columns() {
            Some(columns) => (input, input_schema.clone(), keys.clone(), columns),
            None => {
                let mut expressions = self.expressions.clone();
                expressions.extend(keys.iter().copied().map(Expression::Column));
                let schema = Schema::from_iter(expressions.iter().map(|expression| SchemaField {
                    name: String::new(),
                    data_type: self.resolve_type(expression),
                }));
                let rows = streaming::project_rows(input, input_schema, &expressions, self.is_ansi);
                let key_start = self.expressions.len();
                (
                    OperatorInput::new(rows),
                    schema,
                    (key_start..expressions.len()).collect(),
                    (0..key_start).collect(),
                )
            }
        };
        let value_projection = if self.is_additive {
            Projection::new(self.sources.iter().map(|source| match *source {
                CallSource::Value { argument: None, .. } => FieldSource::Constant(1),
                CallSource::Value { argument: Some((column, _)), .. }
                | CallSource::Buffer { first_column: column } => {
                    FieldSource::from_field(0, &schema, columns[column])
                }
            }))
        } else {
            Projection::from_columns(&schema, &columns)
        };
        (KeyValueProjection::open(input, &schema, &keys, Some(value_projection)), self.sources)
    }

    /// Returns where each call's input is in an input row, or else in the output of the returned projector.
    pub fn bind_to_rows(mut self) -> (Vec<CallSource>, Option<RowProjector>) {
        let Some(columns) = self.find_input_columns() else {
            let projector = RowProjector::new(&self.expressions, &self.plan.input_schema, self.is_ansi);
            return (self.sources, Some(projector));
        };
        self.sources.iter_mut().for_each(|source| source.remap_columns(&columns));
        (self.sources, None)
    }

    /// The input column of each field of the argument row, or `None` if any is computed.
    fn find_input_columns(&self) -> Option<Vec<usize>> {
        self.expressions.iter().map(|expression| expression.as_column().copied()).collect()
    }

    fn resolve_type(&self, expression: &Expression<usize>) -> DataType {
        expression.resolve_type(&|&column| self.plan.input_schema[column].data_type.clone())
    }

    fn bind_call(&mut self, call: &AggregateCall) -> CallSource {
        let (arguments, filter) = match &call.input {
            AggregateInput::Rows { arguments, filter } => (arguments, filter),
            &AggregateInput::Buffers { first_column } => {
                let source = CallSource::Buffer { first_column: self.expressions.len() };
                let field_count = call.list_buffer_types().len();
                self.expressions.extend((first_column..first_column + field_count).map(Expression::Column));
                return source;
            }
        };
        // `count(a, b)` counts whether all of them are non-null.
        let argument = match &arguments[..] {
            [argument] => Some(argument.clone()),
            _ => (arguments.iter().cloned().map(Expression::is_null).reduce(Expression::or))
                .map(|has_null| guard_expression(has_null.negate(), Expression::long(1), DataType::Long)),
        };
        let argument = argument.map(|argument| {
            let data_type = self.resolve_type(&argument);
            // An argument that could fail is evaluated only for the rows that pass the filter.
            let argument = match filter {
                Some(filter) if argument.as_column().is_none() => {
                    guard_expression(filter.clone(), argument, data_type.clone())
                }
                _ => argument,
            };
            (self.add_field(argument), data_type)
        });
        CallSource::Value { argument, filter_column: filter.clone().map(|filter| self.add_field(filter)) }
    }

    /// Returns the index of `expression` in the argument row, which calls share.
    fn add_field(&mut self, expression: Expression<usize>) -> usize {
        self.expressions.iter().position(|existing| *existing == expression).unwrap_or_else(|| {
            self.expressions.push(expression);
            self.expressions.len() - 1
        })
    }
}

/// `case when condition then value end`, where `value` has `data_type`.
fn guard_expression(
    condition: Expression<usize>,
    value: Expression<usize>,
    data_type: DataType,
) -> Expression<usize> {
    Expression::Case { branches: vec![(condition, value)], otherwise: Box::new(Expression::null(data_type)) }
}

fn is_additive(call: &AggregateCall) -> bool {
    let is_count = call.function == AggregateFunction::Count;
    let is_long_sum = call.function == AggregateFunction::Sum && call.list_buffer_types() == [DataType::Long];
    match &call.input {
        AggregateInput::Buffers { .. } => is_count || is_long_sum,
        AggregateInput::Rows { filter: Some(_), .. } => false,
        AggregateInput::Rows { arguments, filter: None } => {
            is_count && arguments.is_empty() || is_long_sum && call.argument_types[0].is_stored_as_long()
        }
    }
}
