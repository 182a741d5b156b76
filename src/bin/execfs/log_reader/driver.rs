//! The summary of one path as one user tried it from one pod or service: each failure, and whether it is over.

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::wording;
use crate::log::failure::{Failure, LoggedCause};
use crate::log::fold::Repeats;
use crate::log::record::{ChangeKind, Event, ExecId, NO_ID, Record};
use crate::model::{Cause, ErrnoName, Gid, Outcome, RawName, Uid, Workload};

const MAX_FAILURES: usize = 16;
/// How long after a change its line may be written. Any more means that the clock was set back.
const MAX_CHANGE_DELAY: SignedDuration = SignedDuration::from_secs(2);

/// Of a record in the log. Unlike its time, this keeps its order when the clock is set back.
pub(super) type Position = u64;

/// Worst first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DriverState {
    /// A call has not ended in time. Only the daemon knows this.
    Hung,
    Failing,
    Unknown,
    /// Another failure has taken its place.
    Superseded,
    /// The file has been removed, and no exec has failed since.
    Removed,
    #[serde(rename = "cured")]
    Resolved,
    #[default]
    Ok,
}

#[derive(Default, Serialize)]
pub struct DriverSummary {
    pub mount: RawName,
    pub path: RawName,
    pub uid: Option<Uid>,
    // These four describe the first caller, or the one that met the latest failure.
    pub gid: Option<Gid>,
    pub groups: Option<Vec<Gid>>,
    pub exe: Option<RawName>,
    #[serde(flatten)]
    pub workload: Workload,
    pub state: DriverState,
    pub execs: u64,
    pub started: u64,
    pub failed: u64,
    pub unknown: u64,
    pub failed_exits: u64,
    /// The last call that started, until its `exit` line is read.
    #[serde(skip)]
    pub unfinished: Option<ExecId>,
    pub first: Timestamp,
    pub last: Timestamp,
    /// The latest last.
    #[serde(rename = "problems")]
    pub failures: Vec<FailureSummary>,
    /// What has happened since a failure, with no exec after it.
    pub changed_since: Option<LastChange>,
    #[serde(skip)]
    pub(super) last_exec: Position,
    #[serde(skip)]
    pub(super) last_start: Option<(Position, Timestamp)>,
}

#[derive(Serialize)]
pub struct FailureSummary {
    pub cause: LoggedCause,
    pub errno: Option<ErrnoName>,
    /// Of a failed exit: a driver may fail one verb and not another.
    pub verb: Option<String>,
    /// Of the latest failed exit.
    pub duration_ms: Option<f64>,
    pub state: DriverState,
    #[serde(flatten)]
    pub repeats: Repeats,
    #[serde(rename = "cured")]
    pub resolved: Option<Timestamp>,
    pub detail: Option<String>,
    pub remedy: Option<String>,
    /// What changed just before it last began.
    pub began_after: Option<LastChange>,
    /// When it last began.
    #[serde(skip)]
    began: Timestamp,
    #[serde(skip)]
    pub is_exit: bool,
    /// Of a failed exit.
    #[serde(skip)]
    pub status: Option<i32>,
    #[serde(skip)]
    pub grantable: Option<bool>,
    /// Of a `refused-read` that a `read` grant would cure.
    #[serde(skip)]
    pub refused_path: Option<RawName>,
    #[serde(skip)]
    pub(super) position: Position,
}

#[derive(Clone, Serialize)]
pub struct LastChange {
    pub time: Timestamp,
    pub change: Changed,
    pub mode: Option<String>,
    /// False for a file beside a plugin, such as a scratch file.
    #[serde(skip)]
    pub(super) may_be_plugin: bool,
    #[serde(skip)]
    pub(super) position: Position,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Changed {
    PolicyReloaded,
    DaemonStarted,
    /// The mode, owner or ACL of the directory that the plugin is in.
    DirectoryPermissions,
    #[serde(untagged)]
    Driver(ChangeKind),
}

impl DriverSummary {
    pub(super) fn new(record: &Record, path: &RawName) -> Self {
        let mut driver = Self { path: path.clone(), uid: record.uid(), ..Self::default() };
        driver.mount = record.mount.clone();
        driver.first = record.time;
        driver.last = record.time;
        driver.set_caller(record);
        driver
    }

