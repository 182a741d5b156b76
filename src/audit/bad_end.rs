//! Why a call ended badly. Nothing is read for one that ends well.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use crate::exec::predict::{self, ProgramPath};
use crate::exec::{Environment, ExecContext, SourceView};
use crate::model::{Cause, Credentials, Explanation, Workload};
use crate::plugin::Protocol;
use crate::proc::oom::OomCounter;

/// What can no longer be had from `/proc` once the caller has its reply.
pub struct CallContext {
    pub root: OwnedFd,
    pub credentials: Credentials,
    pub workload: Workload,
    pub oom_kills: Option<OomCounter>,
}

pub struct BadEnd<'a> {
    pub mount: &'a dyn SourceView,
    pub protocol: &'a Protocol,
    pub context: Option<&'a CallContext>,
    /// Of the plugin, relative to the mount.
    pub path: &'a Path,
    pub status: ExitStatus,
    pub duration: Duration,
}

impl BadEnd<'_> {
    /// This reads files in the caller's root, so it can block for ever.
    pub fn explain(&self) -> Option<Explanation> {
        let is_killed = self.status.signal() == Some(libc::SIGKILL);
        // A shell exits with 128 plus the signal that ended its command.
        if is_killed || self.status.code() == Some(128 + libc::SIGKILL) {
            let limit = self.protocol.time_limit_reached(self.duration).filter(|_| is_killed);
            return self.oom_kill().or(limit.map(time_limit));
        }
        let CallContext { root, credentials, workload, .. } = self.context?;
        let context = ExecContext {
            credentials,
            workload: Some(workload),
            root: root.as_fd(),
            cwd: None,
            served: &[self.mount],
        };
        let program = ProgramPath::OnMount(self.path);
        predict::explain_end(&context, &Environment::unknown(), program, self.status)
    }

    fn oom_kill(&self) -> Option<Explanation> {
        self.context?.oom_kills.as_ref()?.has_risen()?.then(|| Explanation {
            cause: Cause::OomKilled,
            detail: "It ended by SIGKILL, and the OOM killer acted in its cgroup while it ran."
                .into(),
            remedy: "Raise the memory limit of the caller's container or unit, or have the plugin \
                     use less. `dmesg` shows how much it had."
                .into(),
        })
    }
}

/// A SIGKILL that came when the consumer's `limit` was up.
pub fn time_limit(limit: Duration) -> Explanation {
    Explanation {
        cause: Cause::TimeLimit,
        detail: format!(
            "It was killed after {} s, which is when its consumer gives up on a call.",
            limit.as_secs()
        ),
        remedy: "Find out what the plugin waits for, such as a server or a lock. While a call \
                 hangs, `execfs doctor` names its process."
            .into(),
    }
}
