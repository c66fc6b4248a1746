//! Human-readable durations, fractions and counts.

use std::fmt;

use crate::units::Count;

/// A duration in microseconds, to about three digits: `840 µs`, `12.5 ms`, `3.20 s`, `4.1 min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Micros(pub u64);

/// A duration that is known only to the millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Millis(pub u64);

/// An amount in dollars, to three significant digits and at least to the cent: `$0.00412`, `$37.50`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Money(pub f64);

impl fmt::Display for Money {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimal_count = if self.0 > 0.0 { (2.0 - self.0.log10().floor()).clamp(2.0, 9.0) } else { 2.0 };
        formatter.pad(&format!("${:.*}", decimal_count as usize, self.0))
    }
}

impl fmt::Display for Micros {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            micros @ ..1000 => formatter.pad(&format!("{micros} µs")),
            micros @ ..99_950 => formatter.pad(&format!("{:.1} ms", micros as f64 / 1e3)),
            micros => Millis(micros.saturating_add(500) / 1000).fmt(formatter),
        }
    }
}

impl fmt::Display for Millis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0 as f64 / 1e3;
        formatter.pad(&match self.0 {
            ..1000 => format!("{} ms", self.0),
            1000..9995 => format!("{seconds:.2} s"),
            9995..120_000 => format!("{seconds:.1} s"),
            120_000..7_200_000 => format!("{:.1} min", seconds / 60.0),
            _ => format!("{:.1} h", seconds / 3600.0),
        })
    }
}

/// Formats `fraction` as a percentage, with one decimal only if it is nonzero and below 1%.
pub(super) fn format_percent(fraction: f64) -> String {
    let decimal_count = usize::from(fraction != 0.0 && fraction.abs() < 0.0095);
    format!("{:.decimal_count$}%", fraction * 100.0)
}

/// A ratio such as `3.4×` or `28×`.
pub(super) fn format_ratio(ratio: f64) -> String {
    format!("{ratio:.*}×", usize::from(ratio < 9.95))
}

/// Formats `count` with a pluralized `noun`: `1 spill`, `1,200 spills`.
pub(super) fn format_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", Count(count), if count == 1 { "" } else { "s" })
}

/// Converts the first character of `text`, which must be ASCII, to upper case.
pub(super) fn capitalize(text: &str) -> String {
    text[..1].to_uppercase() + &text[1..]
}

/// Splits `text` at backticks into `(is_code, span)` pairs.
pub(super) fn split_code_spans(text: &str) -> impl Iterator<Item = (bool, &str)> {
    [false, true].into_iter().cycle().zip(text.split('`')).filter(|(_, span)| !span.is_empty())
}

/// Lowercases the first letter of `sentence`, so that it can follow a clause.
pub(super) fn decapitalize(sentence: &str) -> String {
    let mut characters = sentence.chars();
    characters.next().into_iter().flat_map(char::to_lowercase).chain(characters).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_durations_to_three_significant_digits() {
        let test_cases = [
            (999, "999 µs"),
            (12_460, "12.5 ms"),
            (99_960, "100 ms"),
            (999_600, "1.00 s"),
            (9_996_000, "10.0 s"),
            (246_000_000, "4.1 min"),
            (9_000_000_000, "2.5 h"),
        ];
        for (micros, text) in test_cases {
            assert_eq!(Micros(micros).to_string(), text);
        }
    }

    #[test]
    fn small_fraction_does_not_round_to_zero() {
        assert_eq!([0.0, 0.004, 0.3].map(format_percent), ["0%", "0.4%", "30%"]);
    }
}
