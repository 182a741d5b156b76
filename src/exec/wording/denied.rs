//! The `detail` and the `remedy` of a `denied` line.

use std::path::Path;

use nix::errno::Errno;

use super::refusal::{describe, glob_for, new_grant, wrong_workload};
use crate::exec::error::{FailedPath, Place};
use crate::model::{Operation, Uid};
use crate::policy::View;

fn name(path: &Path) -> String {
    FailedPath { path: path.to_owned(), place: Place::Mount }.name()
}

/// The kernel refuses `operation` on `path` because of `obstacle`, which is that file or a directory.
pub fn by_kernel(
    caller: Uid,
    operation: Operation,
    path: &Path,
    (obstacle, view): (&Path, &View),
    is_grantable: bool,
) -> (String, String) {
    let only_reads = matches!(operation, Operation::Read | Operation::List);
    if let Some(other) = view.other_workload.as_ref().filter(|_| only_reads) {
        let (detail, remedy) = wrong_workload(&name(obstacle), other);
        return (detail + ".", remedy + ".");
    }
    let inode = describe(&view.disk, view.limit.is_some());
    let because = match obstacle == path {
        true => inode,
        false => format!("because of {} {inode}", name(obstacle)),
    };
    let remedy = match glob_for(path).filter(|_| is_grantable) {
        Some(glob) => format!("To allow that, add {}.", new_grant(caller, &glob, "read")),
        None => format!("To allow that, change the owner or the mode of {}.", name(obstacle)),
    };
    (format!("Uid {caller} may not {operation} {} {because}.", name(path)), remedy)
}

/// The kernel has allowed `operation`, and the daemon or the source has not. `None` if `errno` is no
/// refusal.
pub fn by_daemon(
    caller: Uid,
    operation: Operation,
    path: &Path,
    errno: Errno,
) -> Option<(String, String)> {
    let (why, remedy) = match errno {
        Errno::EROFS => (
            "the mount or its source is read-only",
            "To allow that, take `read_only` out of the policy file, or make the source writable.",
        ),
        Errno::EACCES | Errno::EPERM => (
            "its mode allows that, but it lies behind a closed directory, or SELinux or the source's \
             filesystem forbids it",
            "To allow that, check the directories above it with `ls -ldZ`, and `lsattr` in the source.",
        ),
        _ => return None,
    };
    Some((format!("Uid {caller} may not {operation} {}: {why}.", name(path)), remedy.into()))
}
