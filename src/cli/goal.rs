//! The flags that set prices, and the objective of `tune` and `sweep`.

use crate::results::{Goal, Objective, Prices};
use crate::units::parse_duration_ms;

const MAX_PRICE: f64 = 1e6;

/// The prices of cores and memory.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct PriceArgs {
    /// The price of one core for an hour. The default is that of Amazon EMR Serverless
    #[arg(long, value_name = "DOLLARS", value_parser = parse_price, default_value_t = Prices::default().core_hour)]
    core_price: f64,
    /// The price of 1 GiB of container memory for an hour
    #[arg(long, value_name = "DOLLARS", value_parser = parse_price, default_value_t = Prices::default().gib_hour)]
    memory_price: f64,
}

/// What the recommended settings minimize.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct GoalArgs {
    /// What to minimize, among the settings that are not at risk of failure
    #[arg(long, value_enum, default_value_t)]
    objective: Objective,
    /// The maximum time of the application, as in 90s, 45min or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_deadline)]
    deadline: Option<u64>,
    #[command(flatten)]
    prices: PriceArgs,
}

impl PriceArgs {
    /// The prices that the flags give.
    pub fn to_prices(self) -> Prices {
        Prices { core_hour: self.core_price, gib_hour: self.memory_price }
    }
}

impl GoalArgs {
    /// The goal that the flags give.
    pub fn to_goal(self) -> Goal {
        Goal { objective: self.objective, deadline_ms: self.deadline, prices: self.prices.to_prices() }
    }
}

fn parse_price(text: &str) -> Result<f64, String> {
    let price = text.trim().parse().ok().filter(|price| (0.0..=MAX_PRICE).contains(price));
    price.ok_or(format!("must be a number from 0 to {MAX_PRICE}, as in 0.05"))
}

fn parse_deadline(text: &str) -> Result<u64, &'static str> {
    let deadline_ms = parse_duration_ms(text).filter(|&deadline_ms| deadline_ms > 0);
    deadline_ms.ok_or("must be a positive time with a unit, as in 90s, 45min or 2h")
}
