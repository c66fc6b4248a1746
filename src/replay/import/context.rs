//! The state shared by the stages of one imported step.

use super::columns::ColumnSizes;
use super::lineage::PlanLineage;
use super::planned_join::StepJoins;
use super::rdd::LoggedShuffles;
use super::totals::MetricTotals;
use super::tree::PlanTree;
use crate::conf::Settings;
use crate::eventlog::LoggedStep;

/// The inputs for importing the stages of one step.
pub struct StepContext<'a> {
    pub step: &'a LoggedStep,
    pub tree: PlanTree<'a>,
    pub totals: &'a MetricTotals,
    pub shuffles: &'a LoggedShuffles,
    pub columns: &'a ColumnSizes,
    pub lineage: PlanLineage<'a>,
    pub joins: StepJoins,
    /// The effective settings of the step.
    pub settings: Settings,
}
