//! The text of dates and timestamps that Spark's casts and its CSV reader accept, in UTC.

use jiff::civil::DateTime;
use jiff::tz::Offset;

/// The unit of a timestamp is the microsecond.
pub const MICROS_PER_SECOND: i64 = 1_000_000;
/// The length of every day in UTC.
pub const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
/// The Gregorian calendar repeats after 400 years, which extends the range of `jiff` to all of Spark's years.
pub const DAYS_PER_400_YEARS: i64 = 146_097;

/// Parses up to three unsigned numbers of up to `max_digits` digits between `separator`s. `defaults` has the
/// values of those that are omitted.
fn parse_segments(
    text: &str,
    separator: char,
    max_digits: [usize; 3],
    defaults: [i16; 3],
) -> Option<[i16; 3]> {
    let mut numbers = defaults;
    for (index, segment) in text.split(separator).enumerate() {
        let is_valid = segment.len() <= *max_digits.get(index)? && !segment.starts_with(['+', '-']);
        numbers[index] = segment.parse().ok().filter(|_| is_valid)?;
    }
    Some(numbers)
}

/// Parses `yyyy[-[m]m[-[d]d]]`. Returns the days since 1970, and the text after a complete date and ` ` or `T`.
pub fn parse_date(text: &str) -> Option<(i64, &str)> {
    let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, ""));
    if date.find('-').unwrap_or(date.len()) != 4 || date.len() < text.len() && date.matches('-').count() < 2 {
        return None;
    }
    let [year, month, day] = parse_segments(date, '-', [4, 2, 2], [1; 3])?;
    let midnight = DateTime::new(2000 + year % 400, month as i8, day as i8, 0, 0, 0, 0).ok()?;
    let days = Offset::UTC.to_timestamp(midnight).ok()?.as_microsecond() / MICROS_PER_DAY;
    Some((days + i64::from(year / 400 - 5) * DAYS_PER_400_YEARS, time))
}

fn parse_clock_seconds(text: &str) -> Option<i64> {
    let [hour, minute, second] = parse_segments(text, ':', [2; 3], [0; 3])?.map(i64::from);
    (hour < 24 && minute < 60 && second < 60).then_some(3600 * hour + 60 * minute + second)
}

/// Parses a zone offset without its sign, with or without colons, as in `01:00` and `0100`.
fn parse_offset_seconds(text: &str) -> Option<i64> {
    match text.split_at_checked(2).filter(|_| text.len() == 4 && !text.contains(':')) {
        Some((hours, minutes)) => Some(
            parse_clock_seconds(hours)?
                + 60 * minutes.parse().ok().filter(|minutes: &u8| *minutes < 60).map(i64::from)?,
        ),
        None => parse_clock_seconds(text),
    }
}

/// Parses a date, and optionally `[h]h[:[m]m[:[s]s[.fraction]]]` and `Z`, `UTC` or an offset such as `+01:00`.
/// Returns the microseconds since 1970.
pub fn parse_timestamp(text: &str) -> Option<i64> {
    let (days, time) = parse_date(text)?;
    if time.is_empty() {
        return Some(days * MICROS_PER_DAY);
    }
    let (time, zone) = time.split_at(time.find(['+', '-', ' ', 'Z', 'U']).unwrap_or(time.len()));
    let offset_seconds = match zone.trim_start() {
        "" | "Z" | "UTC" => 0,
        zone => match zone.split_at_checked(1)? {
            ("+", offset) => parse_offset_seconds(offset)?,
            ("-", offset) => -parse_offset_seconds(offset)?,
            _ => return None,
        },
    };
    let (clock, fraction) = time.split_once('.').unwrap_or((time, ""));
    if !(zone.is_empty() && fraction.is_empty()) && clock.matches(':').count() < 2 {
        return None;
    }
    let mut micros =
        days * MICROS_PER_DAY + (parse_clock_seconds(clock)? - offset_seconds) * MICROS_PER_SECOND;
    let mut digit_micros = MICROS_PER_SECOND;
    for character in fraction.chars() {
        digit_micros /= 10;
        micros += i64::from(character.to_digit(10)?) * digit_micros;
    }
    Some(micros)
}
