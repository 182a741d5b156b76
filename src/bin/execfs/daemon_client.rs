//! How a command asks a mount's daemon for its status, its real directory and its policy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{self, sockopt::PeerCredentials};
use serde::de::DeserializeOwned;

use crate::daemon::control::{self, ControlRequest, Reloaded, Status};
use crate::daemon::registry;
use crate::exec::SourceView;
use crate::model::{Context, Device, Error, Pid, RawName, Result, reason};
use crate::policy::{Grant, Policy};
use crate::proc::Process;
use crate::sys::send_json;

pub struct DaemonClient {
    device: Device,
    source: OwnedFd,
    policy: Arc<Policy>,
}

impl DaemonClient {
    pub fn connect(device: Device) -> Result<Self> {
        let status = status(device)?;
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
            call(self.device, ControlRequest::Path(inode), Duration::from_secs(2)).ok()?;
        Some(path.as_path().to_owned())
    }
}

pub fn status(device: Device) -> Result<Status> {
    let status: Status = call(device, ControlRequest::Status, Duration::from_secs(2))?;
    // The daemon's own number for itself is of no use outside its PID namespace.
    let peer = control::connect(device)
        .ok()
        .and_then(|stream| socket::getsockopt(&stream, PeerCredentials).ok());
    let pid = peer.map(|peer| peer.pid().cast_unsigned()).filter(|&pid| pid != 0);
    Ok(Status { pid: pid.map_or(status.pid, Pid), ..status })
}

pub fn reload(device: Device) -> Result<Reloaded> {
    call(device, ControlRequest::Reload, Duration::from_secs(30))
}

fn call<T: DeserializeOwned>(
    device: Device,
    request: ControlRequest,
    timeout: Duration,
) -> Result<T> {
    let exchange = || -> io::Result<Result<T>> {
        let stream = control::connect(device)?;
        stream.set_read_timeout(Some(timeout))?;
        send_json(&stream, &request)?;
        control::receive(&stream)
    };
    exchange().map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            Error::failed("only root may ask the daemon").next("run this through sudo")
        }
        io::ErrorKind::WouldBlock => Error::failed("the daemon does not answer").next("restart it"),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            Error::failed("the daemon is not running")
                .next("start it again, or run `execfs unmount`")
        }
        _ => {
            Error::failed(format!("cannot talk to the daemon: {}", reason(error))).next("try again")
        }
    })?
}

/// The devices of the mounts at other mount points, which may well have the same source.
pub fn devices_elsewhere(mountpoint: &Path) -> Vec<Device> {
    let others = registry::all().into_iter().filter(|record| record.mountpoint != mountpoint);
    others.map(|record| record.device).collect()
}
