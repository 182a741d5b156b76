//! The file on disk: appending whole lines, and rotating.
//!
//! Others touch it too: logrotate, and for a moment a second daemon. So before each write the name
//! is looked up again, and nothing is assumed about a file whose size is not the one we left.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::history;
use crate::log::open::{create, open_regular};
use crate::log::write::{Append, Appended, MAX_WRITE_BYTES};
use crate::model::{RawName, reason};
use crate::sys::memory;

const MAX_FILE_BYTES: u64 = 32 << 20;
/// Beside the current file, as `.1` and `.2`.
const ROTATED_FILES: u32 = 2;

pub struct LogFile {
    path: PathBuf,
    pub(super) max_bytes: u64,
    open: Option<OpenLog>,
    /// Until the first write, the lines may be ones that a killed writer has written already.
    may_repeat: bool,
}

struct OpenLog {
    file: File,
    identity: (u64, u64),
    /// As we left it, ending in a whole line.
    size: u64,
}

impl Append for LogFile {
    fn append(&mut self, lines: &[u8]) -> Appended {
        let mut appended = Appended::default();
        appended.error = self.try_append(lines, &mut appended).err().map(reason);
        appended
    }
}

impl LogFile {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), max_bytes: MAX_FILE_BYTES, open: None, may_repeat: true }
    }

    fn try_append(&mut self, mut lines: &[u8], appended: &mut Appended) -> io::Result<()> {
        if self.may_repeat {
            // logrotate may have renamed the file since.
            if let Ok(rotated) = open_regular(&sibling(&self.path, 1), File::options().read(true)) {
                appended.lines += skip_written(&rotated, &mut lines).unwrap_or(0);
            }
            appended.lines += skip_written(&OpenLog::new(&self.path)?.file, &mut lines)?;
            self.may_repeat = lines.is_empty();
        }
        let mut open = self.current()?;
        if open.size > 0 && open.size + lines.len() as u64 > self.max_bytes {
            appended.warning = self.keep_history().err();
            memory::trim_heap();
            self.rotate(&open)?;
            open = self.current()?;
        }
        let (written, result) = open.write(lines);
        appended.lines += written;
        result.map(|()| self.open = Some(open))
    }

    /// The file that the name stands for now, ready for a new line.
    fn current(&mut self) -> io::Result<OpenLog> {
        let kept = self.open.take().and_then(|open| Some((open.size_at(&self.path)?, open)));
        let (size, mut open) = match kept {
            Some(kept) => kept,
            None => {
                OpenLog::new(&self.path).and_then(|open| Ok((open.file.metadata()?.len(), open)))?
            }
        };
        if size != open.size {
            let mut last = [b'\n'];
            open.file.read_at(&mut last, size.saturating_sub(1))?;
            open.size = size;
            if last != [b'\n'] {
                open.write(b"\n").1?;
            }
        }
        Ok(open)
    }

    fn keep_history(&self) -> Result<(), String> {
        let oldest = sibling(&self.path, ROTATED_FILES);
        history::append_history(&self.path, &oldest, self.max_bytes / 8).map_err(|error| {
            format!("cannot keep the history of {}: {}", RawName::new(&oldest), reason(error))
        })
    }

    fn rotate(&self, open: &OpenLog) -> io::Result<()> {
        // The history took a while, in which somebody else may have rotated.
        if open.size_at(&self.path).is_none() {
            return Ok(());
        }
        for number in (1..ROTATED_FILES).rev() {
            match fs::rename(sibling(&self.path, number), sibling(&self.path, number + 1)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        fs::rename(&self.path, sibling(&self.path, 1))
    }
}

impl OpenLog {
    fn new(path: &Path) -> io::Result<Self> {
        let file = create(path)?;
        Ok(Self { identity: identity(&file.metadata()?), file, size: 0 })
    }

    /// The size of this file, if `path` is still its name.
    fn size_at(&self, path: &Path) -> Option<u64> {
        let named = fs::symlink_metadata(path).ok()?;
        (identity(&named) == self.identity).then_some(named.len())
    }

    /// Returns how many whole lines were written, even on failure.
    fn write(&mut self, bytes: &[u8]) -> (usize, io::Result<()>) {
        let mut done = 0;
        let mut result = Ok(());
        while let (Some(rest @ [_, ..]), Ok(())) = (bytes.get(done..), &result) {
            match self.file.write(rest) {
                Ok(0) => result = Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => done += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => result = Err(error),
            }
        }
        self.size += done as u64;
        let written = bytes.get(..done).unwrap_or_default();
        // Other readers of the file may fail on half a line.
        let torn = written.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64;
        if torn > 0 && self.file.metadata().is_ok_and(|now| now.len() == self.size) {
            _ = self.file.set_len(self.size - torn);
        }
        (written.iter().filter(|&&byte| byte == b'\n').count(), result)
    }
}

/// Takes from the start of `lines` those that are near the end of `file`, and returns how many.
/// If the file ends in a part of the next one, that part is cut off.
fn skip_written(file: &File, lines: &mut &[u8]) -> io::Result<usize> {
    let size = file.metadata()?.len();
    let mut end = vec![0; size.min(2 * MAX_WRITE_BYTES as u64) as usize];
    let start = size - end.len() as u64;
    file.read_exact_at(&mut end, start)?;
    let written: HashSet<_> = end.split_inclusive(|&byte| byte == b'\n').collect();
    let all = lines.split_inclusive(|&byte| byte == b'\n');
    let skipped = Vec::from_iter(all.take_while(|line| written.contains(line)).map(<[u8]>::len));
    *lines = &lines[skipped.iter().sum()..];
    let torn = end.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    if !torn.is_empty() && lines.starts_with(torn) {
        _ = file.set_len(size - torn.len() as u64);
    }
    Ok(skipped.len())
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

/// `plugins.jsonl.1` and the like.
pub fn sibling(log: &Path, suffix: impl fmt::Display) -> PathBuf {
    let mut name = log.as_os_str().to_owned();
    name.push(format!(".{suffix}"));
    name.into()
}
