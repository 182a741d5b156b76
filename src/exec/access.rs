//! The permission checks that the kernel makes on each inode of an exec.

use std::path::Path;

use super::error::ExecError;
pub use super::error::Refusal;
use crate::model::{Credentials, FileKind, InodePerms, Perms, Uid};
use crate::policy::View;
use crate::policy::verdict::{self, Verdict};

/// The kernel's answer to `caller`, also where that has capabilities in a user namespace.
pub fn verdict(view: &View, caller: &Credentials, want: Perms) -> Verdict {
    let inode = &view.shown;
    match caller
        .user_namespace
        .as_ref()
        .filter(|namespace| namespace.maps(inode.owner, inode.group))
    {
        Some(namespace) => {
            let capabilities = namespace.capabilities;
            verdict::check(inode, &Credentials { capabilities, ..caller.clone() }, want)
        }
        None => verdict::check(inode, caller, want),
    }
}

/// `refused` is the error unless a grant for another pod or unit would have let `caller` in.
fn check(
    view: &View,
    caller: &Credentials,
    want: Perms,
    wanted: &Path,
    refused: fn(Refusal) -> ExecError,
) -> Result<(), ExecError> {
    if verdict(view, caller, want).allowed {
        return Ok(());
    }
    Err(match view.other_workload.clone().filter(|other| other.gives.contains(want)) {
        Some(other) => ExecError::WrongWorkload(other),
        None => refused(Refusal {
            caller: caller.uid,
            disk: view.disk.clone(),
            wanted: wanted.to_owned(),
            is_behind_closed_directory: view.limit.is_some(),
        }),
    })
}

/// Whether `caller` may look up a name in this inode, on its way to `wanted`.
pub fn search(view: &View, caller: &Credentials, wanted: &Path) -> Result<(), ExecError> {
    if view.disk.kind != FileKind::Directory {
        return Err(ExecError::NotADirectory);
    }
    check(view, caller, Perms::EXECUTE, wanted, ExecError::NoSearch)
}

/// Whether `caller` may execute this inode, which is at `path`.
pub fn execute(view: &View, caller: &Credentials, path: &Path) -> Result<(), ExecError> {
    match view.disk.kind {
        FileKind::Regular if view.disk.mode.has_execute_bit() => {
            check(view, caller, Perms::EXECUTE, path, ExecError::NoPermission)
        }
        FileKind::Regular => Err(ExecError::NotExecutable(view.disk.mode)),
        kind => Err(ExecError::NotAFile(kind)),
    }
}

/// Whether an interpreter that runs as `caller` may open this script, which is at `path`.
pub fn read(view: &View, caller: &Credentials, path: &Path) -> Result<(), ExecError> {
    check(view, caller, Perms::READ, path, ExecError::Unreadable)
}

/// Whether `fs.protected_symlinks`, if it is on, keeps `caller` from following a last symlink.
pub fn is_protected_symlink(directory: &InodePerms, link_owner: Uid, caller: Uid) -> bool {
    const STICKY_AND_PUBLIC: u32 = 0o1002;
    directory.mode.bits() & STICKY_AND_PUBLIC == STICKY_AND_PUBLIC
        && link_owner != caller
        && link_owner != directory.owner
}
