//! Aggregates and joins, with skew mitigations that preserve the query's output.

use super::errors::create_option_error;
use super::frame::{DataFrame, KEY, create_key_list, create_sum};
use crate::diagnostic::Diagnostic;
use crate::plan::expressions::NamedExpression;
use crate::plan::query::Query;
use crate::plan::stage::GeneratorSource;
use crate::row::aggregation::Aggregation;
use crate::row::expression::Expression;
use crate::scenario::{JoinStrategy, Step};

/// With `salts`, aggregates by key and salt, then sums the partial results by key.
pub fn build_aggregate(
    step: &Step,
    frame: DataFrame,
    functions: Vec<(String, Aggregation<String>)>,
) -> Result<DataFrame, Diagnostic> {
    let Some(salting) = Salting::from_step(step, &frame)? else {
        return Ok(frame.aggregate(create_key_list(), functions));
    };
    let merge_functions = functions.iter().map(|(name, _)| (name.clone(), create_sum(name))).collect();
    Ok(salting
        .add_salt_column(frame)
        .aggregate(Salting::list_keys(), functions)
        .aggregate(create_key_list(), merge_functions))
}

/// With `broadcast_keys`, the union of a broadcast join of those keys and the step's join of the others.
pub fn build_join(step: &Step, left: DataFrame, right: DataFrame) -> Result<DataFrame, Diagnostic> {
    let Some(keys) = step.broadcast_keys.as_ref().filter(|keys| !keys.is_empty()) else {
        return build_salted_join(step, left, right);
    };
    let is_hot = left.build_key_condition("broadcast_keys", keys)?;
    let hot_join = left.clone().filter(is_hot.clone()).join(
        right.clone().filter(is_hot.clone()),
        create_key_list(),
        step.how.unwrap_or_default(),
        Some(JoinStrategy::Broadcast),
    );
    let is_cold = is_hot.negate();
    let cold_join = build_salted_join(step, left.filter(is_cold.clone()), right.filter(is_cold))?;
    Ok(DataFrame { query: Query::Union { inputs: vec![hot_join.query, cold_join.query] } })
}

/// With `salts`, assigns each left row one salt, and replicates each right row for every salt of its key.
fn build_salted_join(step: &Step, left: DataFrame, right: DataFrame) -> Result<DataFrame, Diagnostic> {
    let join_type = step.how.unwrap_or_default();
    let Some(salting) = Salting::from_step(step, &left)? else {
        return Ok(left.join(right, create_key_list(), join_type, step.strategy));
    };
    check_salt_name(&right)?;
    let copy_count = salting.build_conditional(Expression::long(salting.salt_count), 1);
    let right = right.with_operator(|input| Query::Generate {
        source: GeneratorSource::Sequence(copy_count),
        is_outer: false,
        position: None,
        item: SALT.to_owned(),
        input,
    });
    let join_frame =
        salting.add_salt_column(left).join(right, Salting::list_keys(), join_type, step.strategy);
    let mut columns = join_frame.column_names();
    columns.retain(|name| name != SALT);
    Ok(join_frame.select(columns))
}

/// The name of the column that a salted step adds.
pub const SALT: &str = "salt";

fn check_salt_name(frame: &DataFrame) -> Result<(), Diagnostic> {
    if frame.column_names().iter().any(|name| name == SALT) {
        let message = format!("`salts` adds the column `{SALT}`, which the step's input already has");
        return Err(create_option_error("salts", message, "rename that column"));
    }
    Ok(())
}

struct Salting {
    salt_count: i64,
    /// Selects the rows to salt. `None` salts all rows.
    condition: Option<NamedExpression>,
}

impl Salting {
    fn from_step(step: &Step, frame: &DataFrame) -> Result<Option<Self>, Diagnostic> {
        let condition = match (&step.salt_keys, step.salts) {
            (Some(_), None) => {
                return Err(create_option_error(
                    "salt_keys",
                    "`salt_keys` needs `salts`",
                    "add a line such as `salts = 10`",
                ));
            }
            (Some(keys), _) if keys.is_empty() => {
                return Err(create_option_error(
                    "salt_keys",
                    "`salt_keys` is empty",
                    "list a key, or remove `salt_keys` to salt all keys",
                ));
            }
            (keys, _) => {
                keys.as_ref().map(|keys| frame.build_key_condition("salt_keys", keys)).transpose()?
            }
        };
        if step.salts.is_some() {
            check_salt_name(frame)?;
        }
        Ok(step
            .salts
            .filter(|salt_count| *salt_count > 1)
            .map(|salt_count| Self { salt_count: salt_count.into(), condition }))
    }

    fn list_keys() -> Vec<String> {
        vec![KEY.to_owned(), SALT.to_owned()]
    }

    fn build_conditional(&self, salted_value: NamedExpression, default_value: i64) -> NamedExpression {
        match &self.condition {
            None => salted_value,
            Some(condition) => Expression::Case {
                branches: vec![(condition.clone(), salted_value)],
                otherwise: Box::new(Expression::long(default_value)),
            },
        }
    }

    /// The salt is a hash of the row. After a shuffle it hashes only the first two columns, because
    /// referencing the others would prevent their pruning from that shuffle, unlike `rand()`.
    fn add_salt_column(&self, frame: DataFrame) -> DataFrame {
        let mut columns = frame.column_names();
        if !frame.is_scan() {
            columns.truncate(2);
        }
        frame.with_column(
            SALT,
            self.build_conditional(Expression::HashModulo { columns, modulus: self.salt_count }, 0),
        )
    }
}
