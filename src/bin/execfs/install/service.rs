//! Starting and stopping an instance of the unit, and finding its mount.

use std::process::Command;

use jiff::Timestamp;

use crate::daemon::control;
use crate::daemon::diagnostics::{NAME_FIELD, START_ERROR_FIELD};
use crate::daemon::registry::{self, MountRecord};
use crate::host::systemd::{InstallRoot, systemctl, unit_name};
use crate::model::{Error, Result};

/// Runs `systemctl start` or `restart`. If that fails, returns the daemon's own error.
pub fn start(verb: &str, unit: &str) -> Result<()> {
    let since = Timestamp::now();
    let Err(error) = systemctl::run(&[verb, unit]) else { return Ok(()) };
    let mut error = start_error(unit, since).map_or(error, |cause| Error {
        message: format!("{unit} did not start: {cause}"),
        ..cause
    });
    error.next_step.get_or_insert_with(|| format!("see `journalctl -u {unit}`"));
    Err(error)
}

fn start_error(unit: &str, since: Timestamp) -> Option<Error> {
    _ = Command::new("journalctl").arg("--sync").output();
    let output = Command::new("journalctl")
        .args(["--quiet", "--all", "--output=cat", "--output-fields", START_ERROR_FIELD])
        .arg(format!("--since=@{:.6}", since.as_duration().as_secs_f64()))
        // Not --unit: journald may not find the unit of a process that has exited.
        .args(["_UID=0", &format!("{NAME_FIELD}={}", unit_name::name_of(unit)?)])
        .output();
    serde_json::Deserializer::from_slice(&output.ok()?.stdout).into_iter().next()?.ok()
}

pub fn stop(unit: &str) -> Result<()> {
    let stopped = systemctl::run(&["stop", unit]);
    // This fails on a unit that systemd has already unloaded.
    _ = systemctl::run(&["reset-failed", unit]);
    stopped.map(drop)
}

/// The mount that the instance `name` has made.
pub fn record_of(name: &str) -> Option<MountRecord> {
    let file = Some(InstallRoot::HOST.config(name));
    let ours = registry::all().into_iter().filter(|record| record.config_file == file);
    // A crash may have left the record of an earlier mount point.
    ours.max_by_key(|record| (control::is_listening(record.device), record.is_mounted()))
}
