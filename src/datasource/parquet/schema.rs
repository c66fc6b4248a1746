//! The fields of a Parquet schema and their Spark types, as `ParquetToSparkSchemaConverter` maps them.

use std::sync::Arc;

use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::schema::types::Type;

use crate::datasource::StoredType;
use crate::datasource::column::{TimestampUnit, find_name_index};
use crate::schema::{DataType, SchemaField};

/// The limit on the nesting of lists, maps and structs in one column.
const MAX_NESTING_DEPTH: u32 = 48;

/// A column, or a part of one, without the wrapper groups of Parquet's lists and maps.
#[derive(Clone)]
pub struct ParquetField {
    pub name: String,
    /// The definition level from which the value is not null.
    pub defined_level: i16,
    pub kind: FieldKind,
}

/// The structure of a [`ParquetField`].
#[derive(Clone)]
pub enum FieldKind {
    Leaf {
        /// The index of the leaf's chunk in each row group.
        leaf_index: usize,
        stored_type: StoredType,
        /// `None` for the type that Arrow assigns to a column of only nulls.
        data_type: Option<DataType>,
    },
    Struct(Vec<ParquetField>),
    /// A list's item, or a map's key and value.
    Repeated(Vec<ParquetField>),
    /// A type that cannot be read, with its description for error messages.
    Unsupported(&'static str),
}

/// The top-level fields of the schema whose root is `root`.
pub fn parse_fields(root: &Type) -> Vec<ParquetField> {
    let mut parser = FieldParser { next_leaf_index: 0 };
    root.get_fields().iter().map(|field| parser.parse_field(field, 0, 0)).collect()
}

/// The field `name` among `fields`, as [`find_name_index`] matches it.
pub fn find_field<'a>(fields: &'a [ParquetField], name: &str) -> Option<&'a ParquetField> {
    find_name_index(fields.iter().map(|field| field.name.as_str()), name).map(|index| &fields[index])
}

struct FieldParser {
    next_leaf_index: usize,
}

impl FieldParser {
    /// A repeated field outside a list or map annotation is a list of its values.
    fn parse_field(&mut self, field: &Type, parent_level: i16, depth: u32) -> ParquetField {
        let repetition = get_repetition(field);
        let value =
            self.parse_value(field, parent_level + i16::from(repetition != Repetition::REQUIRED), depth);
        if repetition != Repetition::REPEATED {
            return value;
        }
        let name = value.name.clone();
        ParquetField { name, defined_level: parent_level, kind: FieldKind::Repeated(vec![value]) }
    }

    /// Parses one value of `field`, regardless of its repetition.
    fn parse_value(&mut self, field: &Type, defined_level: i16, depth: u32) -> ParquetField {
        let first_leaf_index = self.next_leaf_index;
        let kind = if field.is_primitive() {
            parse_leaf(field, first_leaf_index)
        } else if depth < MAX_NESTING_DEPTH {
            self.parse_group(field, defined_level, depth + 1)
        } else {
            FieldKind::Unsupported("too many levels of nesting")
        };
        self.next_leaf_index = first_leaf_index + count_leaves(field);
        ParquetField { name: field.name().to_owned(), defined_level, kind }
    }

    fn parse_group(&mut self, group: &Type, level: i16, depth: u32) -> FieldKind {
        let info = group.get_basic_info();
        let repeated_field = match group.get_fields() {
            [field] if get_repetition(field) == Repetition::REPEATED => Some(field),
            _ => None,
        };
        let mut parse_children = |parent: &Type, level| {
            parent.get_fields().iter().map(|field| self.parse_field(field, level, depth)).collect()
        };
        match (info.converted_type(), repeated_field) {
            (ConvertedType::LIST, Some(item)) if is_legacy_item(item, group.name()) => {
                FieldKind::Repeated(vec![self.parse_value(item, level + 1, depth)])
            }
            (ConvertedType::LIST, Some(wrapper)) => FieldKind::Repeated(parse_children(wrapper, level + 1)),
            (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, Some(entry))
                if entry.is_group() && entry.get_fields().len() == 2 =>
            {
                FieldKind::Repeated(parse_children(entry, level + 1))
            }
            (ConvertedType::NONE, _) if info.logical_type_ref().is_some() => {
                FieldKind::Unsupported("variants or another annotated group")
            }
            (ConvertedType::NONE, _) if !group.get_fields().is_empty() => {
                FieldKind::Struct(parse_children(group, level))
            }
            _ => FieldKind::Unsupported("malformed lists, maps or structs"),
        }
    }
}

