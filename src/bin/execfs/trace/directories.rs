//! The directories to trace, and every name by which the kernel can reach them.

use std::path::{Path, PathBuf};

use crate::daemon::registry;
use crate::host::consumer::{discover, source_behind};
use crate::host::mount_status::HostMounts;
use crate::host::mount_table::{FsPath, MountTable, rebase};
use crate::host::{platform, timeout};
use crate::model::{Error, RawName, Result};
use crate::plugin::Kind;
use crate::sys::mountinfo::EXECFS_ROOT;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory {
    /// The real one: with no symlink, and not on an execfs mount.
    pub path: PathBuf,
    pub kind: Kind,
    /// The kernel's program cannot follow a symlink on every filesystem.
    as_named: PathBuf,
}

/// A place on some filesystem that is a traced directory, or shows a part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub fs_path: FsPath,
    pub directory: Directory,
    /// Which part it shows.
    pub below: PathBuf,
}

/// `dir`, or else every plugin directory of the host.
pub fn select(dir: Option<&Path>, kind: Option<Kind>) -> Result<Vec<Directory>> {
    let Some(dir) = dir else {
        let mut all = on_host()?;
        all.retain(|it| kind.is_none_or(|kind| it.kind == kind));
        let none = || Error::failed("found no plugin directory").next("name it: execfs trace DIR");
        return if all.is_empty() { Err(none()) } else { Ok(all) };
    };
    let mut named = Directory::new(dir, Kind::default());
    // One behind a dead or a stalled mount is worth tracing.
    let is_wrong = || match dir.metadata() {
        Ok(it) => Some(!it.is_dir()),
        Err(error) => Some(matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR))),
    };
    if timeout::try_in_child(timeout::FILE_TIMEOUT, is_wrong) == Some(true) {
        return Err(Error::usage(format!("{} is not a directory", RawName::new(dir)))
            .next("name the plugin directory, or none to trace them all"));
    }
    named.kind = match kind {
        Some(kind) => kind,
        None => {
            let around = on_host()?.into_iter().find(|it| named.path.starts_with(&it.path));
            around.map(|it| it.kind).unwrap_or_default()
        }
    };
    Ok(vec![named])
}

/// Those that a consumer reads, the well-known ones that exist, and those that execfs serves.
fn on_host() -> Result<Vec<Directory>> {
    let host = HostMounts::gather(None)?;
    let mut found = Vec::new();
    for kind in Kind::all().rev() {
        let consumers = discover::all(kind, &host).consumers.into_iter();
        let read = consumers.filter_map(|it| it.consumer.source);
        let known = platform::existing_directories(kind).into_iter().map(Path::to_owned);
        found.extend(read.chain(known).map(|dir| Directory::new(&dir, kind)));
    }
    found.extend(host.mounts.iter().map(|it| Directory::new(&it.source, it.kind)));
    let mut directories: Vec<Directory> = Vec::new();
    for directory in found {
        if directories.iter().all(|it| it.path != directory.path) {
            directories.push(directory);
        }
    }
    Ok(directories)
}

impl Directory {
    fn new(dir: &Path, kind: Kind) -> Self {
        let as_named = std::path::absolute(dir).unwrap_or_default().components().collect();
        Self { path: source_behind(&timeout::resolve(dir)), kind, as_named }
    }
}

/// As the mounts are now. This asks nothing of any of them.
pub fn prefixes(directories: &[Directory]) -> Result<Vec<Prefix>> {
    let table = MountTable::own()?;
    // A mount that only a container still has is in the registry alone.
    let mounts = table.mounts.iter().filter(|it| it.is_execfs());
    let mut served: Vec<_> = mounts.map(|it| (it.device, it.source.clone())).collect();
    served.extend(registry::all().into_iter().map(|it| (it.device, it.source)));
    let top = Path::new("/").join(EXECFS_ROOT);
    let mut prefixes = Vec::new();
    for directory in directories {
        let mut add = |fs_path, below: &Path| {
            prefixes.push(Prefix { fs_path, directory: directory.clone(), below: below.into() });
        };
        for path in [&directory.path, &directory.as_named] {
            table.fs_path_beneath(path).into_iter().for_each(|it| add(it, Path::new("")));
        }
        for &(device, ref source) in &served {
            if let Some(path) = rebase(&directory.path, source, &top) {
                add(FsPath { device, path }, Path::new(""));
            } else if let Ok(below) = source.strip_prefix(&directory.path) {
                add(FsPath { device, path: top.clone() }, below);
            }
        }
    }
    Ok(prefixes)
}
