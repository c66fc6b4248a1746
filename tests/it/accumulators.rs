//! The results and the serialized buffers of the aggregate functions.

use spillbench::internals::FieldValue::{Bytes, Decimal, Double, Long, Null};
use spillbench::internals::{
    Accumulator, AggregateFunction, DataType, FieldValue, ObjectBufferKind, Percentages, UnsafeRow,
    UnsafeRowWriter, format_value, xxhash64_long,
};

fn accumulate(function: &AggregateFunction, data_type: &DataType, values: &[FieldValue<'_>]) -> Accumulator {
    let mut accumulator = Accumulator::new(function, std::slice::from_ref(data_type));
    values.iter().for_each(|&value| accumulator.add_value(value));
    accumulator
}

fn write_buffer_row(
    function: &AggregateFunction,
    data_type: &DataType,
    values: &[FieldValue<'_>],
) -> Vec<u8> {
    let mut row = Vec::new();
    let field_count = function.list_buffer_types(std::slice::from_ref(data_type)).len();
    accumulate(function, data_type, values).write_buffer(&mut UnsafeRowWriter::new(&mut row, field_count));
    row
}

/// Aggregates each of `partitions`, merges their buffers, and formats the result.
fn merge_partitions<'a>(
    function: &AggregateFunction,
    data_type: &DataType,
    partitions: impl IntoIterator<Item = &'a [FieldValue<'a>]>,
) -> (String, bool) {
    let mut total = accumulate(function, data_type, &[]);
    for values in partitions {
        total.merge_buffer(UnsafeRow(&write_buffer_row(function, data_type, values)), 0);
    }
    let result_type = function.resolve_type(std::slice::from_ref(data_type)).unwrap();
    let mut row = Vec::new();
    total.write_result(&mut UnsafeRowWriter::new(&mut row, 1));
    (format_value(UnsafeRow(&row).get_value(0, &result_type), &result_type), total.has_overflowed())
}

/// Spark's `pmod(xxhash64(id), modulus)` for `id` in `0..count`.
fn generate_longs(count: i64, modulus: i64) -> Vec<FieldValue<'static>> {
    (0..count).map(|id| Long((xxhash64_long(id, 42) as i64).rem_euclid(modulus))).collect()
}

fn create_approx_percentile(percentage: f64, accuracy: u32) -> AggregateFunction {
    AggregateFunction::ApproxPercentile { percentages: Percentages::One(percentage), accuracy }
}

#[test]
fn result_is_equal_for_every_split_into_two_buffers() {
    use AggregateFunction::*;
    let percentile = |percentage| Percentile(Percentages::One(percentage));
    let integers = [Null, Long(4), Long(-3), Long(4), Long(10)];
    let strings = [Null, Bytes(b"pear"), Bytes(b""), Bytes(b"plums and more")];
    let cases: &[(AggregateFunction, &str, &[FieldValue], &str)] = &[
        (Count, "int", &integers, "4"),
        (Count, "int", &[Null], "0"),
        (Sum, "int", &integers, "15"),
        (Sum, "bigint", &[Null, Null], "null"),
        (Sum, "float", &[Double(0.5), Null, Double(-2.0)], "-1.5"),
        (Sum, "decimal(8,2)", &integers, "0.15"),
        (Sum, "decimal(9,2)", &integers, "0.15"),
        (Sum, "decimal(9,2)", &[Null], "null"),
        (Sum, "decimal(30,0)", &[Decimal(1 << 70), Decimal(-1 << 71)], "-1180591620717411303424"),
        (Average, "int", &integers, "3.75"),
        (Average, "int", &[Null], "null"),
        (Average, "decimal(11,2)", &[Long(1), Long(1), Null, Long(0)], "0.006667"),
        (Average, "decimal(12,2)", &[Long(-1), Long(-1), Null, Long(0)], "-0.006667"),
        (Min, "int", &integers, "-3"),
        (Max, "decimal(20,0)", &[Decimal(-7), Null, Decimal(300), Decimal(2)], "300"),
        (Max, "double", &[Double(1.5), Double(f64::NAN), Double(f64::INFINITY)], "NaN"),
        (Min, "string", &strings, ""),
        (Max, "string", &strings, "plums and more"),
        (Max, "string", &[Null], "null"),
        (First { ignores_nulls: true }, "int", &integers, "4"),
        (First { ignores_nulls: false }, "int", &integers, "null"),
        (First { ignores_nulls: true }, "string", &strings, "pear"),
        (First { ignores_nulls: false }, "string", &strings, "null"),
        (CollectList, "int", &integers, "[4, -3, 4, 10]"),
        (CollectList, "string", &[Null], "[]"),
        (CollectSet, "double", &[Double(-0.0), Null, Double(0.0), Double(0.5)], "[0.0, 0.5]"),
        (percentile(0.75), "int", &integers, "5.5"),
        (percentile(0.25), "double", &[Double(-1.0), Double(2.0), Double(-2.0)], "-1.5"),
        (percentile(0.5), "decimal(20,1)", &[Decimal(10), Decimal(20)], "1.5"),
        (percentile(0.5), "int", &[Null], "null"),
        (Percentile(Percentages::List(vec![1.0, 0.0])), "decimal(4,1)", &[Long(5), Long(25)], "[2.5, 0.5]"),
        (create_approx_percentile(0.5, 10_000), "int", &integers, "4"),
        (create_approx_percentile(1.0, 10_000), "decimal(9,2)", &integers, "0.10"),
        (ApproxCountDistinct { relative_error: 0.05 }, "int", &integers, "3"),
        (ApproxCountDistinct { relative_error: 0.01 }, "string", &strings, "3"),
    ];
    for (function, type_name, values, expected) in cases {
        for split_index in 0..=values.len() {
            let (first, second) = values.split_at(split_index);
            let result = merge_partitions(function, &type_name.parse().unwrap(), [first, second]);
            assert_eq!(result, (expected.to_string(), false), "{function:?} of {type_name} at {split_index}");
        }
    }
}

