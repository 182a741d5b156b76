//! The configuration of one mount.

use std::path::PathBuf;

use super::Grant;

/// What the file and the flags come to, with defaults filled in and names resolved.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Config {
    pub name: String,
    pub source: PathBuf,
    /// The same as `source` for a mount in place.
    pub mountpoint: PathBuf,
    pub log: PathBuf,
    pub passthrough: bool,
    pub caller_memory: bool,
    pub context: Option<String>,
    pub grants: Vec<Grant>,
}
