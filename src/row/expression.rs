//! Scalar expressions. A query refers to columns by name, and a stage by index.

use serde::{Deserialize, Serialize};

use super::{DataType, FieldValue, SchemaField};
use crate::scenario::Literal;

/// An owned scalar, with the representation that [`FieldValue`] has for its type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// SQL's null, of any type.
    Null,
    /// A boolean as 0 or 1, an integer, a date, a timestamp, or an unscaled decimal of up to 18 digits.
    Long(i64),
    /// A double, or a float converted to one.
    Double(f64),
    /// An unscaled decimal of a type with more than 18 digits.
    Decimal(i128),
    /// A string.
    String(String),
}

impl Value {
    /// Borrows the value.
    #[inline]
    pub fn as_field_value(&self) -> FieldValue<'_> {
        match self {
            Self::Null => FieldValue::Null,
            Self::Long(long_value) => FieldValue::Long(*long_value),
            Self::Double(number) => FieldValue::Double(*number),
            Self::Decimal(unscaled) => FieldValue::Decimal(*unscaled),
            Self::String(text) => FieldValue::Bytes(text.as_bytes()),
        }
    }
}

impl From<FieldValue<'_>> for Value {
    /// Bytes are decoded as UTF-8, so the value must not be a binary or nested one.
    fn from(value: FieldValue<'_>) -> Self {
        match value {
            FieldValue::Null => Self::Null,
            FieldValue::Long(long_value) => Self::Long(long_value),
            FieldValue::Double(number) => Self::Double(number),
            FieldValue::Decimal(unscaled) => Self::Decimal(unscaled),
            FieldValue::Bytes(bytes) => Self::String(String::from_utf8_lossy(bytes).into_owned()),
        }
    }
}

impl From<Literal> for Value {
    fn from(literal: Literal) -> Self {
        match literal {
            Literal::Long(long_value) => Self::Long(long_value),
            Literal::String(text) => Self::String(text),
        }
    }
}

/// A binary operator on numbers. `Add` and `Subtract` also take a date and a number of days, or two dates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArithmeticOperator {
    /// `+`.
    Add,
    /// `-`.
    Subtract,
    /// `*`.
    Multiply,
    /// `/`, of doubles or decimals.
    Divide,
    /// `div`, of longs or decimals. The result is a long, rounded toward zero.
    IntegralDivide,
    /// `%`, which has the sign of the dividend.
    Remainder,
    /// `pmod`, which is not negative if the divisor is positive.
    Pmod,
}

/// A comparison of two values of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ComparisonOperator {
    /// `=`.
    Equal,
    /// `<=>`, which is never null.
    NullSafeEqual,
    /// `<`.
    Less,
    /// `<=`.
    LessOrEqual,
    /// `>`.
    Greater,
    /// `>=`.
    GreaterOrEqual,
}

/// A scalar expression with SQL's three-valued logic. All casts are explicit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expression<Column> {
    /// A column of the input.
    Column(Column),
    /// A constant.
    Literal {
        /// The constant.
        value: Value,
        /// Determines what `value` represents.
        data_type: DataType,
    },
    /// A conversion that `can_cast` accepts.
    Cast {
        /// The value to convert.
        operand: Box<Self>,
        /// The target type.
        data_type: DataType,
    },
    /// Arithmetic. The operands have one type, except that decimals keep their own.
    Arithmetic {
        /// The operation.
        operator: ArithmeticOperator,
        /// The left operand.
        left: Box<Self>,
        /// The right operand.
        right: Box<Self>,
        /// The type of the result.
        data_type: DataType,
    },
    /// Both operands have one type.
    Compare {
        /// The relation to test.
        operator: ComparisonOperator,
        /// The left operand.
        left: Box<Self>,
        /// The right operand.
        right: Box<Self>,
    },
    /// The right operand is evaluated only where the left one is not false.
    And(Box<Self>, Box<Self>),
    /// The right operand is evaluated only where the left one is not true.
    Or(Box<Self>, Box<Self>),
    /// Null for a null.
    Not(Box<Self>),
    /// Never null.
    IsNull(Box<Self>),
    /// Null if there is no match and one of `values` is null.
    In {
        /// The value to find.
        operand: Box<Self>,
        /// Constants of the operand's type.
        values: Vec<Value>,
    },
    /// The result of the first branch whose condition is true. Only that one is evaluated.
    Case {
        /// Each a condition and its result.
        branches: Vec<(Self, Self)>,
        /// The result if no condition is true.
        otherwise: Box<Self>,
    },
    /// The first of one or more operands that is not null.
    Coalesce(Vec<Self>),
    /// `named_struct`.
    Struct(Vec<(String, Self)>),
    /// The field at `index` of a struct.
    Field {
        /// The struct.
        operand: Box<Self>,
        /// The zero-based index of the field.
        index: usize,
    },
    /// The item count of an array or a map. For a null it is null in ANSI mode, and otherwise -1.
    Size(Box<Self>),
    /// `pmod(xxhash64(columns...), modulus)`: the same salt in every engine, unlike `rand()`.
    HashModulo {
        /// The columns to hash.
        columns: Vec<Column>,
        /// The exclusive upper bound of the result.
        modulus: i64,
    },
    /// `slice(list, 1, length)`.
    Slice {
        /// An array column.
        list: Column,
        /// The maximum number of items to keep.
        length: u64,
    },
}

