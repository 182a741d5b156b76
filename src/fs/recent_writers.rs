//! Who last changed a file through the mount, kept until the watcher has logged the change.

use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use lru::LruCache;
use parking_lot::Mutex;

use super::nodes::Inode;
use crate::model::Caller;
use crate::sys::file;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(PartialEq)]
enum LastWrite {
    InProgress,
    /// With the inode that it left at the path. Any other inode there has another writer.
    Done(Option<Inode>),
}

pub struct RecentWriters(Mutex<LruCache<PathBuf, (Caller, LastWrite)>>);

impl RecentWriters {
    pub(super) fn new() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }

    /// Runs `change`, which changes `paths`. The writer is recorded first, because the watcher may
    /// get the event before `change` returns.
    pub(super) fn record<T>(
        &self,
        source: BorrowedFd,
        paths: &[&Path],
        writer: Caller,
        change: impl FnOnce() -> nix::Result<T>,
    ) -> nix::Result<T> {
        let begin =
            |path: &&Path| self.0.lock().put(path.into(), (writer.clone(), LastWrite::InProgress));
        let earlier: Vec<_> = paths.iter().map(begin).collect();
        let result = change();
        let mut writes = self.0.lock();
        for (&path, earlier) in paths.iter().zip(earlier) {
            let own = writes.pop(path);
            let kept = match result {
                Ok(_) => own.map(|(writer, _)| (writer, LastWrite::Done(inode_at(source, path)))),
                Err(_) => earlier.filter(|(_, state)| *state != LastWrite::InProgress),
            };
            if let Some(write) = kept {
                writes.put(path.to_owned(), write);
            }
        }
        result
    }

    pub fn take(&self, source: BorrowedFd, path: &Path) -> Option<Caller> {
        let mut writes = self.0.lock();
        if let (writer, LastWrite::InProgress) = writes.peek(path)? {
            return Some(writer.clone());
        }
        let (writer, state) = writes.pop(path)?;
        (state == LastWrite::Done(inode_at(source, path))).then_some(writer)
    }
}

fn inode_at(source: BorrowedFd, path: &Path) -> Option<Inode> {
    file::open_path_beneath(source, path).and_then(file::stat).ok().as_ref().map(Inode::from)
}
