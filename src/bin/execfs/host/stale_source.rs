//! Whether a daemon's source is still the directory that its path names.
//!
//! The daemon serves a private copy of the mounts that were there when the mount was made. A
//! takeover keeps that copy, so only a new mount cures a stale one.

use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, fstatvfs};
use serde::{Deserialize, Serialize};

use super::mount_status::MountStatus;
use super::mount_table::MountTable;
use super::timeout::{FILE_TIMEOUT, try_in_child};
use crate::daemon_client::DaemonClient;
use crate::exec::SourceView;
use crate::model::{RawName, word};
use crate::sys::file;
use crate::sys::mountinfo::Mount;

#[derive(Serialize, Deserialize)]
pub struct StaleSource {
    /// The source, or a mount point in it.
    path: RawName,
    change: SourceChange,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum SourceChange {
    Removed,
    Replaced,
    Remounted,
}

impl StaleSource {
    /// `None` also for a daemon that has given no status, which is reported as that.
    pub fn find(mount: &MountStatus, table: &MountTable) -> Result<Option<Self>, String> {
        let Some(device) = mount.status().and(mount.device) else { return Ok(None) };
        let find_in = |client: DaemonClient| {
            let points = table.mounts.iter().map(|mount| &mount.point);
            let nested = points
                .filter(|point| point.starts_with(&mount.source) && !is_covered(table, point));
            [&mount.source].into_iter().chain(nested).find_map(|path| {
                let below = path.strip_prefix(&mount.source).ok()?;
                let shown = table.mount_at(&mount.mountpoint.join(below));
                let change = match shown.filter(|shown| !shown.is_execfs()) {
                    Some(submount) => compare_submounts(submount, table.mount_at(path)?),
                    None => compare(client.source(), below, path, table),
                }?;
                Some(Self { path: RawName::new(path), change })
            })
        };
        try_in_child(FILE_TIMEOUT, || DaemonClient::connect(device).map(find_in))
    }

    /// The commands that make a new mount. `systemctl restart` would be a takeover.
    pub fn commands(&self, mount: &MountStatus) -> Vec<String> {
        let mkdir = (self.change == SourceChange::Removed)
            .then(|| format!("mkdir -p {}", word(&mount.source)));
        let remount = match &mount.unit {
            Some(unit) => {
                ["stop", "start"].map(|verb| format!("systemctl {verb} {}", word(unit))).into()
            }
            None => mount.remount_commands(None),
        };
        mkdir.into_iter().chain(remount).collect()
    }
}

/// Whether `path` leads to an execfs mount, and not to the disk.
fn is_covered(table: &MountTable, path: &Path) -> bool {
    table.mount_at(path).map(|mount| mount.id) != table.mount_beneath(path).map(|mount| mount.id)
}

/// Another filesystem below the source is shown by a bind mount on top of execfs.
fn compare_submounts(shown: &Mount, in_source: &Mount) -> Option<SourceChange> {
    if (shown.device, &shown.root) != (in_source.device, &in_source.root) {
        return Some(SourceChange::Replaced);
    }
    let is_same = (shown.noexec, shown.read_only) == (in_source.noexec, in_source.read_only);
    (!is_same).then_some(SourceChange::Remounted)
}

/// Compares `below`, in the daemon's `source`, with `path` on the host.
fn compare(
    source: BorrowedFd,
    below: &Path,
    path: &Path,
    table: &MountTable,
) -> Option<SourceChange> {
    let served = file::open_path_beneath(source, below).ok()?;
    if !is_covered(table, path) {
        let inode = |fd: &OwnedFd| {
            file::stat_cached(fd, "".as_ref()).map(|stat| (stat.device, stat.inode)).ok()
        };
        match file::open_path(path) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => return Some(SourceChange::Removed),
            Ok(now) if inode(&now)? != inode(&served)? => return Some(SourceChange::Replaced),
            _ => {}
        }
    }
    let flags = fstatvfs(&served).ok()?.flags();
    let host = table.mount_beneath(path)?;
    let is_same = host.noexec == flags.contains(FsFlags::ST_NOEXEC)
        && host.read_only == flags.contains(FsFlags::ST_RDONLY);
    (!is_same).then_some(SourceChange::Remounted)
}

impl fmt::Display for StaleSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (change, kept) = match self.change {
            SourceChange::Removed => ("removed", "directory"),
            SourceChange::Replaced => ("made again, covered or unmounted", "directory"),
            SourceChange::Remounted => ("remounted", "mount options"),
        };
        write!(f, "{} has been {change}, and the daemon still uses the old {kept}", self.path)
    }
}
