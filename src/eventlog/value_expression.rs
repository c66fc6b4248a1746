//! Reduces an expression or a type in plan text to what determines the size of its value in an `UnsafeRow`.

use super::plan_text::{parse_columns, split_items, split_top_level};
use super::{ColumnRef, ColumnType};
use crate::metrics::FunctionKind;

/// Deeper subexpressions have an unknown type. This bounds the stack and the parse time.
const MAX_DEPTH: usize = 8;

/// The value of an expression, without any name or literal.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ValueExpression {
    /// The text does not give the type.
    #[default]
    Unknown,
    /// An attribute reference.
    Column(ColumnRef),
    /// Any value of a type.
    Typed(ColumnType),
    /// The literal `null`, whose type is not printed.
    Null,
    /// A string of this many bytes.
    Text(u32),
    /// A sum, a difference or a rounded number, which has about the precision of its widest operand.
    Sum(Vec<Self>),
    /// A product or a quotient, whose precision is the sum of its operands'.
    Product(Vec<Self>),
    /// One of the operands, or a value of similar size.
    Choice(Vec<Self>),
    /// The operands as one string or array.
    Concatenation(Vec<Self>),
    /// At most this many characters of a string.
    Substring(Box<Self>, u32),
    /// A struct, array or map with these fields or elements.
    Struct(Vec<Self>),
    /// An array or a map of any number of such elements.
    Collection(Box<Self>),
    /// One element of a collection.
    Element(Box<Self>),
    /// An aggregate or window function, with its first argument.
    Aggregate(FunctionKind, Box<Self>),
    /// Any other function of these arguments.
    Derived(Vec<Self>),
}

/// Functions that return a number, a date or a Boolean for arguments of any type.
#[rustfmt::skip]
const FIXED_WIDTH_FUNCTIONS: &[&str] = &[
    "Contains", "EndsWith", "RLIKE", "StartsWith", "UnscaledValue", "add_months", "array_contains", "crc32",
    "date_add", "date_sub", "date_trunc", "datediff", "dayofmonth", "dayofweek", "dayofyear", "gettimestamp",
    "hash", "hour", "instr", "isnan", "isnotnull", "isnull", "length", "minute", "monotonically_increasing_id",
    "month", "quarter", "rand", "randn", "size", "spark_partition_id", "to_date", "trunc", "unix_timestamp",
    "weekofyear", "xxhash64", "year",
];
/// Functions whose result has the type and about the size of their first argument.
#[rustfmt::skip]
const SIZE_PRESERVING_FUNCTIONS: &[&str] = &[
    "abs", "array_distinct", "array_sort", "empty2null", "initcap", "knownfloatingpointnormalized",
    "knownnotnull", "lag", "lead", "lower", "ltrim", "normalizenanandzero", "nth_value", "pmod",
    "promote_precision", "regexp_replace", "replace", "reverse", "rtrim", "sort_array", "translate", "trim",
    "upper",
];

impl ValueExpression {
    /// Parses an expression that has no alias.
    pub(super) fn parse(text: &str) -> Self {
        let without_order = [" ASC NULLS ", " DESC NULLS "].into_iter().find_map(|order| {
            text.rsplit_once(order).filter(|(_, nulls)| matches!(*nulls, "FIRST" | "LAST"))
        });
        Self::parse_nested(without_order.map_or(text, |(key, _)| key), 0)
    }

    /// Parses the fields of `struct<...>`, without those delimiters.
    pub(super) fn parse_fields(fields: &str, depth: usize) -> Vec<Self> {
        let parse_field = |field: &str| Some(Self::parse_type(field.split_once(':')?.1, depth + 1));
        split_top_level(fields, b"(<", b")>").map_while(parse_field).collect()
    }

    fn parse_type(text: &str, depth: usize) -> Self {
        let (name, parameters) = text.split_once(['<', '(']).unwrap_or((text, ""));
        let parameters = parameters.trim_suffix('>');
        match name {
            "boolean" | "tinyint" | "smallint" | "int" | "bigint" | "float" | "double" | "date"
            | "timestamp" | "timestamp_ntz" => Self::Typed(ColumnType::Fixed),
            "decimal" | "DecimalType" => Self::parse_precision(parameters.split(',').next()),
            "string" | "binary" | "char" | "varchar" => Self::Typed(ColumnType::String),
            "array" | "map" | "struct" if depth > MAX_DEPTH => Self::Typed(ColumnType::Nested),
            "struct" => Self::Struct(Self::parse_fields(parameters, depth)),
            "array" => Self::Collection(Box::new(Self::parse_type(parameters, depth + 1))),
            "map" => {
                let types = split_top_level(parameters, b"(<", b")>");
                let arrays = types.map(|text| Self::Collection(Box::new(Self::parse_type(text, depth + 1))));
                Self::Struct(arrays.collect())
            }
            _ => Self::Unknown,
        }
    }

    fn parse_precision(digits: Option<&str>) -> Self {
        let digits = digits.and_then(|digits| digits.parse().ok());
        digits.map_or(Self::Unknown, |digits| Self::Typed(ColumnType::Decimal { digits }))
    }

