//! Parquet footers: column types and row group offsets.

mod nested;
mod pages;
mod row_group;
mod schema;
mod values;

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::SchemaDescPtr;

use super::file::{DataFileReader, FileListing};
use super::{
    ColumnCast, ColumnSize, CsvOptions, DataFile, FileRequest, FormatMetadata, SelectedColumn, StoredColumn,
    column, keyed_columns, reject_option,
};
use crate::Result;
use crate::diagnostic::Diagnostics;
use crate::schema::DataType;
use row_group::RowGroup;
pub use row_group::RowGroupDecoder;
use schema::{FieldKind, ParquetField, find_field, parse_fields};

/// The parts of a file's footer that the selected columns need.
#[derive(Clone)]
pub struct ParquetFooter {
    schema: Arc<BoundSchema>,
    /// Sorted by offset.
    row_groups: Arc<[RowGroup]>,
}

/// A file's schema, matched with the table's. Consecutive files with equal schemas share one.
struct BoundSchema {
    descriptor: SchemaDescPtr,
    /// For each column of the table's schema: the file's field, if it is selected, readable and not all null.
    fields: Vec<Option<ParquetField>>,
}

/// Validates the footers of `listing`, and returns its schema, the selected columns and the footers.
pub fn open_table(
    request: &FileRequest,
    listing: &FileListing,
) -> Result<(Vec<StoredColumn>, Vec<SelectedColumn>, FormatMetadata), Diagnostics> {
    if request.csv != CsvOptions::default() {
        let message =
            "these files are Parquet\nhelp: remove the options for CSV, such as `header` and `delimiter`";
        return Err(reject_option("path", message).into());
    }
    let to_stored_column = |field: ParquetField| {
        let (stored_type, data_type) = (field.get_stored_type(), field.resolve_type());
        StoredColumn::new(field.name, stored_type, data_type.unwrap_or(DataType::Binary))
    };
    let mut schema = Vec::from_iter(infer_fields(&listing.files)?.into_iter().map(to_stored_column));
    let mut columns = column::select_columns(request, listing, &mut schema)?;
    for column in &columns {
        keyed_columns::check_stored_type(request, column, &schema[column.schema_index].name)?;
    }
    let mut footers: Vec<ParquetFooter> = Vec::new();
    for file in &listing.files {
        let footer = read_footer(file)?;
        let descriptor = footer.file_metadata().schema_descr_ptr();
        let bound_schema = match footers.last().map(|previous| &previous.schema) {
            Some(previous) if previous.descriptor.root_schema() == descriptor.root_schema() => {
                Arc::clone(previous)
            }
            _ => Arc::new(BoundSchema::new(file, descriptor, &schema, &mut columns)?),
        };
        let groups = footer.row_groups().iter().map(|group| RowGroup::new(group, &bound_schema, file.length));
        let mut groups: Vec<_> =
            groups.collect::<Result<_, _>>().map_err(|cause| file.make_content_error(cause))?;
        groups.sort_by_key(|group| group.midpoint_offset);
        footers.push(ParquetFooter { schema: bound_schema, row_groups: groups.into() });
    }
    Ok((schema, columns, FormatMetadata::Parquet(footers)))
}

/// Converts the errors of the `parquet` crate, and its panics on corrupt input that it does not validate.
fn catch_parquet_errors<T>(file: &DataFile, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    match panic::catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(ParquetError::External(error))) => Err(match error.downcast::<io::Error>() {
            Ok(error) => file.convert_io_error(*error),
            Err(error) => file.make_content_error(error),
        }),
        Ok(Err(error)) => Err(file.make_content_error(error)),
        Err(_) => Err(file.make_content_error("it is not valid Parquet")),
    }
}

fn read_footer(file: &DataFile) -> Result<ParquetMetaData> {
    catch_parquet_errors(file, || ParquetMetaDataReader::new().parse_and_finish(file))
}

/// The first file's fields. One of the null type is replaced by that of the first file that has another type.
fn infer_fields(files: &[DataFile]) -> Result<Vec<ParquetField>> {
    let read_fields = |file| read_footer(file).map(|footer| parse_fields(footer.file_metadata().schema()));
    let mut fields = read_fields(&files[0])?;
    for file in &files[1..] {
        if !fields.iter().any(ParquetField::has_null_type) {
            break;
        }
        let file_fields = read_fields(file)?;
        for field in fields.iter_mut().filter(|field| field.has_null_type()) {
            if let Some(typed_field) = find_field(&file_fields, &field.name)
                && !typed_field.has_null_type()
            {
                field.kind = typed_field.kind.clone();
            }
        }
    }
    Ok(fields)
}

