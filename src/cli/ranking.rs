//! The flags of `inspect` and `report` for many applications.

use super::goal::PriceArgs;
use super::progress;
use crate::Result;
use crate::eventlog::Application;
use crate::logstore::LogListing;
use crate::ranking::{ApplicationFilter, FindingText, Ranking, RankingOptions, TimeRange, rank_applications};
use crate::redact::NamePolicy;
use crate::results::Sweep;

/// Selects and prices the applications of a ranking.
#[derive(clap::Args)]
#[command(next_help_heading = "Many applications")]
pub struct RankingArgs {
    /// Only applications whose name contains this text, in any case; * stands for any text
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only applications that started on or after this date or time in UTC, or within an age such as 7d
    #[arg(long, value_name = "TIME")]
    since: Option<TimeRange>,
    /// Only applications that started on or before this date or time
    #[arg(long, value_name = "TIME")]
    until: Option<TimeRange>,
    #[command(flatten)]
    prices: PriceArgs,
}

impl RankingArgs {
    /// Whether a flag selects applications, which asks for a ranking even of one log.
    pub fn has_filter(&self) -> bool {
        self.name.is_some() || self.since.is_some() || self.until.is_some()
    }

    /// Reprices the event logs among `sweeps`. Other results keep the prices with which they were stored.
    pub fn apply_prices(&self, sweeps: &mut [Sweep]) {
        let runs = sweeps.iter_mut().flat_map(|sweep| &mut sweep.points).flat_map(|point| &mut point.runs);
        runs.filter(|run| run.is_event_log()).for_each(|run| run.set_prices(self.prices.to_prices()));
    }

    /// Ranks the logs of `listing`, with a progress bar.
    pub fn rank_logs(
        &self,
        listing: &LogListing,
        name_policy: NamePolicy,
        list_findings: fn(&Application) -> Vec<FindingText>,
    ) -> Result<Ranking> {
        let options = RankingOptions {
            filter: ApplicationFilter { name: self.name.clone(), since: self.since, until: self.until },
            name_policy,
            prices: self.prices.to_prices(),
            list_findings,
            on_progress: &progress::create_log_callback(),
        };
        rank_applications(listing, &options)
    }
}
