//! Paths from one mount namespace to another, by mountinfo alone. Symlinks are not followed.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::model::{Context, Result};
use crate::proc::Process;
use crate::sys::mountinfo::{self, EXECFS_ROOT, FsPath, Mount, crossed, rebase};

/// The mounts that one process sees.
#[derive(Debug, Default)]
pub struct MountTable {
    pub mounts: Vec<Mount>,
}

impl MountTable {
    pub fn own() -> Result<Self> {
        Ok(Self { mounts: mountinfo::own().cannot("read the list of mounts")? })
    }

    pub fn of(process: &Process) -> std::io::Result<Self> {
        Ok(Self { mounts: process.mounts()? })
    }

    /// The mount that `path` is on.
    pub fn mount_at(&self, path: &Path) -> Option<&Mount> {
        crossed(&self.mounts, path).pop()
    }

    /// The mount that `path` would be on without execfs.
    pub fn mount_beneath(&self, path: &Path) -> Option<&Mount> {
        crossed(&self.mounts, path).into_iter().take_while(|mount| !mount.is_execfs()).last()
    }

    /// The directory at `path`, or the one that execfs covers there.
    pub fn fs_path_beneath(&self, path: &Path) -> Option<FsPath> {
        FsPath::on(self.mount_beneath(path)?, path)
    }

    /// A path here that leads to `fs_path`, or would without execfs.
    pub fn path_to(&self, fs_path: &FsPath) -> Option<PathBuf> {
        let mut widest_first: Vec<_> = self.mounts.iter().collect();
        widest_first.sort_by_key(|mount| mount.root.as_os_str().len());
        let mut paths = widest_first.into_iter().filter_map(|mount| fs_path.path_on(mount));
        paths.find(|path| self.fs_path_beneath(path).as_ref() == Some(fs_path))
    }
}

/// The real directory behind `path` on the execfs mount `mount`, as its daemon names it.
pub fn source_of(mount: &Mount, path: &Path) -> Option<PathBuf> {
    rebase(&FsPath::on(mount, path)?.path, &Path::new("/").join(EXECFS_ROOT), &mount.source)
}

/// Whether the directory that `mount` binds has since been removed.
pub fn is_removed(mount: &Mount) -> bool {
    mount.root.as_os_str().as_bytes().ends_with(b"//deleted")
}

/// Whether `mount` is a further bind of an execfs mount, and so no mount point of a daemon's. The
/// kubelet makes one on the host for each subPath.
pub fn is_bind(mount: &Mount) -> bool {
    let is_subpath = mount.point.iter().any(|name| name == "volume-subpaths");
    mount.is_execfs() && (is_subpath || mount.root.iter().count() > 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(text: &[u8]) -> MountTable {
        MountTable { mounts: mountinfo::parse(text) }
    }

    const HOST: &[u8] = b"\
20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
21 20 0:30 / /var/lib/hidden rw - tmpfs tmpfs rw
22 20 8:2 /@var /var rw - btrfs /dev/sda2 rw
23 22 0:57 /execfs /var/plugins rw - fuse.execfs /var/plugins rw
";

    #[test]
    fn a_covered_mount_is_not_reached() {
        let host = table(HOST);
        let id = |path| host.mount_at(Path::new(path)).map(|mount| mount.id);
        assert_eq!(id("/var/lib/hidden/x"), Some(22));
        assert_eq!(id("/var/plugins/x"), Some(23));
        assert_eq!(id("/variable"), Some(20));
        assert!(host.mounts.iter().all(|mount| mount.receives_propagation == (mount.id == 20)));
    }

    #[test]
    fn maps_a_containers_path_to_the_hosts() {
        let container = table(
            b"\
90 80 0:70 / / rw - overlay overlay rw
91 90 8:2 /@var/plugins /early ro - btrfs /dev/sda2 rw
92 90 0:57 /execfs/a~b /late rw - fuse.execfs /var/plugins rw
",
        );
        let on_host =
            |path| table(HOST).path_to(&container.fs_path_beneath(Path::new(path)).unwrap());
        assert_eq!(on_host("/early/a~b"), Some("/var/plugins/a~b".into()));
        assert_eq!(on_host("/usr"), None);
        let late = Path::new("/late/b");
        let source = source_of(container.mount_at(late).unwrap(), late);
        assert_eq!(source, Some("/var/plugins/a~b/b".into()));
    }
}
