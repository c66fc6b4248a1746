//! Order-preserving scores of a generated table's payloads, which are random hexadecimal digits and then padding.

use crate::scenario::Table;

/// Ties in this many random digits are negligible.
const MAX_SCORED_DIGITS: u64 = 8;

/// The scores of the payloads of `table` are uniform below this.
pub fn count_payload_scores(table: &Table) -> f64 {
    // The first digit has its top bit set.
    (1u64 << (4 * count_scored_digits(table))).div_ceil(2) as f64 * count_widths(table) as f64
}

/// Orders `payload` by its leading random digits, and then by its width.
pub fn score_payload(table: &Table, payload: &[u8]) -> i64 {
    let digit_count = count_scored_digits(table);
    let digits = (0..digit_count as usize)
        .map(|index| payload.get(index).and_then(|&byte| char::from(byte).to_digit(16)).unwrap_or(0));
    let prefix = digits.fold(0, |prefix, digit| prefix << 4 | u64::from(digit));
    let prefix_rank = prefix.saturating_sub((1 << (4 * digit_count)) / 2);
    (prefix_rank * count_widths(table) + payload.len() as u64 - table.min_payload_bytes) as i64
}

fn count_scored_digits(table: &Table) -> u64 {
    table.payload_random_bytes.min(table.payload_bytes).min(MAX_SCORED_DIGITS)
}

fn count_widths(table: &Table) -> u64 {
    table.payload_bytes - table.min_payload_bytes + 1
}
