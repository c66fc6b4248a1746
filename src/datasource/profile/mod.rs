//! Bounded-size statistics of a file table: key frequencies and clustering, hot keys, and a sample of the
//! non-key columns for each key class.

mod datum;
mod distinct;
mod keys;
mod sample;

use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::HashMap;

use super::{ColumnBatch, FileDataset, FileSplit, SplitReader};
use crate::Result;
use crate::interrupt::Interrupt;
pub use datum::Datum;
use datum::hash_cell;
use keys::KeyCounter;
pub use keys::ProfiledKeyClass;
use sample::RowSampler;
pub use sample::{ColumnSample, RowSample};

/// [`ProfileMode::Sample`] reads this many leading rows from each of [`SAMPLE_MODE_SPLITS`] splits, unless the table is small.
const SAMPLE_MODE_ROWS: u64 = 4096;
const SAMPLE_MODE_SPLITS: usize = 4;
const SMALL_TABLE_ROWS: u64 = 50_000;
/// The non-key columns are sampled from at most this many rows, in at most [`MAX_SAMPLED_SPLITS`] splits.
const MAX_SAMPLED_ROWS: u64 = 1 << 22;
const MAX_SAMPLED_SPLITS: usize = 32;
/// The rows whose values are retained, for the whole table and for each class of keys.
const RETAINED_TABLE_ROWS: u64 = 16 << 10;
const RETAINED_CLASS_ROWS: u64 = 4 << 10;

/// How much of a table is read for its profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProfileMode {
    /// Reads a few thousand rows, which takes milliseconds.
    Sample,
    /// Reads the entire key column.
    Full,
}

/// The rows of one key.
#[derive(Clone, Debug, Default)]
pub struct KeyRows {
    pub row_count: usize,
    /// Per row, the scores of the requested non-key columns. Has at most `MAX_SCORED_ROWS` rows.
    pub scores: Vec<Vec<i64>>,
}

impl KeyRows {
    /// A key with more rows is estimated from the distribution of each column.
    pub const MAX_SCORED_ROWS: usize = 4096;
}

/// The statistics from which the model engine estimates a file table.
#[derive(Default)]
pub struct TableProfile {
    /// The number of rows that were counted.
    pub row_count: u64,
    pub null_key_count: u64,
    /// Whether the keys are in ascending order.
    pub is_sorted: bool,
    /// The number of row groups or CSV files that were read.
    pub split_count: u64,
    /// One class for each of the most frequent keys, in descending order of row count.
    pub hot_keys: Vec<Arc<ProfiledKeyClass>>,
    /// The other keys, grouped by row count in ascending order.
    pub classes: Vec<Arc<ProfiledKeyClass>>,
    /// The non-key columns of all rows. `null_sample` has those of the rows with a null key.
    pub sample: Arc<RowSample>,
    pub null_sample: Arc<RowSample>,
    counted_splits: Vec<FileSplit>,
    /// The keys that have been looked up, by their hash and the number of columns read.
    lookups: Mutex<HashMap<(u64, usize), KeyRows>>,
}

/// The cached profiles, indexed by [`ProfileMode`].
pub(super) type ProfileCache = Mutex<[Option<Arc<TableProfile>>; 2]>;

impl FileDataset {
    /// The splits whose rows are counted in `mode`, each limited to its leading `row_count` rows, and their total.
    pub fn select_profiled_splits(&self, mode: ProfileMode) -> (Vec<FileSplit>, u64) {
        let mut splits = self.list_all_splits();
        splits.retain(|split| split.row_count > 0);
        if mode == ProfileMode::Sample && sum_rows(&splits) > SMALL_TABLE_ROWS {
            splits = sample_evenly(&splits, SAMPLE_MODE_SPLITS, SAMPLE_MODE_ROWS);
        }
        let row_count = sum_rows(&splits);
        (splits, row_count)
    }

    /// Computes the profile on first use, and blocks concurrent callers until it is cached.
    pub fn get_profile(&self, mode: ProfileMode, interrupt: &Interrupt) -> Result<Arc<TableProfile>> {
        let mut cache = self.profiles.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(profile) = &cache[mode as usize] {
            return Ok(Arc::clone(profile));
        }
        let profile = Arc::new(TableProfile::new(self, mode, interrupt)?);
        Ok(Arc::clone(cache[mode as usize].insert(profile)))
    }
}