impl<Column> Expression<Column> {
    /// Creates a `bigint` literal.
    pub fn long(long_value: i64) -> Self {
        Self::Literal { value: Value::Long(long_value), data_type: DataType::Long }
    }

    /// Creates a boolean literal.
    pub fn boolean(is_true: bool) -> Self {
        Self::Literal { value: Value::Long(is_true.into()), data_type: DataType::Boolean }
    }

    /// Creates a null literal of `data_type`.
    pub fn null(data_type: DataType) -> Self {
        Self::Literal { value: Value::Null, data_type }
    }

    /// Returns `cast(self as data_type)`.
    pub fn cast(self, data_type: DataType) -> Self {
        Self::Cast { operand: Box::new(self), data_type }
    }

    /// Returns `self operator right`.
    pub fn compare(self, operator: ComparisonOperator, right: Self) -> Self {
        Self::Compare { operator, left: Box::new(self), right: Box::new(right) }
    }

    /// Returns `self and right`.
    pub fn and(self, right: Self) -> Self {
        Self::And(Box::new(self), Box::new(right))
    }

    /// Returns `self or right`.
    pub fn or(self, right: Self) -> Self {
        Self::Or(Box::new(self), Box::new(right))
    }

    /// Returns `not self`.
    pub fn negate(self) -> Self {
        Self::Not(Box::new(self))
    }

    /// Returns `self is null`.
    pub fn is_null(self) -> Self {
        Self::IsNull(Box::new(self))
    }

    /// Returns the column if the expression is a bare column reference.
    pub fn as_column(&self) -> Option<&Column> {
        match self {
            Self::Column(column) => Some(column),
            _ => None,
        }
    }

    /// Returns the direct operands, in evaluation order.
    pub fn list_operands(&self) -> Vec<&Self> {
        match self {
            Self::Column(_) | Self::Literal { .. } | Self::HashModulo { .. } | Self::Slice { .. } => {
                Vec::new()
            }
            Self::Cast { operand, .. }
            | Self::Not(operand)
            | Self::IsNull(operand)
            | Self::In { operand, .. }
            | Self::Field { operand, .. }
            | Self::Size(operand) => vec![&**operand],
            Self::Arithmetic { left, right, .. }
            | Self::Compare { left, right, .. }
            | Self::And(left, right)
            | Self::Or(left, right) => vec![&**left, &**right],
            Self::Case { branches, otherwise } => branches
                .iter()
                .flat_map(|(condition, result)| [condition, result])
                .chain([&**otherwise])
                .collect(),
            Self::Coalesce(operands) => operands.iter().collect(),
            Self::Struct(fields) => fields.iter().map(|(_, field)| field).collect(),
        }
    }

    /// Returns every column reference, in evaluation order and with repetitions.
    pub fn list_columns(&self) -> Vec<&Column> {
        match self {
            Self::Column(column) | Self::Slice { list: column, .. } => vec![column],
            Self::HashModulo { columns, .. } => columns.iter().collect(),
            _ => self.list_operands().into_iter().flat_map(Self::list_columns).collect(),
        }
    }

    /// Returns the expression with each column reference converted by `map_column`.
    pub fn map_columns<NewColumn>(
        &self,
        map_column: &mut impl FnMut(&Column) -> NewColumn,
    ) -> Expression<NewColumn> {
        self.replace_columns(&mut |column| Expression::Column(map_column(column)))
    }

