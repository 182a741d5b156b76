//! Which mount, log and kind a command's directory stands for.
//!
//! A directory means a mount if it is that mount's source or its mount point. The mounts that have
//! been made are in the registry under /run, and those that should be are in the policy files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::consumer::kind;
use super::systemd::InstallRoot;
use super::timeout;
use crate::config::default_log;
use crate::daemon::registry::{self, MountRecord};
use crate::model::{Error, RawName, Result, reason, word};
use crate::plugin::Kind;

/// A command's directory. With none, the command is about every mount.
pub struct NamedDir(Option<PathBuf>);

/// What a file in /etc/execfs says of its mount, whether or not that is enabled or runs.
pub struct Installed {
    pub name: String,
    pub kind: Kind,
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub log: PathBuf,
}

impl Installed {
    /// The file is read as plain TOML, so that a fault in its grants does not hide the mount.
    pub fn read(root: &InstallRoot, name: &str) -> Result<Self> {
        let path = root.config(name);
        let unreadable = |why: String| Error::failed(format!("cannot read {}: {why}", word(&path)));
        let text = fs::read_to_string(&path).map_err(|error| unreadable(reason(error)))?;
        let file: toml::Table = text.parse().map_err(|_| unreadable("it is not TOML".into()))?;
        let path_at = |key| Some(Path::new(file.get(key)?.as_str()?));
        let source = path_at("source").ok_or_else(|| unreadable("it has no `source`".into()))?;
        Ok(Self {
            name: name.into(),
            kind: file
                .get("kind")
                .and_then(|kind| kind.clone().try_into().ok())
                .unwrap_or_default(),
            source: resolve_in(root, source),
            mountpoint: resolve_in(root, path_at("mountpoint").unwrap_or(source)),
            // The unit names its mount after the file, whatever `name` in the file says.
            log: path_at("log").map_or_else(|| default_log(name), Path::to_owned),
        })
    }
}

/// The symlinks of this host say nothing about an image.
fn resolve_in(root: &InstallRoot, dir: &Path) -> PathBuf {
    if root.is_live() { timeout::resolve(dir) } else { dir.components().collect() }
}

impl NamedDir {
    pub fn new(dir: Option<&Path>) -> Self {
        Self::in_root(&InstallRoot::HOST, dir)
    }

    pub fn in_root(root: &InstallRoot, dir: Option<&Path>) -> Self {
        Self(dir.map(|dir| resolve_in(root, dir)))
    }

    /// Both paths must have no symlink in them.
    pub fn means(&self, source: &Path, mountpoint: &Path) -> bool {
        self.0.as_ref().is_none_or(|dir| dir == source || dir == mountpoint)
    }

    fn records(&self) -> Vec<MountRecord> {
        let mut records = registry::all();
        records.retain(|record| self.means(&record.source, &record.mountpoint));
        records
    }

    /// For a command that acts on exactly one.
    pub fn mount(&self) -> Result<MountRecord> {
        let mut records = self.records();
        // One that was lazily unmounted may still be serving containers, beside its replacement.
        if records.len() > 1 && records.iter().any(MountRecord::is_mounted) {
            records.retain(MountRecord::is_mounted);
        }
        // Lazily unmounted mounts can share a mount point. Each call then picks the first of them.
        records.dedup_by(|a, b| a.mountpoint == b.mountpoint);
        if records.len() > 1 {
            let points = Vec::from_iter(records.iter().map(|record| word(&record.mountpoint)));
            return Err(Error::usage("there is more than one execfs mount")
                .next(format!("name one of {}", points.join(", "))));
        }
        records.pop().ok_or_else(|| self.no_mount())
    }

    pub fn no_mount(&self) -> Error {
        let Some(dir) = &self.0 else {
            return Error::failed("there is no execfs mount on this host")
                .next("run `execfs doctor` to see whether one is needed, and where");
        };
        Error::failed(format!("there is no execfs mount for {}", RawName::new(dir)))
            .next(format!("run `execfs doctor {}` to see whether it needs one", word(dir)))
    }

    pub fn mount_with_log(&self, log: &Path) -> Option<MountRecord> {
        let log = registry::resolve(log);
        self.records().into_iter().find(|record| registry::resolve(&record.log) == log)
    }

    /// Those of the mounts, or else of the policy files, or else the default for the kind.
    pub fn logs(&self, warn: fn(String)) -> Result<Vec<PathBuf>> {
        let mut logs: BTreeSet<_> = self.records().into_iter().map(|record| record.log).collect();
        if logs.is_empty() {
            for name in InstallRoot::HOST.configured() {
                match Installed::read(&InstallRoot::HOST, &name) {
                    Ok(policy) if self.means(&policy.source, &policy.mountpoint) => {
                        logs.insert(policy.log);
                    }
                    Ok(_) => {}
                    Err(error) => warn(error.message),
                }
            }
        }
        if !logs.is_empty() {
            return Ok(Vec::from_iter(logs));
        }
        let kind = self.0.as_deref().and_then(kind::by_path).unwrap_or_default();
        if let Some(dir) = self.0.as_ref().map(RawName::new) {
            if dir.as_path().is_file() {
                return Err(Error::usage(format!("{dir} is a file, not a plugin directory"))
                    .next(format!("to read it as a log, write --file {}", dir.shell())));
            }
            warn(format!("no mount is known for {dir}, so this is the default log"));
        }
        Ok(vec![default_log(kind.protocol().mount_name)])
    }

    /// For a command that reads only one.
    pub fn log(&self, warn: fn(String)) -> Result<PathBuf> {
        let mut logs = self.logs(warn)?;
        if logs.len() > 1 {
            let logs = Vec::from_iter(logs.iter().map(word));
            return Err(Error::usage("there is more than one exec log")
                .next(format!("name a directory, or give --file one of {}", logs.join(", "))));
        }
        Ok(logs.swap_remove(0))
    }
}

/// A unit knows the name of its mount, but not its directory.
pub fn mount_named(name: &str) -> Result<MountRecord> {
    let mut records = registry::all();
    records.retain(|record| record.name == name);
    // Prefer the one that was started from NAME.toml, as a unit's is.
    let rank = |record: &MountRecord| {
        let file = record.config_file.as_deref().and_then(Path::file_stem);
        (file.is_some_and(|stem| stem == name), record.is_mounted())
    };
    let best = records.iter().map(rank).max();
    records.retain(|record| Some(rank(record)) == best);
    let name = RawName::new(name);
    match records.pop() {
        Some(record) if records.is_empty() => Ok(record),
        Some(_) => Err(Error::usage(format!("more than one mount is named {name}"))
            .next("give its directory instead")),
        None => Err(Error::failed(format!("no execfs mount is named {name}"))
            .next("`execfs status` lists them")),
    }
}
