//! Axes: their ranges, ticks and units.

use super::canvas::choose_tick_step;
use crate::metrics::Unit;
use crate::report::format::{Micros, Money};
use crate::units::{ByteSize, Count};

impl Unit {
    pub(in crate::report) fn format_value(self, value: f64) -> String {
        match self {
            Self::Bytes => ByteSize(value.round() as u64).to_string(),
            Self::Milliseconds if value.fract() == 0.0 && value < 1000.0 => format!("{value} ms"),
            Self::Milliseconds => Micros((value * 1e3).round() as u64).to_string(),
            Self::Count => Count(value.round() as u64).to_string(),
            Self::Cost => Money(value / Self::DOLLAR).to_string(),
        }
    }

    /// Formats a size with about three digits and a unit, such as `364 MiB` or `1.2 GiB`.
    pub(in crate::report) fn format_compact(self, value: f64) -> String {
        match self.select_scale(value) {
            _ if value == 0.0 => "0".to_owned(),
            (scale, suffix) if self == Self::Bytes => {
                format!("{:.*}{suffix}", usize::from(scale > 1.0 && value / scale < 9.95), value / scale)
            }
            _ => self.format_value(value),
        }
    }

    /// The scale and suffix of each display unit, in ascending order.
    fn get_scales(self) -> &'static [(f64, &'static str)] {
        const K: f64 = 1024.0;
        match self {
            Self::Bytes => &[
                (1.0, " B"),
                (K, " KiB"),
                (K * K, " MiB"),
                (K * K * K, " GiB"),
                (K * K * K * K, " TiB"),
                (K * K * K * K * K, " PiB"),
            ],
            Self::Milliseconds => &[(1e-3, " µs"), (1.0, " ms"), (1e3, " s"), (6e4, " min"), (3.6e6, " h")],
            Self::Count => &[(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "B")],
            Self::Cost => &[(1.0, "")],
        }
    }

    fn select_scale(self, value: f64) -> (f64, &'static str) {
        let scales = self.get_scales();
        *scales.iter().rfind(|(scale, _)| value >= *scale).unwrap_or(&scales[0])
    }
}

#[derive(Clone, Debug)]
pub(in crate::report) struct ChartAxis {
    pub title: String,
    /// The values at the left and right ends, or at the bottom and top.
    pub range: (f64, f64),
    pub is_log: bool,
    pub ticks: Vec<(f64, String)>,
    /// Whether the ticks label equal-width categories, which have no grid lines.
    pub is_categorical: bool,
}

impl ChartAxis {
    pub fn new(title: impl Into<String>, range: (f64, f64), ticks: Vec<(f64, String)>) -> Self {
        Self { title: title.into(), range, is_log: false, ticks, is_categorical: false }
    }

    /// A linear axis from 0 to `max_value`, with round ticks and `padding_fraction` of its length above that.
    pub fn from_zero(title: impl Into<String>, unit: Unit, max_value: f64, padding_fraction: f64) -> Self {
        let end = if max_value > 0.0 { max_value / (1.0 - padding_fraction) } else { 1.0 };
        // Select the unit by `end / 2`, so that an axis up to 1.2 GiB has integer ticks in MiB.
        let (scale, suffix) = unit.select_scale(end / 2.0);
        let step = choose_tick_step(end / scale);
        let step = if unit != Unit::Milliseconds && scale == 1.0 { step.floor().max(1.0) } else { step };
        let ticks = (0..=(end / scale / step) as u32).map(|index| {
            let value = f64::from(index) * step;
            let label = match unit {
                _ if index == 0 => "0".to_owned(),
                Unit::Cost => format!("${}", value / Unit::DOLLAR),
                _ => format!("{}{suffix}", (value * 1e3).round() / 1e3),
            };
            (value * scale, label)
        });
        Self::new(title, (0.0, end), ticks.collect())
    }

