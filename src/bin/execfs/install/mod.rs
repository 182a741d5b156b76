//! Installing the unit, and removing it.
//!
//! Both compute a list of steps from the state of the host. So a second run has no steps, and a dry
//! run prints exactly those of a real run.

mod binary;
mod managed_file;
mod policy;
mod removal;
mod selinux;
mod service;
mod setup;
mod step;
mod unit;

use serde::Serialize;

pub use removal::{UninstallRequest, uninstall};
pub use setup::install;

use crate::host::restarts::Restarts;
use crate::model::RawName;
use policy::PolicyChange;
use step::InstallStep;

/// What was done, or in a dry run what would be. This is also the JSON of both commands.
#[derive(Default, Serialize)]
pub struct InstallReport {
    pub changed: bool,
    pub dry_run: bool,
    /// The first of `units`. `None` if there was nothing to uninstall.
    pub unit: Option<String>,
    /// More than one only in an upgrade of every mount.
    pub units: Vec<String>,
    pub steps: Vec<InstallStep>,
    pub policy_changes: Vec<PolicyChange>,
    /// Files that were left alone: somebody else wrote or edited them, or they are a policy.
    pub kept: Vec<RawName>,
    #[serde(flatten)]
    pub restarts: Restarts,
    /// Whether each daemon is running at the end.
    pub serving: bool,
    pub warnings: Vec<String>,
    /// What a failure of execfs will cost, if the consumer works without it.
    pub cost_of_failure: Option<String>,
}

impl InstallReport {
    fn add_unit(&mut self, unit: String) {
        self.unit.get_or_insert_with(|| unit.clone());
        self.units.push(unit);
    }

    fn add_steps(&mut self, steps: Vec<InstallStep>) {
        self.steps.extend(steps);
        self.changed = !self.steps.is_empty();
    }
}
