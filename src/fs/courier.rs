//! A child process, `execfs courier`, for whatever may have to wait for the mount.
//!
//! A thread that waits for its own daemon cannot be killed, and would keep a dead daemon from
//! exiting. Nothing waits for the courier. If it is stuck and no daemon is left, it aborts the
//! connection, which releases every caller. This is the daemon's end: the process itself is
//! `children/courier.rs` in the binary.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::nodes::NodeId;
use crate::model::{Device, Gid, RawName, Requester, Uid};
use crate::sys::fuse::Connection;
use crate::sys::{send_json, threads};

/// When root sets both times of a directory to this, after the epoch, the kernel raises an inotify
/// event, and the daemon changes nothing on disk.
pub const NOTIFY_TIME: Duration = Duration::new(1, 657_865_663);

/// An inotify event for a name that has changed in the source. The courier raises it with mkdir(2),
/// unlink(2) or rmdir(2), as root with the event's own fsgid, and the daemon changes nothing on disk.
///
/// The next daemon may get such a request from this one's courier, so the ids must never change.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum NameEvent {
    FileRemoved = 0xffff_e7f1,
    DirectoryRemoved = 0xffff_e7f2,
    DirectoryCreated = 0xffff_e7f3,
}

impl NameEvent {
    pub fn gid(self) -> Gid {
        Gid(self as u32)
    }

    pub fn raised_by(who: Requester) -> Option<Self> {
        [Self::FileRemoved, Self::DirectoryRemoved, Self::DirectoryCreated]
            .into_iter()
            .find(|event| (who.uid, who.gid) == (Uid::ROOT, event.gid()))
    }
}

/// The first line of JSON that the daemon writes to the courier. Each later line is a request.
///
/// Both ends are the same version: the courier is started from /proc/self/exe, which is the daemon's
/// own binary even after an upgrade has replaced the file.
#[derive(Serialize, Deserialize)]
pub struct CourierConfig {
    pub device: Device,
    pub mountpoint: PathBuf,
    /// The socket on which a daemon of this mount listens, as long as there is one.
    pub control: PathBuf,
    /// How often to send a statfs through the mount, for the watchdog.
    pub probe_every: Option<Duration>,
}

/// In the order in which they are run: an event must not lead a consumer to a stale name.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CourierRequest {
    InvalidateContents(NodeId),
    /// Unlike an invalidation of the name, this leaves in place whatever is mounted on it.
    LookUpAgain(RawName),
    NotifyRemoved {
        path: RawName,
        is_directory: bool,
    },
    NotifyDirChanged {
        directory: RawName,
    },
}

/// The daemon's queue of requests for the courier.
#[derive(Default)]
pub struct Courier {
    queue: Mutex<BTreeSet<CourierRequest>>,
    not_empty: Condvar,
}

impl Courier {
    pub(super) fn start(
        self: Arc<Self>,
        config: CourierConfig,
        connection: Arc<Connection>,
    ) -> io::Result<()> {
        threads::spawn("courier", move || {
            loop {
                let Err(error) = self.run_child(&config, &connection);
                tracing::warn!("the courier failed, and is started again: {error}");
                std::thread::sleep(Duration::from_secs(1));
            }
        })
    }

    /// Never waits.
    pub fn send(&self, request: CourierRequest) {
        self.queue.lock().insert(request);
        self.not_empty.notify_one();
    }

    fn run_child(&self, config: &CourierConfig, connection: &Connection) -> io::Result<Infallible> {
        let (socket, stdin) = UnixStream::pair()?;
        let mut child = Command::new("/proc/self/exe")
            .arg0("execfs")
            .arg("courier")
            .process_group(0)
            .stdin(OwnedFd::from(stdin))
            .stdout(connection.as_fd().try_clone_to_owned()?)
            .spawn()?;
        let result = self.forward_requests(&mut child, &socket, config);
        _ = child.kill();
        _ = child.wait();
        result
    }

    fn forward_requests(
        &self,
        child: &mut Child,
        socket: &UnixStream,
        config: &CourierConfig,
    ) -> io::Result<Infallible> {
        send_json(socket, config)?;
        loop {
            let mut queue = self.queue.lock();
            match config.probe_every {
                _ if !queue.is_empty() => {}
                // The watchdog depends on the courier, so check that it is alive.
                Some(period) => _ = self.not_empty.wait_for(&mut queue, period),
                None => self.not_empty.wait(&mut queue),
            }
            let batch = std::mem::take(&mut *queue);
            drop(queue);
            let sent = match child.try_wait()? {
                Some(status) => Err(io::Error::other(status.to_string())),
                None => batch.iter().try_for_each(|request| send_json(socket, request)),
            };
            if let Err(error) = sent {
                self.queue.lock().extend(batch);
                return Err(error);
            }
        }
    }
}
