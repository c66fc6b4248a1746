//! The operators of a stage under construction, and their per-task row counts.

use crate::replay::estimator::distinct_keys::DistinctKeyModel;
use crate::row::FRAME_HEADER_BYTES;
use crate::scenario::imported::{
    AnnotatedOperator, GroupingMode, ImportedObjectAggregate, ImportedOperator, JoinSide, Lineage,
    PlannedJoin, ShuffleRead, TaskLayout, UnionBranch,
};

/// How the rows of a fragment are divided among its tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Partitioning {
    /// As at the same operator in the log.
    Logged,
    /// By the keys of a join. The first two fields are those of its [`PlannedJoin`].
    Join {
        keys: u32,
        satisfies_consumer: bool,
        is_sorted: bool,
    },
    Unknown,
}

/// The operators from the sources of a stage up to some operator.
#[derive(Clone)]
pub struct Fragment {
    /// Several for a union. The operators of each leave one result.
    pub parts: Vec<UnionBranch>,
    /// The id of the logged stage that its first source comes from.
    pub origin: u32,
    pub partitioning: Partitioning,
    /// Whether it is a prefix of the logged branch, so that the logged lists of later operators fit it.
    pub is_logged: bool,
}

impl Partitioning {
    /// The partitioning by the keys of `join`.
    pub fn from_join(join: &PlannedJoin, is_sorted: bool) -> Self {
        Self::Join { keys: join.keys, satisfies_consumer: join.satisfies_consumer, is_sorted }
    }

    /// Whether a join's keys save the shuffle of the next aggregate or window.
    pub fn satisfies_consumer(self) -> bool {
        matches!(self, Self::Join { satisfies_consumer: true, .. })
    }

    /// Whether it is by keys that are equivalent to those of `join`.
    pub fn matches_keys(self, join: &PlannedJoin) -> bool {
        matches!(self, Self::Join { keys, .. } if keys == join.keys)
    }
}

impl Fragment {
    /// A fragment of `source` alone, with the tasks of `layout`.
    pub fn from_source(source: AnnotatedOperator<'_>, layout: &UnionBranch, origin: u32) -> Self {
        let mut part =
            UnionBranch { operators: Vec::new(), lineage: Vec::new(), joins: Vec::new(), ..layout.clone() };
        part.push_operator(source.operator.clone(), source.lineage, None);
        Self { parts: vec![part], origin, partitioning: Partitioning::Logged, is_logged: true }
    }

    /// The read of the rows of `side` from the new stage `writer`, for the operators of `branch`. It has one list
    /// entry for all keys, or with `key_count` one for each of that many keys of equal frequency.
    pub fn from_new_shuffle(
        writer: u32,
        side: &JoinSide,
        key_count: Option<u32>,
        branch: &UnionBranch,
        origin: u32,
    ) -> Self {
        let &JoinSide { row_bytes, compression, .. } = side;
        let row_count = side.rows.div_ceil(key_count.map_or(1, u64::from));
        let read = ShuffleRead {
            stage: Some(writer),
            row_bytes,
            has_lists: false,
            rows: vec![row_count],
            bytes: vec![(row_count as f64 * (row_bytes + FRAME_HEADER_BYTES as f64) * compression) as u64],
            hot_share: Vec::from_iter(key_count.map(|_| 1.0)),
        };
        let mut part = UnionBranch {
            repeats: Vec::from_iter(key_count),
            tasks: if branch.tasks == TaskLayout::Fixed { TaskLayout::Logged } else { branch.tasks },
            has_nested_loop_join: branch.has_nested_loop_join,
            compression,
            ..UnionBranch::default()
        };
        part.push_operator(ImportedOperator::ShuffleRead(read), Some(&side.tables), None);
        Self { parts: vec![part], origin, partitioning: Partitioning::Logged, is_logged: false }
    }

    /// The id of the stage that wrote the shuffle, if the fragment only reads one.
    pub fn get_writer(&self) -> Option<u32> {
        match &self.parts[..] {
            [part] if let [ImportedOperator::ShuffleRead(read)] = &part.operators[..] => read.stage,
            _ => None,
        }
    }

    /// The output row count of all tasks.
    pub fn count_rows(&self) -> f64 {
        self.parts.iter().map(|part| part.sum_over_tasks(part.get_output_rows())).sum()
    }

    /// Declares that a later operator relies on the partitioning, so that Spark must read whole partitions.
    pub fn preserve_partitioning(&mut self) {
        for part in self.parts.iter_mut().filter(|_| !self.is_logged) {
            (part.is_local_read, part.splittable) = (false, [false; 2]);
        }
    }

    /// Declares that the rows pass the broadcast join `join`. A later join on the key of its build side finds
    /// them partitioned by that key, but sorts them again.
    pub fn pass_broadcast_join(&mut self, join: &PlannedJoin) {
        if let Partitioning::Join { keys, is_sorted, .. } = &mut self.partitioning {
            *is_sorted &= *keys != join.keys;
        }
    }

    /// Appends the operator that `create_operator` returns for `selectivity` times the rows of each task.
    pub fn append_new(
        &mut self,
        selectivity: f64,
        lineage: Option<&Lineage>,
        join: Option<&PlannedJoin>,
        create_operator: impl Fn(Vec<u64>) -> ImportedOperator,
    ) {
        self.is_logged = false;
        for part in &mut self.parts {
            let operator = create_operator(scale_list(part.get_output_rows(), selectivity));
            part.push_operator(operator, lineage, join);
        }
    }

