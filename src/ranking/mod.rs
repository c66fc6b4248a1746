//! Ranks many applications by their failures and by what tuning would save, and groups the runs of each job.
//!
//! Each worker thread holds one application at a time and keeps only its summary, so memory use does not depend
//! on the number of logs.

mod filter;
mod forecast;
mod grouping;
mod job;
mod summary;

use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Serialize;

pub use filter::{ApplicationFilter, TimeRange};
pub use forecast::{FailureForecast, MAX_DATA_SCALE};
pub use job::{JobSummary, SpillTrend, TrendDirection};
pub use summary::{ApplicationOutcome, ApplicationSummary, FindingText};

use crate::eventlog::Application;
use crate::logstore::{LogListing, LogLocation};
use crate::redact::NamePolicy;
use crate::results::Prices;
use crate::{Error, Result};

/// Bounds the applications in memory, and the concurrent requests to a History Server.
const MAX_WORKER_COUNT: usize = 16;
/// The stack of a main thread, on which single logs are imported.
const WORKER_STACK_BYTES: usize = 8 << 20;

/// The parameters of [`rank_applications`].
pub struct RankingOptions<'a> {
    pub filter: ApplicationFilter,
    pub name_policy: NamePolicy,
    pub prices: Prices,
    /// Returns the findings to keep for an application.
    pub list_findings: fn(&Application) -> Vec<FindingText>,
    /// Receives the finished and the total number of logs to read.
    pub on_progress: &'a (dyn Fn(usize, usize) + Sync),
}

/// The output of `inspect --json` for many logs.
#[derive(Serialize)]
pub struct Ranking {
    /// Failed applications by descending cost, then the others by descending saving, then unreadable logs.
    pub applications: Vec<ApplicationSummary>,
    /// The jobs with several runs, the nearest to failure first.
    pub jobs: Vec<JobSummary>,
    /// The applications that the filter excludes.
    pub excluded_count: usize,
    /// The files in the directories that are not part of a log.
    pub other_file_count: usize,
}

/// Reads each log of `listing` that passes the filter, and a job's last successful run again for its forecast.
pub fn rank_applications(listing: &LogListing, options: &RankingOptions) -> Result<Ranking> {
    let pool = ThreadPoolBuilder::new()
        .num_threads(rayon::current_num_threads().min(MAX_WORKER_COUNT))
        .stack_size(WORKER_STACK_BYTES)
        .build()
        .map_err(|error| {
            Error::Failed(format!("cannot start the worker threads: {error}\nhelp: set RAYON_NUM_THREADS=1"))
        })?;
    let is_selected = |log: &&LogLocation| {
        log.get_listed_start().is_none_or(|(name, start_ms)| options.filter.matches(name, start_ms))
    };
    let logs = Vec::from_iter(listing.logs.iter().filter(is_selected));
    let summaries =
        map_with_workers(&pool, &logs, options, |log| Some((ApplicationSummary::read(log, options)?, *log)));
    let mut rows = Vec::from_iter(summaries.into_iter().flatten());
    let excluded_count = listing.logs.len() - rows.len();
    rows.sort_by(|(left, _), (right, _)| left.compare_rank(right));
    let (mut applications, logs): (Vec<_>, Vec<_>) = rows.into_iter().unzip();

    let groups = grouping::group_runs(&applications);
    let mut jobs = map_with_workers(&pool, &groups, options, |run_indexes| {
        JobSummary::new(&applications, run_indexes, |index| {
            forecast::find_failure_scale(logs[index], options.name_policy)
        })
    });
    jobs.sort_by(JobSummary::compare_rank);
    for (job_index, job) in jobs.iter().enumerate() {
        job.runs.iter().for_each(|&index| applications[index].job = Some(job_index));
    }
    Ok(Ranking { applications, jobs, excluded_count, other_file_count: listing.other_file_count })
}

/// Maps `items` in order. With `par_iter`, a thread that waits inside one item would start another.
fn map_with_workers<T: Sync, R: Send>(
    pool: &ThreadPool,
    items: &[T],
    options: &RankingOptions,
    map_item: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let (next_index, finished_count) = (AtomicUsize::new(0), AtomicUsize::new(0));
    (options.on_progress)(0, items.len());
    let map_next = || {
        let index = next_index.fetch_add(1, Ordering::Relaxed);
        let value = map_item(items.get(index)?);
        (options.on_progress)(finished_count.fetch_add(1, Ordering::Relaxed) + 1, items.len());
        Some((index, value))
    };
    let values = pool.broadcast(|_| Vec::from_iter(std::iter::from_fn(&map_next)));
    let mut values = Vec::from_iter(values.into_iter().flatten());
    values.sort_unstable_by_key(|(index, _)| *index);
    values.into_iter().map(|(_, value)| value).collect()
}
