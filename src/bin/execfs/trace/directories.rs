//! The directories to trace, and every name by which the kernel can reach them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::kind::Providers;
use crate::daemon::registry;
use crate::host::consumer::{discover, source_behind};
use crate::host::mount_status::HostMounts;
use crate::host::mount_table::MountTable;
use crate::host::{platform, timeout};
use crate::model::{Error, RawName, Result};
use crate::plugin::Kind;
use crate::sys::child;
use crate::sys::mountinfo::{EXECFS_ROOT, FsPath, rebase};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory {
    /// The real one: with no symlink, and not on an execfs mount.
    pub path: PathBuf,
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

/// `dir`, or else every plugin directory of the host that has plugins of `kind`.
pub fn select(dir: Option<&Path>, kind: Option<Kind>) -> Result<(Vec<Directory>, Providers)> {
    let (mut found, mut providers) = on_host()?;
    let Some(dir) = dir else {
        found.retain(|(own, _)| kind.is_none_or(|kind| *own == kind));
        let mut seen = HashSet::new();
        found.retain(|(_, directory)| seen.insert(directory.path.clone()));
        if found.is_empty() {
            return Err(Error::failed("found no plugin directory")
                .next("name it, as in `execfs trace /opt/cni/bin`"));
        }
        return Ok((found.into_iter().map(|(_, directory)| directory).collect(), providers));
    };
    // One behind a dead or a stalled mount is worth tracing.
    let is_wrong = || match dir.metadata() {
        Ok(metadata) => !metadata.is_dir(),
        Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)),
    };
    if matches!(child::run_with_timeout(timeout::FILE_TIMEOUT, is_wrong), Ok(Some(true))) {
        return Err(Error::usage(format!("{} is not a directory", RawName::new(dir)))
            .next("name the plugin directory, or none to trace them all"));
    }
    let named = Directory::new(dir);
    if kind == Some(Kind::CredentialProvider) {
        providers.directories.push(named.path.clone());
    }
    Ok((vec![named], providers))
}

/// Those that a consumer reads, the well-known ones that exist, and those that execfs serves.
fn on_host() -> Result<(Vec<(Kind, Directory)>, Providers)> {
    let host = HostMounts::gather(None)?;
    let (mut found, mut providers) = (Vec::new(), Providers::default());
    for kind in Kind::all() {
        for process in discover::all(kind, &host).consumers {
            let Some(source) = process.consumer.source else { continue };
            let directory = Directory::new(&source);
            let configuration = process.consumer.configuration;
            if let (Kind::CredentialProvider, Some(configuration)) = (kind, configuration) {
                providers.configured.push((directory.path.clone(), configuration));
            }
            found.push((kind, directory));
        }
        let known = platform::existing_directories(kind).into_iter();
        found.extend(known.map(|dir| (kind, Directory::new(dir))));
    }
    found.extend(host.mounts.iter().map(|mount| (mount.kind, Directory::new(&mount.source))));
    // kOps keeps its providers in /usr/local/bin, so where the kubelet names them, only those count.
    for (kind, Directory { path, .. }) in &found {
        let is_configured = providers.configured.iter().any(|(directory, _)| directory == path);
        if *kind == Kind::CredentialProvider && !is_configured {
            providers.directories.push(path.clone());
        }
    }
    Ok((found, providers))
}

impl Directory {
    fn new(dir: &Path) -> Self {
        let as_named = std::path::absolute(dir).unwrap_or_default().components().collect();
        Self { path: source_behind(&timeout::resolve(dir)), as_named }
    }
}

/// As the mounts are now. This asks nothing of any of them.
pub fn prefixes(directories: &[Directory]) -> Result<Vec<Prefix>> {
    let table = MountTable::own()?;
    // A mount that only a container still has is in the registry alone.
    let mounts = table.mounts.iter().filter(|mount| mount.is_execfs());
    let mut served: Vec<_> = mounts.map(|mount| (mount.device, mount.source.clone())).collect();
    served.extend(registry::all().into_iter().map(|mount| (mount.device, mount.source)));
    let top = Path::new("/").join(EXECFS_ROOT);
    let mut prefixes = Vec::new();
    for directory in directories {
        let mut add = |fs_path, below: &Path| {
            prefixes.push(Prefix { fs_path, directory: directory.clone(), below: below.into() });
        };
        for path in [&directory.path, &directory.as_named] {
            table.fs_path_beneath(path).into_iter().for_each(|place| add(place, Path::new("")));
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
