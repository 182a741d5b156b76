//! The control socket's messages: one line of JSON each way. Only root may connect.

use std::fmt;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use jiff::Timestamp;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::registry;
use crate::audit::RunningCall;
use crate::config::Config;
use crate::log::write::Counters;
use crate::model::{Device, Pid};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ControlRequest {
    Status,
    Reload,
    /// The path below the source of the node with this inode number.
    Path(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: Pid,
    /// When the mount was made, which may have been by an earlier daemon.
    pub mounted: Timestamp,
    pub started: Timestamp,
    pub takeovers: u64,
    /// The FUSE requests that this daemon has served.
    pub requests: u64,
    /// The daemon's descriptor for the real directory, which a mount in place hides.
    pub source_fd: i32,
    /// The configuration in force.
    pub config: Config,
    /// Why the file on disk is not the one in force.
    pub config_error: Option<String>,
    pub no_takeover: Option<NoTakeover>,
    pub features: Features,
    pub counters: Counters,
    /// The oldest first.
    #[serde(default)]
    pub running: Vec<RunningCall>,
}

/// Why a restart or a crash would drop a mount that systemd should keep.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "kebab-case")]
pub enum NoTakeover {
    NotStored,
    DeniedBySelinux,
    StateNotSaved { error: String },
}

impl fmt::Display for NoTakeover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a restart or a crash would drop the mount, because ")?;
        match self {
            Self::NotStored => f.write_str("systemd has not stored its descriptors"),
            Self::DeniedBySelinux => f.write_str("SELinux does not let systemd hold /dev/fuse"),
            Self::StateNotSaved { error } => {
                write!(f, "its state cannot be saved in {}: {error}", registry::RUN_DIR)
            }
        }
    }
}

/// What works on this kernel and this source. The daemon runs without any of them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Features {
    /// File contents bypass the daemon (Linux 6.9).
    pub passthrough: bool,
    /// Requests in flight survive a crash (Linux 6.9).
    pub resend: bool,
    /// The log has `exit` lines.
    pub exit_status: bool,
    /// The kernel confirms each start.
    #[serde(default)]
    pub start_check: bool,
    /// Every directory of the source is watched. If not, cache times are short instead.
    pub watching: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reloaded {
    pub grants: usize,
    pub warnings: Vec<String>,
}

pub fn socket_path(device: Device) -> PathBuf {
    registry::directory(device).join("control")
}

/// Whether a daemon has this mount's socket, even a frozen one.
pub fn is_listening(device: Device) -> bool {
    connect(device).map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |_| true)
}

/// Fails with EAGAIN when a frozen daemon's backlog is full. `UnixStream::connect` would block.
pub fn connect(device: Device) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream =
        UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(&socket_path(device))?)?;
    stream.set_nonblocking(false).map(|()| stream)
}

pub fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
