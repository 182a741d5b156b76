//! The cause of a call that has ended. What the kernel did outranks what execfs predicts.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::errno::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::{Call, End};
use crate::exec::error::ExecError;
use crate::exec::predict::{self, ProgramPath};
use crate::exec::{Environment, ExecContext};
use crate::host::process_context::ProcessContext;
use crate::model::{Cause, Diagnosis, ErrnoName, Explanation, Outcome};
use crate::plugin::{Defect, Reply, ReplyStream, reply};
use crate::sys::child::{Limits, RunStatus};
use crate::sys::mountinfo::Mount;

/// For all the files that one batch of calls needs examined.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub enum CallVerdict {
    Ok,
    /// As `why` and the log have it.
    Explained(Explanation),
    /// As `doctor --probe` has it.
    Rejected(Defect),
    /// It ended badly, and its kind says nothing of such a call.
    BadEnd(ExitStatus),
}

pub fn all(calls: Vec<Call>) -> Vec<(Call, CallVerdict)> {
    let deadline = Instant::now() + TIME_LIMIT;
    // These calls have all ended, so one look at the files is as good for each.
    let mut known = HashMap::new();
    let mut judge = |call: &Call| {
        let rejected = call.status().and_then(|status| judge_reply(call, status));
        let bad_end = call.status().filter(|status| call.verb.is_none() && !status.success());
        let verdict = match (rejected, bad_end) {
            (Some(defect), _) => CallVerdict::Rejected(defect),
            (None, Some(status)) => CallVerdict::BadEnd(status),
            (None, None) if call.errno().is_none() => return CallVerdict::Ok,
            (None, None) => CallVerdict::Ok,
        };
        let end = (call.errno().map(|it| it as i32), call.status().map(ExitStatus::into_raw));
        let caller = (call.root, call.credentials.clone(), call.workload.clone());
        let explanation =
            known.entry((call.callers_path.clone(), caller, end)).or_insert_with(|| {
                match call.end? {
                    End::Failed(errno) => Some(explain_errno(call, errno, deadline)),
                    End::Exited(status, _) => explain_end(call, status, deadline),
                }
            });
        explanation.clone().map_or(verdict, CallVerdict::Explained)
    };
    let verdicts: Vec<_> = calls.iter().map(&mut judge).collect();
    calls.into_iter().zip(verdicts).collect()
}

fn judge_reply(call: &Call, status: ExitStatus) -> Option<Defect> {
    let Call { stdout, stderr, .. } = call;
    let kind = call.directory.kind;
    let (output, other_output): (_, &[u8]) = match reply::stream(kind) {
        ReplyStream::Combined if stdout.is_whole() && stderr.is_whole() => {
            (Some(&*call.combined), &[])
        }
        ReplyStream::Stdout if stdout.is_whole() => (Some(&*stdout.seen), &stderr.seen),
        _ => (None, &call.combined),
    };
    let killed = RunStatus::Killed(status.signal().unwrap_or_default());
    reply::judge(
        kind,
        &Reply {
            verb: call.verb,
            status: &status.code().map_or(killed, RunStatus::Exited),
            output,
            other_output,
            // A trace ends no call.
            limits: Limits { time: Duration::MAX, output: usize::MAX },
        },
    )
}

/// Whose root a call is examined in.
#[derive(Clone, Copy, PartialEq)]
enum Root {
    Callers,
    /// Every process with the caller's root has ended.
    Ours,
}

/// `None` if a mount is stalled, or there is no time left.
fn examine<T: Serialize + DeserializeOwned>(
    call: &Call,
    deadline: Instant,
    work: impl FnOnce(&ExecContext, &[Mount], &Path) -> T,
) -> Option<(T, Root)> {
    (Instant::now() < deadline).then_some(())?;
    let (context, path, root) = match call.root.context() {
        Some(context) => (context, call.callers_path.as_path().to_owned(), Root::Callers),
        None => {
            let context = ProcessContext::here(call.credentials.clone()).ok()?;
            (context, call.directory.path.join(&call.path), Root::Ours)
        }
    };
    let result = context.run_in_child(|context, mounts| {
        let (credentials, workload) = (&call.credentials, Some(&call.workload));
        work(&ExecContext { credentials, workload, ..*context }, mounts, &path)
    });
    Some((result.ok()??, root))
}

fn explain_end(call: &Call, status: ExitStatus, deadline: Instant) -> Option<Explanation> {
    (!status.success()).then_some(())?;
    let explained = examine(call, deadline, |context, _, path| {
        predict::explain_end(context, &Environment::unknown(), ProgramPath::Callers(path), status)
    });
    explained.filter(|&(_, root)| root == Root::Callers)?.0
}

fn explain_errno(call: &Call, errno: Errno, deadline: Instant) -> Explanation {
    let examined = examine(call, deadline, |context, mounts, path| {
        let predicted = predict::predict_with_mounts(context, mounts, path).diagnosis;
        let file = call.directory.path.join(&call.path).metadata();
        let changed =
            file.ok().and_then(|it| Timestamp::new(it.ctime(), it.ctime_nsec() as i32).ok());
        (predicted, changed.is_some_and(|time| time <= call.time))
    });
    let name = ErrnoName::from(errno);
    let returned = format!("execve returned {name} ({})", errno.desc());
    let known = examined.filter(|((predicted, _), _)| predicted.outcome != Outcome::Unknown);
    let Some(((predicted, is_unchanged), root)) = known else {
        let detail = format!("{returned}, and the file could not be examined.");
        return Explanation { cause: Cause::Unknown, detail, remedy: WHY.into() };
    };
    if predicted.errno.as_ref() == Some(&name) {
        return explanation(predicted);
    }
    let expected = predicted.errno.map_or("a start".into(), |errno| errno.to_string());
    let differs = format!("{returned}, where execfs predicts {expected}.");
    let (cause, why, remedy) = match errno {
        // The writer has closed the file since.
        Errno::ETXTBSY => {
            let busy = explanation(predict::failed_at(&call.path, ExecError::Busy).diagnosis);
            return Explanation { detail: format!("{differs} {}", busy.detail), ..busy };
        }
        Errno::E2BIG => (
            Cause::NotStarted,
            "The arguments and the environment are too large.",
            "Shorten the volume's options or the caller's environment: each string may have 128 KiB.",
        ),
        Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE => (
            Cause::NotStarted,
            "The caller or the host is at a limit.",
            "Check the caller's limits on processes, open files and memory.",
        ),
        _ if root == Root::Ours => (
            Cause::Unknown,
            "The caller has ended, so that is for the host's root, not its own.",
            WHY,
        ),
        Errno::EACCES | Errno::EPERM if is_unchanged => (
            Cause::SecurityModule,
            "Its permissions allow it, so SELinux, AppArmor, Landlock, seccomp or a fanotify \
             listener such as fapolicyd refused it.",
            "Find the denial with `ausearch -m avc,fanotify` or `dmesg`, and allow it in that \
             policy. No grant fixes this.",
        ),
        _ => (Cause::Unknown, "The files may have changed since the call.", WHY),
    };
    Explanation { cause, detail: format!("{differs} {why}"), remedy: remedy.into() }
}

const WHY: &str =
    "If it happens again, run `execfs why --pid PID PATH` for a caller that is running.";

fn explanation(Diagnosis { cause, detail, remedy, .. }: Diagnosis) -> Explanation {
    Explanation { cause, detail: detail.unwrap_or_default(), remedy: remedy.unwrap_or_default() }
}
