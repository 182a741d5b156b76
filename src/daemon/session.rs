//! A fuser session on a connection that may be older than this process, and may outlive it.
//!
//! fuser can neither resume nor pause. But its descriptor can be made to lead to a socket, on which
//! we play the kernel: at the start to greet it, and at the end to stop it reading requests.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use fuser::SessionACL;
use nix::sys::socket::{self, AddressFamily, Shutdown, SockFlag, SockType};
use nix::unistd::{read, write};
use parking_lot::Mutex;

use super::News;
use crate::fs::Adapter;
use crate::sys::fuse::{Connection, Slot};
use crate::sys::threads;

const WORKERS: usize = 8;
/// Room for any request or reply.
const MESSAGE_SIZE: usize = 256 << 10;

pub struct Session {
    connection: Arc<Connection>,
    slot: Slot,
    /// Hangs up when the last worker has ended.
    workers: Mutex<Receiver<()>>,
}

/// A session that has answered INIT, and reads no request yet.
pub struct Greeted {
    session: fuser::Session<Adapter>,
    pub reply: Vec<u8>,
}

fn socket_pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
}

pub fn receive(fd: impl std::os::fd::AsFd) -> nix::Result<Vec<u8>> {
    let mut message = vec![0; MESSAGE_SIZE];
    let length = read(fd, &mut message)?;
    Ok(message.get(..length).unwrap_or_default().to_vec())
}

pub fn greet(adapter: Adapter, init: &[u8]) -> io::Result<Greeted> {
    let (ours, theirs) = socket_pair()?;
    write(&ours, init)?;
    let mut config = fuser::Config::default();
    // No `clone_fd`: a request read on a clone is aborted when that closes, and cannot be resent.
    (config.acl, config.n_threads) = (SessionACL::All, Some(WORKERS));
    let session = fuser::Session::from_fd(adapter, theirs, SessionACL::All, config)?;
    Ok(Greeted { session, reply: receive(&ours)? })
}

impl Greeted {
    pub fn serve(self, connection: &Arc<Connection>, news: Sender<News>) -> io::Result<Session> {
        let slot = Slot::of(&self.session);
        slot.point_at(connection)?;
        let (working, workers) = mpsc::channel();
        threads::spawn("session", move || {
            _ = self.session.run();
            drop(working);
            _ = news.send(News::Unmounted);
        })?;
        Ok(Session { connection: Arc::clone(connection), slot, workers: Mutex::new(workers) })
    }
}

impl Session {
    /// Reads no more requests, and says whether all that were read have been answered in time.
    /// `settle` waits for the answers that the workers have left to others.
    pub fn drain(&self, deadline: Instant, settle: impl FnOnce() -> bool) -> bool {
        let drain = || -> io::Result<bool> {
            let (ours, theirs) = socket_pair()?;
            // A worker that reads the end of this takes it for a bad request, and ends.
            socket::shutdown(ours.as_raw_fd(), Shutdown::Write)?;
            let connection = Arc::clone(&self.connection);
            let forwarder = std::thread::Builder::new().spawn(move || {
                let replies =
                    std::iter::from_fn(|| receive(&ours).ok().filter(|reply| !reply.is_empty()));
                replies.for_each(|reply| _ = connection.write(&reply));
            })?;
            self.slot.point_at(&theirs)?;
            threads::restart_system_calls("fuser-")?;

            let ended = self
                .workers
                .lock()
                .recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let is_settled = settle();
            socket::shutdown(theirs.as_raw_fd(), Shutdown::Write)?;
            Ok(forwarder.join().is_ok()
                && is_settled
                && ended == Err(mpsc::RecvTimeoutError::Disconnected))
        };
        drain().unwrap_or(false)
    }
}
