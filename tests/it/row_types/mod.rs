//! Rows of every type: their bytes, hashes and cached size against a recording of Spark.

mod expressions;
mod order;
mod queries;

use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use spillbench::internals::{
    ColumnBatchBuilder, DataType, FieldValue, MAX_FIELD_COUNT, Projection, RowBatch, SEED, Schema,
    SchemaField, UnsafeArrayBuilder, UnsafeRow, UnsafeRowWriter, Value, cast_value, format_value, murmur3,
    read_rows, set_value, xxhash64,
};

/// Returns a section of the recording, whose cases `tests/fixtures/rows/record.py` describes.
fn load_cases<Case: DeserializeOwned>(section: &str) -> Vec<Case> {
    let mut recording: Json = serde_json::from_str(include_str!("../../fixtures/rows/spark.json")).unwrap();
    serde_json::from_value(recording[section].take()).unwrap()
}

/// A type, a value, its Murmur3 and XXH64 hashes, and the hex of the row of the value and a null.
type ValueCase = (DataType, Json, i32, i64, String);

fn create_schema<'a>(data_types: impl IntoIterator<Item = &'a DataType>) -> Schema {
    let to_field = |data_type: &DataType| SchemaField { name: String::new(), data_type: data_type.clone() };
    data_types.into_iter().map(to_field).collect()
}

fn parse_value(text: &str, data_type: &DataType) -> Value {
    cast_value(FieldValue::Bytes(text.as_bytes()), &DataType::String, data_type, true).unwrap()
}

fn build_array<'a>(items: impl Iterator<Item = &'a Json>, item_type: &DataType) -> UnsafeArrayBuilder {
    let mut builder = UnsafeArrayBuilder::new(item_type.clone(), false);
    for item in items {
        builder.push_nullable(UnsafeRow(&build_row(&[(item, item_type)])).get_value(0, item_type));
    }
    builder
}

/// Serializes `fields`. A scalar is its text, and a nested value is a list of items, fields or entries.
fn build_row(fields: &[(&Json, &DataType)]) -> Vec<u8> {
    let mut row = Vec::new();
    let mut writer = UnsafeRowWriter::new(&mut row, fields.len());
    for &(value, data_type) in fields {
        match (value, data_type) {
            (Json::String(text), _) => {
                writer.write_value(parse_value(text, data_type).as_field_value(), data_type)
            }
            (Json::Array(items), DataType::Array(item_type)) => {
                writer.write_bytes_with(|output| build_array(items.iter(), item_type).write(output));
            }
            (Json::Array(entries), DataType::Map(entry_types)) => {
                let [keys, values] = [0, 1]
                    .map(|index| build_array(entries.iter().map(|entry| &entry[index]), &entry_types[index]));
                writer.write_bytes_with(|output| UnsafeArrayBuilder::write_map(&keys, &values, output));
            }
            (Json::Array(values), DataType::Struct(fields)) => {
                let data_types = fields.iter().map(|field| &field.data_type);
                writer.write_bytes(&build_row(&Vec::from_iter(values.iter().zip(data_types))));
            }
            _ => writer.write_value(FieldValue::Null, data_type),
        }
    }
    row
}

/// Returns the cached form of `rows`, after checking that it decodes to them.
fn encode_columns(rows: &RowBatch, schema: &Schema) -> Vec<u8> {
    let mut builder = ColumnBatchBuilder::new(schema);
    rows.iter().for_each(|row| builder.push(UnsafeRow(row)));
    let encoded_bytes = builder.finish(true);
    let mut decoded_rows = RowBatch::default();
    read_rows(&encoded_bytes, schema, &Vec::from_iter(0..schema.len()), &mut decoded_rows);
    assert!(decoded_rows == *rows, "{schema:?}");
    encoded_bytes
}

