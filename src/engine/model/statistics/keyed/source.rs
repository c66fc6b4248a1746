//! The tables that a scenario reads: the rows of each scan task, and the distribution of one key's rows.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::file_table::FileStatistics;
use super::key_draws::{KeyDraws, RandomVariable};
use super::key_numbering::number_keys;
use super::lineage::{ColumnBound, Lineage, MomentCache};
use super::table::{count_shared_rows, find_exact_rows, list_hot_keys, needs_exact_count};
use super::{ColumnStatistics, HistogramBucket, KeyFrequency, KeyRange, KeyedRows, PartitionAssignment};
use crate::Result;
use crate::datasource::ProfileMode;
use crate::interrupt::Interrupt;
use crate::numeric::{estimate_distinct_count, normal_cdf};
use crate::plan::query::{Job, Query};
use crate::scenario::Table;

/// The scores of a row position and of a file's string key are uniform below this.
pub const SCORE_COUNT: f64 = (1u64 << 40) as f64;
/// A pseudo-column whose score is the row's position in its table.
pub const POSITION_COLUMN: usize = usize::MAX;
/// Shared rows are tracked within sets of at most this many tables, since each subset is a variable.
const MAX_RELATED_TABLES: usize = 4;

// The roots of the random variables.
const KEY_ORDER: u64 = 0;
const KEY_PRESENCE: u64 = 1;
const FILE_ROWS: u64 = 2;
const UNIQUE_ROW: u64 = 3;
const GENERATED_ROWS: u64 = 4;

/// By key id, the scores of the non-key columns in each of the key's rows.
pub type ExactRows = BTreeMap<i64, Vec<Vec<i64>>>;

/// Every table of a scenario.
pub struct KeyedSources(Vec<(Arc<TableSource>, Lineage)>);

/// One table, generated or in files.
pub struct TableSource {
    index: u64,
    table: Arc<Table>,
    file_statistics: Option<FileStatistics>,
    /// The real rows of the keys that are hot in a joined table, which can be this one.
    exact_rows: ExactRows,
    /// The real row count of each key that is hot in another table and has few rows in this generated one.
    exact_counts: BTreeMap<i64, usize>,
    pub columns: Arc<[ColumnStatistics]>,
    /// All keys between two consecutive boundaries have the same distribution.
    pub boundaries: BTreeSet<i64>,
    /// All rows of a bucketed table, and their buckets.
    bucketed_rows: OnceLock<(Vec<HistogramBucket>, PartitionAssignment)>,
}

impl Hash for TableSource {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.index.hash(state);
    }
}

/// The rows of a key that occur in exactly one subset of the generated tables. Their count is Poisson.
pub struct PoissonComponent {
    table_indices: Vec<u64>,
    variable: RandomVariable,
    mean: f64,
}

impl KeyedSources {
    /// Collects the tables of `jobs`, and profiles the file tables in `profile_mode`.
    pub fn new(jobs: &[Job], profile_mode: ProfileMode, interrupt: &Interrupt) -> Result<Self> {
        // The tables of a query form one group, with common key ids.
        let mut groups: Vec<Vec<&Arc<Table>>> = Vec::new();
        for job in jobs {
            let mut group = Vec::new();
            for (_, table) in job.query.list_tables() {
                if !group.contains(&table) {
                    let group_index = groups.iter().position(|group| group.contains(&table));
                    group.extend(group_index.map_or_else(|| vec![table], |index| groups.remove(index)));
                }
            }
            groups.push(group);
        }
        let mut sources = Vec::new();
        let cache = Arc::<MomentCache>::default();
        for group in groups {
            let has_joined_top_n = jobs.iter().any(|job| {
                has_joined_top_n(&job.query, false)
                    && job.query.list_tables().iter().any(|(_, table)| group.contains(table))
            });
            let numbering = number_keys(&group, has_joined_top_n, profile_mode, interrupt)?;
            for (&table, file_statistics) in group.iter().zip(numbering.tables) {
                let mut hot_keys = numbering.hot_keys.clone();
                hot_keys.extend(
                    group
                        .iter()
                        .filter(|other_table| **other_table != table)
                        .flat_map(|other_table| list_hot_keys(other_table)),
                );
                let index = sources.len() as u64;
                let source = Arc::new(match file_statistics {
                    Some((statistics, exact_rows)) => {
                        TableSource::new(index, table, Some(statistics), exact_rows, BTreeMap::new())
                    }
                    None => {
                        let counted_keys = BTreeSet::from_iter(
                            hot_keys.iter().copied().filter(|&key| needs_exact_count(table, key)),
                        );
                        // A top-N can reduce a key of any size to a few rows.
                        hot_keys.extend(list_hot_keys(table));
                        let exact_rows =
                            find_exact_rows(table, if has_joined_top_n { &hot_keys } else { &counted_keys });
                        let exact_counts = counted_keys
                            .iter()
                            .filter_map(|key| Some((*key, exact_rows.get(key)?.len())))
                            .collect();
                        TableSource::new(index, table, None, exact_rows, exact_counts)
                    }
                });
                let lineage = Lineage::from_table(&source, &cache);
                sources.push((source, lineage));
            }
        }
        Ok(Self(sources))
    }

