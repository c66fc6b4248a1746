//! The output of an operator over all tasks: a weighted sample of its rows, and the row count of any key.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, Mutex};

use hashbrown::HashSet;

use super::context::{Context, lock};
use super::frequency::GroupFrequency;
use super::generated::ColumnOrigin;
use super::rows::{Probes, Rows};
use super::sampler::{MAX_SAMPLE_ROWS, RowSampler};
use crate::row::ArithmeticError;
use crate::row::expression::{Expression, SortOrder};

/// Which rows of a relation to produce. The weights of all but `RowIds` sum to its row count.
#[derive(Clone, Copy)]
pub enum Extent<'a> {
    Sample,
    /// Up to this many times the rows of the sample.
    Extended(usize),
    /// Every row of an exact relation.
    All,
    /// The real rows that derive from these rows of a generated table.
    RowIds(&'a [u64]),
}

/// Receives rows in batches, of which there is at least one.
pub type Visitor<'a> = &'a mut dyn FnMut(Rows);

/// How a relation derives from its inputs.
pub trait Operator: Send + Sync {
    /// The rows of `relation`, which is this operator's output, for each key of `probes`.
    fn count_rows(&self, context: &Context, relation: &Relation, probes: &Probes) -> Vec<GroupFrequency>;

    /// Produces the rows of `extent`, or returns false if there are none besides the sample.
    fn stream_rows(&self, _context: &Context, _extent: Extent<'_>, _visit: Visitor<'_>) -> bool {
        false
    }

    /// If this scans a generated table and `conjuncts` are selective: a part of it with all rows that satisfy them.
    fn restrict_scan(&self, _conjuncts: &[&Expression<usize>]) -> Option<Arc<Relation>> {
        None
    }

    /// The column of a generated table that `column` is a copy of.
    fn trace_column(&self, _column: usize) -> Option<ColumnOrigin> {
        None
    }

    /// For the leading columns, the probability that two consecutive rows with equal `keys` are equal in it.
    fn list_repeat_rates(&self, _context: &Context, _keys: &[usize]) -> Vec<f64> {
        Vec::new()
    }
}

/// What a relation passes on to those that derive from it.
#[derive(Clone, Default)]
pub struct Properties {
    /// Whether all rows can be produced, at a cost that is linear in the size of the files, or else bounded.
    pub is_exact: bool,
    /// Whether the sample has all rows of an exact relation.
    pub is_complete: bool,
    /// The factor by which scaling a file table multiplies its infrequent keys.
    pub key_scale: Option<f64>,
    /// The number of non-empty tasks, if the rows are still in their scan tasks.
    pub scan_task_count: Option<f64>,
    /// The locations of the keys that are assigned to their real partition. Other rows are spread over all.
    pub pins: Arc<HashSet<u32>>,
    /// The error that an expression raises for a sampled row in ANSI mode.
    pub error: Option<ArithmeticError>,
}

impl Properties {
    /// The properties of rows that combine those of `self` and `other`, in the tasks of both.
    pub fn merge(&self, other: &Self) -> Self {
        Self {
            is_exact: self.is_exact && other.is_exact,
            is_complete: self.is_complete && other.is_complete,
            key_scale: self.key_scale.into_iter().chain(other.key_scale).reduce(f64::max),
            scan_task_count: self.scan_task_count.filter(|_| self.scan_task_count == other.scan_task_count),
            pins: Arc::new(self.pins.union(&other.pins).copied().collect()),
            error: self.error.or(other.error),
        }
    }

    /// The properties of rows of which only a sample is known.
    pub fn to_inexact(&self) -> Self {
        Self { is_exact: false, is_complete: false, key_scale: None, ..self.clone() }
    }
}

/// An immutable node of the graph of relations.
pub struct Relation {
    /// A hash of the whole definition.
    pub id: u64,
    pub sample: Rows,
    pub row_count: f64,
    pub properties: Properties,
    operator: Box<dyn Operator>,
    derived_values: Mutex<HashMap<u64, Arc<dyn Any + Send + Sync>>>,
}

impl Relation {
    /// `sample` is one of the output of `operator`.
    pub fn new(id: u64, operator: Box<dyn Operator>, sample: Rows, properties: Properties) -> Arc<Self> {
        let row_count = sample.sum_weights();
        Arc::new(Self { id, sample, row_count, properties, operator, derived_values: Mutex::default() })
    }