    /// `last_change` gives the latest change after a position. Returns whether a failure began.
    pub(super) fn add(
        &mut self,
        record: &Record,
        position: Position,
        cause: &LoggedCause,
        last_change: impl Fn(Option<Position>) -> Option<LastChange>,
    ) -> bool {
        let failure = record.event.failure();
        let is_exit = matches!(record.event, Event::Exit(_));
        let verb = record.verb().filter(|_| is_exit);
        let mut same = None;
        for (index, earlier) in self.failures.iter_mut().enumerate() {
            match earlier.state {
                // An exec shows only how execs go, and an exit only how its verb ends.
                _ if earlier.is_exit != is_exit || earlier.verb.as_deref() != verb => {}
                _ if failure.is_some() && earlier.cause == *cause => same = Some(index),
                DriverState::Resolved => {}
                _ if *cause == LoggedCause::Exec(Cause::Unknown) => {}
                _ if failure.is_some() => earlier.state = DriverState::Superseded,
                _ => earlier.resolve(record.time),
            }
        }
        let previous_exec = (self.execs > 0).then_some(self.last_exec);
        self.count(record, position);
        let Some(failure) = failure else { return false };

        let earlier = same.and_then(|index| self.failures.get_mut(index));
        if earlier.is_some_and(|earlier| earlier.add_repeat(failure, record, position)) {
            return false;
        }
        let mut repeats = Repeats::once(record.time);
        if let Some(index) = same {
            repeats = self.failures.remove(index).repeats;
            repeats.add(record.time);
        }
        self.failures.drain(..self.failures.len().saturating_sub(MAX_FAILURES - 1));
        self.failures.push(FailureSummary {
            cause: cause.clone(),
            errno: failure.diagnosis().and_then(|exec| exec.errno.clone()),
            verb: verb.map(String::from),
            duration_ms: duration_ms(record),
            is_exit,
            status: if let Failure::ExitStatus(status) = failure { Some(status) } else { None },
            state: if failure.is_certain() { DriverState::Failing } else { DriverState::Unknown },
            repeats,
            resolved: None,
            detail: wording::detail(failure).map(String::from),
            remedy: wording::remedy(failure).map(String::from),
            began_after: last_change(previous_exec),
            began: record.time,
            grantable: failure.diagnosis().and_then(|exec| exec.grantable),
            refused_path: match &record.event {
                Event::Exit(exit) => exit.refused_path.clone(),
                _ => None,
            },
            position,
        });
        self.set_caller(record);
        true
    }

    /// The line of a change waits for more changes, so the execs that met it may come first in the
    /// log. This moves them after it.
    pub(super) fn add_earlier_change(&mut self, change: &LastChange) {
        let follows = |time: Timestamp| {
            time > change.time && time.duration_since(change.time) <= MAX_CHANGE_DELAY
        };
        if !follows(self.last) {
            return;
        }
        self.last_exec = change.position;
        for failure in self.unresolved().filter(|failure| follows(failure.repeats.last)) {
            failure.position = change.position;
            if follows(failure.began) {
                failure.began_after = Some(change.clone());
            }
        }
    }

    fn set_caller(&mut self, record: &Record) {
        if let Some(workload) = record.workload() {
            self.exe = record.exe().cloned();
            self.workload.clone_from(workload);
        }
        let Some(caller) = record.caller() else { return };
        self.gid = Some(caller.gid).filter(|gid| gid.0 != NO_ID);
        self.groups.clone_from(&caller.groups);
    }

