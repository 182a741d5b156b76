//! One call of a plugin.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;

use super::directories::Directory;
use super::root::CallersRoot;
use crate::model::{Credentials, Pid, RawName, Workload};

/// Of each stream.
const SHOWN: usize = 4096;

#[derive(Clone)]
pub struct Call {
    pub time: Timestamp,
    pub directory: Directory,
    /// Below the directory.
    pub path: PathBuf,
    /// Absolute, in the caller's root.
    pub callers_path: RawName,
    pub verb: Option<&'static str>,
    /// `None` outside our PID namespace.
    pub pid: Option<Pid>,
    pub root: CallersRoot,
    /// The file name of the calling program.
    pub caller: RawName,
    pub credentials: Credentials,
    pub workload: Workload,
    /// `None` while the plugin's own process runs.
    pub end: Option<End>,
    pub stdout: Output,
    pub stderr: Output,
    /// Both, in the order written.
    pub combined: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum End {
    /// execve failed.
    Failed(Errno),
    Exited(ExitStatus, Duration),
}

#[derive(Clone, Default)]
pub struct Output {
    /// The start of it. Empty if it is secret.
    pub seen: Vec<u8>,
    /// How much was written, if that is known.
    pub size: Option<u64>,
}

impl Call {
    pub fn errno(&self) -> Option<Errno> {
        if let Some(End::Failed(errno)) = self.end { Some(errno) } else { None }
    }

    pub fn status(&self) -> Option<ExitStatus> {
        if let Some(End::Exited(status, _)) = self.end { Some(status) } else { None }
    }
}

impl Output {
    pub fn is_whole(&self) -> bool {
        self.size == Some(self.seen.len() as u64)
    }

    pub fn shown(&self) -> &[u8] {
        &self.seen[..self.seen.len().min(SHOWN)]
    }
}
