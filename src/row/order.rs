//! Spark's order of values, and the key columns of rows.

use std::cmp::Ordering;

use super::expression::SortOrder;
use super::hash::normalize_double;
use super::{DataType, FieldValue, Schema, UnsafeArray, UnsafeRow, format_value};

/// Maps `number` to an unsigned integer with the same order, as Spark's `DoublePrefixComparator` does.
#[inline]
pub(super) fn compute_double_prefix(number: f64) -> u64 {
    let bits = normalize_double(number).to_bits();
    bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)
}

/// Compares two values of `data_type` in Spark's order. A null is the smallest value, NaN is the largest, and
/// -0.0 equals 0.0.
#[inline]
pub fn compare_values(left: FieldValue<'_>, right: FieldValue<'_>, data_type: &DataType) -> Ordering {
    match (left, right) {
        (FieldValue::Long(left), FieldValue::Long(right)) => left.cmp(&right),
        (FieldValue::Double(left), FieldValue::Double(right)) => {
            compute_double_prefix(left).cmp(&compute_double_prefix(right))
        }
        (FieldValue::Decimal(left), FieldValue::Decimal(right)) => left.cmp(&right),
        (FieldValue::Bytes(left), FieldValue::Bytes(right)) if !data_type.is_nested() => left.cmp(right),
        (FieldValue::Bytes(left), FieldValue::Bytes(right)) => compare_nested(left, right, data_type),
        _ => right.is_null().cmp(&left.is_null()),
    }
}

/// Compares arrays and structs lexicographically. A map has no order in SQL, so its bytes are compared.
fn compare_nested(left: &[u8], right: &[u8], data_type: &DataType) -> Ordering {
    match data_type {
        DataType::Array(item_type) => {
            let [left, right] = [left, right].map(|bytes| UnsafeArray::new(bytes, item_type));
            (left.iter_items().zip(right.iter_items()))
                .map(|(left, right)| compare_values(left, right, item_type))
                .find(|ordering| ordering.is_ne())
                .unwrap_or_else(|| left.item_count().cmp(&right.item_count()))
        }
        DataType::Struct(fields) => {
            (UnsafeRow(left).iter_fields(fields).zip(UnsafeRow(right).iter_fields(fields)))
                .map(|((left, data_type), (right, _))| compare_values(left, right, data_type))
                .find(|ordering| ordering.is_ne())
                .unwrap_or(Ordering::Equal)
        }
        _ => left.cmp(right),
    }
}

/// One column of a key: its index in the row, its type and its sort order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyField {
    /// The zero-based index in the row, not in the key.
    pub field_index: usize,
    /// Determines how the field is read and compared.
    pub data_type: DataType,
    /// Whether larger values come first.
    pub is_descending: bool,
    /// Whether nulls precede all values, in either direction.
    pub nulls_first: bool,
}

impl KeyField {
    /// Creates an ascending, nulls-first key field.
    pub fn ascending(field_index: usize, data_type: DataType) -> Self {
        Self { field_index, data_type, is_descending: false, nulls_first: true }
    }

    /// Decodes this field of `row`.
    #[inline(always)]
    pub fn read_value<'a>(&self, row: UnsafeRow<'a>) -> FieldValue<'a> {
        row.get_value(self.field_index, &self.data_type)
    }

    /// Compares this field of `row` with field `other_index`, of the same type, of `other_row`.
    #[inline]
    fn compare_with_field(
        &self,
        row: UnsafeRow<'_>,
        other_index: usize,
        other_row: UnsafeRow<'_>,
    ) -> Ordering {
        let index = self.field_index;
        let (is_null, is_other_null) = (row.is_null(index), other_row.is_null(other_index));
        if is_null | is_other_null {
            return if self.nulls_first { is_other_null.cmp(&is_null) } else { is_null.cmp(&is_other_null) };
        }
        let (slot, other_slot) = (row.get_long(index), other_row.get_long(other_index));
        let ordering = match &self.data_type {
            DataType::Int | DataType::Date => (slot as i32).cmp(&(other_slot as i32)),
            DataType::String => row.get_bytes(index).cmp(other_row.get_bytes(other_index)),
            data_type if data_type.is_stored_as_long() => slot.cmp(&other_slot),
            data_type => {
                compare_values(self.read_value(row), other_row.get_value(other_index, data_type), data_type)
            }
        };
        if self.is_descending { ordering.reverse() } else { ordering }
    }
}

