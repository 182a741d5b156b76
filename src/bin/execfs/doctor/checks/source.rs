//! Whether a mount still serves the directory that its source names.

use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::Snapshot;
use crate::host::mount_status::MountStatus;
use crate::host::mount_users::BindState;
use crate::model::Cause;

pub fn check(snapshot: &Snapshot, mount: &MountStatus) -> Option<Finding> {
    let stale = snapshot.serving.get(&mount.mountpoint)?.stale_source.as_ref()?.as_ref().ok()?;
    let holders = snapshot
        .running
        .iter()
        .filter(|consumer| consumer.hold(mount) == Some(BindState::Attached));
    let mut restarts: Vec<_> =
        holders.flat_map(|consumer| consumer.restart_command.clone()).collect();
    restarts.dedup();
    let remedy = Remedy::new("Make a new mount, and restart what holds the old one.")
        .with_commands(stale.commands(mount))
        .with_commands(restarts);
    Some(Finding::fault(Cause::StaleSource, format!("{stale}."), remedy).at(&mount.mountpoint))
}
