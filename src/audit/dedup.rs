//! Finds the requests that belong to an execve which has been noticed already.
//!
//! One execve may read symlinks and open an interpreter on the mount. A thread that tries again
//! after a failure looks just the same in `/proc`, so only the requests that were expected count
//! as the same exec. The next daemon may get those requests, so what is expected is also a note.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::call::monotonic_time;
use super::request::{ExecRequest, Request};
use crate::log::write::{Log, NoteId};
use crate::model::{Pid, Requester};
use crate::proc::syscall::ExecCall;

/// An expected request may never come. No caller waits this long for a takeover.
const MAX_AGE: Duration = Duration::from_secs(30);
/// Of one exec: the kernel follows 40 symlinks and a few interpreters.
const MAX_REQUESTS: usize = 48;
const MAX_THREADS: usize = 16384;
/// Further threads get no note, which leaves room for the notes of calls.
const MAX_NOTED: usize = 2048;

/// The CRC-32 of a path. The next daemon compares these, so the algorithm must never change. That
/// rules out the standard library's hashers, and `Path`'s own `Hash`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathChecksum(u32);

impl PathChecksum {
    fn of(path: &Path) -> Self {
        let mut crc = flate2::Crc::new();
        // Name by name, so that two spellings of one path agree.
        for name in path {
            crc.update(name.as_encoded_bytes());
            crc.update(b"/");
        }
        Self(crc.sum())
    }
}

/// The requests that an exec will still cause.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredExpected")]
pub enum Expected {
    /// Those for these paths, in this order.
    Only(Vec<PathChecksum>),
    /// Nothing was predicted. These are the paths that this exec has already looked up, so a second
    /// request for one of them means a new exec.
    AnyExcept(Vec<PathChecksum>),
    /// One more LOOKUP that does not find this path. If the file is back by then, the exec goes on,
    /// and the line is about what becomes of it.
    Missing(PathChecksum),
}

/// What a note may hold.
#[derive(Deserialize)]
enum StoredExpected {
    Only(Vec<PathChecksum>),
    AnyExcept(Vec<PathChecksum>),
    Missing(PathChecksum),
    /// Version 2 of the state has these two, with hashes that depend on the compiler's version.
    Paths(Vec<u64>),
    AnyBut(serde::de::IgnoredAny),
}

impl From<StoredExpected> for Expected {
    fn from(stored: StoredExpected) -> Self {
        match stored {
            StoredExpected::Only(paths) => Self::Only(paths),
            StoredExpected::AnyExcept(paths) => Self::AnyExcept(paths),
            StoredExpected::Missing(path) => Self::Missing(path),
            StoredExpected::Paths(hashes) if hashes.is_empty() => Self::NONE,
            // More requests are to come, and there is no telling for which paths.
            StoredExpected::Paths(_) | StoredExpected::AnyBut(_) => Self::AnyExcept(Vec::new()),
        }
    }
}

impl Expected {
    const NONE: Self = Self::Only(Vec::new());

    pub fn paths(paths: &[PathBuf]) -> Self {
        Self::Only(paths.iter().map(|path| PathChecksum::of(path)).collect())
    }

    /// As far as the request alone shows it.
    pub fn after(request: &Request) -> Self {
        let own_path = || PathChecksum::of(&request.path);
        match request.kind {
            ExecRequest::Readlink | ExecRequest::Open { .. } => Self::AnyExcept(vec![own_path()]),
            _ if request.kind.may_be_repeated() => Self::Missing(own_path()),
            _ => Self::NONE,
        }
    }

    /// Whether `request` is one of these. If so, what is left is expected from now on.
    fn take(&mut self, request: &Request) -> bool {
        let path = PathChecksum::of(&request.path);
        match self {
            Self::Only(paths) => {
                let Some(index) = paths.iter().position(|&next| next == path) else { return false };
                paths.drain(..index + usize::from(!request.kind.may_be_repeated()));
            }
            Self::AnyExcept(passed) if passed.contains(&path) || passed.len() > MAX_REQUESTS => {
                return false;
            }
            Self::AnyExcept(passed) if request.kind.may_start() => passed.push(path),
            Self::AnyExcept(_) => *self = Self::after(request),
            Self::Missing(missing) => {
                if *missing != path || !request.kind.is_missing() {
                    return false;
                }
                *self = Self::NONE;
            }
        }
        true
    }
}

/// An execve that has its line, or is about to. This is a stored format.
#[derive(Serialize, Deserialize)]
struct KnownExec {
    thread: Pid,
    call: ExecCall,
    /// By [`monotonic_time`].
    since: Duration,
    first_request: u64,
    /// The latest request that continued it. It comes again if the daemon dies before the reply.
    later_request: Option<u64>,
    expected: Expected,
    #[serde(skip)]
    note: Option<NoteId>,
}

impl KnownExec {
    fn is_current(&self) -> bool {
        monotonic_time() < self.since + MAX_AGE
    }

    fn may_have_sent(&self, request: &Request) -> bool {
        request.execve().is_none_or(|execve| execve == self.call)
            && request.caller.who.request > self.first_request
            && self.is_current()
    }
}

pub struct Deduplicator {
    log: Arc<Log>,
    execs: Mutex<LruCache<Pid, KnownExec>>,
}

impl Deduplicator {
    pub fn new(log: Arc<Log>) -> Self {
        let mut execs = LruCache::unbounded();
        for (note, exec) in log.take_notes::<KnownExec>() {
            execs.put(exec.thread, KnownExec { note: Some(note), ..exec });
        }
        Self { log, execs: Mutex::new(execs) }
    }

