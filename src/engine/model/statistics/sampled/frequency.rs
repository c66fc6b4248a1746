//! The distribution of the rows that have given values in some columns: their number, and their spread over tasks.

use crate::engine::model::statistics::KeyFrequency;
use crate::numeric::normal_cdf;

/// Above this mean, a group's size is approximated by a normal distribution.
const MAX_DISCRETE_SIZE: f64 = 30.0;
const NEWTON_STEP_COUNT: usize = 4;
const SINGLE_OCCURRENCE: KeyFrequency = KeyFrequency { mean: 1.0, probability: 1.0 };

/// The rows of one group. A *unit* is a set of its rows that are in the same task, independently of the other
/// units. A *burst* is a set of a unit's rows that are adjacent in the task's input.
#[derive(Clone, Copy, Debug)]
pub struct GroupFrequency {
    /// The probability that the group has a row.
    pub presence: f64,
    /// The mean row count, if it has one. At least 1.
    pub size: f64,
    /// The number of trials of the size: `size` if that is exact, and infinite if it is Poisson.
    pub max_size: f64,
    /// Conditional on being positive, as `bursts` is.
    pub units: KeyFrequency,
    /// Whether each trial of `units` is one task, instead of being in a random task.
    pub has_unit_per_task: bool,
    pub bursts: KeyFrequency,
}

impl GroupFrequency {
    /// A group that has no row.
    pub const ABSENT: Self = Self::single_row(0.0);

    /// A group that has one row with probability `presence`.
    pub const fn single_row(presence: f64) -> Self {
        Self {
            presence,
            size: 1.0,
            max_size: 1.0,
            units: SINGLE_OCCURRENCE,
            has_unit_per_task: false,
            bursts: SINGLE_OCCURRENCE,
        }
    }

    /// A Poisson number of independent rows.
    pub fn poisson(mean: f64) -> Self {
        if mean <= 0.0 {
            return Self::ABSENT;
        }
        let (units, presence) = (KeyFrequency::poisson(mean), -libm::expm1(-mean));
        Self { size: mean / presence, max_size: f64::INFINITY, units, ..Self::single_row(presence) }
    }

    /// Exactly `row_count` independent rows.
    pub fn exact(row_count: f64) -> Self {
        Self::single_row(row_count.min(1.0)).repeat_rows(row_count.max(1.0)).scatter_rows()
    }

    /// The expected number of rows, whether or not the group has any.
    pub fn row_count(&self) -> f64 {
        self.presence * self.size
    }

    /// The mean number of units, if the group has a row.
    pub fn unit_count(&self) -> f64 {
        self.units.mean_if_present()
    }

    /// The mean rows of a burst.
    pub fn burst_size(&self) -> f64 {
        self.size / self.unit_count() / self.bursts.mean_if_present()
    }

    /// Keeps all rows with `probability`, and otherwise none.
    pub fn keep_group(self, probability: f64) -> Self {
        Self { presence: (self.presence * probability).min(1.0), ..self }
    }

    /// Keeps each row independently with probability `fraction`.
    pub fn keep_rows(self, fraction: f64) -> Self {
        if fraction >= 1.0 || self.presence <= 0.0 {
            return self;
        }
        let unit_size = self.size / self.unit_count();
        let unit_fraction = if unit_size <= 1.0 {
            fraction
        } else if self.max_size <= self.size {
            -libm::expm1(unit_size * libm::log1p(-fraction))
        } else {
            -libm::expm1(libm::log1p(-fraction) - fraction * (unit_size - 1.0))
        };
        let units = self.units.downsample(unit_fraction);
        let survival = units.estimate_presence(1.0) / self.units.estimate_presence(1.0);
        if survival.is_nan() || survival <= 0.0 {
            return Self::ABSENT;
        }
        Self {
            presence: self.presence * survival,
            size: (self.size * fraction / survival).max(1.0),
            units,
            bursts: self.bursts.downsample(fraction),
            ..self
        }
    }

    /// Replaces each row by `copy_count` adjacent ones.
    pub fn repeat_rows(self, copy_count: f64) -> Self {
        Self {
            size: (self.size * copy_count).max(1.0),
            max_size: (self.max_size * copy_count).max(1.0),
            ..self
        }
    }

    /// The union of `group_count` independent groups like this one.
    pub fn merge_copies(self, group_count: f64) -> Self {
        if group_count <= 1.0 || self.presence <= 0.0 {
            return self;
        }
        let presence = -libm::expm1(group_count * libm::log1p(-self.presence.min(1.0)));
        let factor = group_count * self.presence / presence;
        Self { presence, size: self.size * factor, max_size: self.max_size * group_count, ..self }
            .with_unit_count(self.unit_count() * factor)
    }

    /// Divides the rows into `unit_count` units in random tasks.
    pub fn with_unit_count(self, unit_count: f64) -> Self {
        let unit_count = unit_count.clamp(1.0, self.size.max(1.0));
        let units = fit_occurrences(unit_count, self.max_size * unit_count / self.size);
        Self { units, has_unit_per_task: false, ..self }
    }

