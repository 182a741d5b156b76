//! The mounts that this host has or should have, and how each of them is.

mod checkup;
mod feature;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use checkup::{Checkup, survey};
pub use feature::{FEATURES, Feature};

use crate::daemon::registry;
use crate::model::Text;
use crate::sys::confine;
pub use crate::sys::mount::health::{Health, ask};

/// `dir` as mountinfo would spell it, or as it is given if a mount on the way is stalled.
pub fn resolve(dir: &Path) -> PathBuf {
    match confine::within(Duration::from_secs(1), || Text::new(registry::resolve(dir))) {
        Ok(Some(path)) => path.as_path().to_owned(),
        _ => std::path::absolute(dir).unwrap_or_default().components().collect(),
    }
}
