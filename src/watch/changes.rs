//! Decides which changes get a line in the log, and what each line says.
//!
//! Each change to a plugin gets one at once. A file beside a plugin may be a scratch or a state
//! file, so its lines are rationed. A line that has to wait is not lost: it comes later, and its
//! `was` is the file as it was last logged.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use lru::LruCache;
use nix::fcntl::OFlag;
use sha2::{Digest, Sha256};

use super::inventory::{FileState, Role};
use crate::log::record::{Change, ChangeKind};
use crate::model::{Caller, FileKind, RawName};
use crate::sys::file::{self, Stat};

const MAX_HASHED_BYTES: u64 = 256 << 20;
/// A new file that is gone again by then, such as an installer's draft, gets no line.
const NEW_FILE_DELAY: Duration = Duration::from_millis(500);
/// So that a plugin's line, and its consumer's event, never wait for the digests of other files.
const KNOWN_FILE_DELAY: Duration = Duration::from_millis(10);
/// A file may have this many lines at once, and then one more for each interval. The new files of
/// a directory share one such ration.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(300);
const MAX_WAITING: usize = 1024;
const MAX_RATIONS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The line for a change from `before` to `now`, if it gets one.
pub fn describe(
    path: &Path,
    before: Option<&FileState>,
    now: Option<&FileState>,
    written: bool,
    caller: Option<Caller>,
) -> Option<Change> {
    // When a directory comes or goes, the files in it get the lines.
    let is_file = |state: &&FileState| state.role != Role::Directory;
    let (change, before, now) = match (before, now) {
        (Some(old), Some(new)) if is_file(&old) == is_file(&new) => {
            (new.change_since(old, written)?, before, now)
        }
        (_, Some(new)) if is_file(&new) => (ChangeKind::Installed, None, now),
        _ => (ChangeKind::Removed, Some(before.filter(is_file)?), None),
    };
    let path = RawName::new(if path.as_os_str().is_empty() { Path::new(".") } else { path });
    let (now, was) = (now.map(FileState::facts).unwrap_or_default(), before.map(FileState::facts));
    Some(Change { path, change, now, was, caller })
}

/// `None` for what is no regular file, is too large, or changes while it is read.
pub fn sha256(fd: &OwnedFd, stat: &Stat) -> Option<String> {
    (stat.kind == FileKind::Regular && stat.size <= MAX_HASHED_BYTES).then_some(())?;
    // O_NONBLOCK: its owner's lease would make the open wait.
    let file = file::reopen(fd, OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_NOATIME).ok()?;
    let mut hasher = Sha256::new();
    io::copy(&mut io::Read::take(file, stat.size), &mut hasher).ok()?;
    (file::stat(fd).ok()?.changed == stat.changed).then(|| format!("{:x}", hasher.finalize()))
}

/// Limits the lines of the files that are not plugins.
pub struct Rations {
    /// For a file, or for the directory of new ones: when its whole burst is back.
    full_at: LruCache<PathBuf, Instant>,
    /// The files that have changed and have no line yet, and when to look at each again.
    waiting: BTreeMap<PathBuf, Instant>,
}

impl Rations {
    pub fn new() -> Self {
        Self { full_at: LruCache::new(MAX_RATIONS), waiting: BTreeMap::new() }
    }

    /// Whether the change to `path` may have its line now. If not, [`Self::due`] gives it later.
    pub fn admit(&mut self, path: &Path, is_new: bool) -> bool {
        let now = Instant::now();
        let (key, delay) = match path.parent().filter(|_| is_new) {
            Some(directory) => (directory, NEW_FILE_DELAY),
            None => (path, KNOWN_FILE_DELAY),
        };
        let full_at = self.full_at.get_or_insert_mut(key.to_owned(), || now);
        let shortage = full_at.saturating_duration_since(now + INTERVAL * (BURST - 1));
        let due = self.waiting.remove(path).unwrap_or(now + delay).max(now + shortage);
        if due <= now {
            *full_at = now.max(*full_at) + INTERVAL;
        } else if !is_new || self.waiting.len() < MAX_WAITING {
            self.waiting.insert(path.to_owned(), due);
        }
        due <= now
    }

    /// For a file that turns out to need no line.
    pub fn forget(&mut self, path: &Path) {
        self.waiting.remove(path);
    }

    pub fn due(&self) -> Vec<PathBuf> {
        let now = Instant::now();
        self.waiting.iter().filter(|(_, due)| **due <= now).map(|(path, _)| path.clone()).collect()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.waiting.values().min().copied()
    }
}
