//! Reads a [`Record`] from JSON that any release may have written.
//!
//! A derived `Deserialize` would buffer each line three times, for its tag and its flattened
//! structs. So the fields of all events are read in one pass, and then sorted into their event.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de};

use super::record::{
    Change, ChangeKind, Denied, Event, Exec, ExecId, Exit, FileFacts, NO_ID, Record, Start,
    StopReason,
};
use crate::model::{
    Caller, Cause, Diagnosis, ErrnoName, Explanation, Gid, Operation, Outcome, Pid, RawName, Uid,
    Workload,
};

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EventName {
    Exec,
    Exit,
    Denied,
    Change,
    Lost,
    Start,
    Reload,
    Stop,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Default, Deserialize)]
struct Fields {
    time: Timestamp,
    event: EventName,
    v: Option<u32>,
    host: Option<RawName>,
    mount: Option<RawName>,
    id: Option<String>,
    path: Option<RawName>,
    verb: Option<String>,
    for_pod: Option<RawName>,
    pid: Option<Pid>,
    uid: Option<Uid>,
    gid: Option<Gid>,
    groups: Option<Vec<Gid>>,
    exe: Option<RawName>,
    container: Option<RawName>,
    pod_uid: Option<RawName>,
    pod: Option<RawName>,
    container_name: Option<RawName>,
    unit: Option<RawName>,
    outcome: Option<Outcome>,
    errno: Option<ErrnoName>,
    cause: Option<Cause>,
    grant: Option<String>,
    detail: Option<String>,
    remedy: Option<String>,
    grantable: Option<bool>,
    status: Option<i32>,
    signal: Option<String>,
    duration_ms: Option<f64>,
    refused_path: Option<RawName>,
    operation: Option<Operation>,
    change: Option<ChangeKind>,
    mode: Option<String>,
    owner: Option<Uid>,
    group: Option<Gid>,
    size: Option<u64>,
    sha256: Option<String>,
    was: Option<FileFacts>,
    count: Option<u64>,
    version: Option<String>,
    source: Option<RawName>,
    grants: Option<usize>,
    takeover: Option<bool>,
    crashed: Option<bool>,
    error: Option<String>,
    reason: Option<StopReason>,
}

impl Record {
    /// Fails for a torn line, and for one that execfs did not write.
    pub fn parse(line: &str) -> serde_json::Result<Self> {
        /// All that can be relied on in an event from a later release.
        #[derive(Deserialize)]
        struct Header {
            time: Timestamp,
            event: EventName,
        }
        if !line.starts_with('{') {
            return Err(de::Error::custom("it is not a JSON object"));
        }
        serde_json::from_str(line).or_else(|error| match serde_json::from_str(line) {
            Ok(Header { time, event: EventName::Unknown }) => {
                Fields { time, ..Fields::default() }.into_record()
            }
            _ => Err(error),
        })
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::deserialize(deserializer)?.into_record()
    }
}

impl Fields {
    /// Only an exec's path and outcome are required.
    fn into_record<E: de::Error>(self) -> Result<Record, E> {
        let id = ExecId(self.id.unwrap_or_default());
        let grants = self.grants.unwrap_or_default();
        let caller = Caller {
            pid: self.pid,
            uid: self.uid.unwrap_or(Uid(NO_ID)),
            gid: self.gid.unwrap_or(Gid(NO_ID)),
            groups: self.groups,
            exe: self.exe,
            workload: Workload {
                container: self.container,
                pod_uid: self.pod_uid,
                pod: self.pod,
                container_name: self.container_name,
                unit: self.unit,
            },
        };
        let event = match self.event {
            EventName::Exec => Event::Exec(Exec {
                id,
                path: self.path.ok_or_else(|| E::missing_field("path"))?,
                verb: self.verb,
                for_pod: self.for_pod,
                caller,
                diagnosis: Diagnosis {
                    outcome: self.outcome.ok_or_else(|| E::missing_field("outcome"))?,
                    errno: self.errno,
                    cause: self.cause.unwrap_or(Cause::Unknown),
                    grant: self.grant,
                    detail: self.detail,
                    remedy: self.remedy,
                    grantable: self.grantable,
                },
            }),
            EventName::Exit => Event::Exit(Exit {
                id,
                path: self.path.unwrap_or_default(),
                verb: self.verb,
                status: self.status,
                signal: self.signal,
                duration_ms: self.duration_ms.unwrap_or_default(),
                explanation: self.cause.map(|cause| Explanation {
                    cause,
                    detail: self.detail.unwrap_or_default(),
                    remedy: self.remedy.unwrap_or_default(),
                }),
                refused_path: self.refused_path,
            }),
            EventName::Denied => Event::Denied(Denied {
                path: self.path.unwrap_or_default(),
                operation: self.operation.unwrap_or(Operation::Unknown),
                errno: self.errno.unwrap_or(ErrnoName::Eacces),
                count: self.count.unwrap_or(1),
                caller,
                detail: self.detail.unwrap_or_default(),
                remedy: self.remedy.unwrap_or_default(),
            }),
            EventName::Change => Event::Change(Change {
                path: self.path.unwrap_or_default(),
                change: self.change.unwrap_or(ChangeKind::Unknown),
                now: FileFacts {
                    mode: self.mode,
                    owner: self.owner,
                    group: self.group,
                    size: self.size,
                    sha256: self.sha256,
                },
                was: self.was,
                caller: self.uid.map(|_| caller),
            }),
            EventName::Lost => Event::Lost { count: self.count.unwrap_or_default() },
            EventName::Start => Event::Start(Start {
                version: self.version.unwrap_or_default(),
                pid: self.pid.unwrap_or(Pid(0)),
                source: self.source.unwrap_or_default(),
                grants,
                takeover: self.takeover.unwrap_or_default(),
                crashed: self.crashed.unwrap_or_default(),
            }),
            EventName::Reload => Event::Reload { grants, error: self.error },
            EventName::Stop => Event::Stop { reason: self.reason.unwrap_or(StopReason::Unknown) },
            EventName::Unknown => Event::Unknown,
        };
        Ok(Record {
            v: self.v.unwrap_or_default(),
            time: self.time,
            host: self.host.unwrap_or_default(),
            mount: self.mount.unwrap_or_default(),
            event,
            started_by: None,
        })
    }
}
