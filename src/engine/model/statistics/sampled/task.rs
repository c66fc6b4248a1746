//! The rows of one task: a selection from a relation, and their order.

use std::sync::Arc;

use super::context::Context;
use super::frequency::TaskSplit;
use super::generate::GenerateOptions;
use super::limit::GroupLimitOptions;
use super::relation::Relation;
use super::restriction::MAX_SELECTIVE_FRACTION;
use super::scan::{find_ascending_column, scan_table};
use super::strata::{RowTotals, Selection, create_size_distribution, sum_classes};
use super::union::UnionKind;
use crate::engine::model::pipeline::{KeyGrowth, RowSizeDistribution};
use crate::plan::stage::{Join, JoinKind, JoinSide};
use crate::row::expression::{Expression, SortOrder};
use crate::row::hash::hash_to_partition;
use crate::row::window::Window;
use crate::row::{ArithmeticError, Schema};
use crate::scenario::Table;

/// A relation of which a stage's tasks have less than this fraction is thinned in a union.
const MIN_UNION_COVERAGE: f64 = 0.75;
const COVERAGE_STEPS_PER_DOUBLING: f64 = 8.0;

/// The statistics of one task's rows, or of those of a whole stage.
#[derive(Clone)]
pub struct TaskSample {
    pub(super) context: Arc<Context>,
    pub(super) relation: Arc<Relation>,
    pub(super) selection: Selection,
    pub(super) split: TaskSplit,
    pub rows: RowSizeDistribution,
    /// The task's rows per selected row. It differs from 1 where a count is known better than the sample gives it.
    pub(super) row_scale: f64,
    /// The order of the rows if `is_sorted`, and otherwise the one they have if an aggregate spills.
    pub(super) order: Vec<SortOrder<usize>>,
    pub is_sorted: bool,
    /// The bound that a group limit has put on the ranks.
    pub(super) max_rank: u64,
    /// The first column of a range shuffle that the rows are written to.
    pub(super) range_key: Option<usize>,
    /// For the buffers of a hash aggregate, the number of them in a part of its input.
    pub(super) key_growth: Option<KeyGrowth>,
    /// For the output of a scan, the fractions of the table's rows at which the task starts and ends.
    pub(super) scan_bounds: Option<[f64; 2]>,
}

impl TaskSample {
    /// The unordered rows of `relation` in `selection`, which is one of the tasks of `split`.
    pub(super) fn new(
        context: &Arc<Context>,
        relation: Arc<Relation>,
        selection: Selection,
        split: TaskSplit,
    ) -> Self {
        let sample = Self {
            context: Arc::clone(context),
            relation: Arc::clone(&relation),
            selection,
            split,
            rows: RowSizeDistribution::uniform(0, 0),
            row_scale: 1.0,
            order: Vec::new(),
            is_sorted: false,
            max_rank: u64::MAX,
            range_key: None,
            key_growth: None,
            scan_bounds: None,
        };
        sample.with_relation(relation)
    }

    /// `columns` of the rows that task `partition` scans.
    pub fn scan_table(context: &Arc<Context>, table: &Arc<Table>, columns: &[usize], partition: u32) -> Self {
        if let Some(bucket_count) = table.buckets {
            let scanned_columns =
                Vec::from_iter([0].into_iter().chain(columns.iter().copied().filter(|&column| column > 0)));
            let skipped_count = scanned_columns.len() - columns.len();
            let relation = scan_table(context, table, &scanned_columns)
                .shuffle_rows(context, Some(&[0]))
                .select_columns(context, &Vec::from_iter(skipped_count..scanned_columns.len()));
            let all_pins = Selection::all_rows(&relation).pins;
            let pins =
                all_pins.iter().copied().filter(|&pin| hash_to_partition(pin, bucket_count) == partition);
            let selection =
                Selection { pins: pins.collect(), ..Selection::from_fraction(1.0 / f64::from(bucket_count)) };
            return Self::new(
                context,
                relation,
                selection,
                TaskSplit { unit_set_count: bucket_count.into(), range_count: 1.0 },
            );
        }
        let (relation, row_ids) = (scan_table(context, table, columns), table.get_row_id_range(partition));
        let selection =
            Selection::from_fraction((row_ids.end - row_ids.start) as f64 / table.rows.max(1) as f64);
        let split = TaskSplit {
            unit_set_count: relation.properties.scan_task_count.unwrap_or(1.0),
            range_count: 1.0,
        };
        let is_row_id = |&column: &usize| match table.columns.get(column) {
            Some(column) => column.unique && column.hot_share + column.null_share == 0.0,
            None => column == 0 && table.unique_keys && table.hot_share + table.null_share == 0.0,
        };
        let sorted_column = match table.files {
            Some(_) => *relation.get_derived(context, (), || find_ascending_column(&relation.sample)),
            None => columns.iter().position(is_row_id),
        };
        let order = Vec::from_iter(sorted_column.map(SortOrder::ascending));
        let scan_bounds =
            Some([row_ids.start, row_ids.end].map(|row_id| row_id as f64 / table.rows.max(1) as f64));
        Self {
            is_sorted: !order.is_empty(),
            order,
            scan_bounds,
            ..Self::new(context, relation, selection, split)
        }
    }

