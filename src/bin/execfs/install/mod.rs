//! Installing the unit, and removing it.
//!
//! Both compute a list of steps from the state of the host. So a second run has no steps, and a dry
//! run prints exactly those of a real run.

mod binary;
mod defaults;
mod managed_file;
mod removal;
mod report;
mod selinux;
mod service;
mod setup;
mod step;
mod unit;

pub use removal::{UninstallRequest, uninstall};
pub use report::InstallReport;
pub use setup::install;