fn get_repetition(field: &Type) -> Repetition {
    let info = field.get_basic_info();
    if info.has_repetition() { info.repetition() } else { Repetition::REQUIRED }
}

fn count_leaves(field: &Type) -> usize {
    if field.is_primitive() { 1 } else { field.get_fields().iter().map(|child| count_leaves(child)).sum() }
}

/// Whether the repeated `field` of a list is the item itself, as Avro, Thrift and Protobuf writers store it.
fn is_legacy_item(field: &Type, list_name: &str) -> bool {
    field.is_primitive()
        || field.get_fields().len() != 1
        || field.name() == "array"
        || field.name().strip_suffix("_tuple") == Some(list_name)
}

/// Spark infers no type for nanoseconds and UUIDs, but reads them, and times of day, as their physical type.
fn parse_leaf(field: &Type, leaf_index: usize) -> FieldKind {
    let info = field.get_basic_info();
    let physical_type = field.get_physical_type();
    let timestamp = |unit, data_type| (StoredType::Int64Timestamp(unit), data_type);
    let (stored_type, data_type) = match (physical_type, info.converted_type(), info.logical_type_ref()) {
        (_, ConvertedType::DECIMAL, _) if field.get_precision() > DataType::MAX_PRECISION.into() => {
            return FieldKind::Unsupported("over 38 digits");
        }
        (_, ConvertedType::DECIMAL, _) => {
            let (precision, scale) = (field.get_precision(), field.get_scale());
            let data_type = DataType::Decimal { precision: precision as u8, scale: scale as u8 };
            (StoredType::Decimal { precision, scale }, data_type)
        }
        (_, ConvertedType::INTERVAL, _) => return FieldKind::Unsupported("intervals"),
        (.., Some(LogicalType::Float16)) => return FieldKind::Unsupported("16-bit floats"),
        (_, ConvertedType::TIME_MILLIS, _) => (StoredType::Other("times of day"), DataType::Int),
        (_, ConvertedType::TIME_MICROS, _) | (.., Some(LogicalType::Time(_))) => {
            (StoredType::Other("times of day"), DataType::Long)
        }
        (_, ConvertedType::TIMESTAMP_MILLIS, _) => {
            timestamp(TimestampUnit::Milliseconds, DataType::Timestamp)
        }
        (_, ConvertedType::TIMESTAMP_MICROS, _) => {
            timestamp(TimestampUnit::Microseconds, DataType::Timestamp)
        }
        (.., Some(LogicalType::Timestamp(time))) => match time.unit {
            TimeUnit::MILLIS => timestamp(TimestampUnit::Milliseconds, DataType::Timestamp),
            TimeUnit::MICROS => timestamp(TimestampUnit::Microseconds, DataType::Timestamp),
            TimeUnit::NANOS => timestamp(TimestampUnit::Nanoseconds, DataType::Long),
        },
        (Physical::BOOLEAN, ..) => (StoredType::Boolean, DataType::Boolean),
        (Physical::INT32, ConvertedType::DATE, _) => (StoredType::Date, DataType::Date),
        (Physical::INT32, ConvertedType::INT_8, _) => (StoredType::Int, DataType::Byte),
        (Physical::INT32, ConvertedType::INT_16 | ConvertedType::UINT_8, _) => {
            (StoredType::Int, DataType::Short)
        }
        (Physical::INT32, ConvertedType::UINT_32, _) => (StoredType::UnsignedInt, DataType::Long),
        (Physical::INT32, ..) => (StoredType::Int, DataType::Int),
        (Physical::INT64, ConvertedType::UINT_64, _) => {
            (StoredType::UnsignedLong, DataType::Decimal { precision: 20, scale: 0 })
        }
        (Physical::INT64, ..) => (StoredType::Long, DataType::Long),
        (Physical::INT96, ..) => (StoredType::Timestamp, DataType::Timestamp),
        (Physical::FLOAT, ..) => (StoredType::Float, DataType::Float),
        (Physical::DOUBLE, ..) => (StoredType::Double, DataType::Double),
        (Physical::BYTE_ARRAY, ConvertedType::UTF8 | ConvertedType::ENUM | ConvertedType::JSON, _) => {
            (StoredType::Text, DataType::String)
        }
        (Physical::BYTE_ARRAY, ..) => (StoredType::Text, DataType::Binary),
        (Physical::FIXED_LEN_BYTE_ARRAY, ..) => {
            (StoredType::Other("bytes of a fixed length, such as UUIDs"), DataType::Binary)
        }
    };
    let is_null_type = matches!(info.logical_type_ref(), Some(LogicalType::Unknown));
    FieldKind::Leaf { leaf_index, stored_type, data_type: (!is_null_type).then_some(data_type) }
}

