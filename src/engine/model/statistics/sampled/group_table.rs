//! The groups of a relation, merged into classes with similar frequencies, and the part of them in one task.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::groups::Groups;
use super::relation::Relation;
use super::strata::{Selection, Strata};
use crate::consumers::RowStats;
use crate::engine::model::pipeline::{GroupRange, KeyGrowth};
use crate::engine::model::statistics::KeyFrequency;
use crate::row::expression::SortOrder;

const CLASSES_PER_DOUBLING: f64 = 6.0;

/// Groups with similar frequencies.
pub struct GroupClass {
    /// The indexes of the sampled keys.
    pub key_ids: Vec<usize>,
    pub group_count: f64,
    /// The mean of one group.
    pub frequency: GroupFrequency,
    pub key_bytes: f64,
    pub has_null_key: bool,
    /// The formatted key, if the class is one known group.
    key: Option<String>,
}

/// The classes of a relation's groups, in the order of their first keys.
pub struct GroupTable {
    pub groups: Arc<Groups>,
    pub classes: Vec<GroupClass>,
    /// Per key column, the difference between its maximum and minimum. Empty unless all are fixed-width integers.
    pub key_ranges: Vec<f64>,
    strata: Strata,
}

/// The groups of one class that have rows in a task.
#[derive(Clone, Copy)]
pub struct TaskGroups<'a> {
    pub class_id: usize,
    pub class: &'a GroupClass,
    pub group_count: f64,
    /// The mean rows of one of them in the task, and the mean size of those rows.
    pub size: f64,
    pub row_bytes: f64,
    task_fraction: f64,
    input_fraction: f64,
}

impl Relation {
    /// The classes of the groups by `keys`.
    pub fn get_group_table(&self, context: &Context, keys: &[usize]) -> Arc<GroupTable> {
        self.get_derived(context, keys, || GroupTable::new(context, self, keys))
    }
}

/// Quantizes the mean and the shape of `counts`.
fn compute_signature(counts: KeyFrequency, steps_per_doubling: f64) -> [i32; 3] {
    let probability = if counts.is_unique() { 0.0 } else { counts.probability };
    [libm::log2(counts.mean_if_present()) * steps_per_doubling, 8.0 / counts.trial_count(), 4.0 * probability]
        .map(|value| value.round() as i32)
}

impl GroupTable {
    fn new(context: &Context, relation: &Relation, keys: &[usize]) -> Self {
        let (groups, sample) = (relation.get_groups(context, keys), &relation.sample);
        let get_row = |id: usize| groups.index.keys[id].rows[0] as usize;
        let mut key_ids_by_signature = BTreeMap::<_, Vec<usize>>::new();
        for (id, (key, group)) in groups.index.keys.iter().zip(&groups.groups).enumerate() {
            let location = sample.infos[get_row(id)].location;
            let is_in_one_task = group.is_certain
                && relation.is_pinned(get_row(id))
                && key.rows.iter().all(|&row| sample.infos[row as usize].location == location);
            let GroupFrequency { size, units, has_unit_per_task, bursts, .. } = group.frequency;
            let signature = (
                is_in_one_task.then_some(id),
                sample.get_null_mask(keys, get_row(id)) != 0,
                (libm::log2(size) * CLASSES_PER_DOUBLING).round() as i32,
                (
                    compute_signature(units, CLASSES_PER_DOUBLING),
                    has_unit_per_task,
                    compute_signature(bursts, 2.0),
                ),
            );
            key_ids_by_signature.entry(signature).or_default().push(id);
        }
        let order = Vec::from_iter(keys.iter().copied().map(SortOrder::ascending));
        let mut classes = Vec::from_iter(
            key_ids_by_signature.into_values().map(|ids| GroupClass::new(relation, &groups, keys, ids)),
        );
        classes.sort_by(|left, right| {
            sample.compare_rows(&order, |_| [left, right].map(|class| get_row(class.key_ids[0])))
        });

        let mut class_ids = vec![0; groups.groups.len()];
        for (class_id, class) in classes.iter().enumerate() {
            class.key_ids.iter().for_each(|&id| class_ids[id] = class_id);
        }
        let measure_range = |&key: &usize| {
            let column = &sample.columns[key];
            let iter_keys = || (0..sample.len()).filter_map(|row| column.get_number(row));
            (column.data_type.is_fixed_width() && !column.data_type.is_floating()).then(|| {
                (iter_keys().fold(f64::MIN, f64::max) - iter_keys().fold(f64::MAX, f64::min)).max(0.0)
            })
        };
        let key_ranges = keys.iter().map(measure_range).collect::<Option<_>>().unwrap_or_default();
        let strata = Strata::new(context, relation, |row| class_ids[groups.index.key_ids[row]]);
        Self { groups, classes, key_ranges, strata }
    }