    /// Returns the expression with each column reference replaced by an expression. The replacement for a
    /// column of `HashModulo` or `Slice` must be a column.
    pub fn replace_columns<NewColumn>(
        &self,
        replace_column: &mut dyn FnMut(&Column) -> Expression<NewColumn>,
    ) -> Expression<NewColumn> {
        let expect_column = |replacement: Expression<NewColumn>| match replacement {
            Expression::Column(column) => column,
            _ => unreachable!("the operands of HashModulo and Slice are columns"),
        };
        let mut convert = |operand: &Self| Box::new(operand.replace_columns(replace_column));
        match self {
            Self::Column(column) => replace_column(column),
            Self::HashModulo { columns, modulus } => Expression::HashModulo {
                columns: columns.iter().map(replace_column).map(expect_column).collect(),
                modulus: *modulus,
            },
            Self::Slice { list, length } => {
                Expression::Slice { list: expect_column(replace_column(list)), length: *length }
            }
            Self::Literal { value, data_type } => {
                Expression::Literal { value: value.clone(), data_type: data_type.clone() }
            }
            Self::Cast { operand, data_type } => {
                Expression::Cast { operand: convert(operand), data_type: data_type.clone() }
            }
            Self::Arithmetic { operator, left, right, data_type } => Expression::Arithmetic {
                operator: *operator,
                left: convert(left),
                right: convert(right),
                data_type: data_type.clone(),
            },
            Self::Compare { operator, left, right } => {
                Expression::Compare { operator: *operator, left: convert(left), right: convert(right) }
            }
            Self::And(left, right) => Expression::And(convert(left), convert(right)),
            Self::Or(left, right) => Expression::Or(convert(left), convert(right)),
            Self::Not(operand) => Expression::Not(convert(operand)),
            Self::IsNull(operand) => Expression::IsNull(convert(operand)),
            Self::In { operand, values } => {
                Expression::In { operand: convert(operand), values: values.clone() }
            }
            Self::Case { branches, otherwise } => Expression::Case {
                branches: branches
                    .iter()
                    .map(|(condition, result)| (*convert(condition), *convert(result)))
                    .collect(),
                otherwise: convert(otherwise),
            },
            Self::Coalesce(operands) => {
                Expression::Coalesce(operands.iter().map(|operand| *convert(operand)).collect())
            }
            Self::Struct(fields) => Expression::Struct(
                fields.iter().map(|(name, field)| (name.clone(), *convert(field))).collect(),
            ),
            Self::Field { operand, index } => Expression::Field { operand: convert(operand), index: *index },
            Self::Size(operand) => Expression::Size(convert(operand)),
        }
    }

    /// Returns the result type, using `get_column_type` for column references.
    pub fn resolve_type(&self, get_column_type: &impl Fn(&Column) -> DataType) -> DataType {
        match self {
            Self::Column(column) | Self::Slice { list: column, .. } => get_column_type(column),
            Self::Literal { data_type, .. }
            | Self::Cast { data_type, .. }
            | Self::Arithmetic { data_type, .. } => data_type.clone(),
            Self::Compare { .. }
            | Self::And(..)
            | Self::Or(..)
            | Self::Not(_)
            | Self::IsNull(_)
            | Self::In { .. } => DataType::Boolean,
            Self::Case { otherwise, .. } => otherwise.resolve_type(get_column_type),
            Self::Coalesce(operands) => operands[0].resolve_type(get_column_type),
            Self::Struct(fields) => DataType::Struct(
                fields
                    .iter()
                    .map(|(name, field)| SchemaField {
                        name: name.clone(),
                        data_type: field.resolve_type(get_column_type),
                    })
                    .collect(),
            ),
            Self::Field { operand, index } => match operand.resolve_type(get_column_type) {
                DataType::Struct(fields) => fields[*index].data_type.clone(),
                data_type => unreachable!("{data_type} has no fields"),
            },
            Self::Size(_) => DataType::Int,
            Self::HashModulo { .. } => DataType::Long,
        }
    }
}

/// One key of a sort.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SortOrder<Column> {
    /// The column to sort by.
    pub column: Column,
    /// Whether larger values come first.
    pub descending: bool,
    /// Whether nulls precede all values, in either direction.
    pub nulls_first: bool,
}

impl<Column> SortOrder<Column> {
    /// Creates an order on `column` in which nulls are the smallest values, which is Spark's default.
    pub fn new(column: Column, descending: bool) -> Self {
        Self { column, descending, nulls_first: !descending }
    }

    /// Creates an ascending, nulls-first order on `column`.
    pub fn ascending(column: Column) -> Self {
        Self::new(column, false)
    }

    /// Returns the order with its column reference converted by `map_column`.
    pub fn map_columns<NewColumn>(
        &self,
        map_column: &mut impl FnMut(&Column) -> NewColumn,
    ) -> SortOrder<NewColumn> {
        SortOrder {
            column: map_column(&self.column),
            descending: self.descending,
            nulls_first: self.nulls_first,
        }
    }
}
