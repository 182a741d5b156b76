//! Tells a new exec from another request of the one that is under way.
//!
//! One execve may read symlinks and open an interpreter on the mount. A thread that tries again
//! after a failure looks just the same in `/proc`, but it starts from the beginning of its path.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use lru::LruCache;
use parking_lot::Mutex;

use crate::inspect::syscall::ExecCall;
use crate::model::{Pid, Text};

const THREADS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// The registers, and the path that they point to.
type Call = (ExecCall, Option<Text>);

/// What follows a request, within its execve.
#[derive(Clone, Copy, PartialEq)]
pub enum Visit {
    /// The kernel goes on, and may come back.
    Passing,
    /// The same request once more, and then the error.
    LastButOne,
    Last,
}

struct UnderWay {
    call: Call,
    first: PathBuf,
    visit: Visit,
    /// How often it has been to `first`.
    visits: usize,
}

pub struct Repeats(Mutex<LruCache<Pid, UnderWay>>);

impl Repeats {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(THREADS)))
    }

    /// `visits` works out how often one such exec passes `path`. It is slow, and seldom needed.
    pub fn begins_exec(
        &self,
        thread: Pid,
        call: Call,
        path: &Path,
        visit: Visit,
        visits: impl FnOnce() -> usize,
    ) -> bool {
        let known = self.0.lock().pop(&thread).filter(|exec| exec.call == call);
        let continued = known.and_then(|exec| match exec.visit {
            Visit::Passing if !exec.first.starts_with(path) => Some(exec),
            Visit::Passing
                if exec.first == path && visit == Visit::Passing && exec.visits < visits() =>
            {
                Some(UnderWay { visits: exec.visits + 1, ..exec })
            }
            Visit::LastButOne if exec.first == path && visit != Visit::Passing => Some(exec),
            _ => None,
        });
        let begins = continued.is_none();
        if visit == Visit::Passing || (visit == Visit::LastButOne && begins) {
            self.0.lock().put(
                thread,
                continued.unwrap_or_else(|| UnderWay {
                    call,
                    first: path.to_owned(),
                    visit,
                    visits: 1,
                }),
            );
        }
        begins
    }
}