    /// A logarithmic axis that covers `min_value` to `max_value`, which must be positive.
    pub fn logarithmic(title: impl Into<String>, unit: Unit, min_value: f64, max_value: f64) -> Self {
        let range = (min_value / 1.5, max_value * 1.5);
        let multiples: &[f64] = if max_value / min_value > 100.0 {
            &[1.0, 10.0, 100.0]
        } else {
            &[1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0]
        };
        let ticks = unit.get_scales().iter().flat_map(|&(scale, suffix)| {
            let scale_multiples =
                multiples.iter().filter(move |&&multiple| unit.select_scale(multiple * scale).0 == scale);
            scale_multiples.map(move |multiple| (multiple * scale, format!("{multiple}{suffix}")))
        });
        let ticks = ticks.filter(|(value, _)| (range.0..=range.1).contains(value)).collect();
        Self { is_log: true, ..Self::new(title, range, ticks) }
    }

    /// An axis with the specified `ticks`. It is logarithmic if they span a wide range.
    pub fn from_ticks(title: &str, ticks: Vec<(f64, String)>) -> Self {
        let iter_values = || ticks.iter().map(|tick| tick.0);
        let (min_value, max_value) =
            (iter_values().fold(f64::MAX, f64::min), iter_values().fold(f64::MIN, f64::max));
        let tick_count = ticks.len() as f64;
        if min_value > 0.0 && max_value / min_value > (2.0 * tick_count).max(15.0) {
            let margin = (max_value / min_value).powf(0.04);
            let title = format!("{title} (log scale)");
            return Self {
                is_log: true,
                ..Self::new(title, (min_value / margin, max_value * margin), ticks)
            };
        }
        // With many numeric ticks only an arbitrary subset would fit, so use round values instead.
        if tick_count > 25.0
            && min_value >= 0.0
            && ticks.iter().all(|(_, label)| label.parse::<f64>().is_ok())
            && max_value > 10.0
        {
            return Self::from_zero(title, Unit::Count, max_value, 0.03);
        }
        let margin = if max_value > min_value { (max_value - min_value) * 0.04 } else { 1.0 };
        Self::new(title, (min_value - margin, max_value + margin), ticks)
    }

    /// A categorical axis on which the label at index `i` covers `i..i + 1`.
    pub fn from_categories(title: impl Into<String>, labels: impl IntoIterator<Item = String>) -> Self {
        let ticks: Vec<_> =
            labels.into_iter().enumerate().map(|(index, label)| (index as f64 + 0.5, label)).collect();
        Self { is_categorical: true, ..Self::new(title, (0.0, ticks.len() as f64), ticks) }
    }

    /// Reverses the range, for a vertical axis that starts at the top.
    pub fn into_reversed(self) -> Self {
        Self { range: (self.range.1, self.range.0), ..self }
    }

    /// Maps `value` to the range from 0 at the start of the axis to 1 at its end.
    pub(super) fn normalize(&self, value: f64) -> f64 {
        let transform = |value: f64| if self.is_log { value.max(f64::MIN_POSITIVE).ln() } else { value };
        let (start, end) = (transform(self.range.0), transform(self.range.1));
        ((transform(value) - start) / (end - start)).clamp(0.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_in_display_unit() {
        let labels =
            |axis: ChartAxis| axis.ticks.into_iter().map(|tick| tick.1).collect::<Vec<_>>().join(", ");
        let from_zero = |unit, max_value| labels(ChartAxis::from_zero("", unit, max_value, 0.0));
        assert_eq!(from_zero(Unit::Bytes, 430e6), "0, 100 MiB, 200 MiB, 300 MiB, 400 MiB");
        assert_eq!(from_zero(Unit::Bytes, 2.3e9), "0, 0.5 GiB, 1 GiB, 1.5 GiB, 2 GiB");
        assert_eq!(from_zero(Unit::Milliseconds, 250_000.0), "0, 1 min, 2 min, 3 min, 4 min");
        assert_eq!(from_zero(Unit::Count, 2.0), "0, 1, 2");
        assert_eq!(from_zero(Unit::Count, 0.0), "0, 1");
        assert_eq!(
            labels(ChartAxis::logarithmic("", Unit::Milliseconds, 1.0, 9e3)),
            "1 ms, 10 ms, 100 ms, 1 s, 10 s"
        );
    }
}
