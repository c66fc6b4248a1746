//! The elapsed times of a run, and the range of a predicted time.

use std::collections::BTreeMap;
use std::ops::Range;

use super::RunResult;

/// The note of a native run that did not sync its files.
pub const PAGE_CACHE_NOTE: &str = "Spill and shuffle files may have stayed in the page cache, so the times \
    may exclude disk I/O. --sync-files includes it.";
/// The note of a native run that may reuse a map stage of another point.
pub const SHARED_STAGE_NOTE: &str = "If the scans of several points write the same shuffle files, they share \
    one run of that stage in each repeat, and so its measured times.";
/// The notes that qualify only the times of a run.
pub const TIMING_NOTES: [&str; 2] = [PAGE_CACHE_NOTE, SHARED_STAGE_NOTE];

impl RunResult {
    /// The `[min, max]` of `time_ms`, a time that this run predicts. Both equal it without `time_uncertainty`.
    pub fn get_time_range(&self, time_ms: u64) -> [u64; 2] {
        let factor = self.time_uncertainty.unwrap_or(1.0);
        [time_ms as f64 / factor, time_ms as f64 * factor].map(|bound_ms| bound_ms.round() as u64)
    }
}

/// Computes [`RunResult::job_ms`] from the `(job_span, interval_ms)` of each stage. A span lasts from the start
/// of its first stage to the end of its last, and time in which several spans run counts once.
pub fn sum_job_ms(stages: impl IntoIterator<Item = (u32, Range<u64>)>) -> u64 {
    let mut spans = BTreeMap::<u32, Range<u64>>::new();
    for (job_span, interval_ms) in stages {
        let span = spans.entry(job_span).or_insert(interval_ms.clone());
        *span = span.start.min(interval_ms.start)..span.end.max(interval_ms.end);
    }
    let mut spans = Vec::from_iter(spans.into_values());
    spans.sort_unstable_by_key(|span| span.start);
    let (mut total_ms, mut end_ms) = (0, 0);
    for span in spans {
        total_ms += span.end.saturating_sub(span.start.max(end_ms));
        end_ms = end_ms.max(span.end);
    }
    total_ms
}
