//! The settings that the search varies.

use std::ops::{Index, IndexMut};

use crate::conf::Settings;
use crate::units::MIB;

/// The value of a fraction of 1 in a [`Candidate`].
pub(super) const FRACTION_SCALE: f64 = 1e9;
/// Searched fractions are multiples of 0.05.
const FRACTION_STEP: u64 = FRACTION_SCALE as u64 / 20;

/// One axis of the search space. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray, strum::EnumCount)]
pub(super) enum Dimension {
    Executors,
    /// The cores of one executor.
    Cores,
    Heap,
    /// 0 if off-heap memory is disabled.
    OffHeap,
    /// 0 if Spark derives it from the heap.
    Overhead,
    Fraction,
    StorageFraction,
    Partitions,
    AdvisorySize,
    SplitSize,
    /// The threshold at run time. 0 if it is disabled.
    BroadcastThreshold,
    /// 0 in local mode.
    DriverHeap,
    MaxResultSize,
}

/// One point of the search space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Candidate([u64; <Dimension as strum::EnumCount>::COUNT]);

impl Dimension {
    /// The spacing of the searched values near `value`. Sizes have steps of at most an eighth.
    pub fn get_step(self, value: u64) -> u64 {
        match self {
            Self::Executors | Self::Cores | Self::Partitions => 1,
            Self::Fraction | Self::StorageFraction => FRACTION_STEP,
            _ => (1 << value.max(8).ilog2() >> 3).max(MIB),
        }
    }
}

impl Candidate {
    /// The values in `settings`, with `executor_count` executors.
    pub fn new(settings: &Settings, executor_count: u32) -> Self {
        let scale_fraction = |fraction: f64| (fraction * FRACTION_SCALE).round() as u64;
        let get_value = |dimension| match dimension {
            Dimension::Executors => executor_count.into(),
            Dimension::Cores => settings.executor_cores.into(),
            Dimension::Heap => settings.executor_memory,
            Dimension::OffHeap => u64::from(settings.off_heap_enabled) * settings.off_heap_size,
            Dimension::Overhead => settings.container.overhead.unwrap_or(0),
            Dimension::Fraction => scale_fraction(settings.memory_fraction).max(1),
            Dimension::StorageFraction => scale_fraction(settings.storage_fraction),
            Dimension::Partitions => settings.initial_partitions().into(),
            Dimension::AdvisorySize => settings.adaptive.advisory_partition_size,
            Dimension::SplitSize => settings.files.max_partition_bytes,
            Dimension::BroadcastThreshold => settings.adaptive.broadcast_threshold.unwrap_or(0),
            Dimension::DriverHeap => settings.driver_memory.unwrap_or(0),
            Dimension::MaxResultSize => settings.max_result_size,
        };
        Self(std::array::from_fn(|index| get_value(<Dimension as strum::VariantArray>::VARIANTS[index])))
    }

    /// This candidate with `value` in `dimension`.
    pub fn with(mut self, dimension: Dimension, value: u64) -> Self {
        self[dimension] = value;
        self
    }

    /// This candidate with `dimension` multiplied by `factor`, and rounded to a searched value.
    /// A partition count becomes a multiple of the core count.
    pub fn scale(self, dimension: Dimension, factor: f64) -> Self {
        if factor == 1.0 || self[dimension] == 0 {
            return self;
        }
        let value = self[dimension] as f64 * factor;
        let step = match dimension {
            Dimension::Partitions => self.total_cores(),
            _ => dimension.get_step(value as u64),
        };
        self.with(dimension, ((value / step as f64).round() as u64).max(1).saturating_mul(step))
    }

    /// The value of `dimension`, which is one of the two fractions.
    pub fn get_fraction(&self, dimension: Dimension) -> f64 {
        self[dimension] as f64 / FRACTION_SCALE
    }

    /// The core count of all executors together.
    pub fn total_cores(&self) -> u64 {
        self[Dimension::Executors] * self[Dimension::Cores]
    }
}

impl Index<Dimension> for Candidate {
    type Output = u64;

    fn index(&self, dimension: Dimension) -> &u64 {
        &self.0[dimension as usize]
    }
}

impl IndexMut<Dimension> for Candidate {
    fn index_mut(&mut self, dimension: Dimension) -> &mut u64 {
        &mut self.0[dimension as usize]
    }
}