    /// The statistics of the rows that task `partition` of `table` scans, with all columns.
    pub fn estimate_scan(&self, table: &Arc<Table>, partition: u32) -> KeyedRows {
        let (source, lineage) = self.find_source(table);
        let Some(bucket_count) = table.buckets else {
            return KeyedRows {
                lineage: Some(lineage.clone()),
                ..source.estimate_scan(table.get_row_id_range(partition))
            };
        };
        let (buckets, assignment) = source.bucketed_rows.get_or_init(|| {
            let rows = source.estimate_scan(0..table.rows);
            let assignment = PartitionAssignment::from_hash(&rows, &[0], bucket_count);
            (rows.buckets, assignment)
        });
        let (columns, lineage) = (Arc::clone(&source.columns), Some(lineage.clone()));
        let rows = KeyedRows {
            columns,
            buckets: buckets.clone(),
            segment_count: 1,
            lineage,
            ..KeyedRows::default()
        };
        assignment.select_partitions(&rows, &(partition..partition + 1))
    }

    /// Whether the scan tasks of `table` differ only in their row count.
    pub fn has_uniform_tasks(&self, table: &Arc<Table>) -> bool {
        let file_statistics = self.find_source(table).0.file_statistics.as_ref();
        !table.unique_keys
            && table.buckets.is_none()
            && file_statistics.is_none_or(FileStatistics::has_uniform_tasks)
    }

    fn find_source(&self, table: &Arc<Table>) -> &(Arc<TableSource>, Lineage) {
        self.0
            .iter()
            .find(|(source, _)| source.table == *table)
            .expect("a stage scans only its query's tables")
    }
}

/// Whether a top-N in `query` is below a join. `is_joined` is whether `query` itself is.
fn has_joined_top_n(query: &Query, is_joined: bool) -> bool {
    let is_joined = is_joined || matches!(query, Query::Join { .. });
    is_joined && matches!(query, Query::Limit { .. })
        || query.inputs().into_iter().any(|input| has_joined_top_n(input, is_joined))
}

impl TableSource {
    fn new(
        index: u64,
        table: &Arc<Table>,
        file_statistics: Option<FileStatistics>,
        exact_rows: ExactRows,
        exact_counts: BTreeMap<i64, usize>,
    ) -> Self {
        let source = Self {
            index,
            table: Arc::clone(table),
            file_statistics,
            exact_rows,
            exact_counts,
            columns: Arc::default(),
            boundaries: BTreeSet::new(),
            bucketed_rows: OnceLock::new(),
        };
        let statistics = source.estimate_scan(0..table.rows);
        let ranges = statistics.buckets.iter().map(|bucket| bucket.key_domain).chain([KeyRange::NULL]);
        let ranges = ranges.chain(source.exact_rows.keys().map(|&key| KeyRange::from_key(key)));
        Self {
            boundaries: ranges.flat_map(|range| [range.start, range.end]).collect(),
            columns: statistics.columns,
            ..source
        }
    }

    fn estimate_scan(&self, row_ids: Range<u64>) -> KeyedRows {
        match &self.file_statistics {
            Some(file_statistics) => file_statistics.estimate_scan(row_ids),
            None => KeyedRows::from_table(&self.table, row_ids.clone()).with_exact_counts(
                &self.table,
                row_ids,
                &self.exact_counts,
            ),
        }
    }

    /// The fraction of the key's rows that count as between two real keys. It is 0 or 1 in a range of several keys.
    pub fn draw_key_between(&self, draws: &mut KeyDraws, limits: [f64; 2]) -> f64 {
        let range = draws.range;
        let quantiles = limits.map(|limit| match &self.file_statistics {
            Some(file_statistics) if !range.is_null() => {
                file_statistics.keys.get_fraction_below(range.start, limit)
            }
            _ => ((limit - range.start as f64) / range.span()).clamp(0.0, 1.0),
        });
        if range.span() == 1.0 {
            return (quantiles[1] - quantiles[0]).max(0.0);
        }
        draws.count_between(RandomVariable::default().derive_child(KEY_ORDER), 1.0, 1.0, quantiles)
    }

