//! How another command sees a mount's real directory and policy: through its daemon.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::control::{self, ControlRequest};
use crate::exec::SourceView;
use crate::model::{Context, Device, Pid, RawName, Result};
use crate::policy::{Grant, Policy};
use crate::proc::Process;

pub struct DaemonClient {
    device: Device,
    source: OwnedFd,
    policy: Arc<Policy>,
}

impl DaemonClient {
    pub fn connect(device: Device) -> Result<Self> {
        let status = control::status(device)?;
        Self::of_process(status.pid, device, status.source_fd, status.config.grants)
    }

    /// For a `daemon` that has the real directory open as `source_fd`.
    pub fn of_process(
        daemon: Pid,
        device: Device,
        source_fd: RawFd,
        grants: Vec<Grant>,
    ) -> Result<Self> {
        let source =
            Process::open(daemon).and_then(|daemon| daemon.follow(&format!("fd/{source_fd}")));
        let source = source.cannot("reach the real directory through the daemon")?;
        Ok(Self { device, source, policy: Arc::new(Policy::new(grants)) })
    }
}

impl SourceView for DaemonClient {
    fn device(&self) -> Device {
        self.device
    }

    fn source(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }

    fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy)
    }

    fn path_of(&self, inode: u64) -> Option<PathBuf> {
        let path: RawName =
            control::call(self.device, ControlRequest::Path(inode), Duration::from_secs(2)).ok()?;
        Some(path.as_path().to_owned())
    }
}