    /// Concatenates the rows of several tasks, which have `schema`.
    pub fn merge_all(context: &Arc<Context>, inputs: &[&Self], schema: &Schema) -> Self {
        let [first, others @ ..] = inputs else {
            let relation =
                Relation::create_empty(context, schema.iter().map(|field| field.data_type.clone()).collect());
            return Self::new(context, relation, Selection::from_fraction(1.0), TaskSplit::SINGLE_TASK);
        };
        if others.is_empty() {
            return (*first).clone();
        }
        // For each relation, the fraction of its unpinned rows in any of the inputs.
        let mut parts = Vec::<(Arc<Relation>, f64)>::new();
        for input in inputs {
            let fraction = input.selection.unit_fraction * input.selection.input_fraction;
            match parts.iter_mut().find(|(relation, _)| relation.id == input.relation.id) {
                Some((_, sum)) => *sum += fraction,
                None => parts.push((Arc::clone(&input.relation), fraction)),
            }
        }
        let total_count: f64 = parts.iter().map(|(relation, _)| relation.row_count).sum();
        let selected_count: f64 =
            parts.iter().map(|(relation, fraction)| relation.row_count * fraction).sum();
        let unit_fraction = (selected_count / total_count).min(1.0);
        let max_fraction = parts.iter().map(|&(_, fraction)| fraction).fold(0.0, f64::max);
        for (_, fraction) in &mut parts {
            // Only where some relation is whole, so that the tasks of a stage share one union.
            let is_thinned =
                max_fraction > MIN_UNION_COVERAGE && *fraction < MIN_UNION_COVERAGE && *fraction > 0.0;
            let steps = (libm::log2(*fraction) * COVERAGE_STEPS_PER_DOUBLING).round();
            *fraction = if is_thinned { libm::exp2(steps / COVERAGE_STEPS_PER_DOUBLING) } else { 1.0 };
        }
        let is_whole = max_fraction > 1.0 - 1e-6;
        let unit_fraction = if is_whole { 1.0 } else { unit_fraction };
        let selection = Selection {
            pins: Selection::merge_pins(inputs.iter().map(|input| &input.selection)),
            ..Selection::from_fraction(unit_fraction)
        };
        let task_count = if parts.len() == 1 {
            first.split.task_count() / inputs.len() as f64
        } else {
            first.split.task_count()
        };
        let split = TaskSplit {
            unit_set_count: if is_whole { 1.0 } else { task_count.round().max(1.0) },
            range_count: 1.0,
        };
        let mut totals = RowTotals::default();
        for input in inputs {
            totals +=
                RowTotals { count: input.rows.total.count as f64, bytes: input.rows.total.bytes as f64 };
        }
        Self::new(context, Relation::unite_rows(context, &parts, UnionKind::Concatenation), selection, split)
            .with_totals(totals, inputs.len() as u64)
    }

    /// The error that an expression or a sum raises in ANSI mode.
    pub fn get_error(&self) -> Option<ArithmeticError> {
        self.relation.properties.error
    }