    /// Whether `request` was expected, as a later step of its thread's exec.
    pub fn continues(&self, request: &Request) -> bool {
        // A request that is sent again after a crash has been counted already.
        let id = Some(request.caller.who.request);
        self.advance(request, |exec| exec.later_request >= id || exec.expected.take(request))
    }

    /// `request` makes the kernel walk a path again. So its exec may ask about each name once more.
    pub fn restart(&self, request: &Request) {
        if request.may_be_exec() {
            self.advance(request, |exec| {
                exec.expected = Expected::AnyExcept(Vec::new());
                true
            });
        }
    }

    /// Counts `request` to its thread's exec, if there is one and `accept` agrees.
    fn advance(&self, request: &Request, accept: impl FnOnce(&mut KnownExec) -> bool) -> bool {
        let who = request.caller.who;
        let mut execs = self.execs.lock();
        let exec = who.thread.and_then(|thread| execs.peek_mut(&thread));
        let Some(exec) = exec.filter(|exec| exec.may_have_sent(request)) else { return false };
        if !accept(exec) {
            return false;
        }
        exec.later_request = exec.later_request.max(Some(who.request));
        if let Some(old) = exec.note.take() {
            exec.note = self.log.note(Some(old), exec);
        }
        true
    }

    /// `request` begins an exec, after which these are `expected`.
    pub fn expect(&self, request: &Request, expected: Expected) {
        let who = request.caller.who;
        let Some((thread, call)) = who.thread.zip(request.execve()) else { return };
        let mut execs = self.execs.lock();
        let has_gone_on = |exec: &KnownExec| {
            exec.later_request.unwrap_or(exec.first_request) > who.request && exec.is_current()
        };
        if execs.peek(&thread).is_some_and(has_gone_on) {
            return;
        }
        while execs.len() >= MAX_THREADS || execs.peek_lru().is_some_and(|lru| !lru.1.is_current())
        {
            self.log.remove_note(execs.pop_lru().and_then(|(_, exec)| exec.note));
        }
        let mut old = execs.pop(&thread).and_then(|exec| exec.note);
        if expected != Expected::NONE {
            let mut exec = KnownExec {
                thread,
                call,
                since: monotonic_time(),
                first_request: who.request,
                later_request: None,
                expected,
                note: None,
            };
            if execs.len() < MAX_NOTED {
                exec.note = self.log.note(old.take(), &exec);
            }
            execs.put(thread, exec);
        }
        self.log.remove_note(old);
    }

    /// Forgets an exec if the request of `who`, which has been answered, was its last.
    pub fn answered(&self, who: Requester) {
        self.forget_if(who, |exec| {
            exec.later_request == Some(who.request) && exec.expected == Expected::NONE
        });
    }

    /// Forgets the exec that began with the request of `who`, since it has started or returned.
    pub fn finished(&self, who: Requester) {
        self.forget_if(who, |exec| exec.first_request == who.request);
    }

    fn forget_if(&self, who: Requester, is_over: impl Fn(&KnownExec) -> bool) {
        let mut execs = self.execs.lock();
        if let Some(thread) = who.thread.filter(|thread| execs.peek(thread).is_some_and(is_over)) {
            self.log.remove_note(execs.pop(&thread).and_then(|exec| exec.note));
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno;

    use super::*;
    use crate::model::{Gid, Uid};
    use crate::proc::CallerProc;

    fn readlink(path: &str) -> Request {
        let who = Requester { request: 2, uid: Uid::ROOT, gid: Gid(0), thread: None };
        Request { caller: CallerProc::new(who), path: path.into(), kind: ExecRequest::Readlink }
    }

    /// The number is what `zlib.crc32(b"a~b/b/")` gives in Python.
    #[test]
    fn a_note_means_the_same_to_every_build() {
        let stored = r#"{"Only":[1789667803]}"#;
        assert_eq!(serde_json::to_string(&Expected::paths(&["a~b//b".into()])).unwrap(), stored);
        let mut expected: Expected = serde_json::from_str(stored).unwrap();
        assert!(!expected.take(&readlink("a~b/c")) && expected.take(&readlink("a~b/b")));
        assert_eq!(expected, Expected::NONE);
    }

    #[test]
    fn a_file_that_is_back_for_the_second_lookup_gets_a_line() {
        let missing = |was_cached| Request {
            kind: ExecRequest::LookupMissing { errno: Errno::ENOENT, was_cached },
            ..readlink("a/b")
        };
        let mut expected = Expected::after(&missing(true));
        assert!(!expected.take(&readlink("a/b")));
        assert!(expected.take(&missing(false)) && !expected.take(&missing(false)));
    }

    #[test]
    fn a_note_of_state_version_2_is_read_without_its_hashes() {
        let read = |expected: &str| {
            let note = format!(
                r#"{{"thread":7,"call":{{"dir_fd":null,"path":1,"argv":2,"envp":3,"stack":4,
                "pointer_size":8}},"since":{{"secs":5,"nanos":6}},"first_request":8,
                "later_request":null,"expected":{expected}}}"#
            );
            serde_json::from_str::<KnownExec>(&note).unwrap().expected
        };
        for stored in [r#"{"Paths":[17293822569102704641]}"#, r#"{"AnyBut":[1,2]}"#] {
            let mut expected = read(stored);
            assert!(expected.take(&readlink("a/link")) && !expected.take(&readlink("a/link")));
        }
        assert!(!read(r#"{"Paths":[]}"#).take(&readlink("a/link")));
    }
}
