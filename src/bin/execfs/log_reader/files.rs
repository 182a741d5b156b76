//! The files that make up a log, whether execfs rotated them or logrotate did.
//!
//! A file is known by its first record. Unlike its name or its inode, that survives a rename, a
//! copy and compression, and does not survive truncation.

use std::cmp;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flate2::read::MultiGzDecoder;
use jiff::Timestamp;

use super::lines::Lines;
use crate::log::record::Record;
use crate::model::{Error, RawName, Result, reason};

/// Ends the name of the file that keeps a part of each rotated file when that is deleted.
pub const HISTORY_SUFFIX: &str = "history";
/// How far into a file its first record is looked for.
const FIRST_RECORD_BYTES: u64 = 256 << 10;

pub struct InputFile {
    pub path: RawName,
    file: Rc<File>,
    pub is_regular: bool,
    pub is_history: bool,
    /// Of a rotated file, from its name.
    number: Option<cmp::Reverse<u32>>,
    first_record: Option<FirstRecord>,
    /// How many of its lines have been read, perhaps under another name.
    read: u64,
    /// Where its contents are taken to start.
    offset: u64,
}

#[derive(PartialEq)]
struct FirstRecord {
    time: Timestamp,
    line: String,
}

/// The files of the log at `path`, oldest first.
pub fn open(path: &Path, warn: fn(String)) -> Result<Vec<InputFile>> {
    // The newest is opened first, so that a rotation now shows a file twice, and hides none.
    let newest =
        InputFile::open(if path.as_os_str() == "-" { Path::new("/dev/stdin") } else { path });
    let mut files = Vec::from_iter(rotated(path).into_iter().filter_map(|(suffix, path)| {
        let file = match suffix {
            Suffix::Unreadable => Err(io::Error::other("only gzip is understood")),
            _ => InputFile::open(&path),
        };
        let left_out =
            |error| warn(format!("{} is left out: {}", RawName::new(&path), reason(error)));
        let is_history = suffix == Suffix::History;
        let number = if let Suffix::Numbered(number) = suffix { Some(number) } else { None };
        Some(InputFile { is_history, number, ..file.map_err(left_out).ok()? })
    }));
    files.sort_by_key(|file| (!file.is_history, file.start()));
    files.dedup_by(|a, b| a.is_copy_of(b));
    order_by_number(&mut files);
    match newest {
        Ok(newest) => {
            files.retain(|file| !file.is_copy_of(&newest));
            files.push(newest);
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound && !files.is_empty() => {}
        Err(error) => return Err(unreadable(path, error)),
    }
    Ok(files)
}

/// The clock may have been set back, so a number says more than a time. But if a number is used
/// twice, execfs and logrotate have each kept a series, and only times can relate the two.
fn order_by_number(files: &mut [InputFile]) {
    let mut numbers = HashSet::new();
    let is_one_series =
        files.iter().filter_map(|file| file.number).all(|number| numbers.insert(number));
    let series = |file: &InputFile| file.number.map(|_| is_one_series || file.is_compressed());
    for first in 0..files.len() {
        for second in first + 1..files.len() {
            let (a, b) = (&files[first], &files[second]);
            if series(a) == series(b) && b.number < a.number {
                files.swap(first, second);
            }
        }
    }
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    let step = match error.kind() {
        io::ErrorKind::PermissionDenied => "run this through sudo, or read a copy with --file",
        _ => {
            "only a directory that `execfs install` has mounted has a log; for a copy, give --file"
        }
    };
    Error::failed(format!("cannot read the log {}: {}", RawName::new(path), reason(error)))
        .next(step)
}

/// In the order of age, as far as the name shows it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Suffix {
    Unreadable,
    History,
    Dated,
    Numbered(cmp::Reverse<u32>),
}

impl Suffix {
    /// `.history`, `.2`, `.2.gz`, `-20260131` or `-2026-01-31.gz`.
    fn parse(suffix: &str) -> Option<Self> {
        let (stamp, compression) = match suffix.rsplit_once('.') {
            Some((stamp, end @ ("gz" | "xz" | "zst" | "bz2"))) => (stamp, Some(end)),
            _ => (suffix, None),
        };
        let is_date = |date: &str| date.split('-').all(|part| part.parse::<u64>().is_ok());
        let suffix = match stamp.split_at_checked(1)? {
            (".", HISTORY_SUFFIX) => Self::History,
            (".", number) => Self::Numbered(cmp::Reverse(number.parse().ok()?)),
            ("-", date) if date.len() >= 8 && is_date(date) => Self::Dated,
            _ => return None,
        };
        Some(if matches!(compression, None | Some("gz")) { suffix } else { Self::Unreadable })
    }
}

