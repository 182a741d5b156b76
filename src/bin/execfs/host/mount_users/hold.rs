//! The one rule for whether a process has an execfs mount, bypasses it, or has a dead one.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::daemon_client;
use crate::host::mount_table::MountTable;
use crate::model::Device;
use crate::sys::mountinfo::{FsPath, Mount};

/// The mount to ask about. Paths are the host's, with no symlink in them (`registry::resolve`).
#[derive(Clone, Copy, Debug)]
pub struct MountTarget<'a> {
    pub source: &'a Path,
    /// The same as `source` for a mount in place.
    pub mountpoint: &'a Path,
    /// The mount's device while a daemon serves it, even if the host has it unmounted. `None` once
    /// it has ended or is about to: whoever holds it is then [`BindState::Dead`].
    pub live: Option<Device>,
}

/// What a process has where the host has the mount point. The worst is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BindState {
    /// The live mount.
    Attached,
    /// The bare directory, bound while the mount was not there. It gets no grant, and no log.
    Bypassing,
    /// An execfs mount of the same source that has ended.
    Dead,
}

impl BindState {
    pub const ALL: [Self; 3] = [Self::Attached, Self::Bypassing, Self::Dead];
}

impl fmt::Display for BindState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Attached => "attached",
            Self::Bypassing => "bypassing",
            Self::Dead => "dead",
        })
    }
}

pub struct BindMatcher<'a> {
    pub target: MountTarget<'a>,
    /// The directory that the target covers.
    covered: Option<FsPath>,
    /// Other mounts, which may have the same source.
    unrelated: Vec<Device>,
}

impl<'a> BindMatcher<'a> {
    pub fn new(target: MountTarget<'a>, host: &MountTable) -> Self {
        let covered = host.fs_path_beneath(target.mountpoint);
        Self { target, covered, unrelated: daemon_client::devices_elsewhere(target.mountpoint) }
    }

    /// Where `mount` shows the directory that the target covers.
    pub(super) fn covered_path_on(&self, mount: &Mount) -> Option<PathBuf> {
        self.covered.as_ref()?.path_on(mount)
    }

    /// The hold of a process whose `path` is on `mount`. `is_dead` is asked of an execfs mount.
    pub fn hold(
        &self,
        mount: &Mount,
        path: &Path,
        is_dead: impl Fn() -> bool,
    ) -> Option<BindState> {
        if !mount.is_execfs() {
            let covered = self.covered.as_ref().filter(|covered| covered.device == mount.device)?;
            let is_covered = FsPath::on(mount, path)?.path.starts_with(&covered.path);
            return is_covered.then_some(BindState::Bypassing);
        }
        let is_target = self.target.live == Some(mount.device);
        let is_earlier =
            mount.source == self.target.source && !self.unrelated.contains(&mount.device);
        let if_alive = if is_target { BindState::Attached } else { BindState::Bypassing };
        (is_target || is_earlier).then(|| if is_dead() { BindState::Dead } else { if_alive })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::mountinfo;

    #[test]
    fn judges_a_bind_by_its_device_and_root() {
        let mounts = mountinfo::parse(
            b"\
1 0 0:57 /execfs /live rw - fuse.execfs /p rw
2 0 0:56 /execfs /earlier rw - fuse.execfs /p rw
3 0 0:55 /execfs /unrelated rw - fuse.execfs /p rw
4 0 8:1 /p/a~b /covered rw - ext4 /dev/sda1 rw
5 0 8:1 /pp /sibling rw - ext4 /dev/sda1 rw
6 0 8:2 /p /other-disk rw - ext4 /dev/sda2 rw
",
        );
        let dir = Path::new("/p");
        let matcher = BindMatcher {
            target: MountTarget { source: dir, mountpoint: dir, live: Some(mounts[0].device) },
            covered: Some(FsPath { device: mounts[3].device, path: dir.into() }),
            unrelated: vec![mounts[2].device],
        };
        let holds = |is_dead| -> Vec<_> {
            mounts.iter().map(|mount| matcher.hold(mount, &mount.point, || is_dead)).collect()
        };
        let [attached, bypassing, dead] = BindState::ALL.map(Some);
        assert_eq!(holds(false), [attached, bypassing, None, bypassing, None, None]);
        assert_eq!(holds(true), [dead, dead, None, bypassing, None, None]);
    }
}
