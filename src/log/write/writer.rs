//! The thread that empties the backlog into the file, and what it shares with the threads that record.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, NoteId, owner};
use super::journald::JournaldSink;
use super::process::{Append, Appended, MAX_WRITE_BYTES};
use crate::log::failure::Failure;
use crate::log::record::{Event, Record, VERSION};
use crate::log::truncate::MAX_LINE_BYTES;
use crate::model::{Cause, Outcome, RawName, Uid};

/// After a write, lines gather for this long, and nobody has to wake the thread for them.
const BATCH_DELAY: Duration = Duration::from_millis(20);
/// How often a disk that failed is tried again.
const RETRY: Duration = Duration::from_millis(250);
/// A write that takes longer is reported as a stall.
const STALL: Duration = Duration::from_secs(5);

/// What one daemon has seen since it started, dropped records included. No key is a caller's
/// text, so they stay small.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub failed_exits: u64,
    pub lost: u64,
    /// An `exec` line with a known fault, or the `exit` line of a driver that failed.
    pub last_failure: Option<Record>,
    /// Why the log cannot be written at present.
    pub write_error: Option<String>,
}

impl Counters {
    fn count(&mut self, record: Record) {
        let has_failed = record.event.failure().is_some_and(Failure::is_certain);
        match &record.event {
            Event::Exec(exec) => {
                *self.outcomes.entry(exec.diagnosis.outcome).or_default() += 1;
                *self.causes.entry(exec.diagnosis.cause.clone()).or_default() += 1;
            }
            _ => self.failed_exits += u64::from(has_failed),
        }
        if has_failed {
            self.last_failure = Some(record);
        }
    }
}

pub struct FileWriter {
    host: RawName,
    mount: RawName,
    state: Mutex<LogWriterState>,
    work: Condvar,
    progress: Condvar,
}

struct LogWriterState {
    backlog: Backlog,
    counters: Counters,
    /// How many flushes were asked for, and how many of them the thread has dealt with.
    flushes_asked: u64,
    flushes_done: u64,
    writing_since: Option<Instant>,
    /// The thread waits with no timeout, so the next line must wake it.
    asleep: bool,
    closed: bool,
}

impl LogWriterState {
    fn lose(&mut self) {
        self.counters.lost += 1;
        self.backlog.lost += 1;
    }

    fn has_work(&self) -> bool {
        self.backlog.bytes() > 0 || self.backlog.lost > 0
    }

    /// Ends every change to the backlog.
    fn commit(&mut self, old: Option<NoteId>, new: Option<&[u8]>) -> Option<NoteId> {
        let new = new.and_then(|note| self.backlog.add_note(note));
        old.into_iter().for_each(|note| self.backlog.remove_note(note));
        self.backlog.commit();
        new
    }

    fn flush_requested(&self) -> bool {
        self.closed || self.flushes_asked > self.flushes_done
    }
}

impl FileWriter {
    pub fn new(mountpoint: &Path, backlog: Backlog) -> Self {
        let state = LogWriterState {
            counters: Counters { lost: backlog.lost, ..Counters::default() },
            backlog,
            flushes_asked: 0,
            flushes_done: 0,
            writing_since: None,
            asleep: false,
            closed: false,
        };
        Self {
            host: RawName::new(nix::unistd::gethostname().unwrap_or_default()),
            mount: RawName::new(mountpoint),
            state: Mutex::new(state),
            work: Condvar::new(),
            progress: Condvar::new(),
        }
    }

    pub fn submit(
        &self,
        uid: Option<Uid>,
        record: Record,
        old: Option<NoteId>,
        new: Option<&[u8]>,
    ) -> Option<NoteId> {
        let may_use_reserve = match &record.event {
            Event::Exec(exec) => exec.diagnosis.grant.is_some() || uid == Some(Uid::ROOT),
            Event::Denied(_) | Event::Change(_) => uid.is_none_or(|uid| uid == Uid::ROOT),
            _ => true,
        };
        let (owner, line) = (owner(uid, record.workload()), encode(&record));
        let mut state = self.state.lock();
        if !line.is_some_and(|line| state.backlog.push(owner, may_use_reserve, &line)) {
            state.lose();
        }
        let note = state.commit(old, new);
        state.counters.count(record);
        self.wake(state);
        note
    }

