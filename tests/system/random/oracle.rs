//! A plain copy of the source that gives one user what the manual says the mount gives it.
//!
//! What the disk gives that user is taken from the kernel.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::AtFlags;
use nix::unistd::AccessFlags;
use rustix::fs::{CWD, FileType, Mode, OFlags};

use super::acl::{ACCESS, Acl};
use super::grants::{EXECUTE, Policy, READ, WRITE};
use super::{User, walk};
use crate::support::chmod;

/// Succeeds if, and only if, the caller can also read it.
const SCRIPT: &str = "#!/bin/sh\n";
/// Owns the copies whose `other` bits are for the user.
const NO_USER: u32 = 9999;

/// Makes a directory, a FIFO or a script.
pub fn make(path: &Path, kind: FileType) {
    match kind {
        FileType::Directory => fs::create_dir(path).unwrap(),
        FileType::Fifo => rustix::fs::mkfifoat(CWD, path, Mode::empty()).unwrap(),
        _ => fs::write(path, SCRIPT).unwrap(),
    }
}

pub fn hold(path: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// Whether this thread gets all of `bits` on an inode, wherever that is.
fn may(inode: &OwnedFd, bits: u32) -> bool {
    let want = AccessFlags::from_bits_retain(bits as i32);
    nix::unistd::faccessat(inode, "", want, AtFlags::AT_EMPTY_PATH).is_ok()
}

/// What this thread may do with an inode.
pub fn bits(inode: &OwnedFd) -> u32 {
    [READ, WRITE, EXECUTE].into_iter().filter(|&bit| may(inode, bit)).sum()
}

/// Returns the covered paths that `user` owns behind a closed directory. The kernel answers
/// access(2) for those by the owner's bits, and only an open is refused.
pub fn build(source: &Path, copy: &Path, policy: &Policy, user: &User) -> Vec<PathBuf> {
    _ = fs::remove_dir_all(copy);
    let disk_gives = |path: &Path, bits| {
        let inode = hold(&source.join(path)).unwrap();
        user.does(|| may(&inode, bits))
    };
    let mut owned = Vec::new();
    for path in walk(source) {
        let (from, to) = (source.join(&path), copy.join(&path));
        let inode = from.symlink_metadata().unwrap();
        if inode.is_symlink() {
            symlink(from.read_link().unwrap(), to).unwrap();
            continue;
        }
        make(&to, FileType::from_raw_mode(inode.mode()));
        let (granted, is_owner) = (policy.gives(user, &path), inode.uid() == user.uid);
        let is_behind_closed = path.parent().is_some_and(|parent| {
            policy.gives(user, parent) != 0
                && !parent.ancestors().all(|directory| disk_gives(directory, EXECUTE))
        });
        let due = if is_behind_closed && is_owner {
            owned.extend((granted != 0).then(|| path.clone()));
            granted & inode.mode() >> 6
        } else if is_behind_closed {
            granted
        } else if is_owner || granted == 0 || disk_gives(&path, granted) {
            lchown(&to, Some(inode.uid()), Some(inode.gid())).unwrap();
            Acl::read(&from).write(&to, ACCESS).unwrap();
            continue;
        } else {
            // A grant's search must not turn a write bit that did nothing into the right to create.
            let write = if inode.is_dir() { WRITE | EXECUTE } else { WRITE };
            let kept = [(WRITE, write), (EXECUTE, EXECUTE)].into_iter();
            kept.filter(|&(_, needs)| disk_gives(&path, needs))
                .fold(granted, |all, (bit, _)| all | bit)
        };
        lchown(&to, Some(NO_USER), Some(NO_USER)).unwrap();
        chmod(&to, due);
    }
    owned
}
