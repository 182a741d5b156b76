//! Every mount that is on this host, or should be.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::locate::{Installed, NamedDir};
use super::timeout::{FILE_TIMEOUT, resolve};
use crate::config::{Config, default_log};
use crate::daemon::control::Status;
use crate::daemon::registry::{self, MountRecord};
use crate::daemon::state::SavedState;
use crate::daemon_client;
use crate::host::mount_table::{MountTable, is_bind};
use crate::host::systemd::{self, InstallRoot};
use crate::model::{Device, Pid, RawName, Result, Uid, word};
use crate::plugin::Kind;
use crate::proc::Process;
use crate::sys::mount::health::{Health, check};
use crate::sys::mountinfo::Mount;
use crate::sys::{child, file};

/// One mount and its health.
#[derive(Clone)]
pub struct MountStatus {
    pub kind: Kind,
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    /// `None` for a mount that should be there, and has left no trace.
    pub device: Option<Device>,
    /// What its daemon recorded.
    pub record: Option<MountRecord>,
    /// The enabled unit that makes it.
    pub unit: Option<String>,
    pub health: Health,
    /// The daemon's reply. It is not asked for if the mount is stalled or dead.
    pub daemon: Option<Result<Status>>,
    /// The configuration in its saved state.
    pub saved_config: Option<Config>,
}

#[derive(Default)]
pub struct HostMounts {
    pub table: MountTable,
    /// One for each execfs mount point.
    pub mounts: Vec<MountStatus>,
}

impl HostMounts {
    /// With `dir`, only the mounts that have it as their source or mount point.
    pub fn gather(dir: Option<&Path>) -> Result<Self> {
        let table = MountTable::own()?;
        Ok(Self { mounts: list_mounts(&table, &NamedDir::new(dir))?, table })
    }
}

fn list_mounts(table: &MountTable, dir: &NamedDir) -> Result<Vec<MountStatus>> {
    let records = registry::all();
    let units = enabled_mounts();
    let recorded =
        records.iter().map(|record| (&record.source, &record.mountpoint, Some(record.device)));
    let mut candidates: Vec<_> = recorded.collect();
    let staging = resolve(&registry::staging());
    let is_mount_point =
        |mount: &&Mount| mount.is_execfs() && !is_bind(mount) && mount.point != staging;
    for mount in table.mounts.iter().filter(is_mount_point) {
        if candidates.iter().all(|&(.., device)| device != Some(mount.device)) {
            candidates.push((&mount.source, &mount.point, Some(mount.device)));
        }
    }
    candidates.extend(units.iter().map(|unit| (&unit.source, &unit.mountpoint, None)));
    candidates.retain(|&(source, point, _)| dir.means(source, point));

    let status_of = |(source, mountpoint, device): (&PathBuf, &PathBuf, Option<Device>)| {
        let health = device.map_or(Ok(Health::Unmounted), |device| check(mountpoint, device))?;
        let may_answer = matches!(health, Health::Serving | Health::Unmounted);
        let record = records.iter().find(|entry| Some(entry.device) == device);
        let enabled = units.iter().find(|unit| unit.mountpoint == *mountpoint);
        Ok(MountStatus {
            kind: record
                .map(|record| record.kind)
                .or(enabled.map(|unit| unit.kind))
                .unwrap_or_default(),
            source: source.clone(),
            mountpoint: mountpoint.clone(),
            device,
            record: record.cloned(),
            unit: enabled.map(|enabled| systemd::unit_of(&enabled.name)),
            health,
            daemon: device.filter(|_| may_answer).map(daemon_client::status),
            saved_config: device.and_then(|device| Some(SavedState::load(device).ok()?.config)),
        })
    };
    let mut statuses = candidates.into_iter().map(status_of).collect::<Result<Vec<_>>>()?;
    // What is at a mount point now wins over what was there, and over what should be.
    statuses.sort_by_key(|status| (status.mountpoint.clone(), status.health));
    statuses.dedup_by(|a, b| a.mountpoint == b.mountpoint);
    Ok(statuses)
}

/// Those that should be there: their unit is enabled, whether or not it runs.
fn enabled_mounts() -> Vec<Installed> {
    let names = InstallRoot::HOST.enabled();
    names.iter().filter_map(|name| Installed::read(&InstallRoot::HOST, name).ok()).collect()
}

impl MountStatus {
    pub fn status(&self) -> Option<&Status> {
        self.daemon.as_ref()?.as_ref().ok()
    }

    pub fn has_replaced_binary(&self) -> bool {
        self.status().is_some_and(|status| runs_replaced_binary(status.pid))
    }

    /// The commands that would have the binary on the disk serve it, in order.
    pub fn upgrade_commands(&self) -> Vec<String> {
        match (&self.unit, &self.record) {
            (Some(_), Some(record)) => {
                vec![format!("execfs install --name {}", word(&record.name))]
            }
            _ => self.restart_commands(),
        }
    }

