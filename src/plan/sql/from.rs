//! The `from` clause: tables, subqueries, joins and lateral views.

use sqlparser::ast::{
    self, Expr, Ident, JoinConstraint, JoinOperator, LateralView, Select, Spanned, TableAlias, TableFactor,
    TableWithJoins,
};

use super::error::{SqlError, SqlResult};
use super::function::Call;
use super::generator::GENERATOR_NAMES;
use super::scope::{Clause, Relation, Scope, ScopeColumn, is_same_name};
use super::{Analyzer, check_operator_count};
use crate::plan::expressions::{NamedExpression, as_key_pair, combine_conjuncts, split_conjuncts};
use crate::plan::query::{Query, format_missing_table_help};
use crate::plan::stage::JoinKind;
use crate::row::expression::{ComparisonOperator, Expression};

impl Analyzer<'_> {
    pub(super) fn analyze_from(&mut self, select: &Select) -> SqlResult<Relation> {
        let mut relation = None;
        for tables in &select.from {
            relation = Some(self.analyze_joins(relation, tables)?);
        }
        let relation = relation
            .ok_or_else(|| SqlError::unsupported("a select without `from`", select.select_token.0.span))?;
        select.lateral_views.iter().try_fold(relation, |relation, view| self.add_lateral_view(relation, view))
    }

    /// In Spark a comma is a join that binds as tightly as `join`, so `left` is the start of the chain.
    fn analyze_joins(&mut self, left: Option<Relation>, tables: &TableWithJoins) -> SqlResult<Relation> {
        let mut relation = self.analyze_table_factor(&tables.relation)?;
        if let Some(left) = left {
            relation = join_relations(left, relation, JoinKind::Inner, None);
            check_operator_count(&relation.query, || tables.relation.span())?;
        }
        for join in &tables.joins {
            relation = self.analyze_join(relation, join)?;
            check_operator_count(&relation.query, || join.relation.span())?;
        }
        Ok(relation)
    }

    fn analyze_table_factor(&mut self, factor: &TableFactor) -> SqlResult<Relation> {
        match factor {
            TableFactor::Table {
                name,
                alias,
                args: None,
                with_hints,
                version: None,
                with_ordinality: false,
                partitions,
                json_path: None,
                sample: None,
                index_directives,
                inheritance: None,
            } if with_hints.is_empty() && partitions.is_empty() && index_directives.is_empty() => {
                let [Some(name)] = Vec::from_iter(name.0.iter().map(|part| part.as_ident()))[..] else {
                    let error = SqlError::new(format!("no table `{name}`"), name.span());
                    return Err(
                        error.with_help("name a table of the scenario, without a catalog or a schema")
                    );
                };
                let relation = self.resolve_table(name)?;
                let columns = alias.as_ref().map_or(&[][..], |alias| &alias.columns);
                self.apply_alias(relation, alias.as_ref().map_or(name, |alias| &alias.name), columns)
            }
            TableFactor::Derived { lateral: false, subquery, alias, sample: None } => {
                self.analyze_aliased(alias.as_ref(), |analyzer| analyzer.analyze_query(subquery))
            }
            TableFactor::NestedJoin { table_with_joins, alias } => self
                .analyze_aliased(alias.as_ref(), |analyzer| analyzer.analyze_joins(None, table_with_joins)),
            _ => Err(SqlError::unsupported("this kind of table", factor.span())),
        }
    }

    /// Runs `analyze`. An alias hides the relations inside from the hints outside.
    fn analyze_aliased(
        &mut self,
        alias: Option<&TableAlias>,
        analyze: impl FnOnce(&mut Self) -> SqlResult<Relation>,
    ) -> SqlResult<Relation> {
        let Some(alias) = alias else { return analyze(self) };
        let outer_hints = std::mem::take(&mut self.hints);
        let relation = analyze(self);
        self.hints = outer_hints;
        self.apply_alias(relation?, &alias.name, &alias.columns)
    }

    fn apply_alias(
        &mut self,
        mut relation: Relation,
        name: &Ident,
        columns: &[ast::TableAliasColumnDef],
    ) -> SqlResult<Relation> {
        relation.columns.retain(|column| !column.is_hidden);
        rename_columns(&mut relation, name, columns)?;
        relation.columns.iter_mut().for_each(|column| column.qualifier = Some(name.value.clone()));
        relation.hint = self.find_join_hint(name).or(relation.hint);
        Ok(relation)
    }

    /// A copy of the common table expression or view `name`, with new column ids.
    fn resolve_table(&mut self, name: &Ident) -> SqlResult<Relation> {
        let common_table = self.common_tables.iter().rfind(|(other, ..)| is_same_name(other, &name.value));
        let (relation, item_count) = match common_table {
            Some((_, relation, item_count)) => (relation.clone(), *item_count),
            None => (self.resolve_view(name)?, 0),
        };
        self.add_items(item_count, || name.span)?;
        let Relation { query, mut columns, hint } = relation;
        let mut projection = Vec::new();
        for (column, field) in columns.iter_mut().zip(query.schema()) {
            column.id = self.create_column(&column.name, field.data_type);
            projection.push((column.id.clone(), Expression::Column(field.name)));
        }
        Ok(Relation { query: query.select(projection), columns, hint })
    }

    fn resolve_view(&mut self, name: &Ident) -> SqlResult<Relation> {
        let views = self.views;
        let view = views
            .get_key_value(&name.value)
            .or(views.iter().find(|(other, _)| is_same_name(other, &name.value)));
        let Some((view_name, &view)) = view else {
            let names = views.keys().chain(self.common_tables.iter().map(|(name, ..)| name));
            return Err(SqlError::new(format!("no table `{}`", name.value), name.span)
                .with_suggestion(&name.value, names.map(String::as_str))
                .with_help(format_missing_table_help(&name.value)));
        };
        if view.is_spark_only() {
            return Err(SqlError::unsupported(format!("the query of `{view_name}`"), name.span));
        }
        if !self.view_names.contains(view_name) {
            self.view_names.push(view_name.clone());
        }
        let mut query = view.clone();
        query.inline_statements();
        let columns =
            query.column_names().into_iter().map(|name| ScopeColumn::new(&name, name.clone())).collect();
        Ok(Relation { query, columns, hint: None })
    }

    fn analyze_join(&mut self, left: Relation, join: &ast::Join) -> SqlResult<Relation> {
        let (join_type, constraint) = match &join.join_operator {
            JoinOperator::Join(constraint)
            | JoinOperator::Inner(constraint)
            | JoinOperator::CrossJoin(constraint) => (JoinKind::Inner, constraint),
            JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => {
                (JoinKind::LeftOuter, constraint)
            }
            JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => {
                (JoinKind::RightOuter, constraint)
            }
            JoinOperator::FullOuter(constraint) => (JoinKind::FullOuter, constraint),
            JoinOperator::Semi(constraint) | JoinOperator::LeftSemi(constraint) => {
                (JoinKind::LeftSemi, constraint)
            }
            JoinOperator::Anti(constraint) | JoinOperator::LeftAnti(constraint) => {
                (JoinKind::LeftAnti, constraint)
            }
            _ => return Err(SqlError::unsupported("this kind of join", join.span())),
        };
        let right = self.analyze_table_factor(&join.relation)?;
        let mut key_names = Vec::new();
        let mut condition = None;
        match constraint {
            JoinConstraint::None => {}
            JoinConstraint::On(node) => {
                let columns = [left.columns.clone(), right.columns.clone()].concat();
                condition = Some(self.analyze_condition(node, &mut Scope::new(Clause::From, &columns))?);
            }
            JoinConstraint::Using(names) if names.iter().all(|name| name.0.len() == 1) => {
                key_names.extend(names.iter().filter_map(|name| name.0[0].as_ident().cloned()));
            }
            JoinConstraint::Natural => {
                let is_shared = |column: &&ScopeColumn| {
                    !column.is_hidden
                        && right
                            .columns
                            .iter()
                            .any(|other| !other.is_hidden && is_same_name(&other.name, &column.name))
                };
                let span = join.relation.span();
                key_names.extend(
                    left.columns.iter().filter(is_shared).map(|column| Ident::with_span(span, &column.name)),
                );
            }
            _ => return Err(SqlError::unsupported("this form of `using`", join.span())),
        }
        if !key_names.is_empty() {
            return self.join_using(left, right, join_type, &key_names);
        }
        let columns = [left.query.column_names(), right.query.column_names()];
        let conjuncts = condition.clone().map(split_conjuncts).unwrap_or_default();
        if join_type == JoinKind::FullOuter
            && !conjuncts.iter().any(|conjunct| as_key_pair(conjunct, &columns).is_some())
        {
            return Err(SqlError::unsupported(
                "a full join without an equality between its sides",
                join.span(),
            ));
        }
        Ok(join_relations(left, right, join_type, condition))
    }

    /// Each of `key_names` is output once, before the other columns.
    fn join_using(
        &mut self,
        left: Relation,
        right: Relation,
        join_type: JoinKind,
        key_names: &[Ident],
    ) -> SqlResult<Relation> {
        let mut conjuncts = Vec::new();
        let mut key_pairs = Vec::new();
        for name in key_names {
            let node = Expr::Identifier(name.clone());
            let mut resolve = |side: &Relation| {
                self.analyze_expression(&node, &mut Scope::new(Clause::From, &side.columns))
            };
            let keys = [resolve(&left)?, resolve(&right)?];
            conjuncts.push(self.build_comparison(ComparisonOperator::Equal, keys.clone(), &node)?);
            key_pairs.push((name, keys));
        }
        let mut relation = join_relations(left, right, join_type, combine_conjuncts(conjuncts));
        let mut key_columns = Vec::new();
        let mut merged_keys = Vec::new();
        for (name, keys) in key_pairs {
            for column in &mut relation.columns {
                column.is_hidden |= keys.contains(&column.to_expression());
            }
            let [left_key, right_key] = keys;
            let key = match join_type {
                JoinKind::RightOuter => right_key,
                JoinKind::FullOuter => Expression::Coalesce(self.unify_types(
                    vec![left_key, right_key],
                    false,
                    &Expr::Identifier(name.clone()),
                )?),
                _ => left_key,
            };
            key_columns.push(ScopeColumn::new(&name.value, self.get_or_add_column(&key, &mut merged_keys)));
        }
        relation.columns.splice(..0, key_columns);
        Ok(Relation { query: relation.query.append_columns(merged_keys), ..relation })
    }

    fn add_lateral_view(&mut self, mut relation: Relation, view: &LateralView) -> SqlResult<Relation> {
        let Some(call) = Call::match_plain(&view.lateral_view, &GENERATOR_NAMES) else {
            return Err(SqlError::unsupported_expression("this generator", &view.lateral_view));
        };
        let scope = &mut Scope::new(Clause::From, &relation.columns);
        let (mut generator, outputs) = self.analyze_generator(&call, &view.lateral_col_alias, scope)?;
        generator.is_outer |= view.outer;
        let qualifier =
            view.lateral_view_name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.clone());
        let mut computed_columns = Vec::new();
        for (name, value) in outputs {
            let column = ScopeColumn::new(&name, self.get_or_add_column(&value, &mut computed_columns));
            relation.columns.push(ScopeColumn { qualifier: qualifier.clone(), ..column });
        }
        relation.query = generator.apply(relation.query).append_columns(computed_columns);
        check_operator_count(&relation.query, || view.lateral_view.span())?;
        Ok(relation)
    }
}

/// Applies the column list of the alias `name`, if it has one.
pub fn rename_columns(
    relation: &mut Relation,
    name: &Ident,
    aliases: &[ast::TableAliasColumnDef],
) -> SqlResult<()> {
    if !aliases.is_empty() && aliases.len() != relation.columns.len() {
        let message =
            format!("`{}` has {} columns, but {} aliases", name.value, relation.columns.len(), aliases.len());
        return Err(SqlError::new(message, name.span));
    }
    relation
        .columns
        .iter_mut()
        .zip(aliases)
        .for_each(|(column, alias)| column.name.clone_from(&alias.name.value));
    Ok(())
}

fn join_relations(
    left: Relation,
    right: Relation,
    join_type: JoinKind,
    condition: Option<NamedExpression>,
) -> Relation {
    let query = Query::Join {
        join_type,
        condition,
        hints: [left.hint, right.hint],
        is_subquery: false,
        left: Box::new(left.query),
        right: Box::new(right.query),
    };
    let columns =
        if join_type.is_semi_or_anti() { left.columns } else { [left.columns, right.columns].concat() };
    Relation { query, columns, hint: None }
}