/// The key columns of a row, possibly none. Nulls compare equal to each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowKey(pub Vec<KeyField>);

impl RowKey {
    /// Creates an ascending key on `columns` of `schema`.
    pub fn ascending(schema: &Schema, columns: &[usize]) -> Self {
        Self(
            columns
                .iter()
                .map(|&column| KeyField::ascending(column, schema[column].data_type.clone()))
                .collect(),
        )
    }

    /// Creates a key with the columns and directions of `order`.
    pub fn from_sort_order(schema: &Schema, order: &[SortOrder<usize>]) -> Self {
        let to_key_field = |order: &SortOrder<usize>| KeyField {
            field_index: order.column,
            data_type: schema[order.column].data_type.clone(),
            is_descending: order.descending,
            nulls_first: order.nulls_first,
        };
        Self(order.iter().map(to_key_field).collect())
    }

    /// Returns the equivalent key for rows that contain only the key columns.
    pub fn to_projected(&self) -> Self {
        let key_fields = self.0.iter().cloned().enumerate();
        Self(key_fields.map(|(field_index, key_field)| KeyField { field_index, ..key_field }).collect())
    }

    /// Returns the row's field indexes, in key order.
    pub fn to_column_indexes(&self) -> Vec<usize> {
        self.0.iter().map(|key_field| key_field.field_index).collect()
    }

    /// Iterates over the column types, in key order.
    pub fn data_types(&self) -> impl Iterator<Item = &DataType> {
        self.0.iter().map(|key_field| &key_field.data_type)
    }

    /// Decodes the key fields of `row`, in key order.
    #[inline]
    pub fn iter_values<'a>(&self, row: UnsafeRow<'a>) -> impl Iterator<Item = FieldValue<'a>> {
        self.0.iter().map(move |key_field| key_field.read_value(row))
    }

    /// Whether any key field of `row` is null.
    #[inline]
    pub fn has_null(&self, row: UnsafeRow<'_>) -> bool {
        self.0.iter().any(|key_field| row.is_null(key_field.field_index))
    }

    /// Compares two rows of the same schema by this key.
    #[inline]
    pub fn compare(&self, left: UnsafeRow<'_>, right: UnsafeRow<'_>) -> Ordering {
        self.compare_with_key(left, self, right)
    }

    /// Compares `row` by this key with `other_row` by `other_key`. The schemas may differ.
    #[inline(always)]
    pub fn compare_with_key(
        &self,
        row: UnsafeRow<'_>,
        other_key: &Self,
        other_row: UnsafeRow<'_>,
    ) -> Ordering {
        if let (
            [left_field @ KeyField { data_type: DataType::Long, is_descending: false, .. }],
            [right_field],
        ) = (&self.0[..], &other_key.0[..])
            && !(row.is_null(left_field.field_index) | other_row.is_null(right_field.field_index))
        {
            return row.get_long(left_field.field_index).cmp(&other_row.get_long(right_field.field_index));
        }
        self.compare_fields(row, other_key, other_row)
    }

    fn compare_fields(&self, row: UnsafeRow<'_>, other_key: &Self, other_row: UnsafeRow<'_>) -> Ordering {
        for (left_field, right_field) in self.0.iter().zip(&other_key.0) {
            let ordering = left_field.compare_with_field(row, right_field.field_index, other_row);
            if ordering.is_ne() {
                return ordering;
            }
        }
        Ordering::Equal
    }

    /// Formats the key of `row` as comma-separated values, for messages.
    pub fn format_values(&self, row: UnsafeRow<'_>) -> String {
        let formatted_values = self.0.iter().map(|key_field| match key_field.read_value(row) {
            // Quoted, so that it differs from the null key.
            FieldValue::Bytes(b"null") => "\"null\"".to_owned(),
            value => format_value(value, &key_field.data_type),
        });
        formatted_values.collect::<Vec<_>>().join(", ")
    }
}