    /// The key's rows within `bounds`, or with `columns` the distinct combinations of those in such rows.
    pub fn count_key_rows(
        &self,
        draws: &mut KeyDraws,
        components: &[PoissonComponent],
        bounds: &[ColumnBound],
        columns: Option<&[usize]>,
    ) -> f64 {
        let range = draws.range;
        let keys = ColumnBound::intersect(bounds, 0);
        let key_fraction = self.draw_key_between(draws, [keys.start as f64, keys.end as f64]);
        // In one order for all expressions, so that they read the same variables. The position comes first.
        let bounded_column =
            (1..self.columns.len()).filter(|&column| bounds.iter().any(|bound| bound.column == column));
        let intervals = [POSITION_COLUMN]
            .into_iter()
            .chain(bounded_column)
            .map(|column| (column, self.get_quantiles(range, column, bounds)));
        let intervals = Vec::from_iter(intervals.filter(|(_, quantiles)| *quantiles != [0.0, 1.0]));

        let get_fraction = |column| {
            intervals
                .iter()
                .find(|(bounded_column, _)| *bounded_column == column)
                .map_or(1.0, |(_, [low, high])| high - low)
        };
        let window = get_fraction(POSITION_COLUMN);

        // The rows within the bounds on the position, and those within all bounds.
        let (mut scanned_count, mut row_count) = (0.0, 0.0);
        for (mut variable, mut count) in self.draw_rows(draws, components) {
            let mut component_scanned_count = count;
            for &(column, quantiles @ [low, high]) in &intervals {
                variable = variable.derive_child(column as u64);
                count = if column != POSITION_COLUMN && self.has_exact_count(range) {
                    // A join can multiply this key's rows, so use the most probable outcome and not the mean.
                    (count * (high - low).max(0.0)).round()
                } else {
                    let rows_per_value = self.file_statistics.as_ref().map_or(1.0, |file_statistics| {
                        file_statistics.count_rows_per_value(range, column, component_scanned_count, window)
                    });
                    draws.count_between(variable, count, rows_per_value, quantiles)
                };
                variable = variable.derive_child(low.to_bits()).derive_child(high.to_bits());
                if column == POSITION_COLUMN {
                    component_scanned_count = count;
                }
            }
            scanned_count += component_scanned_count;
            row_count += key_fraction * count;
        }
        let Some(columns) = columns.filter(|_| row_count > 1.0) else { return row_count };

        let Some(file_statistics) = &self.file_statistics else {
            let bucket = HistogramBucket::new(range, KeyFrequency::poisson(row_count));
            let cardinalities = columns
                .iter()
                .map(|&column| self.columns[column].estimate_cardinality(&bucket) * get_fraction(column));
            return estimate_distinct_count(cardinalities.product(), row_count);
        };
        let sample = file_statistics.keys.get_sample(range.start);
        let cardinality = columns
            .iter()
            .map(|column| sample.columns[column - 1].cardinality.estimate_in_window(window))
            .product();
        // A bound keeps or drops all rows that agree in its column.
        let count_filtered = |cardinality| {
            (estimate_distinct_count(cardinality, scanned_count) * row_count / scanned_count).max(1.0)
        };
        let is_covered =
            intervals.iter().all(|(column, _)| *column == POSITION_COLUMN || columns.contains(column));
        let count = if is_covered {
            count_filtered(cardinality)
        } else {
            estimate_distinct_count(cardinality, row_count)
        };
        count.min(count_filtered(sample.cardinality.estimate_in_window(window)))
    }

    /// The quantile of the key's sum of `column` among sums of as many rows, if its rows are known.
    /// Only the scores in `scores` are summed.
    pub fn find_sum_quantile(&self, range: KeyRange, column: usize, scores: KeyRange) -> Option<f64> {
        let rows = self.exact_rows.get(&range.start)?;
        let get_cdf = |score| self.columns[column].get_fraction_below(range, score);
        let [low, high] = [scores.start, scores.end].map(get_cdf);
        let values = rows.iter().filter_map(|row| row.get(column - 1).copied());
        let quantiles = Vec::from_iter(
            values
                .filter(|value| (scores.start..scores.end).contains(value))
                .map(|value| (get_cdf(value).midpoint(get_cdf(value + 1)) - low) / (high - low)),
        );
        match quantiles[..] {
            _ if high <= low => None,
            [] => None,
            [quantile] => Some(quantile),
            _ => {
                // A quantile is uniform, with variance 1/12.
                let row_count = quantiles.len() as f64;
                Some(normal_cdf(
                    (quantiles.iter().sum::<f64>() - row_count / 2.0) / (row_count / 12.0).sqrt(),
                ))
            }
        }
    }

    fn has_exact_count(&self, range: KeyRange) -> bool {
        self.exact_rows.contains_key(&range.start) || self.file_statistics.is_some() && range.span() == 1.0
    }

