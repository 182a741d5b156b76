//! A FUSE request that may be part of an exec, and how to tell whether it is.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;

use crate::exec::access;
use crate::exec::error::ExecError;
use crate::model::{Capabilities, Credentials, Perms, Uid};
use crate::policy::{View, verdict};
use crate::proc::CallerProc;
use crate::proc::syscall::{ExecCall, Syscall};

/// Sends the kernel [`Request::error`], or else the request's result, and never blocks. It returns
/// an error if it finds out that the exec fails after all.
pub type Reply = Box<dyn FnOnce(Option<Errno>) -> Result<(), ExecError> + Send>;

/// The requests that an execve can cause, each with the filesystem's result.
pub enum ExecRequest {
    /// LOOKUP found no such name. If the kernel had it cached, a second LOOKUP follows.
    LookupMissing { errno: Errno, was_cached: bool },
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
        /// Gives a writer that has just closed the file a moment to be released. This blocks.
        wait_for_writer: Box<dyn Fn() + Send + Sync>,
    },
    /// The source does not let the file run.
    OpenRefused { errno: Errno, why: ExecError },
    /// OPEN failed in the source.
    OpenFailed(Errno),
}

impl ExecRequest {
    /// Whether the execve may still succeed.
    pub fn may_start(&self) -> bool {
        matches!(self, Self::Readlink | Self::Open { .. })
    }

    pub fn is_missing(&self) -> bool {
        matches!(self, Self::LookupMissing { .. })
    }

    /// Whether the kernel will look the name up once more, and may then find a new file.
    pub fn may_be_repeated(&self) -> bool {
        matches!(self, Self::LookupMissing { was_cached: true, .. })
    }

    /// Whether the reply is ESTALE, on which the kernel walks the path again from its start.
    pub fn restarts_walk(&self) -> bool {
        matches!(self, Self::LookupFailed(Errno::ESTALE) | Self::OpenFailed(Errno::ESTALE))
    }

    /// Only OPEN has a flag that marks an exec. Any other request may come from a stat.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open { .. } | Self::OpenRefused { .. } | Self::OpenFailed(_))
    }
}

pub struct Request {
    pub caller: CallerProc,
    /// Of the node or name that the request is about, relative to the mount.
    pub path: PathBuf,
    pub kind: ExecRequest,
}

impl Request {
    /// False for the many requests that are surely no failed exec. It reads as little as it can.
    pub fn may_be_exec(&self) -> bool {
        match &self.kind {
            kind if kind.is_open() => true,
            ExecRequest::Getattr(view)
                if verdict::may_execute_with_any_groups(&view.shown, self.caller.who.uid) =>
            {
                false
            }
            _ => matches!(self.syscall(), Ok(Syscall::Exec(_) | Syscall::Running)),
        }
    }

    /// Asks `/proc`, unless the caller has been seen asleep already.
    pub fn syscall(&self) -> io::Result<Syscall> {
        self.caller.state(Duration::ZERO).map(Syscall::from)
    }

    /// The caller's execve, if it has been seen in one.
    pub fn execve(&self) -> Option<ExecCall> {
        match self.caller.known_state().map(Syscall::from) {
            Some(Syscall::Exec(execve)) => Some(execve),
            _ => None,
        }
    }

    /// Whether this is a permission check that passes. It ends nothing: another request follows.
    pub fn is_passed_check(&self) -> bool {
        let ExecRequest::Getattr(view) = &self.kind else { return false };
        let own = self.caller.identity().map(|identity| identity.credentials.clone());
        let credentials = own.unwrap_or_else(|| self.caller.credentials());
        access::verdict(view, &credentials, Perms::EXECUTE).allowed
    }

    /// The error that this request is answered with, if any.
    pub fn error(&self) -> Option<Errno> {
        match self.kind {
            ExecRequest::LookupMissing { errno, .. }
            | ExecRequest::LookupFailed(errno)
            | ExecRequest::OpenRefused { errno, .. }
            | ExecRequest::OpenFailed(errno) => Some(errno),
            // The kernel is about to refuse this exec, but would first ask for the ACL. By then the
            // file or the policy may have changed, and the line that has been written would be wrong.
            ExecRequest::Getattr(_) if self.is_refused_exec() => Some(Errno::EACCES),
            _ => None,
        }
    }

    /// False where only the kernel can be sure. overlayfs acts with the capabilities of whoever
    /// mounted it, and the request does not show that if the caller has the same ids.
    fn is_refused_exec(&self) -> bool {
        let is_certain = |own: &Credentials| {
            own.capabilities.contains(Capabilities::DAC_OVERRIDE)
                || (own.uid != Uid::ROOT && self.caller.is_in_our_user_namespace())
        };
        // In this order, a check that surely passes costs no read in `/proc`.
        self.execve().is_some()
            && self.may_be_exec()
            && !self.is_passed_check()
            && self.caller.own_credentials().is_some_and(is_certain)
    }
}
