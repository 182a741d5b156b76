//! The credentials, root, working directory and mounts with which an exec would be made.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config;
use crate::config::accounts::{self, AccountLine};
use crate::daemon_client::DaemonClient;
use crate::exec::SourceView;
use crate::exec::predict::{ExecContext, Prediction};
use crate::model::{
    Context, Credentials, Device, Diagnosis, Error, Gid, Pid, RawName, Result, Uid, Workload,
};
use crate::proc::Process;
use crate::startup::{self, Confinement, Environment};
use crate::sys::mountinfo::{self, Mount};
use crate::sys::{child, file};

/// How long the child may take, on top of the wait for each daemon.
const TIMEOUT: Duration = Duration::from_secs(3);
const TIMEOUT_PER_DAEMON: Duration = Duration::from_secs(2);

/// The process that the operator named with `--pid`.
pub fn named_process(pid: Pid) -> Result<Process> {
    Process::open(pid).map_err(|_| {
        Error::usage(format!("there is no process {pid}"))
            .next("give its id as this host sees it, not as its container does")
    })
}

pub struct ProcessContext {
    pub credentials: Credentials,
    pub workload: Option<Workload>,
    pub confinement: Confinement,
    pub root: OwnedFd,
    cwd: Option<OwnedFd>,
    mounts: Vec<Mount>,
    environ: Option<File>,
}

impl ProcessContext {
    /// Of a user and groups that the operator named, in our root. The first group is primary.
    pub fn of_user(user: &str, groups: &[String]) -> Result<Self> {
        Self::here(credentials(user, groups)?).cannot("read /proc")
    }

    pub fn of_pid(pid: Pid) -> Result<Self> {
        let context = Self::of(&named_process(pid)?).cannot(format_args!("inspect process {pid}"));
        context.map_err(|error| error.next("run this as root, while the process is running"))
    }

    pub fn here(credentials: Credentials) -> io::Result<Self> {
        // Through /proc, since to open "." would be a request to a mount that may be stalled.
        let cwd = file::open_path(Path::new("/proc/self/cwd")).ok();
        let root = file::open_path(Path::new("/"))?;
        Ok(Self {
            credentials,
            workload: Some(Workload::default()),
            root,
            cwd,
            mounts: mountinfo::own()?,
            environ: None,
            confinement: Confinement::of_user(),
        })
    }

    pub fn of(process: &Process) -> io::Result<Self> {
        Ok(Self {
            credentials: process.identity()?.credentials,
            workload: Some(process.workload()),
            root: process.follow("root")?,
            cwd: process.follow("cwd").ok(),
            mounts: process.mounts()?,
            environ: process.file("environ").ok(),
            confinement: Confinement::of(process),
        })
    }

    /// Call this in the child: it reads the process's memory, which may be paged from a stalled
    /// mount.
    pub fn environment(&self) -> Environment {
        let mut bytes = Vec::new();
        let read = |mut file: &File| file.rewind().and_then(|()| file.read_to_end(&mut bytes)).ok();
        match self.environ.as_ref().and_then(read) {
            Some(_) => Environment::parse(&bytes),
            None => Environment::unknown(),
        }
    }

    /// What an exec of `path` would do, in a form `T` that can be sent from the child.
    pub fn predict<T>(&self, path: &Path) -> Result<T>
    where
        T: From<Prediction> + From<Diagnosis> + Serialize + DeserializeOwned,
    {
        let result = self.run_in_child(|caller, mounts| {
            T::from(startup::examine(caller, mounts, &self.environment(), &self.confinement, path))
        });
        let result = result.cannot(format_args!("examine {}", RawName::new(path)))?;
        Ok(result.unwrap_or_else(|| {
            T::from(Diagnosis::unknown(
                "A mount on the way is stalled: it does not answer, and the exec would wait too.",
                "Find it with `execfs status`, and restart its daemon.",
            ))
        }))
    }

    /// Calls `work` in a child process, with what an exec prediction needs. The result is `None` if
    /// the child timed out on a stalled mount.
    pub fn run_in_child<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce(&ExecContext, &[Mount]) -> T,
    ) -> io::Result<Option<T>> {
        let execfs = self.mounts.iter().filter(|mount| mount.is_execfs());
        let mut devices: Vec<Device> = execfs.map(|mount| mount.device).collect();
        devices.sort_unstable();
        devices.dedup();
        child::run_with_timeout(TIMEOUT + TIMEOUT_PER_DAEMON * devices.len() as u32, || {
            // A mount whose daemon cannot be asked is walked as its callers walk it.
            let clients: Vec<_> =
                devices.iter().filter_map(|&device| DaemonClient::connect(device).ok()).collect();
            let served: Vec<_> = clients.iter().map(|client| client as &dyn SourceView).collect();
            let context = ExecContext {
                credentials: &self.credentials,
                workload: self.workload.as_ref(),
                root: self.root.as_fd(),
                cwd: self.cwd.as_ref().map(AsFd::as_fd),
                served: &served,
            };
            work(&context, &self.mounts)
        })
    }
}

fn credentials(user: &str, groups: &[String]) -> Result<Credentials> {
    let no_such = |kind: &str, name: &str| {
        Error::usage(format!("there is no {kind} \"{}\" on this host", RawName::new(name)))
            .next("give its number, or name a running process with --pid")
    };
    let uid: Uid = config::user_id(user).ok_or_else(|| no_such("user", user))?;
    let gid = |group: &String| config::group_id(group).ok_or_else(|| no_such("group", group));
    let named = groups.iter().map(gid).collect::<Result<Vec<_>>>()?;
    let (gid, groups) = match named.split_first() {
        Some((&gid, others)) => (gid, others.to_vec()),
        None => primary_and_groups(uid).unwrap_or((Gid(uid.0), Vec::new())),
    };
    Ok(Credentials { groups, ..Credentials::plain(uid, gid) })
}

/// The groups that a login would have: the primary one, and the others.
fn primary_and_groups(uid: Uid) -> Option<(Gid, Vec<Gid>)> {
    let user = accounts::find("passwd", &uid.to_string())?;
    let primary = user.field(3).parse().ok()?;
    let is_member = |group: &AccountLine| group.field(3).split(',').any(|name| name == user.name());
    let local = accounts::local("group").into_iter().filter(is_member);
    let mut groups: Vec<_> = local.filter_map(|group| group.id().map(Gid)).collect();
    let from_nss = accounts::getent("initgroups", user.name()).unwrap_or_default();
    groups.extend(from_nss.split_whitespace().skip(1).filter_map(|gid| gid.parse::<Gid>().ok()));
    groups.sort_unstable();
    groups.dedup();
    Some((primary, groups))
}