    /// Places every row in a random task.
    pub fn scatter_rows(self) -> Self {
        Self { bursts: SINGLE_OCCURRENCE, ..self.with_unit_count(self.size) }
    }

    /// Places the rows in `unit_count` of `task_count` tasks.
    pub fn assign_to_tasks(self, unit_count: f64, task_count: f64) -> Self {
        Self { units: fit_occurrences(unit_count, task_count), has_unit_per_task: true, ..self }
    }

    /// Moves all rows to one task, which reads the former units in turn.
    pub fn gather_rows(self) -> Self {
        let bursts_per_unit = self.bursts.mean_if_present();
        let bursts = if self.has_unit_per_task && bursts_per_unit < 1.05 {
            self.units
        } else {
            fit_occurrences(self.unit_count() * bursts_per_unit, f64::INFINITY)
        };
        Self { units: SINGLE_OCCURRENCE, has_unit_per_task: false, bursts, ..self }
    }

    /// The probability that a group with rows has one in a contiguous `input_fraction` of a task's input.
    /// The task has `task_fraction` of all units.
    pub fn estimate_local_presence(&self, task_fraction: f64, input_fraction: f64) -> f64 {
        if task_fraction <= 0.0 || input_fraction <= 0.0 {
            return 0.0;
        }
        let unit_fraction =
            self.bursts.estimate_presence(input_fraction) / self.bursts.estimate_presence(1.0);
        let task_count = self.units.trial_count();
        let presence = if !self.has_unit_per_task {
            self.units.downsample((task_fraction * unit_fraction).min(1.0)).estimate_presence(1.0)
        } else if task_fraction < 1.0 && task_count > 1.0 {
            // The more tasks a group is in, the less a task's size matters.
            let coverage = (self.unit_count() - 1.0) / (task_count - 1.0);
            let fraction = task_fraction + coverage * (1.0 / task_count - task_fraction);
            self.units.estimate_presence(fraction * unit_fraction)
        } else {
            self.units.estimate_presence(task_fraction * unit_fraction)
        };
        (presence / self.units.estimate_presence(1.0)).min(1.0)
    }

    /// The mean row count in that range of a task's input, if it has a row.
    pub fn estimate_local_size(&self, task_fraction: f64, input_fraction: f64) -> f64 {
        let presence = self.estimate_local_presence(task_fraction, input_fraction);
        (self.size * task_fraction * input_fraction / presence).max(1.0)
    }

    /// The size at `quantile` of its distribution.
    pub fn draw_size(&self, quantile: f64) -> f64 {
        self.draw_weighted_size(quantile, |_| 1.0)
    }

    /// The same for the group of a given row, which is more probably a large one.
    pub fn draw_size_of_row(&self, quantile: f64) -> f64 {
        self.draw_weighted_size(quantile, |size| size / self.size)
    }

    fn draw_weighted_size(&self, quantile: f64, get_weight: impl Fn(f64) -> f64) -> f64 {
        let Some(sizes) = self.fit_sizes() else { return self.size };
        if self.size > MAX_DISCRETE_SIZE {
            return (self.size + to_normal_score(quantile) * sizes.variance().sqrt()).round().max(1.0);
        }
        let mut remainder = quantile;
        let is_reached = |&(size, probability): &(f64, f64)| {
            remainder -= probability * get_weight(size);
            remainder < 0.0
        };
        iter_positive_counts(sizes).find(is_reached).map_or(self.size.ceil(), |(size, _)| size)
    }

    /// The mean of the smaller of the size and `limit`.
    pub fn estimate_limited_size(&self, limit: f64) -> f64 {
        let Some(sizes) = self.fit_sizes() else { return self.size.min(limit) };
        if self.size > MAX_DISCRETE_SIZE {
            let deviation = sizes.variance().sqrt();
            let score = (limit - self.size) / deviation;
            let density = libm::exp(-score * score / 2.0) / std::f64::consts::TAU.sqrt();
            return (limit - deviation * (density + score * normal_cdf(score))).min(self.size).max(1.0);
        }
        let smaller_sizes = iter_positive_counts(sizes).take_while(|&(size, _)| size < limit);
        (limit - smaller_sizes.map(|(size, probability)| (limit - size) * probability).sum::<f64>())
            .clamp(1.0, self.size)
    }

    /// The variance of the size.
    fn compute_size_variance(&self) -> f64 {
        self.fit_sizes().map_or(0.0, |sizes| {
            ((sizes.variance() + sizes.mean * sizes.mean) / sizes.estimate_presence(1.0)
                - self.size * self.size)
                .max(0.0)
        })
    }

    /// `None` if the size is exact.
    fn fit_sizes(&self) -> Option<KeyFrequency> {
        Some(fit_occurrences(self.size, self.max_size)).filter(|sizes| sizes.probability < 0.999)
    }
}