    /// The totals of the selected rows by size, without `row_scale`.
    fn list_size_classes(&self) -> Vec<RowTotals> {
        let classes = self.relation.get_size_strata(&self.context).select_totals(&self.selection);
        classes.into_values().map(|totals| totals.scale_by(self.selection.input_fraction)).collect()
    }

    /// The selected rows, without `row_scale`.
    pub(super) fn sum_selected_rows(&self) -> RowTotals {
        sum_classes(&self.relation.get_size_strata(&self.context).select_totals(&self.selection))
            .scale_by(self.selection.input_fraction)
    }

    /// The same selection from `relation`, whose rows are in the same tasks.
    pub(super) fn with_relation(self, relation: Arc<Relation>) -> Self {
        let sample = Self { relation, key_growth: None, scan_bounds: None, ..self };
        let classes = sample.list_size_classes().into_iter().map(|totals| totals.scale_by(sample.row_scale));
        Self { rows: create_size_distribution(classes, sample.rows.segment_count), ..sample }
    }

    /// Scales the rows to known `totals`, in `segment_count` map outputs.
    pub(super) fn with_totals(self, totals: RowTotals, segment_count: u64) -> Self {
        let selected = self.sum_selected_rows();
        if selected.count <= 0.0 {
            return self;
        }
        let (row_scale, byte_scale) = (totals.count / selected.count, totals.bytes / selected.bytes.max(1.0));
        let scale_class =
            |class: RowTotals| RowTotals { count: class.count * row_scale, bytes: class.bytes * byte_scale };
        let rows =
            create_size_distribution(self.list_size_classes().into_iter().map(scale_class), segment_count);
        Self { rows, row_scale, ..self }
    }

    /// Keeps the longest prefix of the order for which `find_column` finds the new columns.
    fn map_order(mut self, find_column: impl Fn(usize) -> Option<usize>) -> Self {
        let map_key = |order: &SortOrder<usize>| {
            Some(SortOrder { column: find_column(order.column)?, ..order.clone() })
        };
        self.order = self.order.iter().map_while(map_key).collect();
        self.is_sorted &= !self.order.is_empty();
        self
    }

    /// Whether one of `keys` is the first column of `order`.
    pub(super) fn is_ordered_by(&self, keys: &[usize]) -> bool {
        self.order.first().is_some_and(|order| keys.contains(&order.column))
    }

    /// Whether the rows with equal `keys` are adjacent, or at least those with one equal key.
    pub(super) fn is_sorted_by(&self, keys: &[usize]) -> bool {
        self.is_sorted && self.is_ordered_by(keys)
    }

    /// The mean size of a row that is projected to `columns`.
    pub fn estimate_column_bytes(&self, columns: &[usize]) -> f64 {
        self.relation.estimate_column_bytes(&self.context, columns)
    }

    /// One column per expression.
    pub fn apply_projection(&self, expressions: &[Expression<usize>]) -> Self {
        (self.clone().with_relation(self.relation.project_rows(&self.context, expressions))).map_order(
            |column| expressions.iter().position(|expression| expression.as_column() == Some(&column)),
        )
    }

    /// The rows that satisfy `condition`.
    pub fn apply_filter(&self, condition: &Expression<usize>) -> Self {
        let (mut sample, relation) = (self.clone(), self.relation.filter_rows(&self.context, condition));
        if let Some(bounds) = self.scan_bounds
            && !relation.properties.is_exact
            && (0.5..MAX_SELECTIVE_FRACTION * self.relation.row_count).contains(&relation.row_count)
        {
            // Each task gets whole rows, since rounding a fraction of a row in every task would bias the total.
            let row_count = relation.row_count.round();
            let [start, end] = bounds.map(|bound| (bound * row_count).round());
            sample.selection.unit_fraction = (end - start) / row_count;
        }
        sample.with_relation(relation)
    }

    /// Each row once for each of `projections`.
    pub fn apply_expand(&self, projections: &[Vec<Expression<usize>>]) -> Self {
        let branches = projections
            .iter()
            .map(|expressions| (self.relation.project_rows(&self.context, expressions), 1.0));
        self.clone()
            .with_relation(Relation::unite_rows(&self.context, &Vec::from_iter(branches), UnionKind::Expand))
            .map_order(|_| None)
    }

