//! `/run/execfs`: a directory for each mount, by which the other commands find it.

use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::{Context, Device, Result};
use crate::plugin::Kind;
use crate::sys::{atomic_write, file, mountinfo};

pub const RUN_DIR: &str = "/run/execfs";

/// A mount that was made and not yet cleanly unmounted. Its daemon may be dead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountRecord {
    pub device: Device,
    pub name: String,
    #[serde(default)]
    pub kind: Kind,
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub log: PathBuf,
    pub config_file: Option<PathBuf>,
}

/// Where the files of the mount with this device are.
pub fn directory(device: Device) -> PathBuf {
    Path::new(RUN_DIR).join(device.to_string())
}

/// Where lines that could not be written to `log` wait, from a stop to the next start.
pub fn unwritten_lines(log: &Path) -> PathBuf {
    Path::new(RUN_DIR).join(format!("unwritten-{}.jsonl", checksum(log)))
}

/// Stands for `path` in a file's name. Every release must give the same.
fn checksum(path: &Path) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(path.as_os_str().as_encoded_bytes());
    format!("{:08x}", crc.sum())
}

/// Where a new mount is for a moment, before it is at its mount point.
pub fn staging() -> PathBuf {
    Path::new(RUN_DIR).join("staging/mount")
}

impl MountRecord {
    pub fn save(&self) -> Result<()> {
        let directory = directory(self.device);
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
            atomic_write::replace(&directory.join("mount.json"), 0o644, &serde_json::to_vec(self)?)
        };
        write().cannot(format_args!("record the mount in {}", directory.display()))
    }

    pub fn remove(&self) {
        _ = fs::remove_dir_all(directory(self.device));
    }

    /// Where the list of the source's files outlasts a stop and a reboot. The dot keeps it out of a
    /// glob for the log's rotated files.
    pub fn inventory_copy(&self) -> PathBuf {
        let log = self.log.file_name().unwrap_or_default().to_string_lossy();
        self.log.with_file_name(format!(".{log}.inventory-{}", checksum(&self.source)))
    }

    /// Whether the mount point leads to this mount, dead or alive.
    pub fn is_mounted(&self) -> bool {
        mountinfo::is_execfs_on_top(&self.mountpoint, self.device)
    }

    /// Whether `dir`, made absolute, is the source or the mount point.
    pub fn is_for(&self, dir: &Path) -> bool {
        self.source == dir || self.mountpoint == dir
    }
}

/// Held while a mount is made or its record removed, since the kernel reuses device numbers.
/// Every start and stop waits for it, so do not hold it while checking paths that a user named.
pub fn lock() -> Result<fs::File> {
    let take = || -> io::Result<_> {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(RUN_DIR)?;
        // Not the directory, which anyone could open and lock.
        let file = fs::File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(Path::new(RUN_DIR).join("lock"))?;
        file.lock().map(|()| file)
    };
    take()
        .cannot(format_args!("write in {RUN_DIR}"))
        .map_err(|error| error.next("check that /run is writable, and not full"))
}

/// Every recorded mount, by mount point.
pub fn all() -> Vec<MountRecord> {
    let read = |dir: fs::DirEntry| {
        serde_json::from_slice(&fs::read(dir.path().join("mount.json")).ok()?).ok()
    };
    let mut records: Vec<MountRecord> =
        fs::read_dir(RUN_DIR).into_iter().flatten().flatten().filter_map(read).collect();
    records.sort_by(|a, b| a.mountpoint.cmp(&b.mountpoint));
    records
}

/// `dir` as mountinfo would spell it, with no request to a filesystem that is mounted there.
pub fn resolve(dir: &Path) -> PathBuf {
    let by_kernel =
        file::open_path(dir).ok().and_then(|fd| fs::read_link(file::magic_link(&fd)).ok());
    by_kernel.or_else(|| std::path::absolute(dir).ok()).unwrap_or_else(|| dir.to_owned())
}
