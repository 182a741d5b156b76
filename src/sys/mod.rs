//! System calls, and the only `unsafe` in the crate.

pub mod child;
pub mod confine;
pub mod creds;
pub mod dirents;
pub mod file;
pub mod fuse;
#[cfg(all(test, fuzzing))]
pub mod libfuzzer;
pub mod mount;
pub mod mountinfo;
pub mod pidfd;
pub mod systemd;
pub mod threads;
pub mod xattr;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// Takes over the descriptor that a raw system call returned.
///
/// # Safety
///
/// `result` is -1, or a new descriptor that nothing else owns.
unsafe fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// The errno of a failed call from the standard library.
pub fn errno(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}
