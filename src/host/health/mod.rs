//! Whether a mount works, judged from outside as its callers would find it.

mod checkup;
mod feature;

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;

pub use checkup::{Checkup, survey};
pub use feature::{FEATURES, Feature};

use super::mount_table::Table;
use crate::daemon::registry;
use crate::model::{Context, Device, Result, Text};
use crate::sys::confine;

/// Far longer than a takeover, and short enough for a health check.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// A request went through the kernel to the daemon, and was answered.
    Serving,
    /// Callers wait: the daemon is frozen, or has died while systemd keeps the connection.
    Stalled,
    /// The connection has ended. Callers get "Transport endpoint is not connected".
    Dead,
    /// The mount point no longer leads to the mount. Containers may still hold it.
    Unmounted,
}

impl Health {
    pub const ALL: [Self; 4] = [Self::Serving, Self::Stalled, Self::Dead, Self::Unmounted];
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Serving => "serving",
            Self::Stalled => "stalled",
            Self::Dead => "dead",
            Self::Unmounted => "unmounted",
        })
    }
}

/// The health of the execfs mount with `device` at `mountpoint`, both as a `registry::Entry` has
/// them. It takes three seconds if the mount is stalled, and a moment otherwise.
///
/// This forks, so call it while the process has one thread. It does not need root.
pub fn check(mountpoint: &Path, device: Device) -> Result<Health> {
    if Table::own()?.mount_at(mountpoint).is_none_or(|mount| mount.device != device) {
        return Ok(Health::Unmounted);
    }
    ask(mountpoint)
}

/// The health of whatever `path` leads to, which is never [`Health::Unmounted`].
pub fn ask(path: &Path) -> Result<Health> {
    // The kernel caches no answer to statfs.
    let failure = || nix::sys::statfs::statfs(path).err().map(|errno| errno as i32);
    let action = format!("check the mount at {}", Text::new(path));
    let answer = confine::within(PATIENCE, failure).cannot(&action)?;
    match answer.map(|failure| failure.map(Errno::from_raw)) {
        None => Ok(Health::Stalled),
        Some(None) => Ok(Health::Serving),
        Some(Some(Errno::ENOTCONN | Errno::ECONNABORTED)) => Ok(Health::Dead),
        Some(Some(errno)) => Err(errno).cannot(action),
    }
}

/// `dir` as mountinfo would spell it, or as it is given if a mount on the way is stalled.
pub fn resolve(dir: &Path) -> PathBuf {
    match confine::within(Duration::from_secs(1), || Text::new(registry::resolve(dir))) {
        Ok(Some(path)) => path.as_path().to_owned(),
        _ => std::path::absolute(dir).unwrap_or_default().components().collect(),
    }
}

/// A mount that should be there: its unit is enabled, whether or not it runs.
#[derive(Clone, Debug)]
pub struct Expected {
    pub name: String,
    pub source: PathBuf,
    pub mountpoint: PathBuf,
}

impl Expected {
    pub fn unit(&self) -> String {
        format!("execfs@{}.service", self.name)
    }
}

/// Every enabled instance of the unit whose file names a source, by name.
pub fn expected() -> Vec<Expected> {
    let name = |link: PathBuf| {
        let unit = link.file_name()?.to_str()?;
        Some(unit.strip_prefix("execfs@")?.strip_suffix(".service")?.to_owned())
    };
    let read = |name: String| {
        let file: toml::Table =
            fs::read_to_string(format!("/etc/execfs/{name}.toml")).ok()?.parse().ok()?;
        let path = |key| Some(resolve(file.get(key)?.as_str()?.as_ref()));
        let source = path("source")?;
        Some(Expected { mountpoint: path("mountpoint").unwrap_or(source.clone()), source, name })
    };
    let links = glob::glob("/etc/systemd/system/*.wants/execfs@*.service");
    let names: BTreeSet<_> = links.into_iter().flatten().flatten().filter_map(name).collect();
    names.into_iter().filter_map(read).collect()
}
