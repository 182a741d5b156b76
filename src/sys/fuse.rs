//! Direct use of `/dev/fuse`, and the calls into fuser that need `unsafe`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use fuser::{Notifier, ReplyCreate, ReplyOpen, Session};
use nix::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

const INVAL_INODE: i32 = 2;
const RESEND: i32 = 7;

/// Set in the id of a request that an earlier daemon had already read.
pub const RESENT: u64 = 1 << 63;

/// Set in the id of the INTERRUPT for a request.
const INTERRUPT: u64 = 1;

nix::ioctl_write_ptr!(backing_close, 229, 2, u32);

/// Reads one whole request or reply.
pub fn read_message(fd: impl AsFd) -> Result<Vec<u8>> {
    // /dev/fuse refuses, with EINVAL, a buffer that could not hold the largest WRITE.
    let mut buffer = vec![0; 256 << 10];
    let length = nix::unistd::read(fd, &mut buffer)?;
    Ok(buffer.get(..length).unwrap_or_default().to_vec())
}

/// One FUSE connection.
pub struct Connection(OwnedFd);

/// A file that the kernel reads and writes directly. It stays registered when the daemon dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackingId(u32);

impl Connection {
    pub fn new(fd: OwnedFd) -> Self {
        Self(fd)
    }

    /// Drops an inode's cached attributes and ACL. This takes no lock that a caller could hold.
    /// ENOENT means that the kernel has no such inode.
    pub fn invalidate_attributes(&self, node: u64) -> Result<()> {
        self.send(INVAL_INODE, 0, &[&node.to_ne_bytes(), &(-1_i64).to_ne_bytes(), &[0; 8]])
    }

    /// Drops its cached pages too. This may wait for a request to be answered.
    pub fn invalidate_contents(&self, node: u64) -> Result<()> {
        self.send(INVAL_INODE, 0, &[&node.to_ne_bytes(), &[0; 16]])
    }

    /// Queues again every request that was read and not answered (Linux 6.9).
    pub fn resend(&self) -> Result<()> {
        self.send(RESEND, 0, &[])
    }

    /// Whether a daemon has read this request, and none has answered it.
    pub fn is_unanswered(&self, id: u64) -> bool {
        // An empty reply to a request's INTERRUPT does nothing, or fails with ENOENT.
        [id, id | RESENT].into_iter().any(|id| self.send(0, id | INTERRUPT, &[]).is_ok())
    }

    pub fn fail_request(&self, id: u64, errno: Errno) -> Result<()> {
        self.send(-(errno as i32), id, &[])
    }

    fn send(&self, code: i32, id: u64, body: &[&[u8]]) -> Result<()> {
        let body = body.concat();
        let length = 16 + body.len() as u32;
        let header = [&length.to_ne_bytes()[..], &code.to_ne_bytes(), &id.to_ne_bytes()].concat();
        nix::unistd::write(&self.0, &[header, body].concat()).map(drop)
    }

    /// Whether the filesystem is still mounted somewhere, and has not been aborted.
    pub fn is_alive(&self) -> bool {
        let mut fds = [PollFd::new(self.0.as_fd(), PollFlags::empty())];
        poll(&mut fds, PollTimeout::ZERO) == Ok(0)
    }

    /// Passes on one whole reply, as fuser would have sent it.
    pub fn write(&self, message: &[u8]) -> Result<()> {
        nix::sys::uio::writev(&self.0, &[std::io::IoSlice::new(message)]).map(drop)
    }

    /// Later writes to the file run with the credentials that this thread has now.
    pub fn register_backing(&self, file: impl AsFd) -> Result<BackingId> {
        fuser::BackingId::create_raw(&self.0, file).map(BackingId).map_err(super::errno)
    }

    pub fn unregister_backing(&self, id: BackingId) {
        // SAFETY: the ioctl reads one u32.
        _ = unsafe { backing_close(self.0.as_raw_fd(), &raw const id.0) };
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The descriptor on which a fuser session reads and writes, which dup3(2) can redirect.
pub struct SessionFd {
    number: RawFd,
    /// Keeps the number from being closed, and used for something else.
    _owner: Notifier,
}

impl SessionFd {
    pub fn of<F: fuser::Filesystem>(session: &Session<F>) -> Self {
        Self { number: session.as_fd().as_raw_fd(), _owner: session.notifier() }
    }

    pub fn redirect(&self, fd: impl AsFd) -> Result<()> {
        // SAFETY: the number stays open throughout, and its owner works with whatever it refers to.
        Errno::result(unsafe { libc::dup3(fd.as_fd().as_raw_fd(), self.number, libc::O_CLOEXEC) })
            .map(drop)
    }
}

impl BackingId {
    /// Lends the id to `send` in fuser's form, which would unregister the file if it were dropped.
    pub fn lend_to_open(self, reply: ReplyOpen, send: impl FnOnce(ReplyOpen, &fuser::BackingId)) {
        // SAFETY: the id is registered on this connection, and `into_raw` leaves it so.
        let backing = unsafe { reply.wrap_backing(self.0) };
        send(reply, &backing);
        backing.into_raw();
    }

    pub fn lend_to_create(
        self,
        reply: ReplyCreate,
        send: impl FnOnce(ReplyCreate, &fuser::BackingId),
    ) {
        // SAFETY: as above.
        let backing = unsafe { reply.wrap_backing(self.0) };
        send(reply, &backing);
        backing.into_raw();
    }
}
