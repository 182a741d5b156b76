//! Writes the `denied` lines, and keeps a caller that is refused all the time from flooding the log.
//!
//! The first refusal of an operation on a path gets its line at once. Its repeats are counted, and
//! get one more line at the end of the minute. So do all of an owner's refusals beyond the first few.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::log::record::{Denied, Event, NO_ID};
use crate::log::write::Log;
use crate::model::{Owner, Pid, Uid};
use crate::sys::threads;

const PERIOD: Duration = Duration::from_secs(60);
/// How many different refusals of one owner get lines of their own in a period.
const MAX_LINES: usize = 32;
/// Further owners are counted as one.
const MAX_OWNERS: usize = 64;

pub struct DeniedLines {
    log: Arc<Log>,
    /// Of this period. An owner's entry after the first [`MAX_LINES`] is for all its other refusals.
    seen: Mutex<HashMap<Owner, Vec<Seen>>>,
}

struct Seen {
    /// The latest refusal. Its `count` is of those that no line has yet.
    latest: Denied,
    time: Timestamp,
    thread: Option<Pid>,
}

impl DeniedLines {
    pub fn new(log: Arc<Log>) -> Arc<Self> {
        Arc::new(Self { log, seen: Mutex::default() })
    }

    /// With `may_be_seen_twice`, a repeat by the same `thread` may be the same call, and is not
    /// counted.
    pub fn add(self: &Arc<Self>, denied: Denied, thread: Option<Pid>, may_be_seen_twice: bool) {
        let (mut all, time) = (self.seen.lock(), Timestamp::now());
        if all.is_empty() {
            let lines = Arc::clone(self);
            _ = threads::spawn("denied", move || {
                std::thread::sleep(PERIOD);
                lines.flush();
            });
        }
        let owner = Owner::of(denied.caller.uid, &denied.caller.workload);
        let has_room = all.len() < MAX_OWNERS || all.contains_key(&owner);
        let seen = all.entry(if has_room { owner } else { Uid(NO_ID).into() }).or_default();
        let is_same = |earlier: &Denied| {
            (&earlier.path, earlier.operation, &earlier.errno, earlier.caller.uid)
                == (&denied.path, denied.operation, &denied.errno, denied.caller.uid)
        };
        let position = seen.iter().position(|seen| is_same(&seen.latest)).unwrap_or(MAX_LINES);
        let is_full = seen.len() == MAX_LINES;
        match seen.get_mut(position) {
            Some(seen) if may_be_seen_twice && seen.thread == thread && is_same(&seen.latest) => {}
            Some(seen) => {
                *seen = Seen {
                    latest: Denied { count: seen.latest.count + 1, ..denied },
                    time,
                    thread,
                };
            }
            None if is_full => seen.push(Seen { latest: denied, time, thread }),
            None => {
                seen.push(Seen { latest: Denied { count: 0, ..denied.clone() }, time, thread });
                self.write(denied, time);
            }
        }
    }

    /// Writes what has only been counted, and begins a new period.
    pub fn flush(&self) {
        for seen in std::mem::take(&mut *self.seen.lock()).into_values() {
            for (position, Seen { mut latest, time, .. }) in seen.into_iter().enumerate() {
                if position == MAX_LINES && latest.count > 1 {
                    latest.detail += " This line also counts refusals at other paths.";
                }
                if latest.count > 0 {
                    self.write(latest, time);
                }
            }
        }
    }

    fn write(&self, denied: Denied, time: Timestamp) {
        self.log.record(Some(denied.caller.uid), time, Event::Denied(denied));
    }
}