    /// Whether it was uninstalled, and is served only until the containers that hold it restart.
    pub fn is_uninstalled(&self) -> bool {
        let is_policy_of_unit = |file| InstallRoot::HOST.name_of(file).is_some();
        self.health == Health::Unmounted
            && self.unit.is_none()
            && self.config_file().is_some_and(is_policy_of_unit)
    }

    /// What its state means for callers.
    pub fn impact(&self) -> &'static str {
        match self.health {
            Health::Serving => "requests are answered",
            Health::Stalled => "its daemon does not answer, so every caller waits",
            Health::Dead => {
                "its daemon has gone, so callers get \"Transport endpoint is not connected\""
            }
            Health::Unmounted if self.is_uninstalled() => {
                "it is uninstalled, and is served only to the containers that still hold it"
            }
            Health::Unmounted => "callers get the bare directory, with no grant and no log",
        }
    }

    /// The commands that would have it serve again, in order.
    pub fn restart_commands(&self) -> Vec<String> {
        match &self.unit {
            Some(unit) => vec![format!("systemctl restart {}", RawName::new(unit).shell())],
            None if self.is_uninstalled() => Vec::new(),
            None => self.remount_commands(None),
        }
    }

    /// The commands that mount it by hand as it was, and for one more user.
    pub fn remount_commands(&self, also: Option<Uid>) -> Vec<String> {
        let mut words = vec!["execfs mount".into(), word(&self.source)];
        words.extend((self.mountpoint != self.source).then(|| word(&self.mountpoint)));
        let file = self.config_file();
        words.extend(file.map(|file| format!("--config {}", word(file))));
        match &self.saved_config {
            Some(config) => words.extend(options(config, file.is_some())),
            // Without options, `execfs mount` allows uid 65534, which the old mount may not have.
            // A grant to root gives nothing, and doctor then names the user that needs one.
            None => words.extend(file.is_none().then(|| "--allow 0".into())),
        }
        words.extend(also.map(|uid| format!("--allow {uid}")));
        let clear = format!("execfs unmount {}", word(&self.mountpoint));
        let is_in_the_way = self.health != Health::Unmounted;
        is_in_the_way.then_some(clear).into_iter().chain([words.join(" ") + " &"]).collect()
    }

    pub fn config_file(&self) -> Option<&Path> {
        self.record.as_ref()?.config_file.as_deref()
    }
}

/// Whether the path that `daemon` was started from now leads to another file, or to none.
pub fn runs_replaced_binary(daemon: Pid) -> bool {
    let Ok(daemon) = Process::open(daemon) else { return false };
    if daemon.read_link("exe").is_ok_and(|exe| exe.as_bytes().ends_with(b" (deleted)")) {
        return true;
    }
    // An upgrade may also rename the old file, or point a symlink at the new one.
    let arguments = daemon.read("cmdline").unwrap_or_default();
    let path = RawName::from_bytes(arguments.split(|&byte| byte == 0).next().unwrap_or_default());
    let inode = |fd| file::stat_cached(fd, "".as_ref()).map(|stat| (stat.device, stat.inode)).ok();
    let is_other_file = || {
        let running = daemon.follow("exe").ok().and_then(inode);
        running.is_some() && running != file::open_path(path.as_path()).ok().and_then(inode)
    };
    path.as_path().is_absolute()
        && daemon.shares_our_namespace("mnt")
        && matches!(child::run_with_timeout(FILE_TIMEOUT, is_other_file), Ok(Some(true)))
}

/// The flags that give `config`. The grants are left out if a policy file holds them.
fn options(config: &Config, has_file: bool) -> impl Iterator<Item = String> {
    let flag = |name: &str, value: &OsStr| format!("--{name} {}", RawName::new(value).shell());
    let grants = config.grants.iter().filter(move |_| !has_file);
    let users = grants.clone().flat_map(|grant| &grant.users).map(|uid| format!("--allow {uid}"));
    let pods = grants
        .flat_map(|grant| &grant.workloads.pods)
        .map(move |pod| flag("pod", pod.to_string().as_ref()));
    let others = [
        (config.kind != Kind::default()).then(|| format!("--kind {}", config.kind)),
        (config.name != config.kind.protocol().mount_name)
            .then(|| flag("name", config.name.as_ref())),
        (config.log != default_log(&config.name)).then(|| flag("log", config.log.as_ref())),
        (!config.passthrough).then(|| "--no-passthrough".into()),
        (!config.caller_memory).then(|| "--no-caller-memory".into()),
        config.read_only.then(|| "--read-only".into()),
        config.context.as_ref().map(|label| flag("context", label.as_ref())),
    ];
    users.chain(pods).chain(others.into_iter().flatten())
}
