//! Selects the strategy of a join, as Spark's `JoinSelection` does before a query runs and after each shuffle.

use crate::conf::Settings;
use crate::replay::estimator::ReplayConfig;
use crate::scenario::imported::{AnnotatedOperator, ImportedOperator, PlannedJoin, SidePartitioning};

/// The default of `spark.sql.adaptive.nonEmptyPartitionRatioForBroadcastJoin`.
const MIN_NON_EMPTY_PARTITION_RATIO: f64 = 0.2;

/// How a join brings equal keys together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JoinStrategy {
    /// A sort-merge or a shuffled hash join.
    Shuffled,
    /// `side` is an index into [`PlannedJoin::sides`].
    Broadcast { side: usize, is_adaptive: bool },
}

impl JoinStrategy {
    /// The strategy of `operator` in the log.
    pub fn from_logged(operator: &ImportedOperator, join: &PlannedJoin) -> Self {
        match operator {
            ImportedOperator::BroadcastJoin { .. } => {
                Self::Broadcast { side: join.get_build_side(), is_adaptive: join.is_adaptive }
            }
            _ => Self::Shuffled,
        }
    }

    /// The strategy of `operator` under `config`, if it is a join and that differs from its logged one.
    pub fn find_change(operator: AnnotatedOperator<'_>, config: &ReplayConfig) -> Option<Self> {
        let join = operator.join.filter(|join| !join.is_hinted)?;
        let growth = join.sides.each_ref().map(|side| config.growth.compute(Some(&side.tables)));
        let strategy = Self::select(join, growth, &config.settings);
        // Of two small shuffles, the log has the one that finished first, and `select` the smaller.
        let is_unchanged = strategy == Self::from_logged(operator.operator, join)
            || strategy == Self::select(join, [1.0; 2], &config.logged_settings);
        (!is_unchanged).then_some(strategy)
    }

    fn select(join: &PlannedJoin, growth: [f64; 2], settings: &Settings) -> Self {
        let find_side = |sizes: [Option<u64>; 2], threshold: Option<u64>| {
            let sizes = [1, 0]
                .into_iter()
                .filter_map(|side| Some((side, (sizes[side]? as f64 * growth[side]) as u64)));
            sizes
                .filter(|&(_, bytes)| Some(bytes) <= threshold)
                .min_by_key(|&(_, bytes)| bytes)
                .map(|(side, _)| side)
        };
        let min_row_count = MIN_NON_EMPTY_PARTITION_RATIO * f64::from(settings.initial_partitions());
        let adaptive_sizes = [0, 1].map(|index| {
            let side = &join.sides[index];
            let is_mostly_empty = side.partitioning != SidePartitioning::Inherited
                && side.rows as f64 * growth[index] < min_row_count;
            side.adaptive_bytes
                .filter(|_| !is_mostly_empty || join.is_adaptive && index == join.get_build_side())
        });
        let adaptive_threshold = settings.adaptive.broadcast_threshold.filter(|_| settings.adaptive.enabled);
        if let Some(side) =
            find_side(join.sides.each_ref().map(|side| side.static_bytes), settings.auto_broadcast_threshold)
        {
            Self::Broadcast { side, is_adaptive: false }
        } else if let Some(side) = find_side(adaptive_sizes, adaptive_threshold) {
            Self::Broadcast { side, is_adaptive: true }
        } else {
            Self::Shuffled
        }
    }
}
