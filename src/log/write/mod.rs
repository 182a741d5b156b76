//! Writes the exec log, without making any caller wait.
//!
//! [`Log::record`] puts a line into the [`backlog`], which outlives a crash. One thread passes those
//! lines to the [`process`] that writes the file, and another reports to journald.

mod backlog;
mod journald;
mod process;
mod writer;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::record::{Event, Record, StartedBy};
use super::{open, truncate};
use crate::model::{Caller, Context, Error, RawName, Result, Uid, reason};
use crate::sys::{atomic_write, threads};

use backlog::Notes;
pub use backlog::{Backlog, NoteId};
use journald::JournaldSink;
use process::WriterProcess;
pub use process::{Append, Appended, MAX_WRITE_BYTES};
pub use writer::Counters;
use writer::FileWriter;

/// How long a flush waits for journald.
const JOURNALD_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Log {
    writer: Arc<FileWriter>,
    journald: Arc<JournaldSink>,
    /// The last daemon's notes that nobody has taken yet. `None` if it left no backlog.
    inherited: Option<Mutex<Notes>>,
}

impl Log {
    /// Fails unless the file can be written now.
    pub fn check(path: &Path) -> Result<()> {
        open::create(path)
            .map(drop)
            .cannot(format_args!("write the log {}", RawName::new(path)))
            .map_err(|error| {
                Error::usage(error).next("name a regular file on a writable disk with --log")
            })
    }

    /// Continues with the last daemon's `backlog`, if there is one. Does not touch the log's disk.
    /// The threads inherit the caller's signal mask.
    pub fn start(path: &Path, mountpoint: &Path, backlog: Option<OwnedFd>) -> Result<Self> {
        let unreadable = |error: &io::Error| {
            tracing::warn!("cannot read the last daemon's unwritten records: {error}");
        };
        let opened = backlog.and_then(|fd| Backlog::open(fd.into()).inspect_err(unreadable).ok());
        let (backlog, notes) = opened.unzip();
        let start = || {
            let backlog = backlog.map_or_else(Backlog::create, Ok)?;
            let process = WriterProcess::new(path, backlog.file().try_clone()?);
            let mut log = Self::with_file(process, path, mountpoint, backlog)?;
            log.inherited = notes.map(Mutex::new);
            io::Result::Ok(log)
        };
        start().cannot("start the log")
    }

    /// The same, with `file` in place of the process that writes the log.
    pub fn with_file(
        file: impl Append,
        path: &Path,
        mountpoint: &Path,
        backlog: Backlog,
    ) -> io::Result<Self> {
        let writer = Arc::new(FileWriter::new(mountpoint, backlog));
        let journald = Arc::new(JournaldSink::new(mountpoint));
        let log =
            Self { writer: Arc::clone(&writer), journald: Arc::clone(&journald), inherited: None };
        let warnings = Arc::clone(&journald);
        let name = RawName::new(path);
        threads::spawn("log", move || writer.run(file, &name, &warnings))?;
        threads::spawn("journal", move || journald.run())?;
        Ok(log)
    }

    /// For systemd's store.
    pub fn backlog(&self) -> io::Result<File> {
        self.writer.with_backlog(|backlog| backlog.file().try_clone())
    }

    pub fn has_inherited_backlog(&self) -> bool {
        self.inherited.is_some()
    }

    /// Never waits for I/O. `uid` is the caller, or `None` for the daemon's own events.
    pub fn record(&self, uid: Option<Uid>, time: Timestamp, event: Event) {
        let record = self.new_record(time, event);
        self.journald.submit(&record);
        self.writer.submit(uid, record, None, None);
    }

    /// Records a line of a call by `caller`, and replaces the note `old` with `new`. A crash leaves
    /// both done, or neither.
    pub fn complete(
        &self,
        caller: &Caller,
        time: Timestamp,
        event: Event,
        old: Option<NoteId>,
        new: Option<&impl Serialize>,
    ) -> Option<NoteId> {
        let mut record = self.new_record(time, event);
        if let Event::Exit(_) = record.event {
            let (uid, workload) = (Some(caller.uid), caller.workload.clone());
            record.started_by = Some(StartedBy { uid, workload, ..StartedBy::default() });
        }
        self.journald.submit(&record);
        let new = new.and_then(|note| serde_json::to_vec(note).ok());
        self.writer.submit(Some(caller.uid), record, old, new.as_deref())
    }

    fn new_record(&self, time: Timestamp, mut event: Event) -> Record {
        truncate::shorten(&mut event);
        self.writer.record(time, event)
    }

    /// Keeps `new` for the next daemon, in place of `old`. `None` if there is no room.
    pub fn note(&self, old: Option<NoteId>, new: &impl Serialize) -> Option<NoteId> {
        self.writer.replace_note(old, serde_json::to_vec(new).ok().as_deref())
    }

    pub fn remove_note(&self, note: Option<NoteId>) {
        if note.is_some() {
            self.writer.replace_note(note, None);
        }
    }

    /// Those of the last daemon's notes that are of this type.
    pub fn take_notes<T: DeserializeOwned>(&self) -> Vec<(NoteId, T)> {
        let Some(mut notes) = self.inherited.as_ref().map(Mutex::lock) else { return Vec::new() };
        let mut taken = Vec::new();
        for (id, json) in std::mem::take(&mut *notes) {
            match serde_json::from_slice(&json) {
                Ok(note) => taken.push((id, note)),
                Err(_) => notes.push((id, json)),
            }
        }
        taken
    }

    /// Counts a record that cannot be made, and removes its note.
    pub fn count_lost(&self, note: Option<NoteId>) {
        self.writer.count_lost(note);
    }

    /// Whether all that was recorded so far is in the file, or counted there as lost.
    pub fn flush(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let written = self.writer.flush(deadline);
        self.journald.flush(deadline.min(Instant::now() + JOURNALD_TIMEOUT));
        written
    }

    /// For a daemon that leaves no backlog: puts what it could not write into the file `to`.
    pub fn save_unwritten(&self, to: &Path) {
        let name = RawName::new(to);
        match atomic_write::replace(to, 0o600, &self.writer.unwritten()) {
            Ok(()) => tracing::warn!("the log lacks some records: they wait in {name} for a start"),
            Err(error) => tracing::error!(
                "{} records are lost: cannot write the log, nor {name}: {}",
                self.writer.with_backlog(|backlog| backlog.line_count() as u64 + backlog.lost),
                reason(error)
            ),
        }
    }

    /// Takes back what [`Self::save_unwritten`] saved.
    pub fn load_unwritten(&self, from: &Path) {
        if let Ok(lines) = std::fs::read(from) {
            self.writer.submit_encoded(&lines);
            _ = std::fs::remove_file(from);
        }
    }

    pub fn counters(&self) -> Counters {
        self.writer.counters()
    }
}

impl Drop for Log {
    /// The threads are not joined: either may be stuck.
    fn drop(&mut self) {
        self.writer.close();
        self.journald.close();
    }
}
