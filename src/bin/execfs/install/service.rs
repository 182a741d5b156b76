//! One instance of the unit: starting and stopping it, and finding its mount.

use std::process::Command;
use std::time::Duration;

use jiff::Timestamp;

use super::step::InstallStep;
use crate::config::Config;
use crate::daemon::control;
use crate::daemon::diagnostics::{NAME_FIELD, START_ERROR_FIELD};
use crate::daemon::registry::{self, MountRecord};
use crate::daemon_client;
use crate::host::mount_status::runs_replaced_binary;
use crate::host::mount_users::BindState;
use crate::host::restarts::Restarts;
use crate::host::systemd::{InstallRoot, mount_name_of, systemctl, unit_of};
use crate::model::{Error, RawName, Result};
use crate::sys::child::wait_until;
use crate::sys::mount::health::{self, Health};

/// The steps that leave a daemon running with `config`, and with the binary that is on the disk.
pub fn plan(
    config: &Config,
    is_running: bool,
    must_restart: bool,
    warnings: &mut Vec<String>,
) -> Result<Vec<InstallStep>> {
    let unit = unit_of(&config.name);
    let Some(record) = record_of(&config.name).filter(|_| is_running) else {
        // Undoing a start stops the unit, which would be wrong for one that was running.
        let step = if is_running { InstallStep::Restart } else { InstallStep::Start };
        return Ok(vec![step(unit)]);
    };
    if health::check(&record.mountpoint, record.device)? == Health::Unmounted {
        let stop = end_old_daemon(&config.name, &record)?;
        return Ok(stop.into_iter().chain([InstallStep::Start(unit)]).collect());
    }
    let is_current = match daemon_client::status(record.device) {
        Ok(status) => {
            if config.context != status.config.context {
                warnings.push(format!("the new context needs a stop and a start of {unit}"));
            }
            is_in_force(config, status.config) && !runs_replaced_binary(status.pid)
        }
        // Whoever asks for a dry run need not be root.
        Err(_) => !nix::unistd::geteuid().is_root(),
    };
    Ok(Vec::from_iter((must_restart || !is_current).then_some(InstallStep::Restart(unit))))
}

/// For a daemon whose mount was lazily unmounted. A restart would take over that same mount, and a
/// stop would cut off its users and could not be undone. So it must exit by itself, unless it stays
/// only for containers that mount a parent, and may never restart.
fn end_old_daemon(name: &str, record: &MountRecord) -> Result<Option<InstallStep>> {
    let unit = unit_of(name);
    let restarts = Restarts::after_unmount(record, Some(record.device))?;
    let has_exited =
        || systemctl::running(&InstallRoot::HOST).is_ok_and(|names| !names.contains(name));
    let user = match restarts.needs_restart.iter().find(|user| user.hold == BindState::Attached) {
        Some(holder) => holder.to_string(),
        None if restarts.is_held() => return Ok(Some(InstallStep::Stop(unit))),
        None if wait_until(Duration::from_secs(5), has_exited) => return Ok(None),
        None => "whatever has a file open on it".into(),
    };
    Err(Error::failed(format!("{unit} was uninstalled or unmounted, and is still serving {user}"))
        .next(format!("restart what uses the mount, or cut it off with `systemctl stop {unit}`")))
}

/// Compares only the settings that a restart can change.
fn is_in_force(config: &Config, in_force: Config) -> bool {
    let Config { source, mountpoint, context, .. } = config.clone();
    *config == Config { source, mountpoint, context, ..in_force }
}

/// Checks that the mount works on the host, which an edited unit can prevent.
pub fn require_serving(config: &Config) -> Result<()> {
    let unit = unit_of(&config.name);
    let health = match record_of(&config.name) {
        Some(record) => health::check(&record.mountpoint, record.device)?,
        None => Health::Unmounted,
    };
    (health == Health::Serving).then_some(()).ok_or_else(|| {
        Error::failed(format!(
            "{unit} started, but {} is {health}",
            RawName::new(&config.mountpoint)
        ))
        .next(format!("see `systemctl cat {unit}` and `journalctl -u {unit}`"))
    })
}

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
        .args(["_UID=0", &format!("{NAME_FIELD}={}", mount_name_of(unit)?)])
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
