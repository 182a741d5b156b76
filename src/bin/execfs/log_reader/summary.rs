//! The summary of a log: for each driver and caller, what went wrong and whether it still does.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use jiff::Timestamp;
use lru::LruCache;
use serde::Serialize;

use super::driver::{Changed, DriverState, DriverSummary, LastChange, Position};
use crate::log::record::{Change, ChangeKind, Event, Record};
use crate::model::{Outcome, RawName, Uid, Workload};

/// Roughly what the drivers may take up. On reaching it, the less busy half is dropped.
const MAX_BYTES: usize = 8 << 20;
const MAX_CHANGES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// The daemon logs changes two levels deep. A longer path could only use up memory.
const MAX_CHANGED_PATH_BYTES: usize = 512;

#[derive(Default, Serialize)]
pub struct Summary {
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
    pub execs: u64,
    pub failed: u64,
    /// Records that never reached the log.
    pub lost: u64,
    /// Events of a later release.
    pub not_understood: u64,
    /// Execs of paths that there was no room for.
    pub omitted: u64,
    /// The oldest records come from the history, which leaves out repeats.
    #[serde(rename = "thinned")]
    pub from_history: bool,
    pub drivers: Vec<DriverSummary>,
    /// The plugins whose last change was their removal.
    pub removed: Vec<RawName>,
}

impl Summary {
    /// Adds that of another log.
    pub fn merge(&mut self, other: Self) {
        self.first = self.first.into_iter().chain(other.first).min();
        self.last = self.last.max(other.last);
        self.execs += other.execs;
        self.failed += other.failed;
        self.lost = self.lost.saturating_add(other.lost);
        self.not_understood += other.not_understood;
        self.omitted += other.omitted;
        self.from_history |= other.from_history;
        self.drivers.extend(other.drivers);
        self.removed.extend(other.removed);
        self.sort();
    }

    pub fn mark_hung(&mut self, is_hung: impl Fn(&DriverSummary) -> bool) {
        self.drivers
            .iter_mut()
            .filter(|driver| is_hung(driver))
            .for_each(|driver| driver.state = DriverState::Hung);
        self.sort();
    }

    fn sort(&mut self) {
        self.drivers.sort_by_key(|driver| {
            // A call that may just be running is of less interest than a fault that was cured.
            let has_no_fault = driver.state == DriverState::Unknown && driver.failures.is_empty();
            let rank = if has_no_fault { DriverState::Ok } else { driver.state };
            (rank, driver.state, Reverse(driver.failed + driver.failed_exits))
        });
    }
}

/// A user, and its pod or service.
type CallerKey = (Option<Uid>, Option<RawName>);
type ByPath = BTreeMap<RawName, DriverSummary>;

pub struct SummaryBuilder {
    summary: Summary,
    position: Position,
    drivers: BTreeMap<CallerKey, ByPath>,
    /// An upper estimate of the memory that `drivers` takes up.
    bytes: usize,
    driver_changes: LruCache<RawName, LastChange>,
    policy_change: Option<LastChange>,
}

impl SummaryBuilder {
    pub fn new(from_history: bool) -> Self {
        Self {
            summary: Summary { from_history, ..Summary::default() },
            position: 0,
            drivers: BTreeMap::new(),
            bytes: 0,
            driver_changes: LruCache::new(MAX_CHANGES),
            policy_change: None,
        }
    }

    pub fn add(&mut self, record: &Record) {
        let time = record.time;
        self.position += 1;
        let position = self.position;
        let summary = &mut self.summary;
        summary.first = Some(summary.first.map_or(time, |first| first.min(time)));
        summary.last = summary.last.max(Some(time));
        let policy =
            |change| Some(LastChange { time, change, mode: None, may_be_plugin: false, position });
        match &record.event {
            Event::Exec(exec) => {
                summary.execs += 1;
                summary.failed += u64::from(exec.diagnosis.outcome == Outcome::Failed);
                self.add_call(record, &exec.path);
            }
            Event::Exit(exit) => self.add_call(record, &exit.path),
            Event::Change(change) if change.path.as_bytes().len() > MAX_CHANGED_PATH_BYTES => {}
            Event::Change(change) => {
                let last = LastChange {
                    time,
                    change: Changed::Driver(change.change),
                    mode: change.now.mode.clone(),
                    may_be_plugin: may_be_plugin(change),
                    position,
                };
                let drivers = self.drivers.values_mut().filter_map(|all| all.get_mut(&change.path));
                drivers.for_each(|driver| driver.add_earlier_change(&last));
                self.driver_changes.put(change.path.clone(), last);
            }
            Event::Reload { error: None, .. } => {
                self.policy_change = policy(Changed::PolicyReloaded)
            }
            Event::Start(_) => self.policy_change = policy(Changed::DaemonStarted),
            Event::Lost { count } => summary.lost = summary.lost.saturating_add(*count),
            Event::Unknown => summary.not_understood += 1,
            Event::Denied(_) | Event::Reload { .. } | Event::Stop { .. } => {}
        }
    }

