//! The containers that have a directory bound, and what each of them really sees there.
//!
//! A hostPath is a private bind mount. It keeps what was there when the container started,
//! whatever is mounted or unmounted on the host afterwards, and only a restart changes that.

mod hold;
mod restart;

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use serde::Serialize;

pub use hold::{BindMatcher, BindState, MountTarget};
pub use restart::{restart_command, service, unbind_command};

use super::mount_table::{MountTable, is_bind};
use crate::daemon::control;
use crate::model::{Pid, RawName, Result, Workload};
use crate::proc::Process;
use crate::sys::mountinfo::{FsPath, Mount};

/// One mount namespace, or one consumer. It displays as
/// `kube-controller-manager (pid 812, pod kube-system/manager, container main)`.
#[derive(Clone, Debug, Serialize)]
pub struct MountUser {
    /// The lowest pid in it.
    pub pid: Pid,
    pub program: RawName,
    #[serde(flatten)]
    pub workload: Workload,
    pub hold: BindState,
    /// Where it has the directory, or the part of it that it binds.
    pub path: RawName,
    /// It is a consumer, and notices no new plugin.
    pub stale_watch: bool,
    /// The command that restarts it, ready to paste.
    pub restart: String,
    /// It has the directory only because it mounts one above it, such as `/var/lib`.
    #[serde(skip)]
    pub mounts_parent: bool,
    /// Its own bind is idmapped, as in a pod with `hostUsers: false`. One of execfs cannot be.
    #[serde(skip)]
    pub is_idmapped: bool,
}

impl MountUser {
    pub fn new(process: &Process, hold: BindState, path: &Path) -> Self {
        Self {
            pid: process.id,
            program: program(process),
            workload: process.workload(),
            hold,
            path: RawName::new(path),
            stale_watch: false,
            restart: restart_command(process),
            mounts_parent: false,
            is_idmapped: false,
        }
    }

    /// Whether the kubelet made the host's mount `bind` for a subPath of this one's pod.
    pub fn has_subpath(&self, bind: &Mount) -> bool {
        let is_in = |pod: &RawName| bind.point.iter().any(|name| name == pod.as_path());
        is_bind(bind) && self.workload.pod_uid.as_ref().is_some_and(is_in)
    }
}

impl fmt::Display for MountUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {}", self.program, self.pid)?;
        match (self.workload.describe(), &self.workload.container) {
            (Some(names), _) => write!(f, ", {names}")?,
            (None, Some(id)) => write!(f, ", container {id:.13}")?,
            (None, None) => {}
        }
        f.write_str(")")
    }
}

/// Every other mount namespace that binds the mount point, or a directory above or below it.
///
/// | Call it | With `live` | To find |
/// |---|---|---|
/// | after mounting | the new device | who needs a restart: all but [`BindState::Attached`] |
/// | after unmounting, while the daemon goes on | its device | who it still serves: [`BindState::Attached`] |
/// | when the daemon stops | `None` | who is left with nothing: [`BindState::Dead`] |
///
/// A service's sandbox is left out, since it follows the host's mounts by itself. So is a container
/// that binds only the source of a mount that is not in place. This reads nothing but `/proc` and
/// `/run/execfs`, so it never hangs. It needs root's CAP_SYS_PTRACE to see others' namespaces.
pub fn find(target: MountTarget) -> Result<Vec<MountUser>> {
    let host = MountTable::own()?;
    let matcher = BindMatcher::new(target, &host);
    let mut seen: HashSet<_> =
        std::fs::read_link("/proc/self/ns/mnt").into_iter().map(RawName::new).collect();
    let holder = |process: Process| {
        seen.insert(process.read_link("ns/mnt").ok()?).then_some(())?;
        holder(&matcher, &host, &process)
    };
    Ok(Process::all().filter_map(holder).collect())
}

/// The name of the file that a process runs.
pub fn program(process: &Process) -> RawName {
    let exe = process.read_link("exe").unwrap_or_default();
    let name = RawName::new(exe.as_path().file_name().unwrap_or("unknown".as_ref()));
    name.as_bytes().strip_suffix(b" (deleted)").map_or(name.clone(), RawName::from_bytes)
}

/// What to suggest where a container rules out a mount in place.
pub const SEPARATE_MOUNTPOINT: &str = "/run/plugins";

/// The containers that could not start again with execfs mounted at `mountpoint`.
pub fn idmapped(mountpoint: &Path) -> Result<Vec<MountUser>> {
    let mut holders = find(MountTarget { source: mountpoint, mountpoint, live: None })?;
    holders.retain(|holder| holder.is_idmapped);
    Ok(holders)
}

/// What the mount namespace of `process` has of the target.
fn holder(matcher: &BindMatcher, host: &MountTable, process: &Process) -> Option<MountUser> {
    let MountTarget { mountpoint, live, .. } = matcher.target;
    let table = MountTable::of(process).ok()?;
    let through = |mount: &Mount| {
        let path = matcher.covered_path_on(mount).unwrap_or_else(|| mount.point.clone());
        // The daemon of an uninstalled mount keeps serving its holders, beside a new one.
        let is_dead =
            || live.is_none_or(|live| live != mount.device && !control::is_listening(mount.device));
        let hold = matcher.hold(mount, &path, is_dead)?;
        (table.mount_at(&path)?.id == mount.id).then_some(())?;
        let beneath = table.mount_beneath(&path)?;
        // A recursive bind also copies the mounts below it, so ask what the host has there.
        let on_host = FsPath::on(beneath, &path).and_then(|directory| host.path_to(&directory));
        let is_copy = |point: &Path| {
            point == mountpoint
                || host.mounts.iter().any(|bind| is_bind(bind) && bind.point == point)
        };
        let mounts_parent = beneath.point != path && on_host.as_deref().is_some_and(is_copy);
        let is_sandbox =
            is_copy(&path) && beneath.receives_propagation && process.container().id.is_none();
        // Prefer an explicit bind to an inherited copy of the host's mounts.
        (!is_sandbox).then_some((!mounts_parent, hold, path, mount.idmapped, mount.device))
    };
    let (is_explicit, hold, path, is_idmapped, device) =
        table.mounts.iter().filter_map(through).max()?;
    let mut holder = MountUser::new(process, hold, &path);
    holder.mounts_parent = !is_explicit;
    holder.is_idmapped = is_explicit && is_idmapped;
    // Most kubelets start no container while the stat of its subPath gives ENOTCONN.
    for bind in host.mounts.iter().filter(|bind| hold == BindState::Dead && bind.device == device) {
        if holder.has_subpath(bind) {
            holder.restart = format!("{}; {}", unbind_command(bind), holder.restart);
        }
    }
    Some(holder)
}
