//! The FUSE requests that an execve can cause.

use std::fs::File;
use std::sync::Arc;

use nix::errno::Errno;

use crate::exec::error::ExecError;
use crate::policy::View;

/// A request that may be part of an exec, with the filesystem's result.
pub enum ExecRequest {
    /// LOOKUP found no such name. If the kernel had it cached, a second LOOKUP follows.
    LookupMissing {
        was_cached: bool,
    },
    /// LOOKUP found a file at which the kernel ends an exec with no further request.
    LookupNotRunnable,
    /// LOOKUP, or another request before OPEN, failed in the source.
    LookupFailed(Errno),
    /// The kernel sends GETATTR before it refuses a permission.
    Getattr(View),
    /// If the symlink leads out of the mount, no further request follows.
    Readlink,
    Open {
        view: View,
        file: Arc<File>,
    },
    /// The source does not let the file run.
    OpenRefused(ExecError),
    /// OPEN failed in the source.
    OpenFailed(Errno),
}

impl ExecRequest {
    /// Whether the execve may still succeed.
    pub fn may_start(&self) -> bool {
        matches!(self, Self::Readlink | Self::Open { .. })
    }

    /// Only OPEN has a flag that marks an exec. Any other request may come from a stat.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open { .. } | Self::OpenRefused(_) | Self::OpenFailed(_))
    }
}
