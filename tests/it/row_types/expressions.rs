//! Expression evaluation: casts and arithmetic against a recording of Spark, conditionals, and batches.

use serde_json::{Value as Json, json};
use spillbench::internals::{
    ArithmeticError, ArithmeticOperator, ComparisonOperator, DataType, RowBatch, RowPredicate, RowProjector,
    UnsafeRow, Value, fold_constant, format_value,
};

use super::{build_row, create_schema, load_cases, parse_value};

type Expression = spillbench::internals::Expression<usize>;
/// The text of a result, `!` and the class of an error, or `None` for a null.
type Outcome = Option<String>;

fn create_literal(text: &str, data_type: DataType) -> Expression {
    Expression::Literal { value: parse_value(text, &data_type), data_type }
}

fn create_arithmetic(
    operator: ArithmeticOperator,
    left: Expression,
    right: Expression,
    data_type: DataType,
) -> Expression {
    Expression::Arithmetic { operator, left: Box::new(left), right: Box::new(right), data_type }
}

fn evaluate_constant(expression: &Expression, is_ansi: bool) -> Outcome {
    match fold_constant(&expression.clone().cast(DataType::String), is_ansi) {
        Ok(Value::String(text)) => Some(text),
        Ok(_) => None,
        Err(error) => Some(format!("!{}", error.to_string().split(['[', ']']).nth(1).unwrap())),
    }
}