/// How the tasks of a stage divide a relation: into sets of units, and each of those into ranges of its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskSplit {
    pub unit_set_count: f64,
    pub range_count: f64,
}

impl TaskSplit {
    /// One task has all rows.
    pub const SINGLE_TASK: Self = Self { unit_set_count: 1.0, range_count: 1.0 };

    /// The number of tasks.
    pub fn task_count(self) -> f64 {
        self.unit_set_count * self.range_count
    }

    /// The mean number of tasks that have a row of a group, if any has.
    pub fn count_tasks(self, frequency: &GroupFrequency) -> f64 {
        let presence = frequency.estimate_local_presence(1.0 / self.unit_set_count, 1.0 / self.range_count);
        (self.task_count() * presence).min(frequency.size).max(1.0)
    }
}

/// Sums the frequencies of one group in several sets of rows.
#[derive(Clone, Copy)]
pub struct FrequencySum {
    /// The most probable term.
    main_term: GroupFrequency,
    term_count: u32,
    /// The presence, relative to that of the rows that the sets derive from.
    presence: f64,
    row_count: f64,
    unit_count: f64,
    max_size: f64,
}

impl FrequencySum {
    /// The sum of no terms.
    pub const EMPTY: Self = Self {
        main_term: GroupFrequency::ABSENT,
        term_count: 0,
        presence: 0.0,
        row_count: 0.0,
        unit_count: 0.0,
        max_size: 0.0,
    };

    /// The terms are independent, given an event of `common_presence` without which none has a row.
    pub fn add_term(&mut self, term: GroupFrequency, common_presence: f64) {
        if term.presence <= 0.0 {
            return;
        }
        if term.presence > self.main_term.presence {
            self.main_term = term;
        }
        self.term_count += 1;
        self.presence += term.presence * (1.0 - self.presence / common_presence).max(0.0);
        self.row_count += term.row_count();
        self.unit_count += term.presence * term.unit_count();
        self.max_size += term.max_size;
    }

    /// The sum, if all terms are copies of the rows of the most probable one.
    pub fn finish_copies(self) -> GroupFrequency {
        if self.term_count <= 1 {
            return self.main_term;
        }
        let size = self.row_count / self.main_term.presence;
        let variance = self.main_term.compute_size_variance() * (size / self.main_term.size).powi(2);
        GroupFrequency { size, max_size: size / (1.0 - variance / size).max(0.0), ..self.main_term }
    }

    /// The sum of independent terms, whose presence is at least `min_presence`.
    pub fn finish(self, min_presence: f64) -> GroupFrequency {
        if self.term_count <= 1 {
            return self.main_term;
        }
        let presence = self.presence.max(min_presence).min(self.row_count);
        GroupFrequency {
            presence,
            size: self.row_count / presence,
            max_size: self.max_size,
            ..self.main_term
        }
        .with_unit_count(self.unit_count / presence)
    }
}

/// The distribution with `trial_count` trials, or Poisson if that is infinite, whose positive counts have `mean`.
pub fn fit_occurrences(mean: f64, trial_count: f64) -> KeyFrequency {
    if mean < 1.0 + 1e-6 {
        return SINGLE_OCCURRENCE;
    } else if mean >= trial_count {
        return KeyFrequency { mean, probability: 1.0 };
    }
    // Newton's method on a convex function, from an upper bound.
    let mut count = mean.min(2.0 * (mean - 1.0) / (1.0 - 1.0 / trial_count));
    for _ in 0..if mean < MAX_DISCRETE_SIZE { NEWTON_STEP_COUNT } else { 0 } {
        let probability = count / trial_count;
        let log_absence = if probability > 0.0 { trial_count * libm::log1p(-probability) } else { -count };
        let slope = 1.0 - mean * libm::exp(log_absence) / (1.0 - probability);
        if slope > 0.0 {
            count = (count - (count + mean * libm::expm1(log_absence)) / slope).clamp(1e-9, mean);
        }
    }
    KeyFrequency { mean: count, probability: count / trial_count }
}

/// Approximates the inverse of the standard normal distribution function.
pub fn to_normal_score(quantile: f64) -> f64 {
    let quantile = quantile.clamp(1e-6, 1.0 - 1e-6);
    4.91 * (libm::pow(quantile, 0.14) - libm::pow(1.0 - quantile, 0.14))
}

/// Each positive count of `counts` with its probability, given that the count is positive.
fn iter_positive_counts(counts: KeyFrequency) -> impl Iterator<Item = (f64, f64)> {
    let KeyFrequency { mean, probability } = counts;
    let log_absence =
        if probability > 0.0 { counts.trial_count() * libm::log1p(-probability) } else { -mean };
    let mut mass = libm::exp(log_absence) / -libm::expm1(log_absence);
    (0..4 * MAX_DISCRETE_SIZE as u32).map(f64::from).map(move |count| {
        mass *= ((mean - count * probability) / ((count + 1.0) * (1.0 - probability))).max(0.0);
        (count + 1.0, mass)
    })
}
