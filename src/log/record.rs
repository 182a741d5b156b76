//! A line of the exec log. Other programs read these: fields may be added, never changed.
//!
//! A new field also goes into `decode.rs`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{
    Caller, Diagnosis, ErrnoName, Explanation, Gid, Operation, Pid, RawName, Uid, Workload,
};

pub const VERSION: u32 = 1;
/// Stands for a uid or gid that a line lacks. To the kernel, too, it means "no id".
pub const NO_ID: u32 = u32::MAX;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Record {
    pub v: u32,
    pub time: Timestamp,
    pub host: RawName,
    /// The mount point.
    pub mount: RawName,
    #[serde(flatten)]
    pub event: Event,
    /// Of an `exit` record. It is not written: the reader takes it from the `exec` record.
    #[serde(skip)]
    pub started_by: Option<StartedBy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StartedBy {
    pub uid: Option<Uid>,
    pub verb: Option<String>,
    pub for_pod: Option<RawName>,
    pub exe: Option<RawName>,
    pub workload: Workload,
}

impl Record {
    pub fn path(&self) -> Option<&RawName> {
        match &self.event {
            Event::Exec(Exec { path, .. })
            | Event::Exit(Exit { path, .. })
            | Event::Denied(Denied { path, .. })
            | Event::Change(Change { path, .. }) => Some(path),
            _ => None,
        }
    }

    pub fn caller(&self) -> Option<&Caller> {
        match &self.event {
            Event::Exec(exec) => Some(&exec.caller),
            Event::Denied(denied) => Some(&denied.caller),
            Event::Change(change) => change.caller.as_ref(),
            _ => None,
        }
    }

    pub fn uid(&self) -> Option<Uid> {
        let uid = self.caller().map(|caller| caller.uid).filter(|uid| uid.0 != NO_ID);
        uid.or_else(|| self.started_by.as_ref()?.uid)
    }

    pub fn exe(&self) -> Option<&RawName> {
        self.caller()
            .map_or_else(|| self.started_by.as_ref()?.exe.as_ref(), |caller| caller.exe.as_ref())
    }

    pub fn workload(&self) -> Option<&Workload> {
        self.caller()
            .map(|caller| &caller.workload)
            .or(self.started_by.as_ref().map(|caller| &caller.workload))
    }

    pub fn for_pod(&self) -> Option<&RawName> {
        match &self.event {
            Event::Exec(exec) => exec.for_pod.as_ref(),
            _ => self.started_by.as_ref()?.for_pod.as_ref(),
        }
    }

    pub fn set_started_by(&mut self, started_by: Option<StartedBy>) {
        if let Event::Exit(Exit { verb: verb @ None, .. }) = &mut self.event {
            *verb = started_by.as_ref().and_then(|exec| exec.verb.clone());
        }
        self.started_by = started_by;
    }

    pub fn verb(&self) -> Option<&str> {
        match &self.event {
            Event::Exec(Exec { verb, .. }) | Event::Exit(Exit { verb, .. }) => verb.as_deref(),
            _ => None,
        }
    }
}

/// Text from a log, made safe for a terminal. Backslashes stay: there they are already escapes.
pub fn printable(text: &str) -> String {
    let pieces = text.split('\\').map(|piece| RawName::new(piece).to_string());
    pieces.collect::<Vec<_>>().join("\\")
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Exec(Exec),
    Exit(Exit),
    Denied(Denied),
    Change(Change),
    Lost {
        count: u64,
    },
    Start(Start),
    Reload {
        grants: usize,
        error: Option<String>,
    },
    Stop {
        reason: StopReason,
    },
    /// From a later release.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExecId(pub String);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Exec {
    pub id: ExecId,
    pub path: RawName,
    pub verb: Option<String>,
    /// `namespace/name` of the pod that a CNI call is for.
    pub for_pod: Option<RawName>,
    #[serde(flatten)]
    pub caller: Caller,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Exit {
    /// That of the `exec` line.
    pub id: ExecId,
    pub path: RawName,
    /// The oldest logs lack it.
    pub verb: Option<String>,
    pub status: Option<i32>,
    /// By name: `"SIGSEGV"`.
    pub signal: Option<String>,
    pub duration_ms: f64,
    #[serde(flatten)]
    pub explanation: Option<Explanation>,
    /// With the cause `refused-read`: the file, if a `read` grant would open it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_path: Option<RawName>,
}

/// A refused read, listing or change. A refused exec has an `exec` line instead.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Denied {
    pub path: RawName,
    pub operation: Operation,
    pub errno: ErrnoName,
    /// How many refusals this line stands for, at least.
    pub count: u64,
    #[serde(flatten)]
    pub caller: Caller,
    pub detail: String,
    pub remedy: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub path: RawName,
    pub change: ChangeKind,
    /// All null after a removal.
    #[serde(flatten)]
    pub now: FileFacts,
    /// `None` for a new file.
    pub was: Option<FileFacts>,
    /// Known when the change came through the mount.
    #[serde(flatten)]
    pub caller: Option<Caller>,
}

/// A file or a directory as it is on disk. `None` is unknown, or does not apply to its type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileFacts {
    /// In octal: `"0550"`.
    pub mode: Option<String>,
    pub owner: Option<Uid>,
    pub group: Option<Gid>,
    pub size: Option<u64>,
    /// In hexadecimal.
    pub sha256: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Installed,
    /// By another file, or by new contents.
    Replaced,
    /// Its mode, owner or ACL.
    Permissions,
    Removed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Start {
    pub version: String,
    pub pid: Pid,
    pub source: RawName,
    pub grants: usize,
    /// The mount was taken over from an earlier daemon.
    pub takeover: bool,
    /// That daemon did not stop in order, so an exec may be `unknown`, or an `exit` line lost.
    pub crashed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StopReason {
    /// A signal stopped the daemon, and it unmounted.
    Signal,
    /// The mount stays, for the next daemon.
    Handover,
    /// The last user of the mount closed it.
    Unmounted,
    #[serde(other)]
    Unknown,
}
