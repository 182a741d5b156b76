//! The variables that decide where `env` finds a command, and the loader a library.

use crate::model::RawName;

/// What systemd and container images set.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What execvp(3) searches if there is no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Nothing else of an environment is kept, since it may hold secrets.
#[derive(Clone, Debug)]
pub struct Environment {
    pub(super) is_known: bool,
    pub(super) path: RawName,
    pub(super) library_path: Option<RawName>,
    pub(super) preload: Option<RawName>,
}

impl Environment {
    /// Taken to be that of a plain service.
    pub fn unknown() -> Self {
        Self { is_known: false, path: RawName::new(USUAL_PATH), library_path: None, preload: None }
    }

    /// From the contents of `/proc/PID/environ`.
    pub fn parse(environ: &[u8]) -> Self {
        let value = |name: &str| {
            let mut variables = environ.split(|&byte| byte == 0);
            variables.find_map(|entry| entry.strip_prefix(name.as_bytes())).map(RawName::from_bytes)
        };
        Self {
            is_known: true,
            path: value("PATH=").unwrap_or_else(|| RawName::new(DEFAULT_PATH)),
            library_path: value("LD_LIBRARY_PATH=").filter(|list| !list.as_bytes().is_empty()),
            preload: value("LD_PRELOAD="),
        }
    }
}
