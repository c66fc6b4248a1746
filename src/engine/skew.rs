//! Hot key detection: keys with a large fraction of a table's rows, from a sample or a file profile.

use std::collections::BTreeMap;

use crate::Result;
use crate::conf::Settings;
use crate::datasource::{Datum, FileDataset, ProfileMode, TableProfile};
use crate::interrupt::Interrupt;
use crate::plan::query::Query;
use crate::plan::{KeyScan, list_key_scans};
use crate::results::HeavyKey;
use crate::row::{
    ColumnGenerator, DataType, FieldValue, FileRowReader, RowBatch, RowGenerator, RowKey, RowPredicate,
    UnsafeRow, UnsafeRowWriter,
};
use crate::scenario::Table;

/// Estimates a key's fraction to within about 0.5 percentage points.
const SAMPLE_ROW_COUNT: u64 = 10_000;
const MIN_HOT_KEY_FRACTION: f64 = 0.01;
const MAX_KEYS_PER_COLUMN: usize = 3;

/// Returns up to 3 values per key column of `query` that have at least 1% of its table's rows and pass its filters.
pub fn find_hot_keys(
    query: &Query,
    settings: &Settings,
    profile_mode: ProfileMode,
    interrupt: &Interrupt,
) -> Result<Vec<HeavyKey>> {
    let mut scans_by_column: BTreeMap<_, Vec<KeyScan>> = BTreeMap::new();
    for scan in list_key_scans(query, settings) {
        scans_by_column.entry((scan.table_name.clone(), scan.column)).or_default().push(scan);
    }
    let mut hot_keys = Vec::new();
    for scans in scans_by_column.values() {
        let KeyScan { table, column, .. } = &scans[0];
        let key_fractions = match &table.files {
            None => sample_key_fractions(table, *column),
            Some(source) if table.is_keyed() && *column == 0 => read_key_fractions(
                &*source.files.get_profile(profile_mode, interrupt)?,
                &table.key_type.into(),
            ),
            Some(source) => sample_file_key_fractions(&source.files, *column)?,
        };
        hot_keys.extend(select_hot_keys(key_fractions, scans));
    }
    Ok(hot_keys)
}

/// A key-only row, and the key's fraction of the table's rows.
type KeyFraction = (Vec<u8>, f64);

fn sample_key_fractions(table: &Table, column: usize) -> Vec<KeyFraction> {
    let may_have_hot_key = |is_unique: bool, key_count: u64, skew_parameters: [f64; 3]| {
        !is_unique && (key_count as f64) * MIN_HOT_KEY_FRACTION <= 1.0 || skew_parameters != [0.0; 3]
    };
    let definition = table.columns.get(column);
    let is_sampled = match definition {
        Some(key) => {
            !key.data_type.is_nested()
                && may_have_hot_key(key.unique, key.distinct, [key.hot_share, key.null_share, key.zipf])
        }
        None => {
            column == 0
                && may_have_hot_key(
                    table.unique_keys,
                    table.keys,
                    [table.hot_share, table.null_share, table.zipf],
                )
        }
    };
    if !is_sampled {
        return Vec::new();
    }
    let generator = RowGenerator::new(table, &[column]);
    let column_generator = definition.map(ColumnGenerator::new);
    let generate_ordinal = |row_id| match &column_generator {
        Some(column_generator) => column_generator.generate_ordinal(row_id),
        None => generator.generate_key(row_id),
    };
    let mut sample: Vec<_> =
        (0..table.rows.min(SAMPLE_ROW_COUNT)).map(|row_id| (generate_ordinal(row_id), row_id)).collect();
    sample.sort_unstable_by_key(|&(key, _)| key);
    let key_fractions = sample
        .chunk_by(|left, right| left.0 == right.0)
        .map(|rows| (rows[0].1, rows.len() as f64 / sample.len() as f64));
    let to_key_fraction = |(row_id, fraction)| {
        let mut row = Vec::new();
        generator.write_row(row_id, &mut row);
        (row, fraction)
    };
    key_fractions.filter(|&(_, fraction)| fraction >= MIN_HOT_KEY_FRACTION).map(to_key_fraction).collect()
}

