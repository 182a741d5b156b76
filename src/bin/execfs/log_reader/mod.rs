//! Reads a log: its rotated files in order, whatever is in them. Memory is bounded, apart from the
//! records that `-n` asks for.

pub mod driver;
mod files;
mod filter;
#[cfg(test)]
mod fuzz;
pub mod lines;
pub mod listing;
pub mod summary;
pub mod time_arg;
pub mod wording;

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use lru::LruCache;

use crate::log::record::{Event, Record, StartedBy, printable};
use crate::model::{Error, Outcome, RawName, Result, reason};

pub use files::HISTORY_SUFFIX;
use files::InputFile;
pub use filter::{Filter, PathFilter};
use lines::{Lines, RawLine};
use summary::{Summary, SummaryBuilder};

/// Skipped lines beyond these are only counted.
const MAX_WARNINGS: u64 = 20;
/// How many running drivers are remembered, to find the caller of an `exit` record.
const MAX_RUNNING: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_VERB_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 1024;

/// Takes each record, and the line that it came from.
type Visit<'a> = &'a mut dyn FnMut(Record, &str) -> io::Result<()>;

pub struct LogReader {
    path: PathBuf,
    /// The files that have not been read at all, oldest first.
    unread: std::vec::IntoIter<InputFile>,
    current: Option<(InputFile, Lines<Box<dyn Read>>)>,
    /// Whether more lines may come, so that one without a newline is not yet complete.
    follow: bool,
    /// Each exec that has started and not ended, by a hash of its id.
    running: LruCache<u64, StartedBy>,
    hasher: RandomState,
    records: u64,
    skipped: u64,
    has_read_error: bool,
    warn: fn(String),
}

impl LogReader {
    /// `-` is standard input. `warn` is called for whatever is left out.
    pub fn open(path: &Path, follow: bool, warn: fn(String)) -> Result<Self> {
        let files = files::open(path, warn)?;
        if follow && files.iter().any(|file| !file.is_regular) {
            let error = Error::usage("only a regular file can be followed");
            return Err(error.next("leave out --follow"));
        }
        Ok(Self {
            path: path.to_owned(),
            unread: files.into_iter(),
            current: None,
            follow,
            running: LruCache::new(MAX_RUNNING),
            hasher: RandomState::new(),
            records: 0,
            skipped: 0,
            has_read_error: false,
            warn,
        })
    }

    pub fn summarise(&mut self, filter: &Filter) -> Summary {
        let mut builder = SummaryBuilder::new(self.unread.as_slice().iter().any(|f| f.is_history));
        _ = self.read(&mut |record, _| {
            if filter.selects_for_summary(&record) {
                builder.add(&record);
            }
            Ok(())
        });
        let mut summary = builder.finish();
        filter.narrow(&mut summary);
        summary
    }

    /// Leaves out all but about the last `bytes`, and the history, which has gaps.
    pub fn skip_to_last(&mut self, mut bytes: u64) {
        let files = self.unread.by_ref().rev().take_while(|file| !file.is_history);
        let mut kept = Vec::from_iter(files.map_while(|file| file.last_bytes(&mut bytes)));
        kept.reverse();
        self.unread = kept.into_iter();
    }

    /// Visits the unread records that `filter` selects, or the `last` of them. Fails if `visit` does.
    pub fn select(&mut self, filter: &Filter, last: Option<usize>, visit: Visit) -> io::Result<()> {
        // As text, a record takes less memory.
        let mut tail = VecDeque::new();
        self.read(&mut |record, line| match last {
            _ if !filter.selects(&record) => Ok(()),
            None => visit(record, line),
            Some(count) => {
                tail.push_back((line.to_owned(), record.started_by));
                tail.drain(..tail.len().saturating_sub(count));
                Ok(())
            }
        })?;
        tail.into_iter().try_for_each(|(line, started_by)| {
            let mut record = Record::parse(&line)?;
            record.set_started_by(started_by);
            visit(record, &line)
        })
    }

