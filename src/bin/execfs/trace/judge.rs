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
use crate::exec::{ExecContext, predict};
use crate::host::process_context::ProcessContext;
use crate::model::{Cause, Diagnosis, ErrnoName, Explanation, Outcome};
use crate::plugin::{Defect, Kind, Reply, ReplyStream, reply};
use crate::run_as::{Limits, RunStatus};
use crate::startup::bad_end;
use crate::sys::mountinfo::Mount;

/// For all the files that one batch of calls needs examined.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub enum CallVerdict {
    Ok,
    /// As `why`, the log or `doctor --probe` has it.
    Explained(Explanation),
    /// It ended badly, and is no call of any kind of plugin.
    BadEnd(ExitStatus),
}

pub fn all(calls: Vec<Call>) -> Vec<(Call, CallVerdict)> {
    let deadline = Instant::now() + TIME_LIMIT;
    // These calls have all ended, so one look at the files is as good for each.
    let mut known = HashMap::new();
    let mut from_files = |call: &Call| {
        let end = (call.errno().map(|errno| errno as i32), call.status().map(ExitStatus::into_raw));
        let caller = (call.root, call.credentials.clone(), call.workload.clone());
        let explain = || match call.end? {
            End::Failed(errno) => Some(explain_errno(call, errno, deadline)),
            End::Exited(status, _) => explain_end(call, status, deadline),
        };
        known.entry((call.callers_path.clone(), caller, end)).or_insert_with(explain).clone()
    };
    let mut judge = |call: &Call| {
        let by_its_end = match (call.end, call.kind) {
            (Some(End::Exited(status, duration)), Some(kind)) => {
                let Some(Defect { cause, detail, advice, .. }) =
                    judge_reply(call, kind, status, duration)
                else {
                    return CallVerdict::Ok;
                };
                CallVerdict::Explained(Explanation { cause, detail, remedy: advice })
            }
            (Some(End::Exited(status, _)), None) if !status.success() => {
                CallVerdict::BadEnd(status)
            }
            _ => CallVerdict::Ok,
        };
        from_files(call).map_or(by_its_end, CallVerdict::Explained)
    };
    let verdicts: Vec<_> = calls.iter().map(&mut judge).collect();
    calls.into_iter().zip(verdicts).collect()
}

fn judge_reply(call: &Call, kind: Kind, status: ExitStatus, duration: Duration) -> Option<Defect> {
    let Call { stdout, stderr, .. } = call;
    let (output, other_output): (_, &[u8]) = match reply::stream(kind) {
        ReplyStream::Stdout => (stdout.is_whole().then_some(&*stdout.seen), &stderr.seen),
        ReplyStream::Combined if stdout.is_whole() && stderr.is_whole() => {
            (Some(&*call.combined), &[])
        }
        ReplyStream::Combined => (None, &call.combined),
    };
    let killed = RunStatus::Killed(status.signal().unwrap_or_default());
    let reply = Reply {
        verb: call.verb,
        api_version: call.api_version.as_deref(),
        status: &status.code().map_or(killed, RunStatus::Exited),
        output,
        other_output,
        secrets: &call.secrets,
        // A trace ends no call.
        limits: Limits { time: Duration::MAX, output: usize::MAX },
    };
    reply::killed_at_time_limit(kind, &reply, duration).or_else(|| reply::judge(kind, &reply))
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
            (context, call.file(), Root::Ours)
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
    let explained =
        examine(call, deadline, |context, _, path| bad_end::explain_end(context, path, status));
    explained.filter(|&(_, root)| root == Root::Callers)?.0
}

fn explain_errno(call: &Call, errno: Errno, deadline: Instant) -> Explanation {
    let examined = examine(call, deadline, |context, mounts, path| {
        let predicted = predict::predict_with_mounts(context, mounts, path).diagnosis;
        let file = call.file().metadata();
        let changed =
            file.ok().and_then(|stat| Timestamp::new(stat.ctime(), stat.ctime_nsec() as i32).ok());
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
             policy.",
        ),
        _ => (Cause::Unknown, "The files may have changed since the call.", WHY),
    };
    Explanation { cause, detail: format!("{differs} {why}"), remedy: remedy.into() }
}

const WHY: &str =
    "If it happens again, run `execfs why` on the file, with --pid of a caller that is running.";

fn explanation(Diagnosis { cause, detail, remedy, .. }: Diagnosis) -> Explanation {
    Explanation { cause, detail: detail.unwrap_or_default(), remedy: remedy.unwrap_or_default() }
}
