//! The check that the kernel cannot make: whether a narrowed grant is for the caller's pod or unit.
//!
//! The ACL on the mount includes narrowed grants. So at each OPEN and each change the daemon
//! repeats the kernel's permission checks without those that do not apply, and `why` and `doctor`
//! do the same.

use std::path::Path;

use super::context::SourceView;
use super::error::{ExecError, WrongWorkload};
use crate::model::{Credentials, InodePerms, Perms, Workload};
use crate::policy::{Policy, verdict};
use crate::sys::file;

/// Whether `caller` still gets `want` on the file at `path`, and may still search its directories.
pub fn check(
    mount: &dyn SourceView,
    caller: &Credentials,
    workload: &Workload,
    path: &Path,
    disk: &InodePerms,
    want: Perms,
) -> Result<(), ExecError> {
    let policy = mount.policy();
    if policy.narrowed_principals().is_empty() {
        return Ok(());
    }
    check_inode(&policy, caller, workload, path, disk, want)?;
    check_directories(mount, caller, workload, path)
}

/// Whether `caller` may still search each directory above `path`.
pub fn check_directories(
    mount: &dyn SourceView,
    caller: &Credentials,
    workload: &Workload,
    path: &Path,
) -> Result<(), ExecError> {
    let policy = mount.policy();
    if !policy.may_exclude(caller.uid, workload) {
        return Ok(());
    }
    for directory in path.ancestors().skip(1) {
        let disk = file::open_path_beneath(mount.source(), directory).and_then(file::inode_perms);
        let disk = disk.map_err(|_| {
            ExecError::WrongWorkload(Box::new(WrongWorkload {
                caller: caller.uid,
                workload: workload.clone(),
                unmatched_grant: None,
            }))
        })?;
        check_inode(&policy, caller, workload, directory, &disk, Perms::EXECUTE)?;
    }
    Ok(())
}

fn check_inode(
    policy: &Policy,
    caller: &Credentials,
    workload: &Workload,
    path: &Path,
    disk: &InodePerms,
    want: Perms,
) -> Result<(), ExecError> {
    if verdict::check(&policy.view_in(workload, path, disk.clone()).shown, caller, want).allowed {
        return Ok(());
    }
    let unmatched_grant =
        policy.grant_needed(path, &policy.view(path, disk.clone()), caller, None, want);
    let unmatched_grant =
        unmatched_grant.map(|grant| (grant.name.clone(), grant.workloads.clone()));
    Err(ExecError::WrongWorkload(Box::new(WrongWorkload {
        caller: caller.uid,
        workload: workload.clone(),
        unmatched_grant,
    })))
}