/// Counts the values of `column` in the leading rows of a few splits.
fn sample_file_key_fractions(files: &FileDataset, column: usize) -> Result<Vec<KeyFraction>> {
    if files.columns[column].data_type.is_nested() {
        return Ok(Vec::new());
    }
    let (splits, sample_count) = files.select_profiled_splits(ProfileMode::Sample);
    let mut row_counts: BTreeMap<Vec<u8>, u32> = BTreeMap::new();
    let mut batch = RowBatch::default();
    for split in &splits {
        let mut reader = FileRowReader::new(files, std::slice::from_ref(split), &[column]);
        let mut remaining_count = split.row_count as usize;
        while remaining_count > 0 {
            batch.clear();
            reader.fill_batch(&mut batch)?;
            for row in batch.iter().take(remaining_count) {
                *row_counts.entry(row.to_vec()).or_default() += 1;
            }
            remaining_count = if batch.is_empty() { 0 } else { remaining_count.saturating_sub(batch.len()) };
        }
    }
    let key_fractions =
        row_counts.into_iter().map(|(row, count)| (row, f64::from(count) / sample_count as f64));
    Ok(key_fractions.filter(|&(_, fraction)| fraction >= MIN_HOT_KEY_FRACTION).collect())
}

fn read_key_fractions(profile: &TableProfile, key_type: &DataType) -> Vec<KeyFraction> {
    let keys = profile.hot_keys.iter().map(|key_class| (key_class.sample_keys.first(), key_class.row_count));
    let to_key_fraction = |(key, row_count): (Option<&Datum>, f64)| {
        let mut row = Vec::new();
        let mut text = Vec::new();
        UnsafeRowWriter::new(&mut row, 1).write_value(
            key.map_or(FieldValue::Null, |key| FieldValue::from_datum(key, &mut text)),
            key_type,
        );
        (row, row_count / profile.row_count as f64)
    };
    keys.chain([(None, profile.null_key_count as f64)])
        .map(to_key_fraction)
        .filter(|&(_, fraction)| fraction >= MIN_HOT_KEY_FRACTION)
        .collect()
}

/// `scans` read one column of one table.
fn select_hot_keys(mut key_fractions: Vec<KeyFraction>, scans: &[KeyScan]) -> Vec<HeavyKey> {
    key_fractions.sort_by(|left, right| right.1.total_cmp(&left.1));
    let KeyScan { table_name, table, column, .. } = &scans[0];
    let schema = vec![table.schema().swap_remove(*column)];
    let to_hot_key = |(row, fraction): KeyFraction| {
        let is_read = scans.iter().any(|scan| {
            (scan.filter.as_ref()).is_none_or(|filter| {
                RowPredicate::new(filter, &schema, false).matches(UnsafeRow(&row)) == Ok(true)
            })
        });
        let key = RowKey::ascending(&schema, &[0]).format_values(UnsafeRow(&row));
        is_read.then(|| HeavyKey { table: table_name.clone(), key, share: fraction })
    };
    key_fractions.into_iter().filter_map(to_hot_key).take(MAX_KEYS_PER_COLUMN).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::build_jobs;
    use crate::scenario::Scenario;

    #[test]
    fn excludes_filtered_keys_from_hot_keys() {
        let cases: [(&str, &[&str]); 3] =
            [("", &["key-0", "null"]), ("drop_keys = [0]", &["null"]), ("drop_null_keys = true", &["key-0"])];
        for (filter, expected) in cases {
            let text = format!(
                "tables.events = {{ rows = 100_000, partitions = 2, hot_share = 0.4, null_share = 0.1, key_type = 'string' }}
                [[steps]]
                op = 'sort'
                table = 'events'
                {filter}"
            );
            let scenario = Scenario::parse(&text).unwrap();
            let actual = find_hot_keys(
                &build_jobs(&scenario).unwrap()[0].query,
                &scenario.settings,
                ProfileMode::Sample,
                &Interrupt::default(),
            )
            .unwrap();
            assert_eq!(actual.iter().map(|hot_key| &hot_key.key).collect::<Vec<_>>(), expected, "{filter}");
        }
    }
}
