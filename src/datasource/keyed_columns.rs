//! Selects the key, value and payload columns from the stored schema, and chooses a cast for each.

use super::column::{find_name_index, is_similar_name};
use super::file::FileListing;
use super::{ColumnCast, ColumnRole, FileRequest, SelectedColumn, StoredColumn, StoredType, reject_option};
use crate::diagnostic::{Diagnostic, Diagnostics};

/// Keeps the rows of a keyed step, which adds some fields, within one word of null bits.
const MAX_PAYLOAD_COLUMNS: usize = 60;
/// The maximum precision of a decimal that `UnsafeRow` stores as a long.
const MAX_LONG_DIGITS: i32 = 18;
/// Column names that steps produce or reference.
const RESERVED_NAMES: [&str; 7] = ["key", "value", "salt", "sum", "count", "items", "row_number"];

/// The first `stored_column_count` columns of `schema` are stored, and the rest are partition columns.
pub fn select_keyed_columns(
    request: &FileRequest,
    listing: &FileListing,
    schema: &[StoredColumn],
    stored_column_count: usize,
) -> Result<Vec<SelectedColumn>, Diagnostics> {
    let mut diagnostics = Vec::new();
    let names = || schema.iter().map(|column| column.name.as_str());
    let mut find_column = |role: ColumnRole, name: &str| {
        let match_index = find_name_index(names(), name)
            .or_else(|| names().position(|candidate| is_similar_name(candidate, name)));
        let match_index = match_index.filter(|&index| !schema[index].name.is_empty());
        let is_duplicate = names()
            .filter(|candidate| *candidate == match_index.map_or("", |index| &schema[index].name))
            .count()
            > 1;
        let file = listing.files[0].path.display();
        match match_index {
            Some(_) if is_duplicate => {
                diagnostics.push(reject_option(
                    role.option_name(),
                    format!("{file} has two columns `{name}`\nhelp: rename one"),
                ));
            }
            Some(_) => {}
            None => {
                let help = match request.key {
                    None if role == ColumnRole::Key => {
                        "\nhelp: name the column to group, sort and join by, as in `key = \"user_id\"`"
                    }
                    _ => "",
                };
                let error = reject_option(role.option_name(), format!("{file} has no column `{name}`{help}"));
                diagnostics.push(error.with_suggestion(name, names().filter(|name| !name.is_empty())));
            }
        }
        match_index.map(|schema_index| (role, schema_index))
    };
    let mut key_and_value =
        Vec::from_iter(find_column(ColumnRole::Key, request.key.as_deref().unwrap_or("key")));
    let value = request.value.as_deref().or_else(|| find_name_index(names(), "value").map(|_| "value"));
    key_and_value.extend(value.and_then(|name| find_column(ColumnRole::Value, name)));
    let payload: Vec<_> = match &request.payload {
        Some(names) => names.iter().filter_map(|name| find_column(ColumnRole::Payload, name)).collect(),
        None => (0..schema.len())
            .filter(|&schema_index| {
                !schema[schema_index].name.is_empty()
                    && key_and_value.iter().all(|&(_, candidate)| candidate != schema_index)
            })
            .map(|schema_index| (ColumnRole::Payload, schema_index))
            .collect(),
    };
    if payload.len() > MAX_PAYLOAD_COLUMNS {
        let message = format!(
            "the payload has {} columns, over the limit of {MAX_PAYLOAD_COLUMNS}\n\
             help: list the columns that the job reads, as in `payload = [\"a\", \"b\"]`",
            payload.len()
        );
        diagnostics.push(reject_option("payload", message));
    }

    let mut columns: Vec<SelectedColumn> = Vec::new();
    for &(role, schema_index) in key_and_value.iter().chain(&payload) {
        let name = match role {
            ColumnRole::Payload if payload.len() > 1 => {
                make_unique_name(&schema[schema_index].name, &columns)
            }
            _ => role.option_name().to_owned(),
        };
        match choose_cast(role, &schema[schema_index]) {
            Ok(cast) => columns.push(SelectedColumn {
                name,
                role,
                schema_index,
                partition_index: schema_index.checked_sub(stored_column_count),
                cast,
                data_type: cast.to_keyed_type(),
                error: None,
            }),
            Err(diagnostic) => diagnostics.push(diagnostic),
        }
    }
    if diagnostics.is_empty() { Ok(columns) } else { Err(Diagnostics(diagnostics)) }
}

fn make_unique_name(name: &str, columns: &[SelectedColumn]) -> String {
    let used_names = || RESERVED_NAMES.into_iter().chain(columns.iter().map(|column| column.name.as_str()));
    let mut name = name.to_lowercase();
    while used_names().any(|candidate| candidate == name) {
        name.insert_str(0, "payload_");
    }
    name
}

fn choose_cast(role: ColumnRole, column: &StoredColumn) -> Result<ColumnCast, Diagnostic> {
    let reject = |type_name: &str| {
        let help = match role {
            ColumnRole::Key => {
                "choose an integer, date or string column, or cast this one when writing the files"
            }
            ColumnRole::Value => "choose a numeric column, or omit `value`",
            ColumnRole::Payload => "list the payload columns without it, as in `payload = [\"a\", \"b\"]`",
        };
        let name = &column.name;
        let option = role.option_name();
        Err(reject_option(
            option,
            format!("`{name}` contains {type_name}, which cannot be the {option}\nhelp: {help}"),
        ))
    };
    match (column.stored, role) {
        (StoredType::Other(type_name), _) => reject(type_name),
        (StoredType::Text, _) => Ok(ColumnCast::Text),
        (StoredType::Float | StoredType::Double, ColumnRole::Key) => reject("floating-point numbers"),
        (StoredType::Float | StoredType::Double, ColumnRole::Value) => Ok(ColumnCast::IntegerPart),
        (StoredType::Float | StoredType::Double, ColumnRole::Payload) => Ok(ColumnCast::Bits),
        (StoredType::Decimal { precision: ..=MAX_LONG_DIGITS, .. }, _) => Ok(ColumnCast::Exact),
        (StoredType::Decimal { scale: 1.., .. }, ColumnRole::Key) => {
            reject("fractions of more than 18 digits")
        }
        (StoredType::Decimal { .. }, _) => Ok(ColumnCast::IntegerPart),
        _ => Ok(ColumnCast::Exact),
    }
}

/// Checks the role and `key_type` of a column whose type is declared, not inferred from its values.
pub fn check_stored_type(
    request: &FileRequest,
    column: &SelectedColumn,
    name: &str,
) -> Result<(), Diagnostic> {
    let kind = if column.is_text() { "text" } else { "numbers" };
    match column.role {
        ColumnRole::Key if request.is_text_key == Some(!column.is_text()) => Err(reject_option(
            "key_type",
            format!("the files store `{name}` as {kind}\nhelp: remove `key_type`"),
        )),
        ColumnRole::Value if column.is_text() => {
            let help = "set `value` to a numeric column";
            Err(reject_option(
                "value",
                format!("`{name}` contains text, which cannot be the value\nhelp: {help}"),
            ))
        }
        _ => Ok(()),
    }
}
