//! File operations that a stalled mount would block, done in a child process.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::daemon::registry;
use crate::model::{RawName, reason};
use crate::sys::child;

/// For a few files.
pub const FILE_TIMEOUT: Duration = Duration::from_secs(2);
/// For a whole directory, or another program.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(5);

/// The result of `work`. An error says nothing about the files: it is never "nothing there".
pub fn in_child<T: Serialize + DeserializeOwned>(
    timeout: Duration,
    work: impl FnOnce() -> T,
) -> io::Result<T> {
    let late = || format!("there was no answer for {} s", timeout.as_secs());
    child::run_with_timeout(timeout, work)?
        .ok_or_else(|| io::Error::new(io::ErrorKind::TimedOut, late()))
}

/// The same for `work` that can fail. Either error comes back as its reason.
pub fn try_in_child<T: Serialize + DeserializeOwned, E: ToString>(
    timeout: Duration,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, String> {
    in_child(timeout, || work().map_err(|error| error.to_string())).map_err(reason)?
}

/// `dir` as mountinfo would spell it, or as it is given if a mount on the way is stalled.
pub fn resolve(dir: &Path) -> PathBuf {
    match in_child(Duration::from_secs(1), || RawName::new(registry::resolve(dir))) {
        Ok(path) => path.as_path().to_owned(),
        Err(_) => std::path::absolute(dir).unwrap_or_default().components().collect(),
    }
}
