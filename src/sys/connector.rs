//! Exit statuses from the netlink process connector, for a kernel whose pidfds give none.
//!
//! While anyone listens, the kernel sends a message for each fork, exec and exit on the host. So
//! this listens only while a process is followed, and keeps nothing about any other.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, sockopt};
use parking_lot::Mutex;

use crate::model::Pid;

/// The inode of the host's PID namespace. Messages have that namespace's pids.
const PROC_PID_INIT_INO: u64 = 0xEFFF_FFFC;
const BUFFER_BYTES: usize = 4 << 20;
/// Of `struct nlmsghdr` and `struct cn_msg`, in 32-bit words.
const HEADER_WORDS: usize = 9;

pub struct Connector {
    socket: OwnedFd,
    followed: Mutex<HashMap<Pid, Followed>>,
}

#[derive(Default)]
struct Followed {
    subscriptions: usize,
    status: Option<ExitStatus>,
}

/// One process is followed for as long as this lives.
pub struct Subscription {
    connector: Arc<Connector>,
    process: Pid,
}

impl Connector {
    pub fn open() -> io::Result<Arc<Self>> {
        if std::fs::metadata("/proc/self/ns/pid")?.ino() != PROC_PID_INIT_INO {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let opened = std::thread::Builder::new().spawn(socket_on_host)?.join();
        let socket = opened.map_err(|_| io::ErrorKind::Other)??;
        socket::setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)?;
        let connector = Self { socket, followed: Mutex::default() };
        // The kernel answers a request that it accepts, and ignores any other.
        connector.listen(true)?;
        socket::recv(connector.socket.as_raw_fd(), &mut [0; 128], MsgFlags::MSG_DONTWAIT)?;
        connector.listen(false)?;
        Ok(Arc::new(connector))
    }

    pub fn subscribe(self: &Arc<Self>, process: Pid) -> nix::Result<Subscription> {
        // What is queued may be about an earlier process with this pid.
        self.receive();
        let mut followed = self.followed.lock();
        if followed.is_empty() {
            self.listen(true)?;
        }
        followed.entry(process).or_default().subscriptions += 1;
        Ok(Subscription { connector: Arc::clone(self), process })
    }

    /// Reads all that is queued.
    pub fn receive(&self) {
        let mut followed = self.followed.lock();
        let mut message = [0; 128];
        loop {
            let exit = match socket::recvfrom::<NetlinkAddr>(self.socket.as_raw_fd(), &mut message)
            {
                Ok((length, Some(from))) if from.pid() == 0 => parse_exit(&message[..length]),
                Ok(_) | Err(Errno::ENOBUFS) => None,
                Err(_) => return,
            };
            // Each thread has a message. One that ends before its process has status 0.
            if let Some([thread, process, code]) = exit
                && let Some(followed) = followed.get_mut(&Pid(process))
                && (code != 0 || thread == process)
            {
                followed.status = Some(ExitStatus::from_raw(code.cast_signed()));
            }
        }
    }

    fn listen(&self, listens: bool) -> nix::Result<()> {
        let socket = self.socket.as_raw_fd();
        // Outside the group, we get nothing when another program listens.
        let port = socket::getsockname::<NetlinkAddr>(socket)?.pid();
        socket::bind(socket, &NetlinkAddr::new(port, if listens { libc::CN_IDX_PROC } else { 0 }))?;
        let operation =
            if listens { libc::PROC_CN_MCAST_LISTEN } else { libc::PROC_CN_MCAST_IGNORE };
        let length = 4 * (HEADER_WORDS as u32 + 1);
        let netlink = [length, libc::NLMSG_DONE.cast_unsigned(), 0, port];
        let request = [libc::CN_IDX_PROC, libc::CN_VAL_PROC, 0, 0, 4, operation];
        let bytes = Vec::from_iter(netlink.into_iter().chain(request).flat_map(u32::to_le_bytes));
        socket::send(socket, &bytes, MsgFlags::empty()).map(drop)
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Subscription {
    /// It is final only once the process has exited, and it may come a moment after that.
    pub fn status(&self) -> Option<ExitStatus> {
        self.connector.receive();
        self.connector.followed.lock().get(&self.process)?.status
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut followed = self.connector.followed.lock();
        followed.entry(self.process).and_modify(|process| process.subscriptions -= 1);
        followed.retain(|_, process| process.subscriptions > 0);
        if followed.is_empty() {
            _ = self.connector.listen(false);
        }
    }
}

/// Moves this thread to the host's network namespace, since no other has the connector.
fn socket_on_host() -> io::Result<OwnedFd> {
    setns(File::open("/proc/1/ns/net")?, CloneFlags::CLONE_NEWNET)?;
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the call takes three integers, and returns a new descriptor.
    Ok(unsafe {
        super::owned(libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_CONNECTOR).into())
    }?)
}

/// The thread, its process and its wait status, from a `struct proc_event`.
fn parse_exit(message: &[u8]) -> Option<[u32; 3]> {
    let event = message.as_chunks().0.get(HEADER_WORDS..)?.first_chunk()?;
    let [what, _cpu, _, _, thread, process, code] = event.map(u32::from_le_bytes);
    (what == libc::PROC_EVENT_EXIT).then_some([thread, process, code])
}
