//! The distribution of a generated column: its quantiles, and the probability of a value.

use std::ops::Range;

use super::column::{Column, ColumnBuilder};
use crate::engine::model::statistics::{VALUE_CARDINALITY, compute_zipf_cdf};
use crate::row::{ColumnGenerator, DataType, FieldValue, RowGenerator, UnsafeArrayBuilder};
use crate::scenario::{GeneratedColumn, Table};
use crate::schema::datetime::MICROS_PER_SECOND;

/// Above this ordinal, the difference of two values of the distribution function loses precision.
const MAX_PRECISE_ORDINAL: i64 = 1 << 20;

/// How the values of a column derive from their ordinals.
enum ValueGenerator {
    Declared(ColumnGenerator),
    /// The `key` of a table without declared columns.
    Key(Box<RowGenerator>),
}

/// The distribution of a scalar column, or of the items of an array.
pub struct ColumnDistribution {
    column: GeneratedColumn,
    generator: ValueGenerator,
    /// Whether `generator` gives the real ordinal of a row.
    is_searchable: bool,
}

/// Where a value occurs in its column.
#[derive(Clone, Copy, Default)]
pub struct ValueMatch {
    pub ordinal: Option<i64>,
    /// The only row that can have the value, if the column is unique.
    pub row_id: Option<u64>,
    /// The probability that a row, or else that row, has it.
    pub probability: f64,
}

impl ColumnDistribution {
    /// The column at `index` of a generated table. `None` for a payload, which has no ordinal.
    pub fn new(table: &Table, index: usize) -> Option<Self> {
        let create_declared = |column: GeneratedColumn, is_searchable| Self {
            generator: ValueGenerator::Declared(ColumnGenerator::new(&column)),
            column,
            is_searchable,
        };
        if let Some(column) = table.columns.get(index) {
            return Some(create_declared(column.clone(), true));
        }
        let value = GeneratedColumn {
            name: String::new(),
            data_type: DataType::Long,
            stream: 0,
            distinct: VALUE_CARDINALITY,
            unique: false,
            zipf: 0.0,
            hot_share: 0.0,
            null_share: 0.0,
            bytes: 0,
            min_bytes: 0,
            random_bytes: 0,
            items: 0,
            min_items: 0,
        };
        match index {
            0 => Some(Self {
                column: GeneratedColumn {
                    data_type: table.key_type.into(),
                    distinct: if table.unique_keys { table.rows } else { table.keys },
                    unique: table.unique_keys,
                    zipf: table.zipf,
                    hot_share: table.hot_share,
                    null_share: table.null_share,
                    ..value
                },
                generator: ValueGenerator::Key(Box::new(RowGenerator::new(table, &[0]))),
                is_searchable: true,
            }),
            1 => Some(create_declared(value, false)),
            _ => None,
        }
    }

    /// Whether this is the distribution of an array's items.
    pub fn is_array(&self) -> bool {
        self.column.data_type.is_nested()
    }

    /// Whether the real rows of a value can be found with [`Self::generate_ordinal`].
    pub fn is_searchable(&self) -> bool {
        self.is_searchable && !self.is_array()
    }

    /// Whether most distinct values are in a small fraction of the rows.
    pub fn has_long_tail(&self) -> bool {
        self.column.zipf > 0.0 && !self.column.unique
    }

    /// Whether the ordinal of every non-null value is its row id.
    pub fn is_row_id(&self) -> bool {
        self.column.unique && self.column.hot_share == 0.0
    }

    /// The type of the column.
    pub fn get_data_type(&self) -> &DataType {
        &self.column.data_type
    }

    /// The type of the values or items.
    fn get_scalar_type(&self) -> &DataType {
        self.column.scalar_type()
    }

    /// The real ordinal in row `row_id`. `None` is a null.
    pub fn generate_ordinal(&self, row_id: u64) -> Option<i64> {
        match &self.generator {
            ValueGenerator::Declared(generator) => generator.generate_ordinal(row_id),
            ValueGenerator::Key(generator) => generator.generate_key(row_id),
        }
    }

