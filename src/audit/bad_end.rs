//! Why a call ended badly. Nothing is read for one that ends well.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;

use crate::exec::predict::{self, ProgramPath};
use crate::exec::{Environment, ExecContext, SourceView};
use crate::model::{Cause, Credentials, Explanation, Workload};
use crate::proc::CallerProc;
use crate::proc::oom::OomCounter;

/// What can no longer be had from `/proc` when the process has ended.
pub struct CallContext {
    mount: Arc<dyn SourceView>,
    root: Arc<OwnedFd>,
    credentials: Credentials,
    workload: Workload,
    oom_kills: Option<OomCounter>,
}

impl CallContext {
    pub fn of(caller: &CallerProc, root: Arc<OwnedFd>, mount: Arc<dyn SourceView>) -> Self {
        Self {
            mount,
            root,
            oom_kills: caller.oom_counter().cloned(),
            credentials: caller.credentials(),
            workload: caller.workload().clone(),
        }
    }

    /// This reads files in the caller's root, so it can block for ever.
    pub fn explain(&self, path: &Path, end: ExitStatus) -> Option<Explanation> {
        // A shell exits with 128 plus the signal that ended its command.
        if end.signal() == Some(libc::SIGKILL) || end.code() == Some(128 + libc::SIGKILL) {
            return self.oom_kills.as_ref()?.has_risen()?.then(oom_killed);
        }
        let context = ExecContext {
            credentials: &self.credentials,
            workload: Some(&self.workload),
            root: self.root.as_fd(),
            cwd: None,
            served: &[&*self.mount],
        };
        predict::explain_end(&context, &Environment::unknown(), ProgramPath::OnMount(path), end)
    }
}

fn oom_killed() -> Explanation {
    Explanation {
        cause: Cause::OomKilled,
        detail: "It ended by SIGKILL, and the OOM killer acted in its cgroup while it ran.".into(),
        remedy: "Raise the memory limit of the caller's container or unit, or have the plugin use \
                 less. `dmesg` shows how much it had."
            .into(),
    }
}