    /// Each row once for each of its items.
    pub fn apply_generator(&self, options: &GenerateOptions) -> Self {
        (self.clone().with_relation(self.relation.generate_rows(&self.context, options)))
            .map_order(|column| options.columns.iter().position(|&kept_column| kept_column == column))
    }

    /// The rows in `order`, or in that of their hashes if it is empty.
    pub fn apply_sort(&self, order: &[SortOrder<usize>]) -> Self {
        let rows = RowSizeDistribution { segment_count: 1, ..self.rows.clone() };
        Self { rows, order: order.to_vec(), is_sorted: !order.is_empty(), ..self.clone() }
    }

    /// The first `row_count` rows in `order`: of the whole relation if `is_global`, and otherwise of this task.
    pub fn apply_limit(&self, order: &[SortOrder<usize>], row_count: u64, is_global: bool) -> Self {
        let mut sample = self.clone();
        if is_global {
            let relation = self.relation.limit_rows(&self.context, order, row_count);
            let selection = Selection::all_rows(&relation);
            sample = Self { selection, split: TaskSplit::SINGLE_TASK, row_scale: 1.0, ..sample }
                .with_relation(relation);
        }
        let selected = sample.sum_selected_rows();
        let count = self.rows.total.count.min(row_count) as f64;
        sample.with_totals(selected.scale_by(count / selected.count), 1)
    }

    /// Appends one column per function.
    pub fn apply_window(&self, window: &Window<usize>) -> Self {
        let relation = self.relation.apply_window(&self.context, window, self.max_rank);
        Self { max_rank: u64::MAX, ..self.clone().with_relation(relation) }
    }

    /// The rows of each group in this task whose rank is within the limit.
    pub fn apply_group_limit(&self, options: &GroupLimitOptions) -> Self {
        let relation = self.relation.limit_groups(&self.context, options, self.split);
        Self { max_rank: options.row_count, row_scale: 1.0, ..self.clone() }.with_relation(relation)
    }

    /// Joins these streamed rows with `other`, which has the same keys if `is_partitioned`.
    pub fn apply_join(&self, other: &Self, join: &Join, other_side: JoinSide, is_partitioned: bool) -> Self {
        let streamed_side = other_side.opposite();
        let relations =
            JoinSide::BOTH.map(|side| if side == other_side { &other.relation } else { &self.relation });
        let relation = Relation::join_rows(&self.context, relations, join, streamed_side, is_partitioned);
        let (mut selection, mut split) = (self.selection.clone(), self.split);
        if is_partitioned {
            if other.relation.row_count > self.relation.row_count && !join.join_type.is_semi_or_anti() {
                selection.unit_fraction = other.selection.unit_fraction;
            }
            selection.pins = Selection::merge_pins([&self.selection, &other.selection]);
            selection.input_fraction *= other.selection.input_fraction;
        } else {
            selection.input_fraction *= (other.sum_selected_rows().count / other.relation.row_count).min(1.0);
            split.range_count *= other.split.task_count();
        }
        let row_scale = if join.join_type.keeps_unmatched_rows(other_side) { 1.0 } else { self.row_scale };
        // A full outer sort-merge join is in key order, although either key can be null.
        let find_column = |column| join.output.iter().position(|&output| output == (streamed_side, column));
        let keeps_order = join.join_type != JoinKind::FullOuter || other.is_sorted;
        (Self { selection, split, row_scale, ..self.clone() }.with_relation(relation))
            .map_order(|column| find_column(column).filter(|_| keeps_order))
    }

    /// Records that the rows are written to ranges of `column`.
    pub fn partition_by_range(&self, column: usize) -> Self {
        Self { range_key: Some(column), ..self.clone() }
    }

    /// The fraction of the range of the key of a range shuffle that these rows cover.
    pub fn estimate_range_coverage(&self) -> f64 {
        if self.is_sorted_by(self.range_key.as_slice()) && self.relation.properties.scan_task_count.is_some()
        {
            self.selection.unit_fraction
        } else {
            1.0
        }
    }
}