#[test]
fn row_bytes_and_hashes_match_spark() {
    for (data_type, value, expected_murmur3, expected_xxhash64, expected_hex) in
        load_cases::<ValueCase>("values")
    {
        let row = build_row(&[(&value, &data_type), (&Json::Null, &data_type)]);
        let hex = String::from_iter(row.iter().map(|byte| format!("{byte:02x}")));
        assert_eq!(hex, expected_hex, "{data_type} {value}");
        let field = UnsafeRow(&row).get_value(0, &data_type);
        assert_eq!(murmur3(field, &data_type, SEED) as i32, expected_murmur3, "{data_type} {value}");
        assert_eq!(xxhash64(field, &data_type, SEED.into()) as i64, expected_xxhash64, "{data_type} {value}");
    }
}

#[test]
fn rows_of_any_width_can_be_projected_updated_and_cached() {
    let cases = load_cases::<ValueCase>("values");
    for field_count in [0, 1, 63, 64, 65, 128, 129, MAX_FIELD_COUNT] {
        let mut fields = Vec::from_iter((0..field_count).map(|index| {
            let (data_type, value, ..) = &cases[index % cases.len()];
            (if index % 7 == 1 { &Json::Null } else { value }, data_type)
        }));
        let schema = create_schema(fields.iter().map(|field| field.1));
        let mut row = build_row(&fields);
        let mut expected_bytes = 8 * field_count.div_ceil(64);
        for (index, &field) in fields.iter().enumerate() {
            let single_field_row = build_row(&[field]);
            expected_bytes += single_field_row.len() - 8;
            assert_eq!(
                format_value(UnsafeRow(&row).get_value(index, field.1), field.1),
                format_value(UnsafeRow(&single_field_row).get_value(0, field.1), field.1)
            );
        }
        assert_eq!(row.len(), expected_bytes, "{field_count} fields");

        for step in [1, 50] {
            let columns = Vec::from_iter((0..field_count).rev().step_by(step));
            let mut projected_row = Vec::new();
            Projection::from_columns(&schema, &columns).write_row([UnsafeRow(&row)], &mut projected_row);
            assert_eq!(
                projected_row,
                build_row(&Vec::from_iter(columns.iter().map(|&column| fields[column])))
            );
        }

        for (index, field) in fields.iter_mut().enumerate().filter(|(_, field)| field.1.is_mutable()) {
            field.0 = if field.0.is_null() { &cases[index % cases.len()].1 } else { &Json::Null };
            set_value(&mut row, index, UnsafeRow(&build_row(&[*field])).get_value(0, field.1), field.1);
        }
        assert_eq!(row, build_row(&fields), "{field_count} fields");

        let mut rows = RowBatch::default();
        rows.push(&row);
        encode_columns(&rows, &schema);
    }
}

#[test]
fn cached_column_sizes_match_spark() {
    const BATCH_HEADER_BYTES: usize = 8;
    for case in load_cases::<(DataType, i64, i64, i64, usize)>("cached_columns") {
        let (data_type, modulus, run_length, step, expected_bytes) = &case;
        let mut rows = RowBatch::default();
        for id in 0..1000 {
            let number = if id % 7 == 0 {
                FieldValue::Null
            } else {
                FieldValue::Long(id % modulus / run_length * step)
            };
            let value = cast_value(number, &DataType::Long, data_type, false).unwrap();
            rows.push_with(|output| {
                UnsafeRowWriter::new(output, 1).write_value(value.as_field_value(), data_type)
            });
        }
        let encoded_bytes = encode_columns(&rows, &create_schema([data_type]));
        assert_eq!(encoded_bytes.len() - BATCH_HEADER_BYTES, *expected_bytes, "{case:?}");
    }
}

#[test]
fn type_names_round_trip_and_malformed_names_are_rejected() {
    for name in
        ["bigint", "decimal(38,38)", "map<string,array<int>>", "struct<a_1:date,`b ``c`:struct<d:binary>>"]
    {
        assert_eq!(name.parse::<DataType>().unwrap().to_string(), name);
    }
    assert_eq!(" Array < LONG >".parse(), Ok(DataType::array(DataType::Long)));
    for name in
        ["", "decimal(39,0)", "decimal(2,3)", "array<int", "map<int>", "int x", &"array<".repeat(100_000)]
    {
        assert!(name.parse::<DataType>().is_err(), "{name}");
    }
}