    /// The groups that have rows in `selection`.
    pub fn select_groups(&self, selection: &Selection) -> Vec<TaskGroups<'_>> {
        let input_fraction = selection.input_fraction;
        let groups = self.strata.select_totals(selection).into_iter().map(|(class_id, totals)| {
            let class = &self.classes[class_id];
            let task_fraction = (totals.count / self.strata.totals[&class_id].count).min(1.0);
            TaskGroups {
                class_id,
                class,
                group_count: class.group_count
                    * class.frequency.estimate_local_presence(task_fraction, input_fraction),
                size: class.frequency.estimate_local_size(task_fraction, input_fraction),
                row_bytes: totals.bytes / totals.count,
                task_fraction,
                input_fraction,
            }
        });
        groups.filter(|groups| groups.group_count > 0.0).collect()
    }

    /// For each class, the mean of `get_value` over its groups, given the index of a sampled key.
    pub fn average_groups(&self, get_value: impl Fn(usize) -> f64) -> Vec<f64> {
        let average_class = |class: &GroupClass| {
            class.key_ids.iter().map(|&id| self.groups.groups[id].weight * get_value(id)).sum::<f64>()
                / class.group_count
        };
        self.classes.iter().map(average_class).collect()
    }
}

impl GroupClass {
    fn new(relation: &Relation, groups: &Groups, keys: &[usize], key_ids: Vec<usize>) -> Self {
        let group_count: f64 = key_ids.iter().map(|&id| groups.groups[id].weight).sum();
        let get_row = |id: usize| groups.index.keys[id].rows[0] as usize;
        let average = |get_value: &dyn Fn(usize) -> f64| {
            key_ids.iter().map(|&id| groups.groups[id].weight * get_value(id)).sum::<f64>() / group_count
        };
        let average_counts = |get_counts: fn(&GroupFrequency) -> KeyFrequency| KeyFrequency {
            mean: average(&|id| get_counts(&groups.groups[id].frequency).mean),
            probability: average(&|id| get_counts(&groups.groups[id].frequency).probability).min(1.0),
        };
        let (first_group, first_row) = (&groups.groups[key_ids[0]], get_row(key_ids[0]));
        Self {
            group_count,
            frequency: GroupFrequency {
                size: average(&|id| groups.groups[id].frequency.size),
                units: average_counts(|frequency| frequency.units),
                bursts: average_counts(|frequency| frequency.bursts),
                ..first_group.frequency
            },
            key_bytes: average(&|id| relation.sample.measure_row(keys, get_row(id))),
            has_null_key: relation.sample.get_null_mask(keys, first_row) != 0,
            key: (key_ids.len() == 1 && first_group.is_certain && !keys.is_empty())
                .then(|| relation.sample.format_key(keys, first_row)),
            key_ids,
        }
    }
}

impl TaskGroups<'_> {
    /// The rows of all of these groups.
    pub fn row_count(&self) -> f64 {
        self.group_count * self.size
    }
}

/// The distinct keys of `groups` as a function of the input fraction.
pub fn estimate_key_growth(groups: &[TaskGroups<'_>], is_sorted: bool) -> KeyGrowth {
    let count_groups = |groups: &TaskGroups<'_>, fraction: f64| match is_sorted {
        true => groups.group_count * fraction,
        false => {
            let GroupClass { group_count, frequency, .. } = groups.class;
            group_count
                * frequency.estimate_local_presence(groups.task_fraction, groups.input_fraction * fraction)
        }
    };
    KeyGrowth::from_curve(|fraction| groups.iter().map(|groups| count_groups(groups, fraction)).sum())
}

/// Rounds `groups` to whole ones, each with the value that `get_details` returns. That also returns the
/// fraction of the class's groups to include.
pub fn list_group_ranges<T>(
    groups: &[TaskGroups<'_>],
    get_details: impl Fn(&TaskGroups<'_>) -> (f64, T),
) -> Vec<(GroupRange, T)> {
    let row_count: f64 = groups.iter().map(TaskGroups::row_count).sum();
    let (mut ranges, mut preceding_count, mut remainder) = (Vec::new(), 0.0, 0.0);
    for groups in groups {
        let (fraction, details) = get_details(groups);
        let mut group_count = groups.group_count * fraction;
        if groups.class.key.is_none() {
            group_count += remainder;
            remainder = group_count - group_count.round();
        }
        let size = groups.size.round();
        let range = GroupRange {
            group_count: group_count.round() as u64,
            group_stats: RowStats { count: size as u64, bytes: (size * groups.row_bytes) as u64 },
            start_fraction: preceding_count / row_count,
            key: groups.class.key.clone(),
        };
        preceding_count += groups.row_count();
        ranges.extend((range.group_count > 0).then_some((range, details)));
    }
    ranges
}