impl TableProfile {
    fn new(files: &FileDataset, mode: ProfileMode, interrupt: &Interrupt) -> Result<Self> {
        let mut splits = files.list_all_splits();
        splits.retain(|split| split.row_count > 0);
        let is_sampled = mode == ProfileMode::Sample && sum_rows(&splits) > SMALL_TABLE_ROWS;
        let (counted_splits, _) = files.select_profiled_splits(mode);
        let sampled_splits = if is_sampled {
            sample_evenly(&splits, 1, SAMPLE_MODE_ROWS / 4)
        } else if sum_rows(&splits) > MAX_SAMPLED_ROWS {
            sample_evenly(
                &splits,
                MAX_SAMPLED_SPLITS,
                MAX_SAMPLED_ROWS / splits.len().min(MAX_SAMPLED_SPLITS) as u64,
            )
        } else {
            splits
        };

        let mut counter = KeyCounter::new(sum_rows(&counted_splits), files.columns[0].is_text());
        for split in &counted_splits {
            read_leading_rows(files, split, &[0], interrupt, |cells, row_count| {
                counter.add_batch(&cells[0], row_count)
            })?;
            counter.end_split();
        }
        let mut profile = Self { counted_splits, ..counter.finish(is_sampled) };
        if files.columns.len() > 1 {
            profile.sample_columns(files, &sampled_splits, interrupt)?;
        }
        Ok(profile)
    }

    /// Samples the non-key columns of `splits`, for the table and for each key class.
    fn sample_columns(
        &mut self,
        files: &FileDataset,
        splits: &[FileSplit],
        interrupt: &Interrupt,
    ) -> Result<()> {
        let text_flags = Vec::from_iter(files.columns.iter().map(|column| column.is_text()));
        let row_count = sum_rows(splits);
        let null_class = ProfiledKeyClass::for_null_keys(self.null_key_count);
        let classes = Vec::from_iter(
            self.hot_keys.iter().chain(&self.classes).map(|class| &**class).chain([&null_class]),
        );
        // Class membership is known only for the keys in `sample_keys`.
        let weights = Vec::from_iter(
            classes.iter().map(|class| class.key_count / class.sample_keys.len().max(1) as f64),
        );
        let mut class_indices = HashMap::<u64, usize>::from_iter([(0, classes.len() - 1)]);
        let mut samplers = Vec::<RowSampler>::new();
        for (index, class) in classes.iter().enumerate() {
            class_indices.extend(class.sample_keys.iter().map(|key| (key.get_hash(), index)));
            let expected_row_count =
                class.row_count / weights[index] * row_count as f64 / self.row_count as f64;
            samplers.push(RowSampler::new(expected_row_count as u64, RETAINED_CLASS_ROWS, &text_flags[1..]));
        }

        let mut table_sampler = RowSampler::new(row_count, RETAINED_TABLE_ROWS, &text_flags[1..]);
        let mut row_index = 0.0;
        read_rows(files, splits, text_flags.len(), interrupt, |key_hash, chunk, words| {
            let position = row_index / row_count as f64;
            row_index += 1.0;
            table_sampler.add_row(0, position, chunk, words);
            if let Some(&index) = class_indices.get(&key_hash) {
                samplers[index].add_row(key_hash, position, chunk, words);
            }
        })?;

        self.sample = Arc::new(table_sampler.finish_table(|column| {
            samplers.iter().zip(&weights).map(|(sampler, weight)| weight * sampler.count_pairs(column)).sum()
        }));
        let null_sampler = samplers.pop().expect("the null class is the last");
        self.null_sample = null_sampler.finish_class(null_class.row_count, &self.sample);
        for (class, sampler) in self.hot_keys.iter_mut().chain(&mut self.classes).zip(samplers) {
            Arc::make_mut(class).sample = sampler.finish_class(class.row_count, &self.sample);
        }
        Ok(())
    }