    /// Samples the rows that `operator` produces: all if it is exact, and otherwise enough to fill a sample.
    pub fn from_stream(
        context: &Context,
        id: u64,
        operator: Box<dyn Operator>,
        properties: Properties,
    ) -> Arc<Self> {
        let collect_sample = |extent: Extent<'_>| {
            let mut sampler = RowSampler::new(MAX_SAMPLE_ROWS);
            operator.stream_rows(context, extent, &mut |rows| sampler.add_rows(rows));
            sampler.finish()
        };
        let (mut sample, has_all_rows) =
            collect_sample(if properties.is_exact { Extent::All } else { Extent::Sample });
        if let Some(factor) = RowSampler::compute_extension(sample.len()).filter(|_| !properties.is_exact) {
            sample = collect_sample(Extent::Extended(factor)).0;
        }
        let is_complete = properties.is_exact && has_all_rows;
        Self::new(id, operator, sample, Properties { is_complete, ..properties })
    }

    /// The rows for each key of `probes`.
    pub fn count_rows(&self, context: &Context, mut probes: Probes) -> Vec<GroupFrequency> {
        if probes.columns.is_empty() || probes.key_count() == 0 {
            return vec![GroupFrequency::exact(self.row_count); probes.key_count()];
        }
        // A probe can come from above a cast between integer types.
        for (&column, values) in probes.columns.iter().zip(&mut probes.values.columns) {
            values.data_type = self.sample.columns[column].data_type.clone();
        }
        self.operator.count_rows(context, self, &probes)
    }

    /// Produces the rows of `extent`.
    pub fn stream_rows(&self, context: &Context, extent: Extent<'_>, visit: Visitor<'_>) {
        let is_sample = match extent {
            Extent::Sample => true,
            Extent::Extended(_) => self.properties.is_exact,
            Extent::All => self.properties.is_complete,
            Extent::RowIds(_) => false,
        };
        if is_sample || !self.operator.stream_rows(context, extent, visit) {
            visit(self.sample.clone());
        }
    }

    /// See [`Operator::restrict_scan`]. The result only produces rows, and must not be used to count them.
    pub fn restrict_scan(&self, conjuncts: &[&Expression<usize>]) -> Option<Arc<Self>> {
        self.operator.restrict_scan(conjuncts)
    }

    /// The column of a generated table that `column` is a copy of. `None` if the relation is exact.
    pub fn trace_column(&self, column: usize) -> Option<ColumnOrigin> {
        self.operator.trace_column(column).filter(|_| !self.properties.is_exact)
    }

    /// For each column, the probability that two consecutive rows with equal `keys` are equal in it.
    pub fn list_repeat_rates(&self, context: &Context, keys: &[usize]) -> Vec<f64> {
        let mut rates =
            if keys.is_empty() { Vec::new() } else { self.operator.list_repeat_rates(context, keys) };
        rates.resize(self.sample.columns.len(), 0.0);
        keys.iter().for_each(|&key| rates[key] = 1.0);
        rates
    }

    /// Returns the value of type `T` that `key` identifies, and computes it on first use.
    pub fn get_derived<T: Any + Send + Sync>(
        &self,
        context: &Context,
        key: impl Hash,
        compute: impl FnOnce() -> T,
    ) -> Arc<T> {
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one((TypeId::of::<T>(), key));
        let cached_value = lock(&self.derived_values).get(&id).cloned();
        if let Some(value) = cached_value.and_then(|value| value.downcast().ok()) {
            return value;
        }
        let value = Arc::new(compute());
        if !context.has_failed() {
            lock(&self.derived_values).insert(id, value.clone());
        }
        value
    }

    /// The size of each sampled row.
    pub fn get_row_sizes(&self, context: &Context) -> Arc<Vec<f64>> {
        self.get_derived(context, "row sizes", || self.sample.measure_rows())
    }

    /// The mean size of a row that is projected to `columns`.
    pub fn estimate_column_bytes(&self, context: &Context, columns: &[usize]) -> f64 {
        *self.get_derived(context, ("column bytes", columns), || {
            let rows = self.sample.infos.iter().enumerate();
            let bytes: f64 =
                rows.map(|(row, info)| info.weight * self.sample.measure_row(columns, row)).sum();
            (bytes / self.row_count).max(crate::row::UnsafeRow::compute_fixed_bytes(columns.len()) as f64)
        })
    }

    /// The indexes of the sampled rows in `order`.
    pub fn get_sorted_rows(&self, context: &Context, order: &[SortOrder<usize>]) -> Arc<Vec<u32>> {
        self.get_derived(context, format!("{order:?}"), || self.sample.sort_indexes(order))
    }

    /// Whether the sampled `row` is assigned to its real partition.
    pub fn is_pinned(&self, row: usize) -> bool {
        self.properties.pins.contains(&self.sample.infos[row].location)
    }
}
