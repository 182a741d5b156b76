//! Finding the consumers among the host's processes.
//!
//! Any user can start a process called kubelet. So its name and flags only choose what is
//! inspected, while ids, root and mounts come from the kernel.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::facts::ConsumerId;
use super::inspect::{ConsumerProcess, path_in};
use super::root::ProcessRoot;
use crate::host::mount_status::HostMounts;
use crate::host::mount_users;
use crate::host::process_context::named_process;
use crate::host::systemd::{InstallRoot, command_line};
use crate::host::timeout::{FILE_TIMEOUT, try_in_child};
use crate::model::{Credentials, Error, FileKind, Gid, Pid, RawName, Result, Uid};
use crate::plugin::{self, ConfigFiles, ConsumerRole, Kind, PluginDirSetting, settings};
use crate::proc::Process;

/// The range in which `useradd` makes accounts for people.
const LOGIN_UIDS: RangeInclusive<u32> = 1000..=60000;

#[derive(Default)]
pub struct Discovered {
    pub consumers: Vec<ConsumerProcess>,
    /// Ordinary users' processes that have a consumer's name. None of their files is read.
    pub unverified: Vec<ConsumerId>,
}

/// Every consumer in our user namespace. One that ends meanwhile is left out.
pub fn all(kind: Kind, host: &HostMounts) -> Discovered {
    let is_candidate = |process: &Process| {
        process.read("comm").is_ok_and(|comm| settings::may_be_consumer(kind, &comm))
            && process.shares_our_namespace("user")
    };
    let mut unverified = Vec::new();
    let mut found = Vec::new();
    for process in Process::all().filter(is_candidate) {
        let Ok(uid) = process.identity().map(|it| it.credentials.uid) else { continue };
        if LOGIN_UIDS.contains(&uid.0) && process.shares_our_namespace("mnt") {
            let read = || settings::read(kind, &arguments(&process), &NoFiles).pop();
            let name = try_in_child(FILE_TIMEOUT, read).map(|it| RawName::new(it.program));
            unverified.extend(name.map(|name| ConsumerId {
                name,
                pid: Some(process.id),
                uid,
                workload: process.workload(),
            }));
        } else {
            found.extend(
                settings(kind, &process, || arguments(&process))
                    .into_iter()
                    .map(|it| (process.id, it)),
            );
        }
    }
    let is_running = |role| found.iter().any(|(_, it)| !it.is_supervisor && it.role == role);
    let current = found.iter().filter(|(_, it)| !it.is_supervisor || !is_running(it.role));
    let inspected =
        current.flat_map(|(pid, it)| ConsumerProcess::inspect(kind, *pid, it, None, host));
    Discovered { consumers: inspected.collect(), unverified }
}

/// The process that the operator named. If it is not configured with a directory, it is taken to
/// read the host's `directory`, wherever it has that.
pub fn named(
    kind: Kind,
    pid: Pid,
    directory: Option<&Path>,
    host: &HostMounts,
) -> Result<Discovered> {
    let process = named_process(pid)?;
    let mut settings = settings(kind, &process, || arguments(&process));
    if settings.is_empty() {
        let flag =
            try_in_child(FILE_TIMEOUT, || settings::directory_flag(kind, &arguments(&process)));
        let directory = flag.or_else(|| Some(path_in(&process, directory?, &host.table)));
        let directory = directory.ok_or_else(|| {
            Error::usage(format!("cannot tell which directory process {pid} reads"))
                .next(format!("name it: execfs doctor DIR --pid {pid}"))
        })?;
        settings.push(other(mount_users::program(&process).to_string(), directory));
    }
    let consumers = settings.iter().map(|it| ConsumerProcess::inspect(kind, pid, it, None, host));
    Ok(Discovered { consumers: consumers.collect::<Result<_>>()?, unverified: Vec::new() })
}

/// Those whose configuration names plugins, as their services would start them. A missing plugin
/// can make one exit at once, so that it has no process.
pub fn stopped(kind: Kind, host: &HostMounts) -> Vec<ConsumerProcess> {
    let pid = Pid(std::process::id());
    let can_read = InstallRoot::HOST.has_systemd() && nix::unistd::geteuid().is_root();
    let Some(own) = Process::open(pid).ok().filter(|_| can_read) else { return Vec::new() };
    let mut found = Vec::new();
    for (service, arguments) in command_line::of_wanted(plugin::facts(kind).services) {
        let settings = settings(kind, &own, || arguments.clone());
        for setting in settings.iter().filter(|it| it.configuration.is_some()) {
            let root = Some(Credentials::plain(Uid::ROOT, Gid(0)));
            let Ok(mut it) = ConsumerProcess::inspect(kind, pid, setting, root, host) else {
                continue;
            };
            it.consumer.label.workload.unit = Some(RawName::new(&service));
            found.push(it);
        }
    }
    found
}

/// A consumer that is not running: `credentials`, in the host's root.
pub fn assumed(
    kind: Kind,
    credentials: Credentials,
    dir: &Path,
    host: &HostMounts,
) -> Result<ConsumerProcess> {
    let setting = other(plugin::facts(kind).consumer_noun.into(), dir.into());
    ConsumerProcess::inspect(kind, Pid(std::process::id()), &setting, Some(credentials), host)
}

fn other(program: String, directory: PathBuf) -> PluginDirSetting {
    PluginDirSetting {
        program,
        role: ConsumerRole::Other,
        directory,
        is_supervisor: false,
        configuration: None,
    }
}

fn settings(
    kind: Kind,
    process: &Process,
    arguments: impl Fn() -> Vec<String>,
) -> Vec<PluginDirSetting> {
    let read = || {
        let arguments = arguments();
        Some(match ProcessRoot::of(process).ok()?.into_config_files() {
            Ok(files) => settings::read(kind, &arguments, &files),
            Err(_) => {
                let settings = settings::read(kind, &arguments, &NoFiles).into_iter();
                settings.map(|it| PluginDirSetting { configuration: None, ..it }).collect()
            }
        })
    };
    try_in_child(FILE_TIMEOUT, read).unwrap_or_default()
}

/// This may hang: they are in the process's memory, which may be paged from a stalled mount.
fn arguments(process: &Process) -> Vec<String> {
    let line = process.read("cmdline").unwrap_or_default();
    String::from_utf8_lossy(&line).trim_end_matches('\0').split('\0').map(String::from).collect()
}

struct NoFiles;

impl ConfigFiles for NoFiles {
    fn read(&self, _: &Path) -> Option<String> {
        None
    }

    fn list(&self, _: &Path) -> Vec<PathBuf> {
        Vec::new()
    }

    fn kind(&self, _: &Path) -> Option<FileKind> {
        None
    }
}
