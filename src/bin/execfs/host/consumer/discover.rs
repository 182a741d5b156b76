//! Finding the consumers among the host's processes.
//!
//! Any user can start a process called kubelet. So its name and flags only choose what is
//! inspected, while ids, root and mounts come from the kernel.

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::cri;
use super::facts::{ConsumerId, Program};
use super::inspect::{ConsumerProcess, path_in};
use super::invocation::{Invocation, arguments};
use super::root::ProcessRoot;
use super::stat::ProcessStat;
use super::units::{self, Unit};
use crate::host::mount_status::HostMounts;
use crate::host::mount_users;
use crate::host::process_context::named_process;
use crate::host::timeout::{FILE_TIMEOUT, in_child};
use crate::model::{Context, Credentials, Error, Gid, Pid, RawName, Result, Uid, Workload, reason};
use crate::plugin::settings::runtime::CriAnswer;
use crate::plugin::settings::{FileFacts, Read, Settings, Unreadable};
use crate::plugin::{self, ConfigFiles, ConsumerRole, Kind, PluginDirSetting, settings};
use crate::proc::Process;

/// The range in which `useradd` makes accounts for people.
const LOGIN_UIDS: RangeInclusive<u32> = 1000..=60000;

#[derive(Default)]
pub struct Discovered {
    /// One for each role and directory of each program.
    pub consumers: Vec<ConsumerProcess>,
    /// Also those whose directory is not known, or that have none.
    pub programs: Vec<Program>,
    /// Ordinary users' processes that have a consumer's name. None of their files is read.
    pub unverified: Vec<ConsumerId>,
}

/// Every consumer in our user namespace. One that ends meanwhile is left out.
pub fn all(kind: Kind, host: &HostMounts) -> Discovered {
    let is_candidate = |process: &Process| {
        command_name(process).is_some_and(|name| settings::may_be_consumer(kind, &name))
            // Only root may compare the namespaces of another user's process.
            && (process.shares_our_namespace("user") || process.read_link("ns/user").is_err())
    };
    let mut discovered = Discovered::default();
    let mut found = Vec::new();
    for process in Process::all().filter(is_candidate) {
        let Ok(uid) = process.identity().map(|own| own.credentials.uid) else { continue };
        if LOGIN_UIDS.contains(&uid.0) && process.shares_our_namespace("mnt") {
            let read =
                || settings::read(kind, &arguments(&process), &NoFiles, &CriAnswer::default());
            let name = match in_child(FILE_TIMEOUT, read) {
                Ok(found) => found.map(|(name, _)| RawName::new(name)),
                Err(_) => Some(mount_users::program(&process)),
            };
            discovered.unverified.extend(name.map(|name| label(name, &process, uid)));
        } else {
            found.extend(read_running(kind, &process, uid));
        }
    }
    let programs = found.iter().filter_map(|program: &Program| program.settings.as_ref().ok());
    let real = programs.filter(|settings| !settings.is_supervisor);
    let running =
        Vec::from_iter(real.flat_map(|settings| &settings.directories).map(|dir| dir.role));
    for mut program in found {
        if let Ok(settings @ Settings { is_supervisor: true, .. }) = &mut program.settings {
            settings.directories.retain(|dir| !running.contains(&dir.role));
        }
        discovered.add(kind, program, host);
    }
    discovered
}

/// With `--log`, or as process 1, k3s runs itself again as `/proc/self/exe`.
fn command_name(process: &Process) -> Option<Vec<u8>> {
    let comm = process.read("comm").ok()?;
    if comm != b"exe\n" {
        return Some(comm);
    }
    Some(process.read_link("exe").ok()?.as_path().file_name()?.as_encoded_bytes().to_vec())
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
    let action = format!("examine process {pid}");
    let needs_root = |error: Error| error.next("run this as root, while the process runs");
    ProcessRoot::of(&process).cannot(&action).map_err(needs_root)?;
    let uid = process.identity().cannot(&action)?.credentials.uid;
    let tells = |program: &Program| match &program.settings {
        Ok(settings) => !settings.directories.is_empty() || settings.runtime.is_some(),
        // The operator's word on the directory replaces the file's.
        Err(_) => directory.is_none(),
    };
    let program = match read_running(kind, &process, uid).filter(tells) {
        Some(program) => program,
        None => {
            let flag = || settings::directory_flag(kind, &arguments(&process));
            let flag = in_child(FILE_TIMEOUT, flag).cannot(&action)?;
            let directory = flag.or_else(|| Some(path_in(&process, directory?, &host.table)));
            let directory = directory.ok_or_else(|| {
                Error::usage(format!("cannot tell which directory process {pid} reads"))
                    .next("give the path of its plugin directory as well")
            })?;
            let settings = Settings { directories: vec![other(directory)], ..Settings::default() };
            running(mount_users::program(&process), &process, uid, Ok(settings))
        }
    };
    let mut discovered = Discovered::default();
    discovered.add(kind, program, host);
    Ok(discovered)
}