/// Asserts that each expression has Spark's outcomes, with and without ANSI mode.
fn assert_outcomes(cases: impl Iterator<Item = (Expression, [Outcome; 2])>) {
    let mismatches = Vec::from_iter(cases.filter_map(|(expression, expected)| {
        let actual = [true, false].map(|is_ansi| evaluate_constant(&expression, is_ansi));
        (actual != expected).then(|| format!("{expression:?}: {actual:?}, expected {expected:?}"))
    }));
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn casts_match_spark() {
    let cases = load_cases::<(DataType, String, DataType, Outcome, Outcome)>("casts");
    assert_outcomes(cases.into_iter().map(
        |(source_type, text, target_type, ansi_outcome, legacy_outcome)| {
            let mut outcomes = [ansi_outcome, legacy_outcome];
            if target_type == DataType::Float {
                // Java 17, unlike later versions, writes some floats with a redundant digit.
                for text in outcomes.iter_mut().flatten() {
                    *text = format_value(parse_value(text, &target_type).as_field_value(), &target_type);
                }
            }
            (create_literal(&text, source_type).cast(target_type), outcomes)
        },
    ));
}

#[test]
fn arithmetic_matches_spark() {
    type Case = (ArithmeticOperator, DataType, String, DataType, String, DataType, Outcome, Outcome);
    assert_outcomes(load_cases::<Case>("arithmetic").into_iter().map(|case| {
        let (operator, left_type, left, right_type, right, data_type, ansi_outcome, legacy_outcome) = case;
        let [left, right] = [create_literal(&left, left_type), create_literal(&right, right_type)];
        (create_arithmetic(operator, left, right, data_type), [ansi_outcome, legacy_outcome])
    }));
}

fn divide_ten_by(divisor: Expression) -> Expression {
    create_arithmetic(ArithmeticOperator::IntegralDivide, Expression::long(10), divisor, DataType::Long)
}

#[test]
fn logic_is_three_valued_and_skipped_operands_do_not_fail() {
    use ComparisonOperator::{Equal, Greater, NullSafeEqual};
    const ERROR: Option<&str> = Some("!DIVIDE_BY_ZERO");
    let boolean = Expression::boolean;
    let null = || Expression::null(DataType::Boolean);
    let failing = || divide_ten_by(Expression::long(0)).compare(Equal, Expression::long(1));
    let double = |text| create_literal(text, DataType::Double);
    let choose = |condition, result, otherwise| Expression::Case {
        branches: vec![(boolean(false), failing()), (condition, result)],
        otherwise: Box::new(otherwise),
    };
    let is_in = |values| Expression::In { operand: Box::new(Expression::long(-1)), values };
    for (expression, expected) in [
        (null().and(boolean(false)), Some("false")),
        (null().and(boolean(true)), None),
        (null().or(boolean(true)), Some("true")),
        (null().or(boolean(false)), None),
        (null().negate(), None),
        (boolean(false).and(failing()), Some("false")),
        (boolean(true).or(failing()), Some("true")),
        (null().and(failing()), ERROR),
        (failing().or(boolean(true)), ERROR),
        (failing().is_null(), ERROR),
        (null().compare(Equal, failing()), None),
        (null().compare(NullSafeEqual, null()), Some("true")),
        (null().compare(NullSafeEqual, boolean(false)), Some("false")),
        (boolean(false).compare(NullSafeEqual, null()), Some("false")),
        (null().compare(NullSafeEqual, failing()), ERROR),
        (double("NaN").compare(Equal, double("NaN")), Some("true")),
        (double("NaN").compare(Greater, double("inf")), Some("true")),
        (double("-0.0").compare(Equal, double("0")), Some("true")),
        (choose(boolean(true), null(), failing()), None),
        (choose(null(), failing(), boolean(true)), Some("true")),
        (choose(failing(), null(), null()), ERROR),
        (Expression::Coalesce(vec![null(), boolean(false), failing()]), Some("false")),
        (is_in(vec![Value::Long(3), Value::Null, Value::Long(-1)]), Some("true")),
        (is_in(vec![Value::Long(3), Value::Null]), None),
        (is_in(vec![Value::Long(3)]), Some("false")),
    ] {
        assert_eq!(evaluate_constant(&expression, true).as_deref(), expected, "{expression:?}");
    }
}

#[test]
fn filter_evaluates_a_conjunct_only_where_earlier_ones_are_true() {
    let schema = create_schema([&DataType::Long]);
    let mut input = RowBatch::default();
    (0..5000).for_each(|id| input.push(&build_row(&[(&json!((id % 5).to_string()), &DataType::Long)])));
    let exceeds =
        |operand: Expression, limit| operand.compare(ComparisonOperator::Greater, Expression::long(limit));
    let is_positive = exceeds(Expression::Column(0), 0);
    let has_large_quotient = exceeds(divide_ten_by(Expression::Column(0)), 3);
    for (condition, is_ansi, expected) in [
        (is_positive.clone().and(has_large_quotient.clone()), true, Ok(2000)),
        (has_large_quotient.clone().and(is_positive), true, Err(ArithmeticError::DivideByZero)),
        (has_large_quotient, false, Ok(2000)),
    ] {
        let mut output = RowBatch::default();
        let result = RowPredicate::new(&condition, &schema, is_ansi).filter_batch(&input, &mut output);
        assert_eq!(result.map(|()| output.len()), expected, "{condition:?}");
    }
}

#[test]
fn expand_interleaves_projections_in_bounded_batches() {
    const MAX_OUTPUT_BYTES: usize = 1000;
    let struct_type: DataType = "struct<a:int,b:array<string>>".parse().unwrap();
    let output_types = [DataType::Int, "struct<list:array<string>>".parse().unwrap()];
    let get_field = |index| Expression::Field { operand: Box::new(Expression::Column(0)), index };
    let projections = [
        [get_field(0), Expression::Struct(vec![("list".to_owned(), get_field(1))])],
        [Expression::Size(Box::new(get_field(1))), Expression::null(output_types[1].clone())],
    ];
    let mut input = RowBatch::default();
    let mut expected = Vec::new();
    for id in 1..3000 {
        let is_null = id % 3 == 0;
        let value = if is_null { Json::Null } else { json!([format!("-{id}"), [id.to_string(), null]]) };
        input.push(&build_row(&[(&value, &struct_type)]));
        expected.push(if is_null { "null {null}".to_owned() } else { format!("-{id} {{[{id}, null]}}") });
        expected.push(if is_null { "null null" } else { "2 null" }.to_owned());
    }

    let mut projector = RowProjector::from_projections(
        &mut projections.iter().map(|projection| projection.as_slice()),
        &create_schema([&struct_type]),
        true,
    );
    let mut actual = Vec::new();
    let mut is_consumed = false;
    while !is_consumed {
        let mut output = RowBatch::default();
        is_consumed = projector.project_until(&input, &mut output, MAX_OUTPUT_BYTES).unwrap();
        assert!(output.as_framed_bytes().len() < MAX_OUTPUT_BYTES + 100);
        actual.extend(output.iter().map(|row| {
            let format_field = |index: usize| {
                format_value(UnsafeRow(row).get_value(index, &output_types[index]), &output_types[index])
            };
            format!("{} {}", format_field(0), format_field(1))
        }));
    }
    assert_eq!(actual, expected);
}
