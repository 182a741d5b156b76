//! The model of execve: facts about a caller and a file in; cause, errno and remedy out.

pub mod access;
pub mod error;
pub mod format;
pub mod label;
pub mod predict;
pub mod wording;

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use crate::model::{Credentials, Device, Workload};
use crate::policy::Policy;

/// The source and the policy of an execfs mount, with which a path walk bypasses that mount.
///
/// The daemon's walk must not wait for the daemon, nor a command's hang on a stalled mount.
pub trait SourceView: Send + Sync {
    fn device(&self) -> Device;

    /// The real directory.
    fn source(&self) -> BorrowedFd<'_>;

    fn policy(&self) -> Arc<Policy>;

    /// The path below the source of what has this inode number on the mount.
    fn path_of(&self, inode: u64) -> Option<PathBuf>;
}

/// The credentials, root and working directory of the caller.
pub struct ExecContext<'a> {
    pub credentials: &'a Credentials,
    /// `None` for a caller that is only assumed, and is taken to be in the pod or unit of any grant.
    pub workload: Option<&'a Workload>,
    /// The caller's root directory.
    pub root: BorrowedFd<'a>,
    /// Its working directory, if that is known.
    pub cwd: Option<BorrowedFd<'a>>,
    /// The execfs mounts whose sources are walked in their place.
    pub served: &'a [&'a dyn SourceView],
}
