//! Extended attributes of the inode behind any descriptor, `O_PATH` included.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStringExt;

use nix::Result;
use nix::errno::Errno;

use super::file::magic_link;

/// The kernel's limit, on a value and on a list of names alike.
const MAX_SIZE: usize = 65536;

fn path(fd: impl AsFd) -> Result<CString> {
    CString::new(magic_link(&fd).into_os_string().into_vec()).map_err(|_| Errno::EINVAL)
}

fn fetch(call: impl Fn(&mut [u8]) -> isize) -> Result<Vec<u8>> {
    let attempt = |size| {
        let mut buffer = vec![0; size];
        let length = Errno::result(call(&mut buffer))?;
        buffer.truncate(length.unsigned_abs());
        Ok(buffer)
    };
    match attempt(256) {
        Err(Errno::ERANGE) => attempt(MAX_SIZE),
        result => result,
    }
}

pub fn get(fd: impl AsFd, name: &CStr) -> Result<Vec<u8>> {
    // SAFETY: the name ends in a NUL, and the length is the buffer's.
    let direct = fetch(|buffer| unsafe {
        libc::fgetxattr(
            fd.as_fd().as_raw_fd(),
            name.as_ptr(),
            buffer.as_mut_ptr().cast(),
            buffer.len(),
        )
    });
    if direct != Err(Errno::EBADF) {
        return direct;
    }
    let path = path(&fd)?;
    // SAFETY: both strings end in a NUL, and the length is the buffer's.
    fetch(|buffer| unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
    })
}

/// The names, each followed by a NUL.
pub fn list(fd: impl AsFd) -> Result<Vec<u8>> {
    let path = path(&fd)?;
    // SAFETY: the string ends in a NUL, and the length is the buffer's.
    fetch(|buffer| unsafe {
        libc::listxattr(path.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
    })
}

pub fn set(fd: impl AsFd, name: &CStr, value: &[u8], flags: i32) -> Result<()> {
    let path = path(&fd)?;
    // SAFETY: both strings end in a NUL, and the length is the value's.
    Errno::result(unsafe {
        libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), flags)
    })
    .map(drop)
}

pub fn remove(fd: impl AsFd, name: &CStr) -> Result<()> {
    let path = path(&fd)?;
    // SAFETY: both strings end in a NUL.
    Errno::result(unsafe { libc::removexattr(path.as_ptr(), name.as_ptr()) }).map(drop)
}