    pub fn finish(mut self) -> Summary {
        for drivers in std::mem::take(&mut self.drivers).into_values() {
            let starts =
                Vec::from_iter(drivers.keys().map(|path| last_start_below(&drivers, path)));
            for (mut driver, start) in drivers.into_values().zip(starts) {
                if let Some((_, time)) = start.filter(|&(position, _)| position > driver.last_exec)
                {
                    driver.resolve(time);
                }
                let removal =
                    self.driver_changes.peek(&driver.path).filter(|change| is_removal(change));
                driver.conclude(removal.map(|change| change.position));
                let is_refused = driver
                    .failures
                    .iter()
                    .any(|failure| failure.is_unresolved() && failure.cause.is_refusal());
                let access = access_change(&self.driver_changes, &self.policy_change, &driver.path);
                let changes = [
                    self.driver_changes.peek(&driver.path),
                    access.as_ref().filter(|_| is_refused),
                ];
                driver.changed_since = latest(changes, Some(driver.last_exec)).filter(|_| {
                    matches!(driver.state, DriverState::Failing | DriverState::Removed)
                });
                self.summary.drivers.push(driver);
            }
        }
        let removed = self
            .driver_changes
            .iter()
            .filter(|(_, change)| is_removal(change) && change.may_be_plugin);
        self.summary.removed = removed.map(|(path, _)| path.clone()).collect();
        self.summary.sort();
        self.summary
    }

    fn add_call(&mut self, record: &Record, path: &RawName) {
        let Some(cause) = record.event.cause() else { return };
        let key = (record.uid(), record.workload().and_then(Workload::lasting_name).cloned());
        if record.event.failure().is_none() {
            // A line does not name its caller in full if that was not inspected, or has been
            // rotated away. Any call that may be by the same caller ends such a failure.
            for vague in [(None, None), (key.0, None)].iter().filter(|vague| **vague != key) {
                if let Some(driver) =
                    self.drivers.get_mut(vague).and_then(|by_path| by_path.get_mut(path))
                {
                    driver.resolve_by(record);
                }
            }
        }
        let drivers = self.drivers.entry(key).or_default();
        if record.uid().is_none()
            && matches!(record.event, Event::Exit(_))
            && record.event.failure().is_none()
        {
            return drivers.get_mut(path).into_iter().for_each(|driver| driver.resolve_by(record));
        }
        let (driver, is_new) = match drivers.get_mut(path) {
            Some(driver) => (driver, false),
            None => (drivers.entry(path.clone()).or_insert(DriverSummary::new(record, path)), true),
        };
        let last_change = |since: Option<Position>| {
            // A change of access can cause only a refusal, and only if there was an exec before it.
            let access = access_change(&self.driver_changes, &self.policy_change, path);
            let access = access.filter(|_| since.is_some() && cause.is_refusal());
            latest([self.driver_changes.peek(path), access.as_ref()], since)
        };
        if driver.add(record, self.position, &cause, last_change) || is_new {
            self.bytes += driver.bytes();
        }
        if self.bytes > MAX_BYTES {
            self.prune();
        }
    }

    /// Keeps every user's busiest path, then every user's second, and so on while there is room.
    fn prune(&mut self) {
        let mut ranked = Vec::new();
        for drivers in std::mem::take(&mut self.drivers).into_values() {
            let mut drivers = Vec::from_iter(drivers.into_values().map(Box::new));
            drivers.sort_by_key(|driver| Reverse((driver.execs, driver.last)));
            ranked.extend(drivers.into_iter().enumerate());
        }
        ranked.sort_by_key(|(rank, driver)| (*rank, Reverse((driver.execs, driver.last))));
        self.bytes = 0;
        for (_, driver) in ranked {
            if self.bytes < MAX_BYTES / 2 {
                self.bytes += driver.bytes();
                let key = (driver.uid, driver.workload.lasting_name().cloned());
                self.drivers.entry(key).or_default().insert(driver.path.clone(), *driver);
            } else {
                self.summary.omitted += driver.execs;
            }
        }
    }
}

/// A line does not say what the file is. Those of execfs 0.1 have no `was`, and are all of plugins.
fn may_be_plugin(change: &Change) -> bool {
    let is_hidden =
        change.path.as_path().iter().any(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_executable =
        |mode: &str| u32::from_str_radix(mode, 8).is_ok_and(|mode| mode & 0o111 != 0);
    !is_hidden && change.was.as_ref().and_then(|was| was.mode.as_deref()).is_none_or(is_executable)
}

/// The last change to the policy, or to the permissions of the directory that `plugin` is in.
fn access_change(
    changes: &LruCache<RawName, LastChange>,
    policy: &Option<LastChange>,
    plugin: &RawName,
) -> Option<LastChange> {
    let directory = plugin.as_path().parent().filter(|path| !path.as_os_str().is_empty());
    let directory = changes.peek(&RawName::new(directory.unwrap_or(Path::new("."))));
    let directory = directory
        .filter(|last| matches!(last.change, Changed::Driver(ChangeKind::Permissions)))
        .map(|last| LastChange { change: Changed::DirectoryPermissions, ..last.clone() });
    latest([directory.as_ref(), policy.as_ref()], None)
}

fn is_removal(change: &LastChange) -> bool {
    matches!(change.change, Changed::Driver(ChangeKind::Removed))
}

fn latest(changes: [Option<&LastChange>; 2], since: Option<Position>) -> Option<LastChange> {
    let later = changes.into_iter().flatten().filter(|change| Some(change.position) > since);
    later.max_by_key(|change| change.position).cloned()
}

/// A refusal names only the directory if the caller's memory was not read.
fn last_start_below(drivers: &ByPath, directory: &RawName) -> Option<(Position, Timestamp)> {
    // "0" is the byte after "/".
    let bound = |end: &[u8]| RawName::from_bytes(&[directory.as_bytes(), end].concat());
    drivers.range(bound(b"/")..bound(b"0")).filter_map(|(_, driver)| driver.last_start).max()
}
