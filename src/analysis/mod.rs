//! Conclusions drawn from results, as data. Every command renders the same conclusions through `report`.

pub mod diff;
pub mod finding;
pub mod measure;
pub mod operators;
pub mod recommendation;
pub mod skew;
pub mod sweep;
pub mod trial;
pub mod validation;