impl ParquetField {
    /// The type by which a keyed table selects a cast.
    pub fn get_stored_type(&self) -> StoredType {
        match self.kind {
            FieldKind::Leaf { stored_type, .. } => stored_type,
            FieldKind::Struct(_) | FieldKind::Repeated(_) => StoredType::Other("lists, maps or structs"),
            FieldKind::Unsupported(description) => StoredType::Other(description),
        }
    }

    /// Spark's type for the field, or the description of its first unsupported part.
    pub fn resolve_type(&self) -> Result<DataType, &'static str> {
        Ok(match &self.kind {
            FieldKind::Leaf { data_type, .. } => data_type.clone().unwrap_or(DataType::Int),
            FieldKind::Struct(fields) => {
                let to_schema_field = |field: &Self| {
                    field.resolve_type().map(|data_type| SchemaField { name: field.name.clone(), data_type })
                };
                DataType::Struct(fields.iter().map(to_schema_field).collect::<Result<_, _>>()?)
            }
            FieldKind::Repeated(children) => match &children[..] {
                [key, value] => DataType::Map(Arc::new([key.resolve_type()?, value.resolve_type()?])),
                _ => DataType::array(children[0].resolve_type()?),
            },
            FieldKind::Unsupported(description) => return Err(description),
        })
    }

    /// Whether the field's values are valid values of `expected_type`. A struct may lack or add fields.
    pub fn can_read_as(&self, expected_type: &DataType) -> bool {
        match (&self.kind, expected_type) {
            (FieldKind::Leaf { data_type, .. }, _) => {
                data_type.as_ref().is_none_or(|data_type| can_widen(data_type, expected_type))
            }
            (FieldKind::Struct(fields), DataType::Struct(expected_fields)) => {
                expected_fields.iter().all(|expected| {
                    find_field(fields, &expected.name)
                        .is_none_or(|field| field.can_read_as(&expected.data_type))
                })
            }
            (FieldKind::Repeated(children), DataType::Array(item_type)) => {
                matches!(&children[..], [item] if item.can_read_as(item_type))
            }
            (FieldKind::Repeated(children), DataType::Map(entry_types)) => {
                matches!(&children[..], [key, value]
                    if key.can_read_as(&entry_types[0]) && value.can_read_as(&entry_types[1]))
            }
            _ => false,
        }
    }

    /// The index of each leaf's chunk in a row group.
    pub fn list_leaves(&self) -> Vec<usize> {
        match &self.kind {
            FieldKind::Leaf { leaf_index, .. } => vec![*leaf_index],
            _ => self.children().iter().flat_map(Self::list_leaves).collect(),
        }
    }

    /// Whether any leaf has Arrow's null type, so that another file may have the intended type.
    pub fn has_null_type(&self) -> bool {
        matches!(self.kind, FieldKind::Leaf { data_type: None, .. })
            || self.children().iter().any(Self::has_null_type)
    }

    fn children(&self) -> &[Self] {
        match &self.kind {
            FieldKind::Struct(children) | FieldKind::Repeated(children) => children,
            FieldKind::Leaf { .. } | FieldKind::Unsupported(_) => &[],
        }
    }
}

/// Whether Spark 4 reads a stored `data_type` as `expected_type`, with the same [`ColumnBatch`] words.
///
/// [`ColumnBatch`]: crate::datasource::ColumnBatch
fn can_widen(data_type: &DataType, expected_type: &DataType) -> bool {
    match (data_type, expected_type) {
        (
            DataType::Decimal { precision, scale },
            DataType::Decimal { precision: expected_precision, scale: expected_scale },
        ) => {
            precision <= expected_precision
                && scale == expected_scale
                && data_type.is_wide_decimal() == expected_type.is_wide_decimal()
        }
        (DataType::Float, DataType::Double) | (DataType::String, DataType::Binary) => true,
        _ if data_type.is_integral() && expected_type.is_integral() => {
            data_type.slot_bytes() <= expected_type.slot_bytes()
        }
        _ => data_type == expected_type,
    }
}
