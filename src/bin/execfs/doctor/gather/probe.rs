//! Running each plugin once, in a consumer's namespaces and with its privileges.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::doctor::snapshot::{DirectoryScan, ProbeFacts};
use crate::host::consumer::{ConsumerId, ConsumerProcess};
use crate::host::timeout::{SCAN_TIMEOUT, in_child};
use crate::model::{Context, Error, RawName, Result, Uid};
use crate::plugin::{Kind, ReplyStream, Secrets, reply};
use crate::proc::Process;
use crate::run_as::{self, Limits, Namespaces, Privileges, Streams};
use crate::sys::mountinfo::{self, rebase};

/// A good reply is some tens of bytes.
const LONGEST_REPLY: usize = 1 << 20;
/// For a consumer that is only assumed. Our own environment may hold secrets.
const PLAIN_ENVIRONMENT: &[u8] =
    b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn run(
    kind: Kind,
    ConsumerProcess { consumer, process, root }: &ConsumerProcess,
    scan: &DirectoryScan,
    time: Duration,
    is_named: bool,
) -> Result<Option<ProbeFacts>> {
    let (Some(verb), DirectoryScan::Listed { .. }) = (kind.protocol().probe_verb, scan) else {
        return Ok(None);
    };
    let needs_root = |error: Error| error.next("run this as root, on the host itself");
    let action = format!("take the place of {}", consumer.label);
    let mut privileges = privileges(process).cannot(&action).map_err(needs_root)?;
    let namespaces = namespaces(process).cannot(&action).map_err(needs_root)?;
    let mut environment = environment(process).cannot(&action).map_err(needs_root)?;
    if consumer.label.pid.is_none() {
        privileges = privileges.with_ids(&root.context.credentials);
        environment = PLAIN_ENVIRONMENT.into();
    }
    let limits = Limits { time, output: LONGEST_REPLY };
    let run = |plugin: &RawName| {
        let variables = environment.split(|&byte| byte == 0).filter_map(|variable| {
            let (name, value) = variable.split_at(variable.iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(value.get(1..)?)))
        });
        let mut command = Command::new(consumer.directory.join(plugin.as_path()));
        let input = reply::prepare_call(kind, command.env_clear().envs(variables), verb);
        let merges_stderr = reply::stream(kind) == ReplyStream::Combined;
        let streams = Streams { input, merges_stderr };
        Ok((plugin.clone(), run_as::run_as(&namespaces, &privileges, command, streams, limits)?))
    };

    let has_label = process.read("attr/current").ok() != fs::read("/proc/self/attr/current").ok();
    let mut skipped_confinement =
        Vec::from_iter(privileges.has_seccomp.then_some("seccomp filter"));
    skipped_confinement.extend(has_label.then_some("security label"));
    let is_withheld =
        !(skipped_confinement.is_empty() || is_named || is_genuine(&consumer.label, process));
    // Any other program there may be an installer or a daemon.
    let plugins = scan.runnable().filter(|plugin| !is_withheld && consumer.needs(plugin));
    let runs = plugins.map(run).collect::<Result<_>>().map_err(needs_root)?;
    let secrets = Secrets::default().with_strings(&environment);
    Ok(Some(ProbeFacts { verb, limits, skipped_confinement, is_withheld, runs, secrets }))
}

/// Any container can name a process kubelet, and so have its own program run with less confinement.
fn is_genuine(consumer: &ConsumerId, process: &Process) -> bool {
    let pod = consumer.workload.pod.as_ref();
    consumer.pid.is_none()
        || consumer.uid == Uid::ROOT && process.shares_our_namespace("mnt")
        || pod.is_some_and(|pod| pod.as_bytes().starts_with(b"kube-system/"))
}

fn privileges(process: &Process) -> io::Result<Privileges> {
    Privileges::parse(&process.read("status")?).ok_or(io::ErrorKind::InvalidData.into())
}

/// It is in the process's memory, which may be paged from a stalled mount.
fn environment(process: &Process) -> io::Result<Vec<u8>> {
    let read = in_child(SCAN_TIMEOUT, || process.read("environ").ok())?;
    read.ok_or_else(|| io::Error::other("its environment cannot be read"))
}

fn namespaces(process: &Process) -> io::Result<Namespaces> {
    let if_other =
        |kind| (!process.shares_our_namespace(kind)).then(|| process.file(&format!("ns/{kind}")));
    let namespaces = ["cgroup", "ipc", "uts", "net", "pid", "mnt"].into_iter().filter_map(if_other);
    Ok(Namespaces {
        cgroups: cgroups(process)?,
        namespaces: namespaces.collect::<io::Result<_>>()?,
        user_namespace: if_other("user").transpose()?,
        root: process.follow("root")?,
        cwd: process.follow("cwd")?,
    })
}

/// Those that decide which devices a process may open, and which pod or unit a grant takes it to be
/// in, where they differ from ours.
fn cgroups(process: &Process) -> io::Result<Vec<File>> {
    let mounts = mountinfo::own()?;
    let ours = fs::read_to_string("/proc/self/cgroup")?;
    let theirs = String::from_utf8_lossy(&process.read("cgroup")?).into_owned();
    let procs = |line: &str| {
        let (controller, path) = line.split_once(':')?.1.split_once(':')?;
        let of_hierarchy = mounts.iter().filter(|mount| match controller {
            "" => mount.fs_type == "cgroup2",
            "devices" | "name=systemd" | "pids" => {
                mount.fs_type == "cgroup"
                    && mount.point.ends_with(controller.trim_start_matches("name="))
            }
            _ => false,
        });
        // The last is the one on top. In a cgroup namespace, some are rooted out of our reach.
        let dirs = of_hierarchy.map(|mount| rebase(Path::new(path), &mount.root, &mount.point));
        let dir = dirs.reduce(|earlier, later| later.or(earlier))?;
        let dir = dir.ok_or_else(|| io::Error::other("its cgroup is out of reach"));
        Some(dir.and_then(|dir| File::options().write(true).open(dir.join("cgroup.procs"))))
    };
    theirs.lines().filter(|line| ours.lines().all(|own| own != *line)).filter_map(procs).collect()
}
