//! The rows of a join's build side, indexed by key.

use crate::consumers::{RelationSpec, RelationStats, RowStats};
use crate::engine::native::key_table::{KeyTable, mix_word};
use crate::engine::native::record_pages::RecordPages;
use crate::row::{FieldValue, RowBatch, RowKey, UnsafeRow, hash};

/// Terminates a key's linked list of rows.
pub const NO_ROW: u32 = u32::MAX;

/// The data of Spark's `HashedRelation`, or without keys of a broadcast array of rows. As in Spark, a key's rows
/// are linked in reverse insertion order.
#[derive(Clone)]
pub struct JoinHashTable {
    key: RowKey,
    spec: RelationSpec,
    /// Maps each key to the index of its last inserted row.
    table: KeyTable,
    /// Each row's address, and the index of the key's previous row.
    rows: Vec<(u64, u32)>,
    pages: RecordPages,
    stats: RelationStats,
    packed_key_range: (i64, i64),
}

impl JoinHashTable {
    /// Creates an empty table indexed by `key`, which stores the rows that `spec` selects.
    pub fn new(key: RowKey, spec: RelationSpec) -> Self {
        Self {
            key,
            spec,
            table: KeyTable::default(),
            rows: Vec::new(),
            pages: RecordPages::default(),
            stats: RelationStats::default(),
            packed_key_range: (i64::MAX, i64::MIN),
        }
    }

    /// Returns the counts and sizes that determine the memory of Spark's `HashedRelation`.
    pub fn compute_stats(&self) -> RelationStats {
        let (min_key, max_key) = self.packed_key_range;
        RelationStats {
            distinct_key_count: self.table.key_count() as u64,
            key_range: max_key.abs_diff(min_key),
            ..self.stats
        }
    }

    /// Inserts the rows of `batch`.
    pub fn add_batch(&mut self, batch: &RowBatch) {
        batch.iter().for_each(|row| self.table.prefetch(hash_key(&self.key, UnsafeRow(row))));
        for row in batch.iter().map(UnsafeRow) {
            if !self.spec.keeps_null_keys && self.key.has_null(row) {
                continue;
            }
            let hash = hash_key(&self.key, row);
            let (slot_index, head_index) =
                self.table.find_slot(hash, |index| self.key.compare(row, self.get_row(index as u32)).is_eq());
            if self.spec.ignores_duplicate_keys && head_index.is_some() {
                continue;
            }
            self.table.set_slot(slot_index, hash, self.rows.len() as u64);
            self.rows.push((self.pages.push(row.0), head_index.map_or(NO_ROW, |index| index as u32)));
            self.stats.rows += RowStats { count: 1, bytes: row.0.len() as u64 };
            self.record_key(row);
        }
    }

    /// Writes the index of each row's first match to `head_indexes`. Separate passes overlap the cache misses.
    pub(super) fn probe_batch(
        &self,
        batch: &RowBatch,
        key: &RowKey,
        hashes: &mut Vec<u64>,
        head_indexes: &mut Vec<u32>,
    ) {
        hashes.clear();
        hashes.extend(
            batch.iter().map(|row| hash_key(key, UnsafeRow(row))).inspect(|&hash| self.table.prefetch(hash)),
        );
        for index in hashes.iter().filter_map(|&hash| self.table.peek_value(hash)) {
            self.pages.prefetch(self.rows[index as usize].0);
        }
        head_indexes.clear();
        head_indexes.extend(batch.iter().map(UnsafeRow).zip(&*hashes).map(|(row, &hash)| {
            if self.spec.keeps_null_keys && key.has_null(row) {
                return NO_ROW;
            }
            let is_match = |index| key.compare_with_key(row, &self.key, self.get_row(index as u32)).is_eq();
            self.table.find_slot(hash, is_match).1.map_or(NO_ROW, |index| index as u32)
        }));
    }

    /// The number of stored rows, whose indices are in insertion order.
    pub(super) fn row_count(&self) -> u32 {
        self.rows.len() as u32
    }

    #[inline]
    pub(super) fn get_row(&self, index: u32) -> UnsafeRow<'_> {
        UnsafeRow(self.pages.get(self.rows[index as usize].0))
    }

    /// Returns the index of the next row with the key of row `index`, or `NO_ROW`.
    #[inline]
    pub(super) fn get_next_index(&self, index: u32) -> u32 {
        self.rows[index as usize].1
    }

    /// Adds the key of `row`, in the form in which Spark stores it, to the statistics.
    #[inline]
    fn record_key(&mut self, row: UnsafeRow<'_>) {
        if self.spec.packs_key {
            let fields = self.key.0.iter().enumerate();
            let packed_key = fields.fold(0, |packed_key: i64, (index, field)| match field.read_value(row) {
                FieldValue::Long(long_value) if index == 0 => long_value,
                value => {
                    packed_key << (8 * field.data_type.slot_bytes() % 64)
                        | value.to_slot(&field.data_type) as i64
                }
            });
            let (min_key, max_key) = self.packed_key_range;
            self.packed_key_range = (min_key.min(packed_key), max_key.max(packed_key));
            self.stats.key_bytes += RelationSpec::PACKED_KEY_BYTES;
            return;
        }
        let variable_sizes = self.key.0.iter().map(|field| match field.read_value(row) {
            FieldValue::Bytes(bytes) => bytes.len().next_multiple_of(8),
            _ if field.data_type.is_wide_decimal() => size_of::<i128>(),
            _ => 0,
        });
        self.stats.key_bytes +=
            (UnsafeRow::compute_fixed_bytes(self.key.0.len()) + variable_sizes.sum::<usize>()) as u64;
    }
}

#[inline]
fn hash_key(key: &RowKey, row: UnsafeRow<'_>) -> u64 {
    key.iter_values(row).fold(0, |hash, value| match value {
        FieldValue::Long(long_value) => mix_word(hash, long_value as u64),
        FieldValue::Bytes(bytes) => hash::xxhash64_bytes(bytes, hash),
        // Adding zero turns -0.0 into 0.0, to which it is equal. All NaNs are equal too.
        FieldValue::Double(number) if !number.is_nan() => mix_word(hash, (number + 0.0).to_bits()),
        FieldValue::Decimal(unscaled) => mix_word(mix_word(hash, unscaled as u64), (unscaled >> 64) as u64),
        FieldValue::Null | FieldValue::Double(_) => hash.rotate_left(1),
    })
}
