//! A refused read, listing or change: its `denied` line, and the plugin whose failure it may explain.

use std::path::Path;

use nix::errno::Errno;

use super::Pipeline;
use crate::audit::call::{RefusedRead, State};
use crate::audit::refusal::Refusal;
use crate::audit::request::{ExecRequest, Request};
use crate::exec::wording::denied;
use crate::log::record::Denied;
use crate::model::{Cause, Explanation, FileKind, Operation, Pid, RawName};
use crate::proc::{CallerProc, Process};
use crate::sys::file;

/// How many processes may lie between a plugin and its child that is refused.
const MAX_GENERATIONS: usize = 16;

impl Pipeline {
    /// For a request whose caller is in another system call than execve. This can block for ever.
    pub(super) fn look_for_refusal(&self, request: &Request, is_waiting: impl Fn() -> bool) {
        let ExecRequest::Getattr(view) = &request.kind else { return };
        let Some(Refusal { operation, path, may_be_seen_twice }) =
            self.inspector.find_refusal(request, view).filter(|_| is_waiting())
        else {
            return;
        };
        let uid = request.caller.who.uid;
        let target = file::open_path_beneath(self.inspector.mount.source(), &path);
        let is_grantable = operation == Operation::Read
            && target.and_then(file::stat).is_ok_and(|stat| {
                (stat.kind, stat.links) == (FileKind::Regular, 1)
                    && (stat.owner != uid || view.limit.is_some() || path != request.path)
            });
        let words = denied::by_kernel(uid, operation, &path, (&request.path, view), is_grantable);
        if matches!(operation, Operation::Read | Operation::List) {
            let (detail, remedy) = words.clone();
            let detail = format!("It was refused a file on the mount, and then failed. {detail}");
            let explanation = Explanation { cause: Cause::RefusedRead, detail, remedy };
            let grantable = is_grantable.then(|| RawName::new(&path));
            self.remember_refused_read(
                &request.caller,
                &path,
                RefusedRead { explanation, grantable },
            );
        }
        let line = line(&request.caller, operation, &path, Errno::EACCES, words);
        self.denied.add(line, request.caller.who.thread, may_be_seen_twice);
    }

    /// For a request that the daemon or the source has failed with `errno`, if that is a refusal.
    pub fn log_refusal(
        &self,
        caller: &CallerProc,
        operation: Operation,
        path: &Path,
        errno: Errno,
    ) {
        if let Some(words) = denied::by_daemon(caller.who.uid, operation, path, errno) {
            self.denied.add(line(caller, operation, path, errno, words), caller.who.thread, false);
        }
    }

    /// Keeps the refusal with the plugin that `caller` is, or descends from.
    fn remember_refused_read(&self, caller: &CallerProc, path: &Path, refused: RefusedRead) {
        let calls = self.all_calls();
        let parent = |&pid: &Pid| Process::open(pid).ok()?.parent();
        let first = caller.identity().map(|identity| identity.process);
        for pid in std::iter::successors(first, parent).take(MAX_GENERATIONS) {
            for call in &calls {
                let mut call = call.lock();
                let is_running =
                    matches!(call.state, State::Answered { .. } | State::Running { .. });
                // A script that its interpreter cannot read has its own cause, in the `exec` line.
                if is_running
                    && call.attempt.caller.pid == Some(pid)
                    && call.attempt.path.as_path() != path
                {
                    call.refused_read = Some(Box::new(refused));
                    return;
                }
            }
        }
    }
}

fn line(
    caller: &CallerProc,
    operation: Operation,
    path: &Path,
    errno: Errno,
    (detail, remedy): (String, String),
) -> Denied {
    let (path, caller) = (RawName::new(path), caller.load().snapshot());
    Denied { path, operation, errno: errno.into(), count: 1, caller, detail, remedy }
}
