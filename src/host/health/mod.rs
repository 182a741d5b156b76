//! The mounts that this host has or should have, and how each of them is.

mod checkup;
mod feature;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use checkup::{Checkup, survey};
pub use feature::{FEATURES, Feature};

use crate::daemon::registry;
use crate::model::Text;
use crate::sys::confine;
pub use crate::sys::mount::health::{Health, ask, check};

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
