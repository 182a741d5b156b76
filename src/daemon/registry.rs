//! `/run/execfs`: a directory for each mount, by which the other commands find it.

use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::{Context, Device, Error, Result, Text};

pub const RUN_DIR: &str = "/run/execfs";

/// A mount that was made and not yet unmounted in order. Its daemon may be dead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub device: Device,
    pub name: String,
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub log: PathBuf,
    pub config_file: Option<PathBuf>,
}

/// Where the files of the mount with this device are.
pub fn directory(device: Device) -> PathBuf {
    Path::new(RUN_DIR).join(device.to_string())
}

impl Entry {
    pub fn save(&self) -> Result<()> {
        let directory = directory(self.device);
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
            replace(&directory.join("mount.json"), &serde_json::to_vec(self)?)
        };
        write().cannot(format_args!("record the mount in {}", directory.display()))
    }

    pub fn remove(&self) {
        _ = fs::remove_dir_all(directory(self.device));
    }

    /// Whether `dir`, made absolute, is the source or the mount point.
    pub fn is_for(&self, dir: &Path) -> bool {
        self.source == dir || self.mountpoint == dir
    }
}

/// Replaces a file so that a reader, or a successor, never finds half of it.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, contents)?;
    fs::rename(draft, path)
}

/// Every recorded mount, by mount point.
pub fn all() -> Vec<Entry> {
    let read = |dir: fs::DirEntry| {
        serde_json::from_slice(&fs::read(dir.path().join("mount.json")).ok()?).ok()
    };
    let mut entries: Vec<Entry> =
        fs::read_dir(RUN_DIR).into_iter().flatten().flatten().filter_map(read).collect();
    entries.sort_by(|a, b| a.mountpoint.cmp(&b.mountpoint));
    entries
}

/// The mount that a command's optional DIR picks.
pub fn pick(dir: Option<&Path>) -> Result<Entry> {
    let mut entries = all();
    if let Some(dir) = dir {
        let dir = resolve(dir);
        entries.retain(|entry| entry.is_for(&dir));
    }
    if entries.len() > 1 {
        let points: Vec<_> =
            entries.iter().map(|entry| Text::new(&entry.mountpoint).to_string()).collect();
        return Err(Error::usage("there is more than one execfs mount")
            .next(format!("name one of {}", points.join(", "))));
    }
    let place = dir.map_or("on this host".into(), |dir| format!("for {}", Text::new(dir)));
    entries.pop().ok_or_else(|| {
        Error::failed(format!("there is no execfs mount {place}"))
            .next("start one with `execfs install DIR` or `execfs mount DIR`")
    })
}

/// `dir` as mountinfo would spell it, without asking a filesystem that is mounted there.
pub fn resolve(dir: &Path) -> PathBuf {
    let by_kernel = crate::sys::file::locate(dir)
        .ok()
        .and_then(|fd| fs::read_link(crate::sys::file::magic_link(&fd)).ok());
    by_kernel.or_else(|| std::path::absolute(dir).ok()).unwrap_or_else(|| dir.to_owned())
}
