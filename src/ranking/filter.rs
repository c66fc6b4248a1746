//! Selects applications by name and start time.

use std::str::FromStr;

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{Span, SpanRelativeTo, Timestamp};

const DAY_MS: i64 = 86_400_000;

/// The milliseconds since the epoch that an argument covers: a whole day, or one instant. Both ends are included.
#[derive(Clone, Copy, Debug)]
pub struct TimeRange {
    first_ms: i64,
    last_ms: i64,
}

/// Parses a date, a time that is in UTC unless it has an offset, or an age such as `7d`.
impl FromStr for TimeRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse_civil = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        let parse_age = || {
            let age = text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
            Timestamp::now().checked_sub(age.abs()).ok()
        };
        let time = text.parse::<Timestamp>().ok().or_else(parse_civil).or_else(parse_age);
        let first_ms = time
            .ok_or("must be a date or a time in UTC, or an age, as in 2027-01-02, 2027-01-02T03:00 or 7d")?
            .as_millisecond();
        let is_whole_day = text.parse::<Date>().is_ok() && !text.contains(['T', 't', ' ']);
        Ok(Self { first_ms, last_ms: if is_whole_day { first_ms + DAY_MS - 1 } else { first_ms } })
    }
}

/// The conditions that an application must meet. The default accepts all.
#[derive(Default)]
pub struct ApplicationFilter {
    /// Text that the name contains, in any case. `*` stands for any text.
    pub name: Option<String>,
    pub since: Option<TimeRange>,
    pub until: Option<TimeRange>,
}

impl ApplicationFilter {
    /// Whether an application with the unredacted `name` that started at `start_ms` is selected.
    pub fn matches(&self, name: &str, start_ms: u64) -> bool {
        let start_ms = i64::try_from(start_ms).unwrap_or(i64::MAX);
        let matches_name = |pattern: &String| {
            let (name, pattern) = (name.to_lowercase(), pattern.to_lowercase());
            pattern
                .split('*')
                .try_fold(name.as_str(), |suffix, part| Some(suffix.split_once(part)?.1))
                .is_some()
        };
        self.name.as_ref().is_none_or(matches_name)
            && self.since.is_none_or(|range| start_ms >= range.first_ms)
            && self.until.is_none_or(|range| start_ms <= range.last_ms)
    }
}
