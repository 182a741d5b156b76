//! `execfs why`.

mod report;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::output;
use crate::daemon::remote::Remote;
use crate::inspect::exec::{self, Scene};
use crate::inspect::{Process, Served, config};
use crate::model::{Cause, Context, Credentials, Device, Diagnosis, Error, Gid, Pid};
use crate::model::{Result, Text, Uid};
use crate::sys::mountinfo::{self, Mount};
use crate::sys::{confine, file};
use report::Report;

/// How long the walk may take, on top of the wait for each daemon.
const PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE_PER_DAEMON: Duration = Duration::from_secs(2);

/// Say whether a caller could run a file, and why
///
/// Walks PATH as the kernel would, through symlinks, interpreters and loaders, and shows what
/// allows or refuses each step. It runs nothing, and works with or without an execfs mount.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs why /var/lib/kubelet/volumeplugins/nodeagent~uds/uds
  execfs why --user kube-apiserver --group plugins ./driver
  execfs why --pid $(pidof kube-controller-manager) /var/lib/kubelet/volumeplugins/nodeagent~uds/uds

Exit status: 0 it would run, 1 it would not or there is no telling, 2 bad usage.")]
pub struct Args {
    /// The file, as the caller would name it
    path: PathBuf,

    /// Take the ids, root directory and working directory of this process
    #[arg(long, conflicts_with_all = ["user", "group"])]
    pid: Option<Pid>,

    /// The caller's user, by name or number
    #[arg(long, default_value = "65534")]
    user: String,

    /// The caller's group; repeat it for supplementary ones [default: those of the user's account]
    #[arg(long)]
    group: Vec<String>,

    /// Print only the verdict, as one JSON object
    #[arg(long)]
    json: bool,
}

/// Who is supposed to make the exec, and from where.
struct Standpoint {
    credentials: Credentials,
    root: OwnedFd,
    cwd: Option<OwnedFd>,
    mounts: Vec<Mount>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let standpoint = match args.pid {
        Some(pid) => Standpoint::of_process(pid)?,
        None => Standpoint::here(credentials(&args.user, &args.group)?)?,
    };
    let report = standpoint.examine(&args.path)?;
    if args.json {
        output::json(&report.diagnosis)?;
    } else {
        output::print(|out| report.write(out, &standpoint.credentials, args.pid))?;
    }
    Ok(output::exit_status(report.diagnosis.cause == Cause::Ok))
}

fn credentials(user: &str, groups: &[String]) -> Result<Credentials> {
    let no_such = |kind: &str, name: &str| {
        Error::usage(format!("there is no {kind} \"{}\" on this host", Text::new(name)))
            .next("give its number, or name a running process with --pid")
    };
    let uid: Uid = config::user_id(user).ok_or_else(|| no_such("user", user))?;
    let gid = |group: &String| config::group_id(group).ok_or_else(|| no_such("group", group));
    let named = groups.iter().map(gid).collect::<Result<Vec<_>>>()?;
    let (gid, groups) = match named.split_first() {
        Some((&gid, others)) => (gid, others.to_vec()),
        None => config::primary_and_groups(uid).unwrap_or((Gid(uid.0), Vec::new())),
    };
    Ok(Credentials { groups, ..Credentials::plain(uid, gid) })
}

impl Standpoint {
    fn here(credentials: Credentials) -> Result<Self> {
        // Through /proc, since to open "." would be a request to a mount that may be stalled.
        let cwd = file::locate(Path::new("/proc/self/cwd")).ok();
        let root = file::locate(Path::new("/")).cannot("open the root directory")?;
        Ok(Self { credentials, root, cwd, mounts: mountinfo::own().cannot("list the mounts")? })
    }

    fn of_process(pid: Pid) -> Result<Self> {
        let process = Process::open(pid).map_err(|_| {
            Error::usage(format!("there is no process {pid}"))
                .next("give its id as this host sees it, not as its container does")
        })?;
        let gather = || -> std::io::Result<Self> {
            Ok(Self {
                credentials: process.identity()?.credentials,
                root: process.follow("root")?,
                cwd: process.follow("cwd").ok(),
                mounts: process.mounts()?,
            })
        };
        let standpoint = gather().cannot(format_args!("inspect process {pid}"));
        standpoint.map_err(|error| error.next("run this as root, while the process is running"))
    }

    /// Makes the walk in a child process, which can be left behind on a stalled mount.
    fn examine(&self, path: &Path) -> Result<Report> {
        let execfs = self.mounts.iter().filter(|mount| mount.is_execfs());
        let mut devices: Vec<Device> = execfs.map(|mount| mount.device).collect();
        devices.sort_unstable();
        devices.dedup();
        let patience = PATIENCE + PATIENCE_PER_DAEMON * devices.len() as u32;
        let report = confine::within(patience, || self.trace(&devices, path));
        let report = report.cannot(format_args!("examine {}", Text::new(path)))?;
        Ok(report.unwrap_or_else(|| {
            Report::from(Diagnosis::unknown(
                "A mount on the way is stalled: it does not answer, and the exec would wait too.",
                "Find it with `execfs status`, and restart its daemon.",
            ))
        }))
    }

    fn trace(&self, devices: &[Device], path: &Path) -> Report {
        // A mount whose daemon cannot be asked is walked as its callers walk it.
        let remotes: Vec<_> =
            devices.iter().filter_map(|&device| Remote::connect(device).ok()).collect();
        let served: Vec<_> = remotes.iter().map(|remote| remote as &dyn Served).collect();
        let scene = Scene {
            credentials: &self.credentials,
            root: self.root.as_fd(),
            cwd: self.cwd.as_ref().map(AsFd::as_fd),
            served: &served,
        };
        exec::trace_among(&scene, &self.mounts, path).into()
    }
}