    fn parse_nested(text: &str, depth: usize) -> Self {
        let parse = |text: &str| Self::parse_nested(text, depth + 1);
        let is_column =
            text.rsplit_once('#').is_some_and(|(_, id)| id.trim_suffix('L').parse::<u32>().is_ok());
        if depth > MAX_DEPTH {
            Self::Unknown
        } else if let Some(branches) = text.strip_circumfix("CASE WHEN ", " END") {
            let last_branch = branches.rsplit_once(" THEN ").map_or("", |(_, value)| value);
            Self::Choice(last_branch.split(" ELSE ").map(|value| parse(value.trim_suffix(" END"))).collect())
        } else if let Some((condition_and_value, other_value)) =
            text.strip_prefix("if ").and_then(|text| split_outside_brackets(text, " else "))
        {
            let value = split_outside_brackets(condition_and_value, " ").map_or("", |(_, value)| value);
            Self::Choice(vec![parse(value), parse(other_value)])
        } else if is_column {
            parse_columns(text).last().map_or(Self::Unknown, Self::Column)
        } else if let Some(operation) = text.strip_circumfix('(', ')') {
            let parse_operands = |operators: [&str; 2]| {
                let (left, right) =
                    operators.into_iter().find_map(|operator| split_outside_brackets(operation, operator))?;
                Some(vec![parse(left), parse(right)])
            };
            // Every other infix operator is a comparison, or a logical, bitwise or remainder operation.
            (parse_operands([" + ", " - "]).map(Self::Sum))
                .or_else(|| parse_operands([" * ", " / "]).map(Self::Product))
                .unwrap_or(Self::Typed(ColumnType::Fixed))
        } else if let Some((name, rest)) = text.split_once('(') {
            split_outside_brackets(rest, ")")
                .filter(|(_, suffix)| !suffix.starts_with(['.', '[']))
                .map_or(Self::Unknown, |(arguments, _)| Self::parse_call(name, arguments, depth))
        } else if text.contains('#') {
            Self::Unknown
        } else if text == "null" {
            Self::Null
        } else if matches!(text, "true" | "false")
            || text.trim_prefix('-').starts_with(|character: char| character.is_ascii_digit())
        {
            Self::Typed(ColumnType::Fixed)
        } else {
            Self::Text(text.len() as u32)
        }
    }

    fn parse_call(name: &str, arguments: &str, depth: usize) -> Self {
        let parse = |text: &str| Self::parse_nested(text, depth + 1);
        let get_argument = |position: usize| split_items(arguments).nth(position);
        let parse_first = || parse(get_argument(0).unwrap_or_default().trim_prefix("distinct "));
        let parse_all = || split_items(arguments).map(parse).collect();
        let name = ["partial_", "merge_", "finalmerge_"].into_iter().fold(name, str::trim_prefix);
        match name {
            "cast" | "ansi_cast" | "try_cast" => arguments
                .rsplit_once(" as ")
                .map_or(Self::Unknown, |(_, target)| Self::parse_type(target, depth + 1)),
            "MakeDecimal" => Self::parse_precision(get_argument(1)),
            "CheckOverflow" => Self::parse_type(get_argument(1).unwrap_or_default(), depth + 1),
            "round" | "bround" | "ceil" | "floor" | "CEIL" | "FLOOR" => Self::Sum(vec![parse_first()]),
            "coalesce" | "greatest" | "least" | "nanvl" => Self::Choice(parse_all()),
            "concat" | "concat_ws" => Self::Concatenation(parse_all()),
            "substr" | "substring" => {
                let length = get_argument(2).and_then(|length| length.parse().ok());
                Self::Substring(Box::new(parse_first()), length.unwrap_or(u32::MAX))
            }
            "md5" => Self::Text(32),
            "uuid" => Self::Text(36),
            "sha1" => Self::Text(40),
            "sha2" => Self::Text(64),
            "date_format" | "from_unixtime" | "regexp_extract" => Self::Typed(ColumnType::String),
            // Spark prints each field's name before its value.
            "struct" | "named_struct" => {
                Self::Struct(split_items(arguments).skip(1).step_by(2).map(parse).collect())
            }
            "array" | "map" => Self::Struct(parse_all()),
            "split" => Self::Collection(Box::new(Self::Text(8))),
            "sequence" => Self::Collection(Box::new(Self::Typed(ColumnType::Fixed))),
            "element_at" | "explode" | "posexplode" => Self::Element(Box::new(parse_first())),
            _ if FIXED_WIDTH_FUNCTIONS.contains(&name) => Self::Typed(ColumnType::Fixed),
            _ if SIZE_PRESERVING_FUNCTIONS.contains(&name) => Self::Choice(vec![parse_first()]),
            _ => match FunctionKind::from_name(name).0 {
                FunctionKind::Unknown => Self::Derived(parse_all()),
                kind => Self::Aggregate(kind, Box::new(parse_first())),
            },
        }
    }
}

/// Splits `text` at the first `separator` that is not nested in brackets.
fn split_outside_brackets<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let mut depth = 0usize;
    let (offset, _) = text.char_indices().find(|&(offset, character)| {
        let is_separator = depth == 0 && text[offset..].starts_with(separator);
        depth =
            (depth + usize::from("([".contains(character))).saturating_sub(")]".contains(character).into());
        is_separator
    })?;
    Some((&text[..offset], &text[offset + separator.len()..]))
}
