//! A shuffle, which moves the rows of each key to one task.

use std::sync::Arc;

use hashbrown::HashSet;

use super::context::Context;
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::relation::{Extent, Operator, Properties, Relation, Visitor};
use super::rows::{Probes, Rows};
use crate::engine::model::statistics::random::mix_bits;

/// The most keys that are assigned to their real partition.
const MAX_PIN_COUNT: usize = 4096;

struct Exchange {
    input: Arc<Relation>,
    /// `None` for a round-robin shuffle, and empty for a single partition.
    keys: Option<Vec<usize>>,
}

impl Relation {
    /// The same rows, partitioned by `keys`, or round-robin if there are none. The partition count has no effect.
    pub fn shuffle_rows(self: &Arc<Self>, context: &Context, keys: Option<&[usize]>) -> Arc<Self> {
        context.get_relation(&("shuffle", self.id, keys), |id| {
            let exchange = Exchange { input: Arc::clone(self), keys: keys.map(<[usize]>::to_vec) };
            let mut sample = exchange.locate_rows(self.sample.clone());
            let mut hot_keys = Vec::new();
            if let Some(keys) = keys.filter(|keys| !keys.is_empty()) {
                let (groups, row_sizes) = (self.get_groups(context, keys), self.get_row_sizes(context));
                for (key, group) in
                    groups.index.keys.iter().zip(&groups.groups).filter(|(_, group)| group.is_certain)
                {
                    // The group's size has less noise than the sample's weights.
                    let mut bytes = 0.0;
                    for row in key.rows.iter().map(|&row| row as usize) {
                        sample.infos[row].weight *= group.frequency.size / key.weight;
                        bytes += sample.infos[row].weight * row_sizes[row];
                    }
                    hot_keys.push((bytes, sample.infos[key.rows[0] as usize].location));
                }
                sample.normalize_weights(self.row_count);
            }
            hot_keys.sort_by(|left, right| right.0.total_cmp(&left.0));
            let pins =
                HashSet::from_iter(hot_keys.into_iter().take(MAX_PIN_COUNT).map(|(_, location)| location));
            let properties =
                Properties { pins: Arc::new(pins), scan_task_count: None, ..self.properties.clone() };
            Self::new(id, Box::new(exchange), sample, properties)
        })
    }
}

impl Exchange {
    fn locate_rows(&self, mut rows: Rows) -> Rows {
        for row in 0..rows.len() {
            rows.infos[row].location = match &self.keys {
                Some(keys) => rows.compute_location(keys, row),
                None => mix_bits(rows.infos[row].origin.into(), row as u64) as u32,
            };
        }
        rows
    }
}

impl Operator for Exchange {
    /// A group has one unit for each shuffle key in it. Each row of a pinned key counts as a unit, because a
    /// task's fraction of such rows is known.
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency> {
        let frequencies = self.input.count_rows(context, probes.map_columns(Some));
        let Some(keys) = &self.keys else {
            return frequencies.into_iter().map(GroupFrequency::scatter_rows).collect();
        };
        if probes.covers(keys) {
            return frequencies.into_iter().map(GroupFrequency::gather_rows).collect();
        }
        let units = self.input.get_groups(context, &[&probes.columns[..], keys].concat());
        let units_per_row = self.input.average_by_key(context, probes, &frequencies, |row| {
            if relation.is_pinned(row) { 1.0 } else { 1.0 / units.get_group(row).frequency.size }
        });
        let divide_rows = |(frequency, units_per_row): (GroupFrequency, f64)| {
            frequency.scatter_rows().with_unit_count(frequency.size * units_per_row)
        };
        frequencies.into_iter().zip(units_per_row).map(divide_rows).collect()
    }

    fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) -> bool {
        self.input.stream_rows(context, extent, &mut |rows| visit(self.locate_rows(rows)));
        true
    }

    fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        self.input.trace_column(column)
    }

    fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        self.input.list_repeat_rates(context, keys)
    }
}