    /// The rows of each `(key, column_count)` of `keys`, with the scores of the columns `1..column_count`.
    /// Reads `files` again unless all of them have been looked up before.
    pub fn look_up_keys(
        &self,
        files: &FileDataset,
        keys: &[(&Datum, usize)],
        interrupt: &Interrupt,
    ) -> Result<Vec<KeyRows>> {
        let requests = Vec::from_iter(keys.iter().map(|&(key, column_count)| (key.get_hash(), column_count)));
        let mut lookups = self.lookups.lock().unwrap_or_else(PoisonError::into_inner);
        let uncached_requests = requests.iter().filter(|request| !lookups.contains_key(*request));
        let mut rows_by_hash: HashMap<_, _> = uncached_requests
            .map(|&(hash, column_count)| (hash, (column_count, KeyRows::default())))
            .collect();
        if let Some(max_column_count) = rows_by_hash.values().map(|&(column_count, _)| column_count).max() {
            read_rows(files, &self.counted_splits, max_column_count, interrupt, |key_hash, chunk, words| {
                let Some((column_count, key_rows)) = rows_by_hash.get_mut(&key_hash) else { return };
                key_rows.row_count += 1;
                if *column_count > 1 && key_rows.row_count <= KeyRows::MAX_SCORED_ROWS {
                    let scores = (0..*column_count - 1).map(|index| {
                        match (words[index], &self.sample.columns[index]) {
                            (Some(word), column) if column.is_text => {
                                column.score_text(chunk[index].get_text(word))
                            }
                            (word, _) => word.unwrap_or(i64::MIN),
                        }
                    });
                    key_rows.scores.push(scores.collect());
                }
            })?;
            lookups.extend(
                rows_by_hash
                    .into_iter()
                    .map(|(hash, (column_count, key_rows))| ((hash, column_count), key_rows)),
            );
        }
        Ok(requests.iter().map(|request| lookups[request].clone()).collect())
    }

    /// The index in `classes` for `key`, which has `row_count` rows.
    pub fn find_class(&self, key: &Datum, row_count: usize) -> Option<usize> {
        let get_distance = |class: &ProfiledKeyClass| {
            ((class.row_count / class.key_count) as usize).ilog2().abs_diff(row_count.ilog2())
        };
        let known_index = self.classes.iter().position(|class| class.sample_keys.binary_search(key).is_ok());
        known_index
            .or_else(|| (0..self.classes.len()).min_by_key(|&index| get_distance(&self.classes[index])))
    }
}

/// Calls `visit` for each row with its key hash, and the batches and words of columns `1..column_count`.
fn read_rows(
    files: &FileDataset,
    splits: &[FileSplit],
    column_count: usize,
    interrupt: &Interrupt,
    mut visit: impl FnMut(u64, &[ColumnBatch], &[Option<i64>]),
) -> Result<()> {
    let columns = Vec::from_iter(0..column_count);
    let is_text = files.columns[0].is_text();
    let mut words = Vec::new();
    splits.iter().try_for_each(|split| {
        read_leading_rows(files, split, &columns, interrupt, |chunk, row_count| {
            let mut cursors = Vec::from_iter(chunk.iter().map(ColumnBatch::iter));
            for _ in 0..row_count {
                words.clear();
                words.extend(cursors.iter_mut().map(|cursor| cursor.next().flatten()));
                visit(hash_cell(&chunk[0], words[0], is_text), &chunk[1..], &words[1..]);
            }
        })
    })
}

fn sum_rows(splits: &[FileSplit]) -> u64 {
    splits.iter().map(|split| split.row_count).sum()
}

/// Selects up to `max_split_count` evenly spaced splits, each limited to its first `max_row_count` rows.
fn sample_evenly(splits: &[FileSplit], max_split_count: usize, max_row_count: u64) -> Vec<FileSplit> {
    let selected_splits = splits.iter().step_by(splits.len().div_ceil(max_split_count).max(1));
    selected_splits
        .map(|split| FileSplit { row_count: split.row_count.min(max_row_count), ..split.clone() })
        .collect()
}

/// Reads the first `split.row_count` rows, and calls `consume_batch` with each chunk and its valid row count.
fn read_leading_rows(
    files: &FileDataset,
    split: &FileSplit,
    columns: &[usize],
    interrupt: &Interrupt,
    mut consume_batch: impl FnMut(&[ColumnBatch], usize),
) -> Result<()> {
    let mut reader = SplitReader::new(files, std::slice::from_ref(split), columns);
    let mut remaining_rows = split.row_count as usize;
    while remaining_rows > 0
        && let row_count @ 1.. = reader.read_chunk()?.min(remaining_rows)
    {
        interrupt.check()?;
        consume_batch(&reader.cells, row_count);
        remaining_rows -= row_count;
    }
    Ok(())
}
