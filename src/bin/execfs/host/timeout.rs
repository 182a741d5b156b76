//! File operations that a stalled mount would block, done in a child process.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::daemon::registry;
use crate::model::RawName;
use crate::sys::child;

/// For a few files.
pub const FILE_TIMEOUT: Duration = Duration::from_secs(2);
/// For a whole directory, or another program.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(5);

/// The result of `work`, or `None` if it failed or timed out.
pub fn try_in_child<T: Serialize + DeserializeOwned>(
    timeout: Duration,
    work: impl FnOnce() -> Option<T>,
) -> Option<T> {
    match child::run_with_timeout(timeout, work) {
        Ok(Some(result)) => result,
        Ok(None) | Err(_) => None,
    }
}

/// `dir` as mountinfo would spell it, or as it is given if a mount on the way is stalled.
pub fn resolve(dir: &Path) -> PathBuf {
    match try_in_child(Duration::from_secs(1), || Some(RawName::new(registry::resolve(dir)))) {
        Some(path) => path.as_path().to_owned(),
        None => std::path::absolute(dir).unwrap_or_default().components().collect(),
    }
}
