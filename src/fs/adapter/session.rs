//! A fuser session on a connection that may be older than this process, and may outlive it.
//!
//! fuser can neither resume a connection nor stop reading one. So its descriptor is redirected to
//! a socket pair: at the start to feed it the INIT request, and at the end to stop its workers.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use fuser::SessionACL;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, Shutdown, SockFlag, SockType};

use super::requests::Adapter;
use crate::fs::Filesystem;
use crate::sys::fuse::{Connection, SessionFd, read_message};
use crate::sys::threads;

const WORKERS: usize = 8;

/// A session that has processed INIT, and reads no request yet.
pub struct InitializedSession {
    session: fuser::Session<Adapter>,
    /// Not sent to the kernel: after a takeover, it has one already.
    pub init_reply: Vec<u8>,
}

/// A session that answers requests.
pub struct Session {
    connection: Arc<Connection>,
    fd: SessionFd,
    end: PipeReader,
}

impl InitializedSession {
    pub fn new(fs: Arc<Filesystem>, init_request: &[u8]) -> io::Result<Self> {
        let (kernel_end, fuser_end) = socket_pair()?;
        nix::unistd::write(&kernel_end, init_request)?;
        let mut config = fuser::Config::default();
        config.acl = SessionACL::All;
        // No `clone_fd`: a request read on a clone is aborted when that closes, and cannot be resent.
        config.n_threads = Some(WORKERS);
        let session = fuser::Session::from_fd(Adapter { fs }, fuser_end, SessionACL::All, config)?;
        Ok(Self { session, init_reply: read_message(&kernel_end)? })
    }

    /// Starts the workers.
    pub fn serve(self, connection: &Arc<Connection>) -> io::Result<Session> {
        let fd = SessionFd::of(&self.session);
        fd.redirect(connection)?;
        let (end, running) = io::pipe()?;
        threads::spawn("session", move || {
            _ = self.session.run();
            drop(running);
        })?;
        Ok(Session { connection: Arc::clone(connection), fd, end })
    }
}

impl Session {
    /// poll(2) reports this once the last worker has ended, as they do at an unmount.
    pub fn end(&self) -> BorrowedFd<'_> {
        self.end.as_fd()
    }

    /// Stops reading requests, and returns whether all that were read were answered by `deadline`.
    /// `drain_deferred` waits for the replies that other threads send.
    pub fn drain(&self, deadline: Instant, drain_deferred: impl FnOnce()) -> bool {
        let drain = || -> io::Result<bool> {
            let (kernel_end, fuser_end) = socket_pair()?;
            // A worker that reads end-of-file takes it for a bad request, and ends.
            socket::shutdown(kernel_end.as_raw_fd(), Shutdown::Write)?;
            let connection = Arc::clone(&self.connection);
            let forwarder = std::thread::Builder::new().spawn(move || {
                while let Ok(reply @ [_, ..]) = read_message(&kernel_end).as_deref() {
                    _ = connection.write(reply);
                }
            })?;
            self.fd.redirect(&fuser_end)?;
            threads::restart_system_calls("fuser-")?;

            let timeout = deadline.saturating_duration_since(Instant::now());
            let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
            let workers_ended =
                poll(&mut [PollFd::new(self.end(), PollFlags::POLLIN)], timeout) == Ok(1);
            drain_deferred();
            socket::shutdown(fuser_end.as_raw_fd(), Shutdown::Write)?;
            Ok(forwarder.join().is_ok() && workers_ended)
        };
        drain().unwrap_or(false)
    }
}

fn socket_pair() -> nix::Result<(OwnedFd, OwnedFd)> {
    socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
}
