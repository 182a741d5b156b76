//! Reports failures to journald, as `tracing` events: each once, and then how often it came again.

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::backlog;
use crate::log::fold::{FoldReport, RepeatCounter};
use crate::log::record::{Event, Exec, Exit, Record, printable};
use crate::model::{Outcome, Owner, RawName, Shares};

/// The pause after a failure is first reported. It doubles while the failure goes on.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// Failures beyond these are only counted.
const MAX_PER_OWNER: usize = 16;
const MAX_FAILURES: usize = 128;
const MAX_WARNINGS: usize = 8;

/// A hash of subject, owner and result, or `None` for all the failures that found no room.
type FoldKey = Option<u64>;

pub struct JournaldSink {
    mount: RawName,
    state: Mutex<SinkState>,
    changed: Condvar,
}

#[derive(Default)]
struct SinkState {
    folds: HashMap<FoldKey, RepeatCounter>,
    warnings: VecDeque<String>,
    is_emitting: bool,
    closed: bool,
}

impl SinkState {
    /// Returns whether this needs a report now.
    fn add(&mut self, record: &Record, now: Instant) -> bool {
        let mut key = Some(self.folds.hasher().hash_one((
            record.subject(),
            owner_of(record),
            record.result(),
        )));
        if !self.folds.contains_key(&key) && !self.has_room(record) {
            key = None;
        }
        match self.folds.get_mut(&key) {
            Some(fold) => fold.add(record.time),
            None => {
                return self.folds.insert(key, RepeatCounter::new(record.clone(), now)).is_none();
            }
        }
        false
    }

    fn has_room(&self, record: &Record) -> bool {
        let own = owner_of(record);
        let folds = self.folds.iter().filter(|(key, _)| key.is_some());
        let owners = Vec::from_iter(folds.map(|(_, fold)| owner_of(&fold.record)));
        let mut shares = Shares::default();
        owners.iter().for_each(|&owner| shares.add(owner, 1));
        shares.has_room(own, 1, MAX_FAILURES)
            && owners.iter().filter(|&&owner| owner == own).count() < MAX_PER_OWNER
    }