impl BoundSchema {
    /// A column that `file` stores in another type is an error for a keyed table. Otherwise its `error` is set.
    fn new(
        file: &DataFile,
        descriptor: SchemaDescPtr,
        schema: &[StoredColumn],
        columns: &mut [SelectedColumn],
    ) -> Result<Self, Diagnostics> {
        let file_fields = parse_fields(descriptor.root_schema());
        let mut fields = vec![None; schema.len()];
        let mut has_any_column = false;
        for column in columns.iter_mut().filter(|column| column.partition_index.is_none()) {
            let stored_column = &schema[column.schema_index];
            let Some(field) = find_field(&file_fields, &stored_column.name) else { continue };
            has_any_column = true;
            if matches!(field.kind, FieldKind::Leaf { data_type: None, .. }) {
                continue;
            }
            match find_type_error(file, field, stored_column, column.cast) {
                None => fields[column.schema_index] = Some(field.clone()),
                Some(message) if column.cast == ColumnCast::Unchanged => {
                    column.error.get_or_insert(message);
                }
                Some(message) => return Err(reject_option(column.role.option_name(), message).into()),
            }
        }
        // Spark reads a missing column as nulls, but a file without any selected column is from another table.
        if !has_any_column && columns.iter().any(|column| column.partition_index.is_none()) {
            return Err(file.make_content_error("it has none of the table's columns").into());
        }
        Ok(Self { descriptor, fields })
    }
}

/// The message, with help, if `field` of `file` cannot supply `column`.
fn find_type_error(
    file: &DataFile,
    field: &ParquetField,
    column: &StoredColumn,
    cast: ColumnCast,
) -> Option<String> {
    let (name, path) = (&column.name, file.path.display());
    let (found_type, expected_type) = if cast != ColumnCast::Unchanged {
        let stored_type =
            Some(field.get_stored_type()).filter(|stored_type| *stored_type != column.stored)?;
        (stored_type.to_string(), column.stored.to_string())
    } else if field.can_read_as(&column.data_type) {
        return None;
    } else {
        match field.resolve_type() {
            Ok(data_type) => (data_type.to_string(), column.data_type.to_string()),
            Err(description) => {
                return Some(format!(
                    "`{name}` contains {description} in {path}, which cannot be read\n\
                     help: leave the column out of the query, or cast it when writing the files"
                ));
            }
        }
    };
    Some(format!(
        "`{name}` contains {found_type} in {path}, but {expected_type} in the files before it\n\
         help: write the files with one type, or choose those of one with a glob in `path`"
    ))
}

impl ParquetFooter {
    /// The index and row count of each row group whose midpoint is in `byte_range`, as Spark assigns them.
    pub fn find_groups_in_range(&self, byte_range: &Range<u64>) -> impl Iterator<Item = (u64, u64)> {
        let count_groups_before =
            |offset: u64| self.row_groups.partition_point(|group| group.midpoint_offset < offset);
        (count_groups_before(byte_range.start)..count_groups_before(byte_range.end))
            .map(|group| (group as u64, self.row_groups[group].row_count))
    }

    /// The size of `column` in this file.
    pub fn estimate_column_size(&self, column: &SelectedColumn) -> ColumnSize {
        let leaves = self.schema.fields[column.schema_index].iter().flat_map(ParquetField::list_leaves);
        let sum_leaf_sizes = |leaf_index: usize| -> ColumnSize {
            self.row_groups.iter().map(|group| group.chunks[leaf_index].size).sum()
        };
        leaves.map(sum_leaf_sizes).sum()
    }

    /// Conservative: false guarantees that the primitive `column` has no null in this file.
    pub fn may_have_nulls(&self, column: &SelectedColumn) -> bool {
        let leaves =
            self.schema.fields[column.schema_index].as_ref().map_or_default(ParquetField::list_leaves);
        self.row_groups
            .iter()
            .any(|group| leaves.first().is_none_or(|&leaf_index| group.chunks[leaf_index].may_have_nulls))
    }

    /// Opens `columns` of the row group at index `group`. `file` must be the file of this footer.
    pub fn open_decoder<'a>(
        &self,
        file: &'a DataFile,
        group: usize,
        columns: &[&SelectedColumn],
    ) -> Result<RowGroupDecoder<'a>> {
        RowGroupDecoder::new(file, &self.row_groups[group], &self.schema, columns)
    }
}

impl Length for DataFile {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for DataFile {
    type T = BufReader<DataFileReader>;

    /// The buffer is small, since the `parquet` crate reads only page headers through it.
    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::with_capacity(1024, self.open_reader(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let mut bytes = Vec::with_capacity(length.min(self.length as usize));
        if self.open_at(start)?.take(length as u64).read_to_end(&mut bytes)? < length {
            return Err(ParquetError::EOF("unexpected end of file".to_owned()));
        }
        Ok(bytes.into())
    }
}