    /// Appends `logged`, an operator of `branch` with one input, which had `input_row_count` rows in the log.
    pub fn append_logged(
        &mut self,
        logged: AnnotatedOperator<'_>,
        branch: &UnionBranch,
        input_row_count: f64,
    ) {
        let (row_count, is_by_key) = (self.count_rows().max(1.0), self.partitioning.satisfies_consumer());
        for part in &mut self.parts {
            let mut operator = logged.operator.clone();
            let rows = part.get_output_rows();
            match &mut operator {
                _ if self.is_logged => {}
                ImportedOperator::HashAggregate { groups, .. } if groups.mode == GroupingMode::Partial => {
                    let key_count = groups
                        .distinct
                        .map_or_else(|| branch.sum_over_tasks(&groups.rows), |count| count as f64);
                    let mut model = DistinctKeyModel::fit(row_count, key_count, row_count);
                    (model.locality, groups.in_key_order) = (f64::from(is_by_key), is_by_key);
                    groups.rows = rows
                        .iter()
                        .map(|&count| model.estimate_key_count(count as f64).round() as u64)
                        .collect();
                }
                ImportedOperator::HashAggregate { groups, .. }
                | ImportedOperator::ObjectAggregate(ImportedObjectAggregate { groups, .. })
                    if groups.mode != GroupingMode::Partial =>
                {
                    groups.rows =
                        scale_list(rows, (branch.sum_over_tasks(&groups.rows) / row_count).min(1.0));
                    groups.in_key_order =
                        matches!(self.partitioning, Partitioning::Join { is_sorted: true, .. });
                }
                operator => {
                    for list in operator.list_task_counts_mut() {
                        *list = scale_list(rows, branch.sum_over_tasks(list) / input_row_count.max(1.0));
                    }
                }
            }
            if matches!(operator, ImportedOperator::ShuffleWrite { .. }) {
                part.compression = branch.compression;
            }
            part.push_operator(operator, logged.lineage, logged.join);
        }
    }

    /// Gives two co-partitioned fragments of one part the same tasks: those of the one that has more detail.
    pub fn align_tasks(fragments: &mut [Self; 2]) {
        let [first, second] = fragments.each_mut().map(|fragment| &mut fragment.parts[0]);
        let rank_layout = |part: &UnionBranch| {
            let has_scan =
                part.operators.iter().any(|operator| matches!(operator, ImportedOperator::Scan { .. }));
            (has_scan, part.shuffle_reads().any(|read| !read.hot_share.is_empty()), part.entry_count())
        };
        if (first.entry_count(), &first.repeats, &first.partitions)
            != (second.entry_count(), &second.repeats, &second.partitions)
        {
            let (layout, other) =
                if rank_layout(second) > rank_layout(first) { (second, first) } else { (first, second) };
            other.spread_over(layout.entry_count(), &layout.repeats, &layout.partitions);
            other.tasks = layout.tasks;
        }
    }

    /// Appends `second`, which has the same tasks, and then `operator`, which consumes both results.
    pub fn append_binary(
        &mut self,
        mut second: Self,
        operator: ImportedOperator,
        lineage: Option<&Lineage>,
        join: Option<&PlannedJoin>,
    ) {
        let (part, second_part) = (&mut self.parts[0], &mut second.parts[0]);
        part.operators.append(&mut second_part.operators);
        part.lineage.append(&mut second_part.lineage);
        part.joins.append(&mut second_part.joins);
        part.push_operator(operator, lineage, join);
        self.is_logged &= second.is_logged;
    }
}

impl UnionBranch {
    /// The row count per task of the last result.
    pub(super) fn get_output_rows(&self) -> &[u64] {
        self.find_last_rows().unwrap_or_default()
    }

    /// Distributes the total of every list uniformly over the key space of other tasks.
    pub(super) fn spread_over(&mut self, entry_count: usize, repeats: &[u32], partitions: &[f64]) {
        let old_layout =
            Self { repeats: std::mem::replace(&mut self.repeats, repeats.to_vec()), ..Self::default() };
        self.partitions = partitions.to_vec();
        let widths = (0..entry_count).map(|index| partitions.get(index).copied().unwrap_or(1.0));
        let repeat_counts = repeats.iter().copied().chain(std::iter::repeat(1));
        let total_width: f64 =
            widths.clone().zip(repeat_counts).map(|(width, count)| width * f64::from(count)).sum();
        for operator in &mut self.operators {
            if let ImportedOperator::ShuffleRead(read) = operator {
                read.hot_share.clear();
            }
            for list in operator.list_task_counts_mut() {
                let density = old_layout.sum_over_tasks(list) / total_width;
                *list = widths.clone().map(|width| (width * density).round() as u64).collect();
            }
        }
    }

    fn push_operator(
        &mut self,
        operator: ImportedOperator,
        lineage: Option<&Lineage>,
        join: Option<&PlannedJoin>,
    ) {
        // No table has an empty name, so these rows grow with `data_scale`.
        self.lineage.extend(
            operator.has_lineage().then(|| lineage.cloned().unwrap_or_else(|| Lineage::from_table(""))),
        );
        self.joins.extend(join.cloned());
        self.operators.push(operator);
    }
}

/// Multiplies each count of `list` by `factor`.
pub fn scale_list(list: &[u64], factor: f64) -> Vec<u64> {
    list.iter().map(|&count| (count as f64 * factor).round() as u64).collect()
}