    /// Takes the reports that are due, and forgets the failures that have stopped.
    fn take_due(&mut self, now: Instant) -> Vec<(FoldKey, FoldReport)> {
        let mut due = Vec::new();
        self.folds.retain(|&key, fold| {
            let pause = (fold.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            fold.due > now
                || fold.report(now, pause).map(|report| due.push((key, report))).is_some()
        });
        due.sort_by_key(|(_, report)| report.repeats.first);
        due
    }

    fn next_due(&self) -> Option<Instant> {
        self.folds.values().map(|fold| fold.due).min()
    }
}

impl JournaldSink {
    pub fn new(mountpoint: &Path) -> Self {
        Self { mount: RawName::new(mountpoint), state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn submit(&self, record: &Record) {
        if let Event::Stop { .. } = record.event {
            let now = Instant::now();
            self.state.lock().folds.values_mut().for_each(|fold| fold.due = fold.due.min(now));
            self.changed.notify_all();
        } else if record.event.failure().is_some() && self.state.lock().add(record, Instant::now())
        {
            self.changed.notify_all();
        }
    }

    /// For a thread that must not wait for journald.
    pub fn warn(&self, message: String) {
        let mut state = self.state.lock();
        if state.warnings.len() == MAX_WARNINGS {
            state.warnings.pop_front();
        }
        state.warnings.push_back(message);
        self.changed.notify_all();
    }

    pub fn flush(&self, deadline: Instant) {
        let is_behind = |state: &mut SinkState| {
            state.is_emitting
                || !state.warnings.is_empty()
                || state.next_due().is_some_and(|due| due <= Instant::now())
        };
        self.changed.wait_while_until(&mut self.state.lock(), is_behind, deadline);
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }

    pub fn run(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let due = state.take_due(Instant::now());
            let warnings = std::mem::take(&mut state.warnings);
            state.is_emitting = !due.is_empty() || !warnings.is_empty();
            if state.is_emitting {
                MutexGuard::unlocked(&mut state, || {
                    warnings.iter().for_each(|text| tracing::warn!(mount = %self.mount, "{text}"));
                    due.iter().for_each(emit);
                });
                continue;
            }
            self.changed.notify_all();
            match state.next_due() {
                Some(due) => _ = self.changed.wait_until(&mut state, due),
                None => self.changed.wait(&mut state),
            }
        }
    }
}

fn owner_of(record: &Record) -> Owner {
    backlog::owner(record.uid(), record.workload())
}

fn emit((key, FoldReport { record, repeats, is_first }): &(FoldKey, FoldReport)) {
    let mount = &record.mount;
    let count = repeats.count;
    let uid = record.uid().map(|uid| uid.0);
    let by = uid.map(|uid| format!(" for uid {uid}")).unwrap_or_default();
    let times = match (is_first, count) {
        (true, 1) => String::new(),
        (true, _) => format!(" ({count} times)"),
        (false, 1) => " (once more)".into(),
        (false, _) => format!(" ({count} more times)"),
    };
    match &record.event {
        Event::Exec(Exec { path, caller, diagnosis, .. }) if key.is_some() => {
            let how = match diagnosis.outcome {
                Outcome::Failed => "failed",
                Outcome::Started => "started but cannot work",
                Outcome::Unknown => "could not be followed",
            };
            tracing::warn!(
                %mount, %path, uid, cause = %diagnosis.cause, count,
                exec_errno = diagnosis.errno.as_ref().map(tracing::field::display),
                exe = caller.exe.as_ref().map(tracing::field::display),
                container = caller.workload.container.as_ref().map(tracing::field::display),
                detail = diagnosis.detail.as_deref().map(printable),
                remedy = diagnosis.remedy.as_deref().map(printable),
                "exec of {path}{by} {how}: {}{times}", diagnosis.cause
            );
        }
        Event::Exit(Exit { path, status, signal, explanation, .. }) if key.is_some() => {
            let end = signal.clone().unwrap_or(format!("status {}", status.unwrap_or_default()));
            let cause = explanation.as_ref().map(|known| known.cause.as_str());
            let why = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
            tracing::warn!(
                %mount, %path, uid, count, status, signal, cause,
                detail = explanation.as_ref().map(|known| printable(&known.detail)),
                remedy = explanation.as_ref().map(|known| printable(&known.remedy)),
                "{path} started{by} and ended with {end}{why}{times}"
            );
        }
        _ => tracing::warn!(%mount, count, "other execs failed too{times}: see `execfs log`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Cause;
    use crate::sample_records::{exec, record};

    /// The counts that are reported when one user fails once a second for a day, on `path(second)`.
    fn a_day(path: impl Fn(u64) -> String) -> Vec<u64> {
        let mut state = SinkState::default();
        let start = Instant::now();
        let mut counts = Vec::new();
        for second in 0..90_000 {
            let now = start + Duration::from_secs(second);
            if second < 86_400 {
                state.add(&record(exec(1, &path(second), Cause::Busy)), now);
            }
            counts.extend(state.take_due(now).iter().map(|(_, report)| report.repeats.count));
        }
        assert_eq!(counts.iter().sum::<u64>(), 86_400);
        counts
    }

    #[test]
    fn a_day_of_one_failure_is_reported_about_once_an_hour() {
        let counts = a_day(|_| "a/b".into());
        assert_eq!((&counts[..3], counts.len()), (&[1, 60, 120][..], 30));
    }

    #[test]
    fn ever_new_paths_are_mostly_only_counted() {
        assert!(a_day(|second| second.to_string()).len() <= (MAX_PER_OWNER + 1) * 24 * 60);
    }
}
