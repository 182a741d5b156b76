//! The result of `install` and `uninstall`, which is also their JSON.

use serde::Serialize;

use super::step::InstallStep;
use crate::host::restarts::Restarts;
use crate::model::RawName;

/// What was done, or in a dry run what would be.
#[derive(Default, Serialize)]
pub struct InstallReport {
    pub changed: bool,
    pub dry_run: bool,
    /// `None` if there was nothing to uninstall.
    pub unit: Option<String>,
    pub steps: Vec<InstallStep>,
    /// Files that were left alone: somebody else wrote or edited them, or they are a policy.
    pub kept: Vec<RawName>,
    #[serde(flatten)]
    pub restarts: Restarts,
    /// Whether the daemon is running at the end.
    pub serving: bool,
    pub warnings: Vec<String>,
    /// What a failure of execfs will cost, if the consumer works without it.
    pub cost_of_failure: Option<String>,
}

impl InstallReport {
    pub(super) fn add_steps(&mut self, steps: Vec<InstallStep>) {
        self.steps.extend(steps);
        self.changed = !self.steps.is_empty();
    }
}