fn rotated(log: &Path) -> Vec<(Suffix, PathBuf)> {
    let (Some(directory), Some(name)) = (log.parent(), log.file_name()) else { return Vec::new() };
    let sibling = |entry: fs::DirEntry| {
        let other = entry.file_name();
        let suffix = str::from_utf8(other.as_bytes().strip_prefix(name.as_bytes())?).ok()?;
        Some((Suffix::parse(suffix)?, directory.join(&other))).filter(|(_, path)| path.is_file())
    };
    let Ok(entries) = fs::read_dir(Path::new(".").join(directory)) else { return Vec::new() };
    let mut siblings: Vec<_> = entries.flatten().filter_map(sibling).collect();
    siblings.sort();
    siblings
}

impl InputFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = Rc::new(File::open(path)?);
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return Err(io::Error::other("it is a directory"));
        }
        let unread = Self {
            path: RawName::new(path),
            file,
            is_regular: kind.is_file(),
            is_history: false,
            number: None,
            first_record: None,
            read: 0,
            offset: 0,
        };
        Ok(Self { first_record: unread.first_record(), ..unread })
    }

    /// From the start, and uncompressed.
    pub fn contents(&self) -> Box<dyn Read> {
        let bytes = FileCursor {
            file: Rc::clone(&self.file),
            offset: self.is_regular.then_some(self.offset),
        };
        if self.is_compressed() { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) }
    }

    /// As much of its end as fits in `room`, which it uses up.
    pub fn last_bytes(self, room: &mut u64) -> Option<Self> {
        const USUAL_COMPRESSION: u64 = 30;
        let factor = if self.is_compressed() { USUAL_COMPRESSION } else { 1 };
        let size = self.file.metadata().ok()?.len().saturating_mul(factor);
        let offset = size.saturating_sub(*room);
        *room -= size - offset;
        (offset == 0 || offset < size && !self.is_compressed()).then_some(Self { offset, ..self })
    }

    fn is_compressed(&self) -> bool {
        self.path.as_path().extension().is_some_and(|extension| extension == "gz")
    }

    /// Notes that a line has been reached, and returns whether that is for the first time.
    pub fn advance_to(&mut self, line: u64) -> bool {
        let is_new = line > self.read;
        self.read = self.read.max(line);
        is_new
    }

    /// Whether this still holds what has been read from it.
    pub fn is_intact(&mut self) -> bool {
        let first_record = self.first_record();
        if self.first_record.is_none() {
            self.first_record = first_record;
            return true;
        }
        self.first_record == first_record
    }

    /// Whether records have begun to go to another file at `path`.
    pub fn is_replaced_at(&mut self, path: &Path) -> bool {
        let named = self.is_regular.then(|| Self::open(path).ok()?.first_record).flatten();
        self.first_record = self.first_record.take().or_else(|| self.first_record());
        named.is_some() && named != self.first_record
    }

    /// Of the files of the log as it is now, this one, if it is there, and the newer ones.
    pub fn this_and_newer(&self, mut files: Vec<Self>) -> Vec<Self> {
        let is_newer = |file: &Self| self.first_record.is_some() && file.start() > self.start();
        let first = (files.iter().position(|file| file.is_copy_of(self)))
            .or_else(|| files.iter().position(|file| !file.is_history && is_newer(file)));
        files.drain(..first.unwrap_or(files.len().saturating_sub(1)));
        files
            .iter_mut()
            .filter(|file| file.is_copy_of(self))
            .for_each(|copy| copy.read = self.read);
        files
    }

    fn start(&self) -> Option<Timestamp> {
        self.first_record.as_ref().map(|first_record| first_record.time)
    }

    fn is_copy_of(&self, other: &Self) -> bool {
        self.first_record.is_some()
            && self.first_record == other.first_record
            && self.is_history == other.is_history
    }

    fn first_record(&self) -> Option<FirstRecord> {
        let mut lines =
            Lines::new(self.is_regular.then(|| self.contents())?.take(FIRST_RECORD_BYTES));
        loop {
            let Ok(Some(line)) = lines.next_line() else { return None };
            let line = line.text().unwrap_or_default();
            if let Ok(Record { time, .. }) = Record::parse(line) {
                return Some(FirstRecord { time, line: line.to_owned() });
            }
        }
    }
}

/// A position in a file that other readers of the same descriptor do not move. A pipe has none.
struct FileCursor {
    file: Rc<File>,
    offset: Option<u64>,
}

impl Read for FileCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(offset) = &mut self.offset else { return (&*self.file).read(buffer) };
        self.file.read_at(buffer, *offset).inspect(|&count| *offset += count as u64)
    }
}
