//! `explode` and its variants.

use sqlparser::ast::{Expr, Ident};

use super::Analyzer;
use super::error::{SqlError, SqlResult};
use super::function::Call;
use super::scope::Scope;
use crate::plan::expressions::NamedExpression;
use crate::plan::query::Query;
use crate::plan::stage::GeneratorSource;
use crate::row::DataType;
use crate::row::expression::{ArithmeticOperator, ComparisonOperator, Expression};

/// The functions that emit a row per item.
pub const GENERATOR_NAMES: [&str; 4] = ["explode", "explode_outer", "posexplode", "posexplode_outer"];

/// The parameters of a [`Query::Generate`].
pub struct Generator {
    pub source: GeneratorSource<String>,
    pub is_outer: bool,
    position: Option<String>,
    item: String,
}

impl Generator {
    /// The ids of the columns that it adds.
    pub fn list_columns(&self) -> impl Iterator<Item = &String> {
        self.position.iter().chain([&self.item])
    }

    /// Applies the generator to the rows of `input`.
    pub fn apply(self, input: Query) -> Query {
        let Self { source, is_outer, position, item } = self;
        Query::Generate { source, is_outer, position, item, input: Box::new(input) }
    }
}

impl Analyzer<'_> {
    /// Returns the generator of `call`, and the name and value of each of its outputs.
    pub(super) fn analyze_generator(
        &mut self,
        call: &Call,
        aliases: &[Ident],
        scope: &mut Scope,
    ) -> SqlResult<(Generator, Vec<(String, NamedExpression)>)> {
        call.check_argument_count(1, 1)?;
        let has_position = call.name.starts_with("pos");
        let mut names = if has_position { vec!["pos", "col"] } else { vec!["col"] };
        let (source, position, item, mut values);
        if let Some(list) = Call::match_plain(call.arguments[0], &["sequence", "array"]) {
            item = self.create_column("index", DataType::Long);
            position = None;
            let index = Expression::Column(item.clone());
            let (item_count, value) = self.analyze_item_list(&list, &index, scope)?;
            source = GeneratorSource::Sequence(Expression::long(item_count));
            values = vec![index.cast(DataType::Int), value];
        } else {
            let array = self.analyze_expression(call.arguments[0], scope)?;
            item = match self.get_type(&array) {
                DataType::Array(item_type) => self.create_column("col", (*item_type).clone()),
                DataType::Map(_) => return Err(call.create_unsupported_error("of a map")),
                data_type => {
                    let message =
                        format!("type mismatch: `{}` takes an array, but this is {data_type}", call.name);
                    return Err(SqlError::in_expression(message, call.arguments[0]));
                }
            };
            position = has_position.then(|| self.create_column("pos", DataType::Int));
            source = GeneratorSource::Array(array);
            values = position.iter().chain([&item]).cloned().map(Expression::Column).collect();
        }
        if scope.windows.iter().any(|(id, _)| source.get_expression().list_columns().contains(&id)) {
            return Err(call.create_unsupported_error("of a window function"));
        }
        if !aliases.is_empty() {
            if aliases.len() != names.len() {
                let message =
                    format!("`{}` has {} columns, but {} aliases", call.name, names.len(), aliases.len());
                return Err(SqlError::new(message, aliases[0].span));
            }
            names = aliases.iter().map(|alias| alias.value.as_str()).collect();
        }
        values.drain(..values.len() - names.len());
        let generator = Generator { source, is_outer: call.name.ends_with("_outer"), position, item };
        Ok((generator, names.into_iter().map(str::to_owned).zip(values).collect()))
    }

    /// Returns the length of a call of `sequence` or `array`, and its item at `index`.
    fn analyze_item_list(
        &mut self,
        list: &Call,
        index: &NamedExpression,
        scope: &mut Scope,
    ) -> SqlResult<(i64, NamedExpression)> {
        let node: &Expr = list.node;
        list.check_argument_count(1, usize::MAX)?;
        let items = list.arguments.iter().map(|item| self.analyze_expression(item, scope));
        let items: Vec<_> = items.collect::<SqlResult<_>>()?;
        if list.name == "array" {
            let item_count = items.len() as i64;
            let is_selected =
                |item_index| index.clone().compare(ComparisonOperator::Equal, Expression::long(item_index));
            return Ok((
                item_count,
                self.build_case((0..item_count - 1).map(is_selected).collect(), items, node)?,
            ));
        }
        let items = self.unify_types(items, false, node)?;
        let bounds: Option<Vec<_>> = items.iter().map(|item| self.get_integer(item)).collect();
        match bounds.as_deref() {
            Some(&[start, end])
                if end.checked_sub(start).is_some_and(|length| (0..i32::MAX.into()).contains(&length)) =>
            {
                let value = self.build_arithmetic(
                    ArithmeticOperator::Add,
                    [index.clone(), Expression::long(start)],
                    node,
                )?;
                Ok((end - start + 1, self.cast_to(value, &self.get_type(&items[0]))))
            }
            _ => Err(list.create_unsupported_error("other than of two ascending integer literals")),
        }
    }
}
