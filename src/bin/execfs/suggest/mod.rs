//! From the refusals in a log to the smallest grants that would allow them.

mod needed;
mod plan;
mod simulate;

pub use plan::{Evidence, GrantPlan};
pub use simulate::Simulator;
