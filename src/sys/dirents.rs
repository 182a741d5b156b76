//! Reading a directory from a position, with the filesystem's own cookies.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::{Whence, lseek};

use crate::model::FileKind;

pub struct Dirent<'a> {
    pub inode: u64,
    /// Where to go on reading after this entry.
    pub next: u64,
    /// `None` where the filesystem does not say.
    pub kind: Option<FileKind>,
    pub name: &'a OsStr,
}

/// The names in the directory behind `fd`, without `.` and `..`. Its access time stays as it is.
pub fn names(fd: impl AsFd) -> nix::Result<impl Iterator<Item = OsString>> {
    let dir = super::file::reopen(fd, OFlag::O_DIRECTORY | OFlag::O_NOATIME)?;
    let entries = nix::dir::Dir::from_fd(dir.into())?.into_iter().map_while(Result::ok);
    let names = entries.map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned());
    Ok(names.filter(|name| name != "." && name != ".."))
}

/// The entries of `dir` from `position` on, as many as fit in `buffer`. None at the end.
pub fn read<'a>(
    dir: &File,
    position: u64,
    buffer: &'a mut [u8],
) -> nix::Result<impl Iterator<Item = Dirent<'a>> + use<'a>> {
    lseek(dir, position as i64, Whence::SeekSet)?;
    // SAFETY: the length is the buffer's.
    let filled = unsafe {
        libc::syscall(libc::SYS_getdents64, dir.as_raw_fd(), buffer.as_mut_ptr(), buffer.len())
    };
    let mut rest = buffer.get(..Errno::result(filled)? as usize).unwrap_or_default();
    Ok(std::iter::from_fn(move || {
        let (inode, fields) = rest.split_first_chunk()?;
        let (next, fields) = fields.split_first_chunk()?;
        let (length, fields) = fields.split_first_chunk()?;
        let (&kind, name) = fields.split_first()?;
        rest = rest.get(u16::from_ne_bytes(*length).into()..)?;
        Some(Dirent {
            inode: u64::from_ne_bytes(*inode),
            next: u64::from_ne_bytes(*next),
            kind: (kind != libc::DT_UNKNOWN).then(|| FileKind::from_st_mode(u32::from(kind) << 12)),
            name: OsStr::from_bytes(CStr::from_bytes_until_nul(name).ok()?.to_bytes()),
        })
    }))
}
