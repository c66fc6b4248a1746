//! Assembles lists, maps and structs from the definition and repetition levels of their leaves.

use parquet::errors::Result;

use super::schema::{FieldKind, ParquetField, find_field};
use super::values::{ValueDecoder, make_corruption_error};
use crate::datasource::{ColumnBatch, StoredType};
use crate::schema::DataType;

/// Opens the decoder of the leaf that has the given index and type.
pub type OpenLeaf<'a> = &'a dyn Fn(usize, StoredType) -> Result<Box<dyn ValueDecoder>>;

/// Decodes one field of a nested column in one row group.
pub enum NestedDecoder {
    /// A struct field that the file lacks.
    Missing,
    Leaf {
        values: Box<dyn ValueDecoder>,
        is_null_type: bool,
    },
    Group {
        slot_levels: SlotLevels,
        defined_level: i16,
        is_repeated: bool,
        children: Vec<Self>,
    },
}

/// The levels of a field's nearest repeated ancestor. The field has one slot per item of that ancestor.
#[derive(Clone, Copy, Default)]
pub struct SlotLevels {
    definition: i16,
    repetition: i16,
}

impl SlotLevels {
    fn starts_slot(self, definition_level: i16, repetition_level: i16) -> bool {
        definition_level >= self.definition && repetition_level <= self.repetition
    }

    /// The levels of the items of a list or map in these slots, which is not null from `defined_level`.
    fn for_items(self, defined_level: i16) -> Self {
        Self { definition: defined_level + 1, repetition: self.repetition + 1 }
    }
}

impl NestedDecoder {
    /// Opens `field`, which must be readable as `data_type`. `slot_levels` is the default for a column.
    pub fn new(
        field: &ParquetField,
        data_type: &DataType,
        slot_levels: SlotLevels,
        open_leaf: OpenLeaf<'_>,
    ) -> Result<Self> {
        let open_items = |fields: &[ParquetField], item_types: &[DataType]| {
            let item_levels = slot_levels.for_items(field.defined_level);
            let open_item = |(field, item_type)| Self::new(field, item_type, item_levels, open_leaf);
            fields.iter().zip(item_types).map(open_item).collect::<Result<Vec<_>>>()
        };
        let children = match (&field.kind, data_type) {
            (FieldKind::Leaf { leaf_index, stored_type, data_type }, _) => {
                let values = open_leaf(*leaf_index, *stored_type)?;
                return Ok(Self::Leaf { values, is_null_type: data_type.is_none() });
            }
            (FieldKind::Struct(fields), DataType::Struct(expected_fields)) => expected_fields
                .iter()
                .map(|expected| match find_field(fields, &expected.name) {
                    Some(field) => Self::new(field, &expected.data_type, slot_levels, open_leaf),
                    None => Ok(Self::Missing),
                })
                .collect::<Result<_>>()?,
            (FieldKind::Repeated(fields), DataType::Array(item_type)) => {
                open_items(fields, std::slice::from_ref(&**item_type))?
            }
            (FieldKind::Repeated(fields), DataType::Map(entry_types)) => {
                open_items(fields, &entry_types[..])?
            }
            _ => unreachable!("the field's type was checked with the footer"),
        };
        let is_repeated = matches!(field.kind, FieldKind::Repeated(_));
        Ok(Self::Group { slot_levels, defined_level: field.defined_level, is_repeated, children })
    }

    /// Decodes `row_count` rows of a column into the empty `cells`, which stay empty if every leaf is missing.
    pub fn read_column(&mut self, row_count: usize, cells: &mut ColumnBatch) -> Result<()> {
        self.read_rows(row_count, cells)?;
        let is_valid = cells.words.is_empty() || cells.words.len() == row_count;
        is_valid.ok_or_else(|| make_corruption_error("a nested column has invalid levels"))
    }

    fn read_rows(&mut self, row_count: usize, cells: &mut ColumnBatch) -> Result<()> {
        let (slot_levels, defined_level, is_repeated, children) = match self {
            Self::Missing => return Ok(()),
            Self::Leaf { values, is_null_type } => {
                values.read_rows(row_count, cells)?;
                let is_valid = !*is_null_type || cells.null_rows.len() == cells.words.len();
                return is_valid.ok_or_else(|| make_corruption_error("a column of the null type has values"));
            }
            Self::Group { slot_levels, defined_level, is_repeated, children } => {
                (*slot_levels, *defined_level, *is_repeated, children)
            }
        };
        cells.children.resize_with(children.len(), ColumnBatch::default);
        for (child, child_cells) in children.iter_mut().zip(&mut cells.children) {
            child.read_rows(row_count, child_cells)?;
        }
        let Some([definition_levels, repetition_levels]) = children.iter().find_map(Self::find_levels) else {
            return Ok(());
        };

        let item_levels = slot_levels.for_items(defined_level);
        let mut child_slot_count = 0;
        // A leaf whose maximum level is 0 stores no levels.
        for index in 0..definition_levels.len().max(row_count) {
            let definition_level = definition_levels.get(index).copied().unwrap_or(0);
            let repetition_level = repetition_levels.get(index).copied().unwrap_or(0);
            if slot_levels.starts_slot(definition_level, repetition_level) {
                match (definition_level >= defined_level, is_repeated) {
                    (false, _) => cells.push_null(),
                    (true, true) => cells.words.push(ColumnBatch::pack_span(child_slot_count, 0)),
                    (true, false) => cells.words.push(child_slot_count as i64),
                }
                child_slot_count += usize::from(!is_repeated);
            }
            if is_repeated
                && item_levels.starts_slot(definition_level, repetition_level)
                && let Some(span) = cells.words.last_mut()
            {
                *span += 1;
                child_slot_count += 1;
            }
        }
        for child_cells in &mut cells.children {
            if child_cells.words.is_empty() {
                child_cells.push_nulls(child_slot_count);
            } else if child_cells.words.len() != child_slot_count {
                return Err(make_corruption_error("the fields of a nested column have different lengths"));
            }
        }
        Ok(())
    }

    /// The definition and repetition levels that the first leaf has last read.
    fn find_levels(&self) -> Option<[&[i16]; 2]> {
        match self {
            Self::Missing => None,
            Self::Leaf { values, .. } => Some(values.get_levels()),
            Self::Group { children, .. } => children.iter().find_map(Self::find_levels),
        }
    }
}