    /// The quantiles of the `bounds` on `column`, among the key's rows within the `bounds` on earlier columns.
    fn get_quantiles(&self, range: KeyRange, column: usize, bounds: &[ColumnBound]) -> [f64; 2] {
        let scores = ColumnBound::intersect(bounds, column);
        let limits = [scores.start, scores.end];
        if column == POSITION_COLUMN {
            return limits.map(|limit| (limit as f64 / SCORE_COUNT).clamp(0.0, 1.0));
        }
        let Some(rows) =
            self.exact_rows.get(&range.start).filter(|rows| rows.iter().all(|row| column <= row.len()))
        else {
            return limits.map(|limit| self.columns[column].get_fraction_below(range, limit));
        };
        let earlier_bounds = || bounds.iter().filter(|bound| (1..column).contains(&bound.column));
        let rows = rows.iter().filter(|row| {
            earlier_bounds()
                .all(|bound| (bound.range.start..bound.range.end).contains(&row[bound.column - 1]))
        });
        let values = Vec::from_iter(rows.map(|row| row[column - 1]));
        limits.map(|limit| {
            values.iter().filter(|&&value| value < limit).count() as f64 / values.len().max(1) as f64
        })
    }

    /// The key's rows, in disjoint sets that each have a variable for their columns.
    fn draw_rows(&self, draws: &mut KeyDraws, components: &[PoissonComponent]) -> Vec<(RandomVariable, f64)> {
        let table = &self.table;
        let range = draws.range;
        let root = RandomVariable::default();
        if let Some(file_statistics) = &self.file_statistics {
            let variable = root.derive_child(FILE_ROWS).derive_child(self.index);
            let presence = draws.count_between(
                root.derive_child(KEY_PRESENCE),
                1.0,
                1.0,
                [0.0, file_statistics.get_density(range)],
            );
            return vec![(
                variable,
                presence * draws.draw_value(variable, |_| file_statistics.list_row_counts(range)),
            )];
        }
        let variable = root.derive_child(UNIQUE_ROW).derive_child(table.seed as u64);
        if let Some(&row_count) = self.exact_counts.get(&range.start) {
            return vec![(variable.derive_child(self.index), row_count as f64)];
        }
        let table_components =
            components.iter().filter(|component| component.table_indices.contains(&self.index));
        let mut row_sets =
            Vec::from_iter(table_components.map(|&PoissonComponent { variable, mean, .. }| {
                (
                    variable,
                    draws.draw_value(variable, |exact_count| {
                        KeyFrequency::poisson(mean).list_outcomes(exact_count)
                    }),
                )
            }));
        if table.unique_keys && (0..table.rows as i64).contains(&range.start) {
            let probability = (1.0 - table.null_share) * (1.0 - table.hot_share);
            row_sets.push((variable, draws.count_between(variable, 1.0, 1.0, [0.0, probability])));
        }
        row_sets
    }
}

/// Generated tables with the same seed draw the same values per row id, so they have common rows in `range`.
pub fn split_into_components(sources: &[&TableSource], range: KeyRange) -> Vec<PoissonComponent> {
    let mut generated_sources =
        Vec::from_iter(sources.iter().copied().filter(|source| source.file_statistics.is_none()));
    generated_sources.sort_by_key(|source| (source.table.seed, source.index));
    let seed_groups =
        generated_sources.chunk_by(|previous, next_source| previous.table.seed == next_source.table.seed);
    let mut components = Vec::new();
    for seed_group in seed_groups.flat_map(|seed_group| seed_group.chunks(MAX_RELATED_TABLES)) {
        let select_sources = |subset: usize| {
            (0..seed_group.len()).filter(move |bit| subset >> bit & 1 == 1).map(|bit| seed_group[bit])
        };
        // Inclusion-exclusion, largest subset first: from the rows common to a subset to those exclusive to it.
        let mut means = vec![0.0; 1 << seed_group.len()];
        for subset in (1..means.len()).rev() {
            let shared_mean = count_shared_rows(
                &Vec::from_iter(select_sources(subset).map(|source| &*source.table)),
                range,
            );
            let supersets = (subset + 1..means.len()).filter(|superset| superset & subset == subset);
            let mean = shared_mean - supersets.map(|superset| means[superset]).sum::<f64>();
            if mean > shared_mean.abs() * 1e-9 {
                means[subset] = mean;
                components.push(PoissonComponent {
                    table_indices: select_sources(subset).map(|source| source.index).collect(),
                    variable: RandomVariable::default()
                        .derive_child(GENERATED_ROWS)
                        .derive_child(components.len() as u64),
                    mean,
                });
            }
        }
    }
    components
}
