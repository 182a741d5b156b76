//! A call as `--json` prints it. Other programs read these: fields may be added, never changed.

use std::os::unix::process::ExitStatusExt;

use jiff::Timestamp;
use nix::sys::signal::Signal;
use serde::Serialize;

use crate::log::failure::LoggedCause;
use crate::model::{Cause, ErrnoName, Explanation, Gid, Pid, RawName, Uid, Workload, word};
use crate::plugin::Kind;
use crate::plugin::reply::credential_provider;
use crate::trace::{Call, CallVerdict, End, Hidden};

#[derive(Clone, Serialize)]
pub struct Line {
    pub time: Timestamp,
    pub directory: RawName,
    /// Below the directory, as in the log.
    pub path: RawName,
    pub kind: Option<Kind>,
    pub verb: Option<&'static str>,
    pub for_pod: Option<RawName>,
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
    /// The first 4 KiB. Output that is hidden is empty, and a provider's reply is `None`.
    pub stdout: Option<String>,
    pub stderr: String,
    pub stdout_bytes: Option<u64>,
    pub stderr_bytes: Option<u64>,
    /// Why some output is hidden, and how to see it.
    pub hidden: Option<String>,
    pub cause: String,
    pub detail: Option<String>,
    pub remedy: Option<String>,
    #[serde(skip)]
    pub is_ok: bool,
}

impl Line {
    pub fn new(call: &Call, verdict: CallVerdict) -> Self {
        let is_ok = matches!(verdict, CallVerdict::Ok);
        let signal = call.status().and_then(|status| status.signal()).map(|number| {
            Signal::try_from(number).map_or(format!("SIG{number}"), |signal| signal.as_str().into())
        });
        let (cause, words) = match verdict {
            CallVerdict::Ok => (Cause::Ok.to_string(), None),
            CallVerdict::Explained(Explanation { cause, detail, remedy }) => {
                (cause.to_string(), Some((detail, remedy)))
            }
            CallVerdict::BadEnd(status) => {
                let (cause, what) = match status.code() {
                    Some(code) => (LoggedCause::ExitStatus, format!("exited with {code}")),
                    None => (LoggedCause::Signal, "was killed".into()),
                };
                let detail = format!(
                    "It {what}. It is no call of a known kind, so its reply is not judged."
                );
                let remedy = "Read what it printed on stderr.";
                (cause.to_string(), Some((detail, remedy.into())))
            }
        };
        let (detail, remedy) = words.unzip();
        let is_provider = call.kind == Some(Kind::CredentialProvider);
        let (stdout, stderr) = (call.shown_stdout(), call.shown_stderr());
        let hides_something = stdout.is_none() && call.stdout.size != Some(0)
            || stderr.is_none() && call.stderr.size != Some(0);
        let hidden = call.hidden().filter(|_| hides_something && call.errno().is_none());
        let hidden = hidden.map(|hidden| why_hidden(call, hidden));
        Self {
            time: call.time,
            directory: RawName::new(&call.directory),
            path: RawName::new(&call.path),
            kind: call.kind,
            verb: call.verb,
            for_pod: call.for_pod.clone(),
            caller: call.caller.clone(),
            pid: call.pid,
            uid: call.credentials.uid,
            gid: call.credentials.gid,
            workload: call.workload.clone(),
            errno: call.errno().map(ErrnoName::from),
            status: call.status().and_then(|status| status.code()),
            signal,
            duration_ms: match call.end {
                Some(End::Exited(_, time)) => Some(time.as_micros() as f64 / 1000.0),
                _ => None,
            },
            stdout: (!is_provider).then(|| stdout.unwrap_or_default()),
            stderr: stderr.unwrap_or_default(),
            stdout_bytes: call.stdout.size,
            stderr_bytes: call.stderr.size,
            hidden,
            cause,
            detail,
            remedy,
            is_ok,
        }
    }
}

fn why_hidden(call: &Call, hidden: Hidden) -> String {
    let file = word(call.file());
    match hidden {
        Hidden::Provider => {
            let request = RawName::new(credential_provider::request(call.api_version.as_deref()));
            format!(
                "A credential provider prints a password. To see its output, run it by hand, with \
                 your image and any `args` and `env` from the kubelet's file: echo {} | {file}",
                request.shell()
            )
        }
        Hidden::UnknownKind => format!(
            "This is not known to be a FlexVolume or a CNI call, so its output may be a password. \
             To see it, run {file} by hand, with the same arguments and input."
        ),
        Hidden::UnknownSecrets => format!(
            "Its arguments and environment are over 256 KiB, or were dropped, so their secrets \
             cannot be masked. To see its output, run {file} by hand, with the same ones."
        ),
    }
}
