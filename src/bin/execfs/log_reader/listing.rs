//! Folds records into the rows of `execfs log`, also when other rows come between the repeats.
//!
//! A fold ends when anything changes: a driver, the policy, or how the same call turns out. So the
//! last row about a call always shows its latest result.

use std::time::{Duration, Instant};

use crate::log::fold::{FoldReport, RepeatCounter};
use crate::log::record::{Event, Record, Start};

const MAX_OPEN: usize = 32;
/// While following, how long the repeats of a row that is on the screen are gathered.
const PAUSE: Duration = Duration::from_secs(10);

/// The folds that can still take repeats, oldest first. Each method returns the rows to print.
#[derive(Default)]
pub struct Listing(Vec<RepeatCounter>);

impl Listing {
    pub fn add(&mut self, record: Record) -> Vec<FoldReport> {
        // A refusal changes nothing either, so it ends no fold.
        let is_call = record.event.cause().is_some() || matches!(record.event, Event::Denied(_));
        // Any other event is folded only with the one just before it.
        let may_fold = is_call || self.0.len() == 1;
        let ended = match self.0.iter().position(|fold| is_same_call(&fold.record, &record)) {
            Some(index) if may_fold && is_same_row(&self.0[index].record, &record) => {
                self.0[index].add(record.time);
                return Vec::new();
            }
            None if is_call => usize::from(self.0.len() == MAX_OPEN),
            _ => self.0.len(),
        };
        let now = Instant::now();
        self.0.push(RepeatCounter::new(record, now));
        self.0.drain(..ended).filter_map(|mut fold| fold.report(now, PAUSE)).collect()
    }

    /// New rows, and the repeats that have waited long enough. With `all`, every repeat.
    pub fn take_due(&mut self, all: bool) -> Vec<FoldReport> {
        let now = Instant::now();
        let due = self.0.iter_mut().filter(|fold| all || fold.due <= now);
        due.filter_map(|fold| fold.report(now, PAUSE)).collect()
    }
}

/// The table also shows the verb, the pod that a call is for, and the caller's program and its
/// pod or unit.
fn is_same_call(a: &Record, b: &Record) -> bool {
    let same_place = match (a.workload(), b.workload()) {
        (Some(a), Some(b)) => {
            a.pod == b.pod && a.container_name == b.container_name && a.unit == b.unit
        }
        (a, b) => a == b,
    };
    a.subject() == b.subject()
        && a.verb() == b.verb()
        && a.exe() == b.exe()
        && a.for_pod() == b.for_pod()
        && same_place
}

/// Ids, pids and durations may differ.
fn is_same_row(a: &Record, b: &Record) -> bool {
    match (&a.event, &b.event) {
        (Event::Exec(a), Event::Exec(b)) => a.diagnosis == b.diagnosis,
        (Event::Denied(a), Event::Denied(b)) => (&a.detail, a.count, b.count) == (&b.detail, 1, 1),
        (Event::Exit(_), _) => a.result() == b.result(),
        (Event::Change(a), Event::Change(b)) => a.change == b.change && a.now == b.now,
        (Event::Start(one), Event::Start(other)) => {
            a.mount == b.mount && *one == Start { pid: one.pid, ..other.clone() }
        }
        (a, b) => a == b,
    }
}
