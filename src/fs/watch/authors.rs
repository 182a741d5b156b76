//! Who last changed a driver through the mount, kept until the watcher has seen the change.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use lru::LruCache;
use parking_lot::Mutex;

use super::inventory::is_driver_place;
use crate::model::Caller;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

struct Credit {
    author: Caller,
    is_working: bool,
}

pub struct Authors(Mutex<LruCache<PathBuf, Credit>>);

impl Default for Authors {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }
}

impl Authors {
    /// Runs `work`, which changes `paths`. The credit comes first, since the watcher may be quicker
    /// than the end of the work.
    pub fn credit<T>(
        &self,
        paths: &[&Path],
        author: impl FnOnce() -> Caller,
        work: impl FnOnce() -> nix::Result<T>,
    ) -> nix::Result<T> {
        let paths: Vec<_> = paths.iter().copied().filter(|path| is_driver_place(path)).collect();
        if paths.is_empty() {
            return work();
        }
        let author = author();
        let put = |path: &&Path| {
            self.0
                .lock()
                .put(path.to_path_buf(), Credit { author: author.clone(), is_working: true })
        };
        let earlier: Vec<_> = paths.iter().map(put).collect();
        let result = work();
        let mut credits = self.0.lock();
        for (path, earlier) in paths.into_iter().zip(earlier) {
            let own = credits.pop(path);
            if let Some(credit) = if result.is_ok() { own } else { earlier } {
                credits.put(path.to_owned(), Credit { is_working: false, ..credit });
            }
        }
        result
    }

    pub(super) fn take(&self, path: &Path) -> Option<Caller> {
        let mut credits = self.0.lock();
        match credits.peek(path)? {
            Credit { author, is_working: true } => Some(author.clone()),
            _ => credits.pop(path).map(|credit| credit.author),
        }
    }
}