    fn count(&mut self, record: &Record, position: Position) {
        if let Event::Exit(exit) = &record.event {
            self.unfinished.take_if(|id| *id == exit.id);
        }
        let Event::Exec(exec) = &record.event else {
            self.failed_exits += u64::from(record.event.failure().is_some());
            return;
        };
        self.execs += 1;
        self.last_exec = position;
        self.first = self.first.min(record.time);
        self.last = self.last.max(record.time);
        match exec.diagnosis.outcome {
            Outcome::Started => {
                self.started += 1;
                self.unfinished = Some(exec.id.clone());
                self.last_start = Some((position, record.time));
            }
            Outcome::Failed => self.failed += 1,
            Outcome::Unknown => self.unknown += 1,
        }
    }

    fn unresolved(&mut self) -> impl Iterator<Item = &mut FailureSummary> {
        self.failures.iter_mut().filter(|failure| failure.resolved.is_none())
    }

    pub(super) fn resolve(&mut self, time: Timestamp) {
        self.unresolved().for_each(|failure| failure.resolve(time));
    }

    /// For a good call that may have been by the same caller. An exec shows nothing about exits.
    pub(super) fn resolve_by(&mut self, record: &Record) {
        let is_exit = matches!(record.event, Event::Exit(_));
        for failure in self.unresolved().filter(|failure| failure.is_exit == is_exit) {
            if failure.verb.is_none() || failure.verb.as_deref() == record.verb() {
                failure.resolve(record.time);
            }
        }
    }

    /// Works out `state`. `removed` is the position of the file's removal, if the file is gone.
    pub(super) fn conclude(&mut self, removed: Option<Position>) {
        self.failures.sort_by_key(|failure| failure.position);
        for failure in self.unresolved() {
            if removed.is_some_and(|removed| failure.is_exit || failure.position < removed) {
                failure.state = DriverState::Removed;
            }
        }
        let states = self.failures.iter().map(|failure| failure.state);
        self.state = states.chain(removed.map(|_| DriverState::Removed)).min().unwrap_or_default();
        // Nobody has seen that call end well.
        if self.unfinished.is_some() && self.state == DriverState::Ok {
            self.state = DriverState::Unknown;
        }
    }

    /// An estimate of the memory that this takes up.
    pub(super) fn bytes(&self) -> usize {
        let names = self.exe.iter().chain([&self.mount, &self.path, &self.path]);
        let failures = self.failures.iter().map(|failure| {
            let sentences = failure.detail.iter().chain(&failure.remedy).map(String::len);
            let errno = failure.errno.as_ref().map_or(0, |errno| errno.as_str().len());
            let codes = failure.cause.to_string().len() + errno;
            2 * size_of::<FailureSummary>() + codes + sentences.sum::<usize>()
        });
        4 * size_of::<Self>()
            + self.groups.as_deref().map_or(0, size_of_val)
            + 2 * self.workload.bytes()
            + names.map(|name| name.as_bytes().len()).chain(failures).sum::<usize>()
    }
}

impl FailureSummary {
    pub fn is_unresolved(&self) -> bool {
        self.state <= DriverState::Unknown
    }

    /// Counts `failure` and returns true, unless this one was over or had another detail.
    fn add_repeat(&mut self, failure: Failure, record: &Record, position: Position) -> bool {
        let is_repeat =
            self.is_unresolved() && self.detail.as_deref() == wording::detail(failure).as_deref();
        if is_repeat {
            self.repeats.add(record.time);
            self.duration_ms = duration_ms(record);
            self.position = position;
            // These can change while the detail does not, as when a hard link is removed.
            if let Some(exec) = failure.diagnosis() {
                self.remedy.clone_from(&exec.remedy);
                self.grantable = exec.grantable;
            }
        }
        is_repeat
    }

    fn resolve(&mut self, time: Timestamp) {
        self.state = DriverState::Resolved;
        self.resolved = Some(time);
    }
}

fn duration_ms(record: &Record) -> Option<f64> {
    if let Event::Exit(exit) = &record.event { Some(exit.duration_ms) } else { None }
}