#[test]
fn overflowing_decimal_sum_stays_null_after_a_merge() {
    let largest = Decimal(10i128.pow(38) - 1);
    let partitions = [&[largest, Decimal(1)][..], &[Decimal(-5)]];
    for function in [AggregateFunction::Sum, AggregateFunction::Average] {
        let result = merge_partitions(&function, &"decimal(38,0)".parse().unwrap(), partitions);
        assert_eq!(result, ("null".to_owned(), true), "{function:?}");
    }
}

#[test]
fn quantile_summary_has_the_sample_count_of_spark() {
    // Measured in Spark 4.3.0, as the mean of two tasks.
    for (accuracy, value_count, expected_count) in [
        (10_000, 15_000, 12_500.0),
        (10_000, 50_000, 19_139.0),
        (10_000, 60_000, 15_303.0),
        (10_000, 100_000, 11_599.0),
        (10_000, 230_000, 8_892.5),
        (10_000, 1_000_000, 7_684.0),
        (100, 500, 186.0),
        (100, 230_000, 78.5),
        (1_000, 230_000, 790.5),
        (100_000, 500_000, 113_411.5),
    ] {
        let function = create_approx_percentile(0.5, accuracy);
        let row = write_buffer_row(&function, &DataType::Long, &generate_longs(value_count, 1_000_000_000));
        let kind = ObjectBufferKind::Quantiles { accuracy };
        for (bytes, tolerance) in [
            (UnsafeRow(&row).get_bytes(0).len() as f64, 0.06),
            (kind.estimate_serialized_bytes(value_count as f64, 0.0), 0.14),
        ] {
            let error = (bytes / 24.0 - 1.0) / expected_count - 1.0;
            assert!(error.abs() < tolerance, "{value_count} values at accuracy {accuracy}: {error}");
        }
    }
}

#[test]
fn merged_approximations_are_within_their_error() {
    const VALUE_COUNT: i64 = 120_000;
    let values = Vec::from_iter((0..VALUE_COUNT).map(|index| Long(index * 7919 % VALUE_COUNT)));
    for partition_length in [1_000, 70_000] {
        let evaluate = |function| -> f64 {
            merge_partitions(&function, &DataType::Long, values.chunks(partition_length)).0.parse().unwrap()
        };
        for percentage in [0.0, 0.37, 0.99] {
            let rank = evaluate(create_approx_percentile(percentage, 200)) as i64 + 1;
            let expected_rank = (percentage * VALUE_COUNT as f64).ceil() as i64;
            assert!((rank - expected_rank).abs() <= VALUE_COUNT / 200, "{rank} at {percentage}");
        }
        let distinct_count = evaluate(AggregateFunction::ApproxCountDistinct { relative_error: 0.05 });
        assert!((distinct_count / VALUE_COUNT as f64 - 1.0).abs() < 0.15, "{distinct_count}");
    }
}

#[test]
fn estimated_buffer_size_equals_the_serialized_size() {
    use AggregateFunction::*;
    let values = generate_longs(301, 100);
    for function in
        [CollectList, CollectSet, Percentile(Percentages::One(0.5)), create_approx_percentile(0.5, 1000)]
    {
        for data_type in [DataType::Byte, DataType::Date, DataType::Long] {
            let size = accumulate(&function, &data_type, &values).measure_buffer().unwrap();
            assert_eq!(
                ObjectBufferKind::new(&function, &data_type).unwrap().compute_serialized_bytes(size),
                UnsafeRow(&write_buffer_row(&function, &data_type, &values)).get_bytes(0).len() as u64,
                "{function:?} of {data_type}"
            );
        }
    }
}

#[test]
fn set_buffer_is_independent_of_the_insertion_order() {
    let mut values = generate_longs(200, 1_000_000);
    let row = write_buffer_row(&AggregateFunction::CollectSet, &DataType::Long, &values);
    values.reverse();
    assert_eq!(write_buffer_row(&AggregateFunction::CollectSet, &DataType::Long, &values), row);
}