    /// Fails if a file could not be read to its end, or had no record at all.
    pub fn check_complete(&self) -> Result<()> {
        let name = RawName::new(&self.path);
        if self.has_read_error {
            Err(Error::failed(format!("a part of the log {name} could not be read"))
                .next("move the damaged file away, or copy it again"))
        } else if self.records == 0 && self.skipped > 0 {
            Err(Error::failed(format!("no line of {name} is a record of execfs"))
                .next("name the exec log as execfs wrote it: UTF-8, one JSON object to a line"))
        } else {
            Ok(())
        }
    }

    fn read(&mut self, visit: Visit) -> io::Result<()> {
        if let Some((mut file, mut lines)) = self.current.take() {
            // Checked first: once the path names a newer file, this one has all its lines.
            let is_rotated = file.is_replaced_at(&self.path);
            if file.is_intact() {
                self.read_lines(&mut file, &mut lines, visit)?;
            }
            let files = is_rotated.then(|| files::open(&self.path, self.warn).ok()).flatten();
            self.unread = file.this_and_newer(files.unwrap_or_default()).into_iter();
            self.current = Some((file, lines)).filter(|_| self.unread.len() == 0);
        }
        while let Some(mut file) = self.unread.next() {
            let mut lines = Lines::new(file.contents());
            self.read_lines(&mut file, &mut lines, visit)?;
            if self.follow && self.unread.len() == 0 {
                self.current = Some((file, lines));
            } else if let Some(line) = lines.rest() {
                self.decode(&mut file, line, visit)?;
            }
        }
        if !self.follow && self.skipped > MAX_WARNINGS {
            (self.warn)(format!("{} lines were skipped in all", self.skipped));
        }
        Ok(())
    }

    fn read_lines(
        &mut self,
        file: &mut InputFile,
        lines: &mut Lines<Box<dyn Read>>,
        visit: Visit,
    ) -> io::Result<()> {
        loop {
            match lines.next_line() {
                Ok(Some(line)) => self.decode(file, line, visit)?,
                Ok(None) => return Ok(()),
                Err(error) => {
                    (self.warn)(format!("cannot read {}: {}", file.path, reason(error)));
                    self.has_read_error = true;
                    *lines = Lines::new(Box::new(io::empty()));
                }
            }
        }
    }

    fn decode(&mut self, file: &mut InputFile, line: RawLine, visit: Visit) -> io::Result<()> {
        let text = line.text();
        if !file.advance_to(line.number) || text == Some("") {
            return Ok(());
        }
        let why = match text.map(|text| (Record::parse(text), text)) {
            Some((Ok(mut record), text)) => {
                self.records += 1;
                self.match_exit_to_exec(&mut record);
                return visit(record, text);
            }
            Some((Err(error), _)) if error.is_eof() => "it is cut short".into(),
            // The message may quote the line.
            Some((Err(error), _)) => printable(&error.to_string().replace(" line 1", "")),
            None if line.bytes.is_some() => "it is not UTF-8".into(),
            None => "it is too long".into(),
        };
        self.skipped += 1;
        if self.skipped <= MAX_WARNINGS {
            (self.warn)(format!("{}: line {} is skipped: {why:.120}", file.path, line.number));
        }
        Ok(())
    }

    fn match_exit_to_exec(&mut self, record: &mut Record) {
        match &record.event {
            Event::Exec(exec) if exec.diagnosis.outcome != Outcome::Failed => {
                let verb = exec.verb.clone().filter(|verb| verb.len() <= MAX_VERB_BYTES);
                let is_short = |name: &RawName| name.as_bytes().len() <= MAX_NAME_BYTES;
                let exe = exec.caller.exe.clone().filter(is_short);
                let workload =
                    Some(&exec.caller.workload).filter(|names| names.bytes() <= MAX_NAME_BYTES);
                let workload = workload.cloned().unwrap_or_default();
                let for_pod = exec.for_pod.clone().filter(is_short);
                let started_by = StartedBy { uid: record.uid(), verb, for_pod, exe, workload };
                self.running.put(self.hasher.hash_one(&exec.id), started_by);
            }
            Event::Exit(exit) if !exit.id.0.is_empty() => {
                let started_by = self.running.pop(&self.hasher.hash_one(&exit.id));
                record.set_started_by(started_by);
            }
            _ => {}
        }
    }
}
