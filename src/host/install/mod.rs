//! Installing the unit, and removing it.
//!
//! Both work out a list of [`Step`]s from what they find, so a second run has none and a dry run
//! prints the very ones that a real run takes.

mod binary;
mod removal;
mod seal;
mod setup;
mod site;
mod step;
pub mod systemctl;
mod unit;

use serde::Serialize;

pub use removal::{Request, uninstall};
pub use setup::install;
pub use site::Site;
pub use step::Step;
pub use unit::instance;

use super::holders::{Holder, Subject};
use crate::daemon::control;
use crate::daemon::registry::{self, Entry};
use crate::model::Text;

/// What was done, or in a dry run what would be.
#[derive(Default, Serialize)]
pub struct Report {
    pub changed: bool,
    pub dry_run: bool,
    /// `None` if there was nothing to uninstall.
    pub unit: Option<String>,
    pub steps: Vec<Step>,
    /// Files that were left alone: somebody else wrote or edited them, or they are a policy.
    pub kept: Vec<Text>,
    /// The containers that do not see what the host now sees.
    pub needs_restart: Vec<Holder>,
    /// Whether the daemon is running at the end.
    pub serving: bool,
    pub warnings: Vec<String>,
}

impl Report {
    fn record(&mut self, steps: Vec<Step>) {
        self.steps.extend(steps);
        self.changed = !self.steps.is_empty();
    }
}

/// The mount that the instance `name` has made.
fn entry_of(name: &str) -> Option<Entry> {
    let file = Site::HOST.config(name);
    let ours =
        registry::all().into_iter().filter(|entry| entry.config_file.as_ref() == Some(&file));
    // A crash may have left the record of an earlier mount point.
    ours.max_by_key(|entry| (control::is_listening(entry.device), entry.is_mounted()))
}

fn subject(entry: &Entry, is_served: bool) -> Subject<'_> {
    let live = is_served.then_some(entry.device);
    Subject { source: &entry.source, mountpoint: &entry.mountpoint, live }
}