    /// Lines that an earlier daemon had accepted. Their owners no longer matter.
    pub fn submit_encoded(&self, lines: &[u8]) {
        let mut state = self.state.lock();
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            if !state.backlog.push_beyond_share(owner(None, None), line) {
                state.lose();
            }
        }
        state.commit(None, None);
        self.wake(state);
    }

    pub fn replace_note(&self, old: Option<NoteId>, new: Option<&[u8]>) -> Option<NoteId> {
        self.state.lock().commit(old, new)
    }

    pub fn count_lost(&self, note: Option<NoteId>) {
        let mut state = self.state.lock();
        state.lose();
        state.commit(note, None);
        self.wake(state);
    }

    pub fn with_backlog<T>(&self, read: impl FnOnce(&Backlog) -> T) -> T {
        read(&self.state.lock().backlog)
    }

    pub fn unwritten(&self) -> Vec<u8> {
        let mut state = self.state.lock();
        self.report_lost(&mut state.backlog);
        state.backlog.oldest(usize::MAX)
    }

    /// Turns the count into a line.
    fn report_lost(&self, backlog: &mut Backlog) {
        let line = |count| encode(&self.record(Timestamp::now(), Event::Lost { count }));
        if backlog.lost > 0
            && line(backlog.lost)
                .is_some_and(|line| backlog.push_beyond_share(owner(None, None), &line))
        {
            backlog.lost = 0;
            backlog.commit();
        }
    }

    fn wake(&self, mut state: MutexGuard<LogWriterState>) {
        if std::mem::take(&mut state.asleep) {
            drop(state);
            self.work.notify_one();
        }
    }

    pub fn flush(&self, deadline: Instant) -> bool {
        let mut state = self.state.lock();
        state.flushes_asked += 1;
        let flush_number = state.flushes_asked;
        self.work.notify_one();
        self.progress.wait_while_until(
            &mut state,
            |state| state.flushes_done < flush_number,
            deadline,
        );
        state.flushes_done >= flush_number && state.counters.write_error.is_none()
    }

    pub fn counters(&self) -> Counters {
        let state = self.state.lock();
        let mut counters = state.counters.clone();
        if let Some(taken) = state.writing_since.map(|start| start.elapsed())
            && taken > STALL
        {
            counters.write_error = Some(format!("a write has hung for {} s", taken.as_secs()));
        }
        counters
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.work.notify_one();
    }

    pub fn run(&self, mut file: impl Append, name: &RawName, journald: &JournaldSink) {
        let mut state = self.state.lock();
        loop {
            let flush_number = state.flushes_asked;
            let closed = state.closed;
            if state.has_work() {
                let error = self.write_out(&mut state, &mut file, journald).err();
                if error != state.counters.write_error {
                    journald.warn(match &error {
                        Some(why) => format!(
                            "cannot write the log {name}: {why}. Records wait in memory, and are \
                             lost if there are too many"
                        ),
                        None => format!("the log {name} is being written again"),
                    });
                    state.counters.write_error = error;
                }
            }
            state.flushes_done = flush_number;
            self.progress.notify_all();
            if closed {
                return;
            }
            let delay = if state.counters.write_error.is_some() { RETRY } else { BATCH_DELAY };
            self.work.wait_while_for(&mut state, |state| !state.flush_requested(), delay);
            if !state.has_work() && !state.flush_requested() {
                state.asleep = true;
                self.work.wait(&mut state);
                state.asleep = false;
            }
        }
    }

    /// Writes the lines that are waiting, and then the count of those that were lost.
    fn write_out(
        &self,
        state: &mut MutexGuard<LogWriterState>,
        file: &mut impl Append,
        journald: &JournaldSink,
    ) -> Result<(), String> {
        // While the disk fails, the count grows and no `lost` lines pile up.
        if state.backlog.lost > 0 {
            self.write_waiting(state, file, journald)?;
            self.report_lost(&mut state.backlog);
        }
        self.write_waiting(state, file, journald)
    }

    fn write_waiting(
        &self,
        state: &mut MutexGuard<LogWriterState>,
        file: &mut impl Append,
        journald: &JournaldSink,
    ) -> Result<(), String> {
        let mut left = state.backlog.line_count();
        while left > 0 {
            let text = state.backlog.oldest(MAX_WRITE_BYTES);
            state.writing_since = Some(Instant::now());
            let Appended { lines, error, warning } =
                MutexGuard::unlocked(state, || file.append(&text));
            state.writing_since = None;
            state.backlog.remove_oldest(lines);
            warning.into_iter().for_each(|warning| journald.warn(warning));
            error.map_or(Ok(()), Err)?;
            left = left.saturating_sub(lines.max(1));
        }
        Ok(())
    }

    pub fn record(&self, time: Timestamp, event: Event) -> Record {
        Record {
            v: VERSION,
            time,
            host: self.host.clone(),
            mount: self.mount.clone(),
            event,
            started_by: None,
        }
    }
}

fn encode(record: &Record) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(1024);
    serde_json::to_writer(&mut bytes, record).ok()?;
    bytes.push(b'\n');
    (bytes.len() <= MAX_LINE_BYTES).then_some(bytes)
}
