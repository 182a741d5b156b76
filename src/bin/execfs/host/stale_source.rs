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
    /// `None` also if the daemon or the source does not answer.
    pub fn find(mount: &MountStatus, table: &MountTable) -> Option<Self> {
        let device = mount.status().and(mount.device)?;
        try_in_child(FILE_TIMEOUT, || {
            let client = DaemonClient::connect(device).ok()?;
            let points = table.mounts.iter().map(|it| &it.point);
            let nested =
                points.filter(|it| it.starts_with(&mount.source) && !is_covered(table, it));
            [&mount.source].into_iter().chain(nested).find_map(|path| {
                let below = path.strip_prefix(&mount.source).ok()?;
                let change = compare(client.source(), below, path, table)?;
                Some(Self { path: RawName::new(path), change })
            })
        })
    }

    /// The commands that make a new mount. `systemctl restart` would be a takeover.
    pub fn commands(&self, mount: &MountStatus) -> Vec<String> {
        let mkdir = (self.change == SourceChange::Removed)
            .then(|| format!("mkdir -p {}", word(&mount.source)));
        let remount = match &mount.unit {
            Some(unit) => {
                ["stop", "start"].map(|it| format!("systemctl {it} {}", word(unit))).into()
            }
            None => mount.remount_commands(None),
        };
        mkdir.into_iter().chain(remount).collect()
    }
}

/// Whether `path` leads to an execfs mount, and not to the disk.
fn is_covered(table: &MountTable, path: &Path) -> bool {
    table.mount_at(path).map(|it| it.id) != table.mount_beneath(path).map(|it| it.id)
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
        let inode =
            |fd: &OwnedFd| file::stat_cached(fd, "".as_ref()).map(|it| (it.device, it.inode)).ok();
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