    /// The value in row `row_id` at `quantile` of the column, with nulls first. Arrays are ordered by length, and
    /// `draw_quantile` gives the quantile of each item. The bytes of the result are in `scratch`.
    pub fn synthesize_value<'a>(
        &self,
        quantile: f64,
        row_id: u64,
        draw_quantile: &mut dyn FnMut() -> f64,
        scratch: &'a mut Vec<u8>,
    ) -> FieldValue<'a> {
        let GeneratedColumn { null_share, items, min_items, .. } = self.column;
        if quantile < null_share {
            return FieldValue::Null;
        }
        let quantile = (quantile - null_share) / (1.0 - null_share);
        if !self.is_array() {
            return self.create_value(self.find_ordinal(quantile, row_id), scratch);
        }
        let mut builder = UnsafeArrayBuilder::new(self.get_scalar_type().clone(), false);
        for _ in 0..min_items + (quantile * f64::from(items - min_items + 1)) as u32 {
            builder.push(self.create_value(self.find_ordinal(draw_quantile(), row_id), scratch));
        }
        scratch.clear();
        builder.write(scratch);
        FieldValue::Bytes(scratch)
    }

    /// The ordinal at `quantile` of the non-null values. In a unique column it is `row_id`, unless it is hot.
    fn find_ordinal(&self, quantile: f64, row_id: u64) -> i64 {
        let GeneratedColumn { distinct, unique, zipf, hot_share, .. } = self.column;
        if quantile < hot_share {
            return 0;
        }
        let (quantile, last_rank) = ((quantile - hot_share) / (1.0 - hot_share), distinct as f64 + 1.0);
        let rank = match zipf {
            _ if unique => return row_id as i64,
            0.0 => quantile * distinct as f64 + 1.0,
            1.0 => libm::pow(last_rank, quantile),
            _ => libm::pow((libm::pow(last_rank, 1.0 - zipf) - 1.0) * quantile + 1.0, 1.0 / (1.0 - zipf)),
        };
        (rank as i64).min(distinct as i64).max(1) - 1
    }

    /// The value that `ordinal` denotes. A string is written to `scratch`.
    fn create_value<'a>(&self, ordinal: i64, scratch: &'a mut Vec<u8>) -> FieldValue<'a> {
        match &self.generator {
            ValueGenerator::Declared(generator) => generator.create_value(ordinal, scratch),
            ValueGenerator::Key(_) if self.column.data_type == DataType::String => {
                scratch.clear();
                RowGenerator::write_string_key(ordinal, scratch);
                FieldValue::Bytes(scratch)
            }
            ValueGenerator::Key(_) => FieldValue::Long(ordinal),
        }
    }

    /// The values of a scalar column that `ordinals` denote. `None` is a null.
    pub fn create_column(&self, ordinals: &[Option<i64>]) -> Column {
        let (mut builder, mut scratch) = (ColumnBuilder::new(self.get_data_type()), Vec::new());
        for &ordinal in ordinals {
            builder.push(match ordinal {
                Some(ordinal) => self.create_value(ordinal, &mut scratch),
                None => FieldValue::Null,
            });
        }
        builder.finish()
    }

    /// The ascending bounds of ranges of ordinals within which the values ascend. The hot ordinal 0 has its own
    /// range, as does a boolean's 1. Strings ascend while their ordinals have the same number of digits.
    pub fn list_run_bounds(&self) -> Vec<i64> {
        let mut bounds: Vec<i64> = vec![0, 1, 2];
        if *self.get_scalar_type() == DataType::String {
            let radix: i64 = if matches!(self.generator, ValueGenerator::Key(_)) { 10 } else { 16 };
            bounds.extend(std::iter::successors(Some(radix), |power| power.checked_mul(radix)));
        }
        let ordinal_count = self.column.distinct as i64;
        bounds.retain(|&bound| bound < ordinal_count);
        bounds.push(ordinal_count);
        bounds
    }

    /// The probability of an ordinal below `ordinal`, apart from the hot and null shares.
    fn compute_cdf(&self, ordinal: i64) -> f64 {
        let exponent = if self.has_long_tail() { self.column.zipf } else { 0.0 };
        compute_zipf_cdf(ordinal, self.column.distinct, exponent)
    }

    /// The probability that a row has one of `ordinals`, or a null for `None`.
    pub fn compute_range_probability(&self, ordinals: Option<&Range<i64>>) -> f64 {
        let GeneratedColumn { hot_share, null_share, .. } = self.column;
        let Some(ordinals) = ordinals else { return null_share };
        let probability = self.compute_cdf(ordinals.end) - self.compute_cdf(ordinals.start);
        (1.0 - null_share) * ((1.0 - hot_share) * probability + hot_share * f64::from(ordinals.start == 0))
    }

    /// The ordinal at `quantile` of the rows that have one of `ordinals`, which is not empty.
    pub fn find_range_ordinal(&self, ordinals: &Range<i64>, quantile: f64) -> i64 {
        let ordinal = if self.has_long_tail() {
            let (start, end) = (self.compute_cdf(ordinals.start), self.compute_cdf(ordinals.end));
            let hot_share = self.column.hot_share;
            self.find_ordinal(hot_share + (1.0 - hot_share) * (start + quantile * (end - start)), 0)
        } else {
            ordinals.start + (quantile * (ordinals.end - ordinals.start) as f64) as i64
        };
        ordinal.clamp(ordinals.start, ordinals.end - 1)
    }

    /// Looks up each of `values`. The items of an array are never null.
    pub fn match_values(&self, values: &Column) -> Vec<ValueMatch> {
        let null_share = if self.is_array() { 0.0 } else { self.column.null_share };
        let mut scratch = Vec::new();
        let match_value = |value: FieldValue<'_>| {
            if value.is_null() {
                return ValueMatch { probability: null_share, ..ValueMatch::default() };
            }
            let is_valid = |&ordinal: &i64| {
                (0..self.column.distinct as i64).contains(&ordinal)
                    && self.create_value(ordinal, &mut scratch) == value
            };
            let Some(ordinal) = self.parse_ordinal(value).filter(is_valid) else {
                return ValueMatch::default();
            };
            let hot_share = self.column.hot_share;
            let (row_id, probability) = match ordinal {
                // Every ordinal but 1 is false.
                0 if *self.get_scalar_type() == DataType::Boolean => {
                    (None, 1.0 - (1.0 - hot_share) * self.compute_probability(1))
                }
                0 if hot_share > 0.0 => (None, hot_share + (1.0 - hot_share) * self.compute_probability(0)),
                _ if self.column.unique => (Some(ordinal as u64), 1.0 - hot_share),
                _ => (None, (1.0 - hot_share) * self.compute_probability(ordinal)),
            };
            ValueMatch { ordinal: Some(ordinal), row_id, probability: (1.0 - null_share) * probability }
        };
        values.iter_values().map(match_value).collect()
    }

    /// The only ordinal that can denote `value`.
    fn parse_ordinal(&self, value: FieldValue<'_>) -> Option<i64> {
        match (value, self.get_scalar_type()) {
            (FieldValue::Bytes(text), _) => {
                let text = str::from_utf8(text).ok()?;
                match self.generator {
                    ValueGenerator::Declared(_) => i64::from_str_radix(text.split('-').next()?, 16).ok(),
                    ValueGenerator::Key(_) => {
                        text.strip_prefix(RowGenerator::STRING_KEY_PREFIX)?.parse().ok()
                    }
                }
            }
            (FieldValue::Double(number), _) => Some((number * 100.0).round() as i64),
            (FieldValue::Long(days), DataType::Date) => Some(days - GeneratedColumn::FIRST_DAY),
            (FieldValue::Long(micros), DataType::Timestamp) => {
                Some(micros / MICROS_PER_SECOND - GeneratedColumn::FIRST_DAY * 86_400)
            }
            _ => value.to_unscaled()?.try_into().ok(),
        }
    }

    /// The probability that `ordinal` is drawn, apart from the hot and null shares.
    fn compute_probability(&self, ordinal: i64) -> f64 {
        let GeneratedColumn { distinct, zipf, .. } = self.column;
        if ordinal as u64 >= distinct {
            return 0.0;
        } else if !self.has_long_tail() {
            return 1.0 / distinct as f64;
        }
        let base = ordinal.min(MAX_PRECISE_ORDINAL);
        (compute_zipf_cdf(base + 1, distinct, zipf) - compute_zipf_cdf(base, distinct, zipf))
            * libm::pow((base as f64 + 1.5) / (ordinal as f64 + 1.5), zipf)
    }
}
