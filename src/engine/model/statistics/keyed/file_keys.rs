//! Histogram buckets are integer ranges, so a file's keys are mapped to ids: one per hot key, and one range
//! per class of other keys. This module maps an id back to a representative key.

use std::sync::Arc;

use super::KeyRange;
use super::source::SCORE_COUNT;
use crate::datasource::{ColumnSample, Datum, ProfiledKeyClass, RowSample, TableProfile};
use crate::row::FieldValue;
use crate::row::expression::Value;

/// The id ranges of a file table's keys.
pub struct FileKeys {
    pub is_text: bool,
    /// Sorted by id. Empty only if every key is null.
    pub ranges: Vec<NumberedClass>,
    pub profile: Arc<TableProfile>,
}

/// A column of a file table other than its key.
#[derive(Clone)]
pub struct FileColumn {
    pub keys: Arc<FileKeys>,
    /// The index in `RowSample::columns`.
    pub index: usize,
    /// Whether `keys` is still the histogram key.
    pub is_bucketed_by_key: bool,
}

impl FileColumn {
    /// The row sample for a bucket with keys in `range`.
    pub fn get_rows(&self, range: KeyRange) -> &RowSample {
        if self.is_bucketed_by_key { self.keys.get_sample(range.start) } else { &self.keys.profile.sample }
    }

    /// This column's values in the row sample for `range`.
    pub fn get_sample(&self, range: KeyRange) -> &ColumnSample {
        &self.get_rows(range).columns[self.index]
    }
}

/// A range of key ids, and the key class that it represents.
pub struct NumberedClass {
    pub key_domain: KeyRange,
    pub class: Arc<ProfiledKeyClass>,
    /// The single key of the range, if that key is hot in this table or in a joined table.
    pub key: Option<Datum>,
    /// A sorted sample of the range's keys, if they are a subset of the class.
    pub examples: Option<Arc<[Datum]>>,
    /// The number of keys in the range, after scaling.
    pub key_count: f64,
    /// The factor by which scaling the table multiplies the key count.
    pub growth: f64,
}

impl NumberedClass {
    fn get_examples(&self) -> &[Datum] {
        self.examples.as_deref().unwrap_or(&self.class.sample_keys)
    }
}

impl FileKeys {
    /// The exclusive upper bound of the ids in use.
    pub fn id_count(&self) -> u64 {
        self.ranges.last().map_or(1, |last| last.key_domain.end as u64)
    }

    /// A sample of the non-key columns in the rows of `key_id`.
    pub fn get_sample(&self, key_id: i64) -> &RowSample {
        let range = self.find_class(key_id).filter(|_| key_id != KeyRange::NULL.start);
        range.map_or(&self.profile.null_sample, |range| &range.class.sample)
    }

    /// The fraction of the real keys in the class of `key_id` below `limit`. A string's score is its quantile among all keys, times `SCORE_COUNT`.
    pub fn get_fraction_below(&self, key_id: i64, limit: f64) -> f64 {
        match self.find_class(key_id).map(NumberedClass::get_examples) {
            Some(&[Datum::Long(key)]) => (limit - key as f64).clamp(0.0, 1.0),
            Some([key @ Datum::Text(_)]) if (0.0..SCORE_COUNT).contains(&limit) => {
                let (mut lower_count, mut total_count) = (0.0, 0.0);
                for range in &self.ranges {
                    let examples = range.get_examples();
                    let lower_example_count = examples.partition_point(|example| example < key);
                    lower_count +=
                        range.key_count * lower_example_count as f64 / examples.len().max(1) as f64;
                    total_count += range.key_count;
                }
                (limit / SCORE_COUNT * total_count - lower_count).clamp(0.0, 1.0)
            }
            Some(keys) if !self.is_text => {
                keys.partition_point(|key| matches!(key, &Datum::Long(key) if (key as f64) < limit)) as f64
                    / keys.len() as f64
            }
            _ => (limit / SCORE_COUNT).clamp(0.0, 1.0),
        }
    }

    /// The class that contains `key_id`, or else the next class, or else the last.
    pub fn find_class(&self, key_id: i64) -> Option<&NumberedClass> {
        self.ranges
            .get(self.ranges.partition_point(|range| range.key_domain.end <= key_id))
            .or(self.ranges.last())
    }

    /// The mean variable-length size of the key per row, in the class of `key_id`.
    pub fn estimate_variable_bytes(&self, key_id: i64) -> f64 {
        self.find_class(key_id).map_or(0.0, |range| range.class.variable_bytes / range.class.row_count)
    }

    /// The id of a hot key. `None` for any other key, whose row count is negligible.
    pub fn find_key_id(&self, literal: &Value) -> Option<i64> {
        let target_key = match literal {
            Value::Long(long) => Datum::Long(*long),
            Value::String(text) => Datum::Text(text.as_bytes().into()),
            _ => return None,
        };
        self.ranges
            .iter()
            .find(|range| range.key.as_ref() == Some(&target_key))
            .map(|range| range.key_domain.start)
    }

    /// The real key as text, if `key_id` is a hot key.
    pub fn format_key(&self, key_id: i64) -> Option<String> {
        Some(match self.find_class(key_id)?.key.as_ref()? {
            Datum::Long(long) => long.to_string(),
            Datum::Text(text) => String::from_utf8_lossy(text).into_owned(),
        })
    }

    /// The real key if all keys of its class are known, or else one interpolated between two known keys.
    pub fn synthesize_key<'a>(&self, key_id: i64, scratch: &'a mut Vec<u8>) -> FieldValue<'a> {
        let Some(range) = self.find_class(key_id) else { return FieldValue::Null };
        let examples = range.get_examples();
        let span = i128::from(range.key_domain.end - range.key_domain.start);
        let position =
            i128::from(key_id - range.key_domain.start).clamp(0, span - 1) * examples.len() as i128;
        let (index, remainder) = ((position / span) as usize, position % span);
        if range.key_count < examples.len() as f64 + 0.5 {
            return FieldValue::from_datum(&examples[index], scratch);
        }
        match (&examples[index], examples.get(index + 1).unwrap_or(&examples[index])) {
            (&Datum::Long(low), &Datum::Long(high)) => {
                let growth = range.growth.ceil() as i128;
                let gap = (i128::from(high) - i128::from(low)).max(1) * growth;
                FieldValue::Long((i128::from(low) * growth + gap.wrapping_mul(remainder) / span) as i64)
            }
            // The common prefix of both keys, followed by the suffix of a pseudo-random third key.
            (Datum::Text(low), Datum::Text(high)) => {
                let prefix_length = low.iter().zip(high).take_while(|(left, other)| left == other).count();
                scratch.extend_from_slice(low);
                if let Datum::Text(other) = &examples[(key_id as usize).wrapping_mul(7919) % examples.len()] {
                    scratch
                        .iter_mut()
                        .zip(other)
                        .skip(prefix_length)
                        .for_each(|(byte, other)| *byte = *other);
                }
                FieldValue::Bytes(scratch)
            }
            _ => unreachable!("a column has one type"),
        }
    }
}
