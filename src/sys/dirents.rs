//! Reading a directory from a position, with the filesystem's own cookies.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use nix::fcntl::OFlag;
use nix::unistd::{Whence, lseek};
use rustix::fs::{FileType, RawDir};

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

/// Passes `add` the entries from `position` on, until it returns true for "full".
pub fn read(dir: &File, position: u64, mut add: impl FnMut(Dirent) -> bool) -> nix::Result<()> {
    lseek(dir, position as i64, Whence::SeekSet)?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next().transpose().map_err(super::nix_errno)? {
        let kind = Some(entry.file_type()).filter(|&kind| kind != FileType::Unknown);
        let is_full = add(Dirent {
            inode: entry.ino(),
            next: entry.next_entry_cookie(),
            kind: kind.map(|kind| FileKind::from_st_mode(kind.as_raw_mode())),
            name: OsStr::from_bytes(entry.file_name().to_bytes()),
        });
        if is_full {
            break;
        }
    }
    Ok(())
}
