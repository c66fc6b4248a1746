//! The known distribution and order of an operator's output, used to eliminate shuffles and sorts.

use crate::plan::logical::properties::list_unique_columns;
use crate::row::DataType;
use crate::row::expression::SortOrder;
use crate::scenario::Table;

/// Columns that are equal in every row, such as the two keys of an inner join. Never empty.
pub type EqualColumns = Vec<usize>;

/// Spark's `outputPartitioning` and `outputOrdering`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputLayout {
    pub distribution: Distribution,
    /// The sort order within each partition.
    pub order: Vec<SortOrder<EqualColumns>>,
}

/// The known assignment of rows to partitions.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Distribution {
    #[default]
    Unknown,
    Single,
    Hash {
        keys: Vec<EqualColumns>,
        partition_count: u32,
    },
    Range(Vec<SortOrder<EqualColumns>>),
}

/// How a shuffle assigns rows to partitions.
#[derive(Clone, Debug, PartialEq)]
pub enum Partitioning {
    Hash {
        keys: Vec<usize>,
        partition_count: u32,
    },
    /// `partition_count` is the number of sampled bounds plus one.
    Range {
        order: Vec<SortOrder<usize>>,
        partition_count: u32,
    },
    RoundRobin {
        partition_count: u32,
    },
    Single,
}

impl Partitioning {
    /// The number of reduce partitions.
    pub fn partition_count(&self) -> u32 {
        match self {
            Self::Hash { partition_count, .. }
            | Self::Range { partition_count, .. }
            | Self::RoundRobin { partition_count } => *partition_count,
            Self::Single => 1,
        }
    }
}

impl OutputLayout {
    /// `spark.range` is ascending, and Spark propagates that order to a column that aliases the row number.
    pub fn from_table(table: &Table) -> Self {
        if let Some(partition_count) = table.buckets {
            return Self::from_distribution(Distribution::Hash { keys: vec![vec![0]], partition_count });
        }
        let schema = table.schema();
        let mut id_columns = list_unique_columns(table);
        id_columns.retain(|&column| schema[column].data_type == DataType::Long);
        let order = Vec::from_iter((!id_columns.is_empty()).then(|| SortOrder::ascending(id_columns)));
        let distribution = match table.partitions {
            _ if table.rows == 0 || table.files.is_some() => Distribution::Unknown,
            1 => Distribution::Single,
            _ if order.is_empty() => Distribution::Unknown,
            _ => Distribution::Range(order.clone()),
        };
        Self { distribution, order }
    }

    /// A layout without an order.
    pub fn from_distribution(distribution: Distribution) -> Self {
        Self { distribution, order: Vec::new() }
    }

    /// The layout of rows whose column `i` is a copy of the input column `sources[i]`, or else is computed.
    pub fn remap_columns(&self, sources: &[Option<usize>]) -> Self {
        let remap = |columns: &EqualColumns| {
            let is_copy = |index: &usize| sources[*index].is_some_and(|source| columns.contains(&source));
            Some(Vec::from_iter((0..sources.len()).filter(is_copy))).filter(|copies| !copies.is_empty())
        };
        let remap_order = |order: &SortOrder<EqualColumns>| {
            remap(&order.column).map(|columns| order.map_columns(&mut |_| columns.clone()))
        };
        let distribution = match &self.distribution {
            Distribution::Hash { keys, partition_count } => {
                let keys: Option<_> = keys.iter().map(remap).collect();
                keys.map(|keys| Distribution::Hash { keys, partition_count: *partition_count })
            }
            Distribution::Range(order) => {
                order.iter().map(remap_order).collect::<Option<_>>().map(Distribution::Range)
            }
            other => Some(other.clone()),
        };
        Self {
            distribution: distribution.unwrap_or_default(),
            order: self.order.iter().map_while(remap_order).collect(),
        }
    }

    /// Whether each partition is sorted by `required_order`.
    pub fn satisfies_order(&self, required_order: &[SortOrder<usize>]) -> bool {
        self.order.len() >= required_order.len() && shares_prefix(&self.order, required_order)
    }
}

/// Converts `order` to the form that a layout holds.
pub fn to_layout_order(order: &[SortOrder<usize>]) -> Vec<SortOrder<EqualColumns>> {
    order.iter().map(|order| order.map_columns(&mut |&column| vec![column])).collect()
}

/// Whether the shorter of the two orders is a prefix of the other.
fn shares_prefix(order: &[SortOrder<EqualColumns>], required_order: &[SortOrder<usize>]) -> bool {
    order.iter().zip(required_order).all(|(order, required)| {
        order.column.contains(&required.column)
            && (order.descending, order.nulls_first) == (required.descending, required.nulls_first)
    })
}

impl Distribution {
    /// The distribution of a shuffle's output.
    pub fn from_partitioning(partitioning: &Partitioning) -> Self {
        match partitioning {
            Partitioning::Hash { keys, partition_count } => Self::Hash {
                keys: keys.iter().map(|&key| vec![key]).collect(),
                partition_count: *partition_count,
            },
            Partitioning::Range { order, .. } => Self::Range(to_layout_order(order)),
            Partitioning::RoundRobin { .. } => Self::Unknown,
            Partitioning::Single => Self::Single,
        }
    }

    /// Whether rows with equal `columns` are in the same partition.
    pub fn satisfies_clustering(&self, columns: &[usize]) -> bool {
        let is_clustered = |key: &EqualColumns| key.iter().any(|column| columns.contains(column));
        match self {
            Self::Unknown => false,
            Self::Single => true,
            Self::Hash { keys, .. } => keys.iter().all(is_clustered),
            Self::Range(order) => order.iter().all(|order| is_clustered(&order.column)),
        }
    }

    /// Whether sorting each partition by `required_order` gives a global order.
    pub fn satisfies_ordering(&self, required_order: &[SortOrder<usize>]) -> bool {
        match self {
            Self::Single => true,
            Self::Range(order) => shares_prefix(order, required_order),
            _ => false,
        }
    }

    /// The partition count, if rows are hashed by exactly `columns` in that order.
    pub fn get_hash_partition_count(&self, columns: &[usize]) -> Option<u32> {
        let Self::Hash { keys, partition_count } = self else { return None };
        let is_match =
            keys.len() == columns.len() && keys.iter().zip(columns).all(|(key, column)| key.contains(column));
        is_match.then_some(*partition_count)
    }

    /// The distribution that holds both for `self` and for `other`, with equal partition counts.
    pub fn intersect(self, other: Self) -> Self {
        match (self, other) {
            (Self::Single, Self::Single) => Self::Single,
            (
                Self::Hash { mut keys, partition_count },
                Self::Hash { keys: other_keys, partition_count: other_count },
            ) if partition_count == other_count && keys.len() == other_keys.len() => {
                keys.iter_mut()
                    .zip(other_keys)
                    .for_each(|(key, other)| key.retain(|column| other.contains(column)));
                if keys.iter().any(Vec::is_empty) {
                    Self::Unknown
                } else {
                    Self::Hash { keys, partition_count }
                }
            }
            _ => Self::Unknown,
        }
    }
}
