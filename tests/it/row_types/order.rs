//! Sorting and range partitioning by keys of every type, in every direction and null order.

use serde_json::{Value as Json, json};
use spillbench::internals::{
    DataType, KeyField, Partitioner, RecordOrder, RowKey, RowOrder, SortBuffer, UnsafeRow, xxhash64_long,
};

use super::build_row;

const ROW_COUNT: i64 = 1500;

/// Returns each type with distinct values in ascending order, which include the boundaries of its sort words.
fn list_ascending_values() -> Vec<(DataType, Vec<Json>)> {
    let long_prefix = "a".repeat(200);
    let values = json!([
        ["boolean", ["false", "true"]],
        ["tinyint", ["-128", "-1", "0", "127"]],
        ["int", ["-2147483648", "-1", "0", "2147483647"]],
        ["date", ["1969-12-31", "1970-01-01", "1970-01-02"]],
        ["bigint", ["-2", "0", "1"]],
        ["bigint", ["-9223372036854775808", "-9223372036854775807", "0", "1", "9223372036854775807"]],
        ["float", ["-inf", "-1.5", "0", "1e-45", "inf", "nan"]],
        ["double", ["-inf", "-1e-300", "0", "1", "1.0000000000000002", "inf", "nan"]],
        ["decimal(12,2)", ["-0.01", "0", "9999999999.99"]],
        [
            "decimal(38,0)",
            [
                "-1e37",
                "-9223372036854775808",
                "-9223372036854775806",
                "-1",
                "0",
                "9223372036854775806",
                "9223372036854775807",
                "18446744073709551616",
                "18446744073709551617",
                "1e37"
            ]
        ],
        [
            "string",
            [
                "",
                "\0",
                "a",
                "a\0",
                "aaaaaaa",
                "aaaaaaa\0",
                "aaaaaaaa",
                long_prefix,
                format!("{long_prefix}a"),
                "é"
            ]
        ],
        ["array<int>", [[], [null], ["-1"], ["-1", null], ["-1", "0"], ["2"]]],
        ["struct<a:string,b:double>", [[null, "1"], ["a", null], ["a", "-1"], ["a", "nan"], ["b", "0"]]],
    ]);
    serde_json::from_value(values).unwrap()
}

/// A row, and the rank of each of its key fields in the key's order.
type RankedRow = (Vec<u8>, Vec<usize>);

/// Generates rows with a random value or a null per key field, followed by the row's id.
fn generate_rows(key: &RowKey, values: &[&Vec<Json>]) -> Vec<RankedRow> {
    let generate_row = |id: i64| {
        let id_text = json!(id.to_string());
        let (mut fields, ranks): (Vec<_>, Vec<_>) = (key.0.iter().zip(values))
            .map(|(field, values)| {
                let index = xxhash64_long(id, field.field_index as u64) as usize % (values.len() + 1);
                let rank = match (index == values.len(), field.nulls_first, field.is_descending) {
                    (true, true, _) => 0,
                    (true, false, _) => usize::MAX,
                    (false, _, true) => values.len() - index,
                    (false, _, false) => 1 + index,
                };
                ((values.get(index).unwrap_or(&Json::Null), &field.data_type), rank)
            })
            .unzip();
        fields.push((&id_text, &DataType::Long));
        (build_row(&fields), ranks)
    };
    (0..ROW_COUNT).map(generate_row).collect()
}

fn assert_key_order(key: RowKey, values: &[&Vec<Json>]) {
    let mut rows = generate_rows(&key, values);
    let order = RecordOrder { order: RowOrder::RowKey(key.clone()), row_start: 0 };
    let mut buffer = SortBuffer::default();
    for (row, _) in &rows {
        buffer.push(row, order.compute_first_word(row));
    }
    buffer.sort(&order);
    rows.sort_by(|left, right| left.1.cmp(&right.1));
    assert!(rows.iter().all(|(row, _)| buffer.next_record() == Some(row.as_slice())), "{key:?}");
    for [left, right] in rows.array_windows() {
        assert_eq!(order.compare(&left.0, &right.0), left.1.cmp(&right.1), "{key:?}");
    }

    let (bounds, bound_ranks): (Vec<_>, Vec<_>) = rows.iter().step_by(200).cloned().unzip();
    let mut partitioner = Partitioner::range(key.clone(), &bounds);
    for (row, ranks) in &rows {
        let expected = bound_ranks.partition_point(|bound| bound < ranks);
        assert_eq!(partitioner.get_partition(UnsafeRow(row)) as usize, expected, "{key:?}");
    }
}

#[test]
fn sort_is_stable_and_range_partitions_agree_with_it() {
    let columns = list_ascending_values();
    assert_key_order(RowKey(Vec::new()), &[]);
    for (index, first_column) in columns.iter().enumerate() {
        for variant in 0..4 {
            let second_column = &columns[(index + variant + 1) % columns.len()];
            let create_field = |field_index: usize, data_type: &DataType| KeyField {
                field_index,
                data_type: data_type.clone(),
                is_descending: (variant + field_index) & 1 != 0,
                nulls_first: variant & 2 != 0,
            };
            let fields = [create_field(0, &first_column.0), create_field(1, &second_column.0)];
            assert_key_order(RowKey(fields[..1].to_vec()), &[&first_column.1]);
            assert_key_order(RowKey(fields.to_vec()), &[&first_column.1, &second_column.1]);
        }
    }
}
