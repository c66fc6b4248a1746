//! Formatting of counts and of byte sizes in Spark's units (powers of 1,024), and parsing of durations.

use std::fmt;

/// Bytes in Spark's `1k`.
pub const KIB: u64 = 1 << 10;
/// Bytes in Spark's `1m`.
pub const MIB: u64 = 1 << 20;
/// Bytes in Spark's `1g`.
pub const GIB: u64 = 1 << 30;

/// A byte count that displays in the format of Spark's UI: `912.3 MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl fmt::Display for ByteSize {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let text = match self.0.checked_ilog(1024) {
            None | Some(0) => format!("{} B", self.0),
            Some(exponent) => {
                let scaled_size = self.0 as f64 / (1u64 << (10 * exponent)) as f64;
                format!("{scaled_size:.1} {}", UNITS[exponent as usize])
            }
        };
        formatter.pad(&text)
    }
}

/// Formats milliseconds since the epoch in RFC 3339 and UTC. `None` for 0, which means unknown, or after 9999.
pub fn format_timestamp(time_ms: u64) -> Option<String> {
    let time_ms = i64::try_from(time_ms).ok().filter(|&time_ms| time_ms > 0)?;
    Some(format!("{:.3}", jiff::Timestamp::from_millisecond(time_ms).ok()?))
}

/// A count with thousands separators: `1,048,576`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count(pub u64);

impl fmt::Display for Count {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.0.to_string();
        for comma_index in (1..text.len()).rev().skip(2).step_by(3) {
            text.insert(comma_index, ',');
        }
        formatter.pad(&text)
    }
}

/// Parses a duration with one of the units `ms`, `s`, `min` and `h`, such as `1.5h`.
pub fn parse_duration_ms(text: &str) -> Option<u64> {
    [("ms", 1.0), ("s", 1e3), ("min", 60e3), ("h", 3600e3)].into_iter().find_map(|(unit, unit_ms)| {
        let number: f64 = text.trim().strip_suffix(unit)?.trim().parse().ok()?;
        (0.0..f64::INFINITY).contains(&number).then_some((number * unit_ms) as u64)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_sizes_like_spark_ui() {
        for (bytes, text) in [(0, "0 B"), (1023, "1023 B"), (1024, "1.0 KiB"), (956_615_884, "912.3 MiB")] {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }

    #[test]
    fn formats_counts_with_thousands_separators() {
        for (count, text) in [(0, "0"), (999, "999"), (1000, "1,000"), (12_345_678, "12,345,678")] {
            assert_eq!(Count(count).to_string(), text);
        }
    }
}
