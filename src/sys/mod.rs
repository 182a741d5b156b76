//! System calls, and the only `unsafe` in the crate.

pub mod atomic_write;
pub mod child;
pub mod connector;
pub mod creds;
pub mod dirents;
pub mod file;
pub mod fuse;
pub mod inotify;
pub mod memory;
pub mod mount;
pub mod mount_client;
pub mod mountinfo;
pub mod perf;
pub mod pidfd;
pub mod selinux;
pub mod systemd;
pub mod threads;
pub mod writable;
pub mod xattr;

use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::str::SplitAsciiWhitespace;

use nix::errno::Errno;
use serde::Serialize;

/// Takes over the descriptor that a raw system call returned.
///
/// # Safety
///
/// `result` is -1, or a new descriptor that nothing else owns.
unsafe fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// The errno of a failed call from the standard library or rustix.
pub fn errno(error: impl Into<io::Error>) -> Errno {
    error.into().raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

fn nix_errno(errno: rustix::io::Errno) -> Errno {
    Errno::from_raw(errno.raw_os_error())
}

/// Sends another process of ours one line of JSON, in one write.
pub fn send_json(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// The words of one line of `/proc/PID/status`. The name that a process gives itself cannot pass
/// for one, since any newline in it is escaped.
pub fn status_words<'a>(status: &'a [u8], label: &str) -> Option<SplitAsciiWhitespace<'a>> {
    let mut lines = status.split(|&byte| byte == b'\n');
    let value = lines.find_map(|line| line.strip_prefix(label.as_bytes()))?;
    Some(str::from_utf8(value).ok()?.split_ascii_whitespace())
}

/// Sets `PATH`, for this process and the programs that it starts.
pub fn set_search_path(directories: &str) -> io::Result<()> {
    if !child::is_single_threaded() {
        return Err(io::Error::other("a process with more than one thread must not set PATH"));
    }
    // SAFETY: there is no other thread that could be reading the environment.
    unsafe { std::env::set_var("PATH", directories) };
    Ok(())
}
