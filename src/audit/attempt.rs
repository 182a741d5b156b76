//! One call of execve, whichever detector noticed it.

use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::model::{Caller, Diagnosis, RawName};
use crate::sys::pidfd::ProcessId;

/// What is known before the caller gets its reply.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// The FUSE request in which the caller waits.
    pub request: u64,
    pub time: Timestamp,
    pub caller: Caller,
    /// Relative to the mount.
    pub path: RawName,
    pub verb: Option<String>,
    pub for_pod: Option<RawName>,
    /// Set if the exec may start.
    pub process: Option<ExecProcess>,
}

/// How the execve ended, and how that is known.
pub enum ExecResult {
    /// Worked out by following the kernel's steps.
    Predicted(Diagnosis),
    /// The source's filesystem returned this error, and so did execve.
    Observed(Errno),
    /// It was predicted to start, and the kernel shows that it did not.
    NotStarted,
    Unknown(NotInspected),
}

#[derive(Debug, thiserror::Error)]
pub enum NotInspected {
    #[error("the caller could not be inspected in time")]
    Timeout,
    #[error("too many of this user's execs were being inspected at once")]
    TooMany,
    #[error("the kernel did not show in time whether the program started")]
    Unconfirmed,
    #[error("the daemon ended while it inspected this exec")]
    Crashed,
    #[error("the caller could not be inspected ({0})")]
    Failed(String),
}

/// The process that calls execve, and becomes the plugin if that succeeds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ExecProcess {
    pub id: ProcessId,
    /// On `CLOCK_MONOTONIC`.
    pub started: Duration,
}
