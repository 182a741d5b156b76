//! Lines of the log, for the unit tests of the library and of the binary.

use jiff::Timestamp;

use crate::log::record::{Event, Exec, ExecId, Record, VERSION};
use crate::model::{Caller, Cause, Diagnosis, Gid, Outcome, RawName, Uid};

pub fn exec(uid: u32, path: &str, cause: Cause) -> Event {
    let outcome = if cause == Cause::Ok { Outcome::Started } else { Outcome::Failed };
    Event::Exec(Exec {
        id: ExecId(fastrand::u64(..).to_string()),
        path: RawName::new(path),
        verb: None,
        for_pod: None,
        caller: Caller::anonymous(Uid(uid), Gid(uid)),
        diagnosis: Diagnosis { outcome, cause, ..Diagnosis::unknown("detail", "remedy") },
    })
}

/// An exec by a caller who has put `name` wherever it can.
pub fn exec_named(name: &RawName) -> Exec {
    let Event::Exec(mut exec) = exec(1, "", Cause::MissingFile) else { unreachable!() };
    exec.id.0 = "1".into();
    (exec.path, exec.caller.exe) = (name.clone(), Some(name.clone()));
    (exec.diagnosis.detail, exec.diagnosis.remedy) = (Some(name.shell()), Some(name.to_string()));
    exec
}

pub fn record(event: Event) -> Record {
    let (host, mount) = (RawName::new("node1"), RawName::new("/mnt"));
    Record { v: VERSION, time: Timestamp::UNIX_EPOCH, host, mount, event, started_by: None }
}
