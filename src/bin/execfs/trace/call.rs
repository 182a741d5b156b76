//! One call of a plugin, and what may be shown of its output.
//!
//! Output is hidden unless the call is known to be a FlexVolume or a CNI call, since any other may be
//! a credential provider's. What is shown has the call's secrets masked.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;

use super::caller::CallersRoot;
use crate::model::{Credentials, Pid, RawName, Workload};
use crate::plugin::{Kind, Secrets};

/// Of each stream.
const SHOWN: usize = 4096;

#[derive(Clone)]
pub struct Call {
    pub time: Timestamp,
    pub directory: PathBuf,
    /// Below the directory.
    pub path: PathBuf,
    /// Absolute, in the caller's root.
    pub callers_path: RawName,
    pub kind: Option<Kind>,
    pub verb: Option<&'static str>,
    /// `namespace/name` of the pod that a CNI call is for.
    pub for_pod: Option<RawName>,
    /// The one that the kubelet is configured to ask this provider for.
    pub api_version: Option<String>,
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
    pub secrets: Secrets,
}

#[derive(Clone, Copy)]
pub enum End {
    /// execve failed.
    Failed(Errno),
    Exited(ExitStatus, Duration),
}

#[derive(Clone, Default)]
pub struct Output {
    /// The start of it, with any secret still in it.
    pub seen: Vec<u8>,
    /// How much was written, if that is known.
    pub size: Option<u64>,
}

/// Why some of a call's output is not shown.
#[derive(Clone, Copy)]
pub enum Hidden {
    Provider,
    UnknownKind,
    /// Its arguments and environment were not seen whole.
    UnknownSecrets,
}

impl Call {
    pub fn file(&self) -> PathBuf {
        self.directory.join(&self.path)
    }

    pub fn hidden(&self) -> Option<Hidden> {
        match self.kind {
            _ if self.secrets.is_incomplete() => Some(Hidden::UnknownSecrets),
            Some(Kind::FlexVolume | Kind::Cni) => None,
            Some(Kind::CredentialProvider) => Some(Hidden::Provider),
            None => Some(Hidden::UnknownKind),
        }
    }

    pub fn shown_stdout(&self) -> Option<String> {
        self.hidden().is_none().then(|| self.masked(&self.stdout))
    }

    /// Of a provider, the kubelet too logs standard error only after a failure.
    pub fn shown_stderr(&self) -> Option<String> {
        let is_shown = match self.hidden() {
            None => true,
            Some(Hidden::UnknownSecrets) => false,
            Some(_) => self.status().is_some_and(|status| !status.success()),
        };
        is_shown.then(|| self.masked(&self.stderr))
    }

    fn masked(&self, output: &Output) -> String {
        String::from_utf8_lossy(&self.secrets.mask(&output.seen, SHOWN)).into_owned()
    }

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
}
