//! Which exec log a command reads, and which mount writes it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::config::default_log;
use crate::daemon::registry::{self, MountRecord};
use crate::host::systemd::InstallRoot;
use crate::model::{Error, RawName, Result};
use crate::plugin::Kind;
use crate::policy_file;

/// For a command that reads only one.
pub fn log_path(dir: Option<&Path>, warn: fn(String)) -> Result<PathBuf> {
    let mut logs = log_paths(dir, warn)?;
    if logs.len() > 1 {
        let logs: Vec<_> = logs.iter().map(|log| RawName::new(log).shell()).collect();
        return Err(Error::usage("there is more than one exec log")
            .next(format!("name a directory, or give --file one of {}", logs.join(", "))));
    }
    Ok(logs.swap_remove(0))
}

/// Those of the mounts, or else of the installed configurations, or else the default.
pub fn log_paths(dir: Option<&Path>, warn: fn(String)) -> Result<Vec<PathBuf>> {
    let mut logs: BTreeSet<_> = mounts_for(dir).map(|mount| mount.log).collect();
    let dir = dir.map(registry::resolve);
    if logs.is_empty() {
        logs = installed_logs(dir.as_deref(), warn);
    }
    if let Some(dir) = dir.filter(|_| logs.is_empty()).map(RawName::new) {
        if dir.as_path().is_file() {
            return Err(Error::usage(format!("{dir} is a file, not a plugin directory"))
                .next(format!("to read it as a log, write --file {}", dir.shell())));
        }
        warn(format!("no mount is known for {dir}, so this is the default log"));
    }
    Ok(if logs.is_empty() {
        vec![default_log(Kind::default().protocol().mount_name)]
    } else {
        Vec::from_iter(logs)
    })
}

pub fn mount_with_log(dir: Option<&Path>, log: &Path) -> Option<MountRecord> {
    let log = registry::resolve(log);
    mounts_for(dir).find(|mount| registry::resolve(&mount.log) == log)
}

fn mounts_for(dir: Option<&Path>) -> impl Iterator<Item = MountRecord> {
    let dir = dir.map(registry::resolve);
    registry::all().into_iter().filter(move |it| dir.as_ref().is_none_or(|dir| it.is_for(dir)))
}

fn installed_logs(dir: Option<&Path>, warn: fn(String)) -> BTreeSet<PathBuf> {
    let root = InstallRoot::HOST;
    let log = |name: String| {
        let parsed = policy_file::parse_only(&root.config(&name));
        let settings = parsed.map_err(|error| warn(error.message)).ok()?.settings;
        let is_wanted = dir.is_none_or(|dir| settings.is_for(dir));
        // The unit names its mount after the file, whatever `name` in the file says.
        is_wanted.then(|| settings.log.unwrap_or_else(|| default_log(&name)))
    };
    root.configured().into_iter().filter_map(log).collect()
}
