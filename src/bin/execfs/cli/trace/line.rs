//! A call as `--json` prints it. Other programs read these: fields may be added, never changed.

use std::os::unix::process::ExitStatusExt;

use jiff::Timestamp;
use nix::sys::signal::Signal;
use serde::Serialize;

use crate::doctor::Finding;
use crate::log::failure::LoggedCause;
use crate::model::{Cause, ErrnoName, Gid, Pid, RawName, Uid, Workload};
use crate::plugin::{ReplyStream, reply};
use crate::trace::{Call, CallVerdict, End, Output};

#[derive(Clone, Serialize)]
pub struct Line {
    pub time: Timestamp,
    pub directory: RawName,
    /// Below the directory, as in the log.
    pub path: RawName,
    pub verb: Option<&'static str>,
    pub caller: RawName,
    pub pid: Option<Pid>,
    pub uid: Uid,
    pub gid: Gid,
    #[serde(flatten)]
    pub workload: Workload,
    pub errno: Option<ErrnoName>,
    pub status: Option<i32>,
    pub signal: Option<String>,
    pub duration_ms: Option<f64>,
    /// The first 4 KiB. `None` if it is secret.
    pub stdout: Option<String>,
    pub stderr: String,
    pub stdout_bytes: Option<u64>,
    pub stderr_bytes: Option<u64>,
    pub cause: String,
    pub detail: Option<String>,
    pub remedy: Option<String>,
    #[serde(skip)]
    pub is_ok: bool,
}

impl Line {
    pub fn new(call: &Call, verdict: CallVerdict) -> Self {
        let is_ok = matches!(verdict, CallVerdict::Ok);
        let signal = call.status().and_then(|it| it.signal()).map(|number| {
            Signal::try_from(number).map_or(format!("SIG{number}"), |it| it.as_str().into())
        });
        let (cause, words) = match verdict {
            CallVerdict::Ok => (Cause::Ok.to_string(), None),
            CallVerdict::Explained(it) => (it.cause.to_string(), Some((it.detail, it.remedy))),
            CallVerdict::Rejected(defect) => {
                let Finding { cause, detail, remedy, .. } = defect.into();
                (cause.to_string(), Some((detail, remedy.to_string())))
            }
            CallVerdict::BadEnd(status) => {
                let (cause, what) = match status.code() {
                    Some(code) => (LoggedCause::ExitStatus, format!("exited with {code}")),
                    None => (LoggedCause::Signal, "was killed".into()),
                };
                let detail = format!("It {what}. With no known verb, its reply is not judged.");
                let remedy = "Read what it printed; permissions are not the cause.";
                (cause.to_string(), Some((detail, remedy.into())))
            }
        };
        let (detail, remedy) = words.unzip();
        let text = |output: &Output| String::from_utf8_lossy(output.shown()).into_owned();
        let is_secret = reply::stream(call.directory.kind) == ReplyStream::SecretStdout;
        Self {
            time: call.time,
            directory: RawName::new(&call.directory.path),
            path: RawName::new(&call.path),
            verb: call.verb,
            caller: call.caller.clone(),
            pid: call.pid,
            uid: call.credentials.uid,
            gid: call.credentials.gid,
            workload: call.workload.clone(),
            errno: call.errno().map(ErrnoName::from),
            status: call.status().and_then(|it| it.code()),
            signal,
            duration_ms: match call.end {
                Some(End::Exited(_, time)) => Some(time.as_micros() as f64 / 1000.0),
                _ => None,
            },
            stdout: (!is_secret).then(|| text(&call.stdout)),
            stderr: text(&call.stderr),
            stdout_bytes: call.stdout.size,
            stderr_bytes: call.stderr.size,
            cause,
            detail,
            remedy,
            is_ok,
        }
    }
}