/// The consumers as these units would start them. A missing plugin can make one exit at once, so
/// that it has no process.
pub fn stopped(kind: Kind, units: &[Unit], host: &HostMounts) -> Discovered {
    let mut discovered = Discovered::default();
    let own =
        Process::open(Pid(std::process::id())).ok().filter(|_| nix::unistd::geteuid().is_root());
    let Some(own) = own else { return discovered };
    for unit in units.iter().filter(|unit| plugin::facts(kind).is_service(&unit.name)) {
        let read = || read_in(kind, ProcessRoot::of(&own), units::invocation_of(&unit.name)?, None);
        let found = in_child(FILE_TIMEOUT, read).unwrap_or_else(|error| {
            Some((unit.name.clone(), Err(Unreadable::new(unit.name.as_ref(), reason(error)))))
        });
        let Some((name, mut settings)) = found else { continue };
        // Without a process, a directory that no file describes is judged for its usual user.
        if let Ok(settings) = &mut settings {
            settings.directories.retain(|dir| dir.configuration.is_some());
        }
        let workload = Workload { unit: Some(RawName::new(&unit.name)), ..Workload::default() };
        let label = ConsumerId { name: RawName::new(name), pid: None, uid: Uid::ROOT, workload };
        let service = Some(unit.name.clone());
        discovered.add(
            kind,
            Program { label, started: None, service, restart_command: None, settings },
            host,
        );
    }
    discovered
}

/// A consumer that is not running: `credentials`, in the host's root.
pub fn assumed(
    kind: Kind,
    credentials: Credentials,
    dir: &Path,
    host: &HostMounts,
) -> Result<ConsumerProcess> {
    let name = RawName::new(plugin::facts(kind).consumer_noun);
    let label = ConsumerId { name, pid: None, uid: credentials.uid, workload: Workload::default() };
    let program = Program {
        label,
        started: None,
        service: None,
        restart_command: None,
        settings: Ok(Settings::default()),
    };
    ConsumerProcess::inspect(kind, &program, &other(dir.into()), Some(credentials), host)
}

impl Discovered {
    fn add(&mut self, kind: Kind, mut program: Program, host: &HostMounts) {
        let assumed = program.label.pid.is_none().then(|| Credentials::plain(Uid::ROOT, Gid(0)));
        let directories = program.settings.iter().flat_map(|settings| &settings.directories);
        let inspect = |dir| ConsumerProcess::inspect(kind, &program, dir, assumed.clone(), host);
        match (directories.map(inspect).collect::<Result<Vec<_>>>(), program.label.pid) {
            (Ok(consumers), _) => self.consumers.extend(consumers),
            (Err(_), Some(pid)) if has_ended(pid) => return,
            (Err(error), pid) => {
                let path = pid.map_or("/proc/self".into(), |pid| format!("/proc/{pid}"));
                program.settings = Err(Unreadable::new(path.as_ref(), error.message));
            }
        }
        self.programs.push(program);
    }
}

fn has_ended(pid: Pid) -> bool {
    // An exiting process loses its root before it becomes a zombie.
    let root = Process::open(pid).and_then(|process| process.read_link("root"));
    root.is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied)
}

fn other(directory: PathBuf) -> PluginDirSetting {
    PluginDirSetting { role: ConsumerRole::Other, directory, configuration: None }
}

fn label(name: RawName, process: &Process, uid: Uid) -> ConsumerId {
    ConsumerId { name, pid: Some(process.id), uid, workload: process.workload() }
}

fn running(name: RawName, process: &Process, uid: Uid, settings: Read<Settings>) -> Program {
    Program {
        label: label(name, process, uid),
        started: ProcessStat::of(process).map(|stat| stat.started()),
        // A container's cgroup may be below its runtime's, which is not what starts it.
        service: mount_users::service(process).filter(|_| process.container().id.is_none()),
        restart_command: Some(mount_users::restart_command(process)),
        settings,
    }
}

/// `None` if the process is no consumer, or has ended.
fn read_running(kind: Kind, process: &Process, uid: Uid) -> Option<Program> {
    let timeout = if kind == Kind::Cni { FILE_TIMEOUT + cri::TIMEOUT } else { FILE_TIMEOUT };
    let read = || read_in(kind, ProcessRoot::of(process), Invocation::of(process), Some(process));
    let (name, settings) = match in_child(timeout, read) {
        Ok(found) => found.map(|(name, settings)| (RawName::new(name), settings))?,
        Err(error) => {
            let path = format!("/proc/{}/root", process.id);
            (mount_users::program(process), Err(Unreadable::new(path.as_ref(), reason(error))))
        }
    };
    (!has_ended(process.id)).then(|| running(name, process, uid, settings))
}

/// Call this only in a child: it may hang, and it takes the consumer's credentials.
fn read_in(
    kind: Kind,
    root: io::Result<ProcessRoot>,
    Invocation { arguments, environment }: Invocation,
    running: Option<&Process>,
) -> Option<(String, Read<Settings>)> {
    let files = root.and_then(|root| {
        let answer = running.filter(|_| kind == Kind::Cni).map(|process| cri::ask(process, &root));
        Ok((root.into_config_files(environment)?, answer.unwrap_or_default()))
    });
    match files {
        Ok((files, answer)) => settings::read(kind, &arguments, &files, &answer),
        Err(_) => settings::read(kind, &arguments, &NoFiles, &CriAnswer::default()),
    }
}

/// The files of a process that may not be looked into.
struct NoFiles;

impl ConfigFiles for NoFiles {
    fn read(&self, path: &Path) -> Read<Option<Vec<u8>>> {
        Err(Unreadable::new(path, "only root can read another user's files"))
    }

    fn list(&self, path: &Path) -> Read<Vec<PathBuf>> {
        self.read(path).map(|_| Vec::new())
    }

    fn stat(&self, _: &Path) -> Option<FileFacts> {
        None
    }
}
