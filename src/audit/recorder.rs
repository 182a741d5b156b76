//! Turns each attempt into its `exec` line.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;
use nix::sys::epoll::EpollTimeout;
use parking_lot::Mutex;

use super::attempt::{Attempt, ExecProcess, ExecResult, NotInspected};
use super::exits::Exits;
use super::note::{Note, Running};
use super::process::CallProcess;
use super::starts::{Occasion, Starting, Starts};
use super::wakeups::{Wakeup, Wakeups};
use crate::log::record::{Event, Exec, ExecId};
use crate::log::write::{Log, NoteId};
use crate::model::{Cause, Diagnosis, Outcome, Pid};
use crate::sys::perf::ExecEvent;
use crate::sys::pidfd::ProcessId;
use crate::sys::threads;

/// How long a caller may wait for its inspection, and a line for its start or its cause.
const TIMEOUT: Duration = Duration::from_secs(1);
/// Overrides that, in seconds, for tests that expect a diagnosis even on an overloaded machine.
const TIMEOUT_VARIABLE: &str = "EXECFS_INSPECTION_TIMEOUT";

pub struct Recorder {
    pub log: Arc<Log>,
    pub exits: Exits,
    pub timeout: Duration,
    starts: Starts,
    /// Shows that such events work here, and spares each caller the wait for the first one.
    own_event: OnceLock<Option<ExecEvent>>,
    /// The first part of each id, so that no two daemons give out the same one.
    id_prefix: i128,
    next_id: AtomicU64,
    /// The requests that the last daemon logged and did not answer.
    logged: Mutex<HashMap<u64, Option<NoteId>>>,
}

impl Recorder {
    pub fn start(log: Arc<Log>) -> io::Result<Arc<Self>> {
        let seconds =
            std::env::var(TIMEOUT_VARIABLE).ok().and_then(|text| text.parse::<u16>().ok());
        let timeout = seconds.map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        let wakeups = Arc::new(Wakeups::new()?);
        let recorder = Arc::new(Self {
            exits: Exits::new(Arc::clone(&log), Arc::clone(&wakeups), timeout)?,
            log,
            timeout,
            starts: Starts::new(Arc::clone(&wakeups), timeout),
            own_event: OnceLock::new(),
            id_prefix: Timestamp::now().as_nanosecond(),
            next_id: 1.into(),
            logged: Mutex::default(),
        });
        let shared = Arc::clone(&recorder);
        threads::spawn("calls", move || shared.follow_calls(&wakeups))?;
        Ok(recorder)
    }

    fn follow_calls(&self, wakeups: &Wakeups) {
        // On this thread, so that the mount does not wait for it either.
        self.confirms_starts();
        let mut timeout = EpollTimeout::NONE;
        loop {
            let Wakeup { ended, is_timer } = wakeups.wait(timeout);
            // The connector wakes us for every process on the host.
            if is_timer || !ended.is_empty() {
                self.record_starts(Occasion::Poll);
            }
            timeout = self.exits.record_ended(ended);
        }
    }

    pub fn confirms_starts(&self) -> bool {
        self.own_event.get_or_init(|| ExecEvent::open(Pid(std::process::id())).ok()).is_some()
    }

    /// For a `thread` that waits in an execve which may succeed.
    pub fn follow(&self, process: Pid, thread: Pid) -> Option<(ExecProcess, CallProcess)> {
        self.record_starts(Occasion::NewExec(thread));
        let (id, pidfd) = ProcessId::open(process).ok()?;
        let start = ExecEvent::open(thread).ok().map(|event| (thread, event));
        let followed = CallProcess { start, ..self.exits.follow(Some(process), pidfd) };
        Some((ExecProcess { id, started: Running::now() }, followed))
    }

    /// Records all that can be, and returns the plugins that are still running.
    pub fn stop(&self) -> Vec<(Running, OwnedFd)> {
        self.record_starts(Occasion::Stop);
        self.exits.take_all()
    }

    /// For a caller that gets its reply before [`Self::record`] is called.
    pub fn note(&self, attempt: Attempt) -> Option<NoteId> {
        self.log.note(None, &Note::Unlogged(attempt))
    }

    /// Never waits for I/O. Replaces the attempt's `note`. Unless the caller `has_reply`, this may
    /// return another, which is to be removed once it has.
    pub fn record(
        &self,
        attempt: Attempt,
        result: ExecResult,
        process: Option<CallProcess>,
        note: Option<NoteId>,
        has_reply: bool,
    ) -> Option<NoteId> {
        // Earlier execs come first in the log.
        self.record_starts(Occasion::Poll);
        match (result, process) {
            (ExecResult::Predicted(predicted), Some(process))
                if predicted.outcome == Outcome::Started && process.start.is_some() =>
            {
                let Some(permit) = self.starts.permit(attempt.caller.uid) else {
                    let result = ExecResult::Unknown(NotInspected::TooMany);
                    return self.write(attempt, result, Some(process), note, has_reply);
                };
                let note = note.or_else(|| self.note(attempt.clone()));
                self.starts.hold(Starting { attempt, predicted, process, note }, permit);
                None
            }
            (result, process) => self.write(attempt, result, process, note, has_reply),
        }
    }

    fn record_starts(&self, occasion: Occasion) {
        self.starts.release(occasion, |Starting { attempt, process, note, .. }, result| {
            self.write(attempt, result, Some(process), note, true);
        });
    }

    fn write(
        &self,
        attempt: Attempt,
        result: ExecResult,
        followed: Option<CallProcess>,
        note: Option<NoteId>,
        has_reply: bool,
    ) -> Option<NoteId> {
        let Attempt { request, time, caller, path, verb, for_pod, process } = attempt;
        let number = self.next_id.fetch_add(1, Ordering::Relaxed);
        let id = ExecId(format!("{:x}-{number}", self.id_prefix));

        // A start that shows later still gets its `exit` line.
        let may_start = matches!(result, ExecResult::Unknown(NotInspected::Crashed))
            || matches!(result, ExecResult::Unknown(_))
                && followed.as_ref().is_some_and(|it| it.start.is_some());
        let diagnosis = match result {
            ExecResult::Predicted(diagnosis) => diagnosis,
            ExecResult::Observed(errno) => observed(errno),
            ExecResult::NotStarted => not_started(),
            ExecResult::Unknown(why) => Diagnosis::unknown(
                format!("The outcome is not known: {why}."),
                "Run `execfs why` on the path, with --user, to see how such an exec ends.",
            ),
        };
        let process = process.filter(|_| diagnosis.outcome == Outcome::Started || may_start);

        let uid = caller.uid;
        let exec = Exec {
            id: id.clone(),
            path: path.clone(),
            verb: verb.clone(),
            for_pod,
            caller,
            diagnosis,
        };
        let complete = |next| self.log.complete(Some(uid), time, Event::Exec(exec), note, next);
        let Some(ExecProcess { id: process, started }) = process else {
            return complete((!has_reply).then_some(&Note::Logged { request }));
        };
        let running = Running { id, path, verb, pid: Some(process.pid), uid, started };
        let next = Note::Running { request, running: running.clone(), process: Some(process) };
        // Only after the `exec` line, so that the `exit` line cannot come first.
        self.exits.watch(running, followed, complete(Some(&next)));
        None
    }

    /// Finishes what the last daemon left. After a planned restart, it has `handed_over` pidfds.
    pub fn resume(
        &self,
        is_unanswered: impl Fn(u64) -> bool,
        handed_over: Vec<(Running, OwnedFd)>,
    ) {
        if !self.log.has_inherited_backlog() {
            for (running, pidfd) in handed_over {
                let note = Note::Running { request: 0, running: running.clone(), process: None };
                let process = self.exits.follow(running.pid, pidfd);
                self.exits.watch(running, Some(process), self.log.note(None, &note));
            }
            return;
        }
        let mut pidfds: HashMap<_, _> =
            handed_over.into_iter().map(|(it, fd)| (it.id, fd)).collect();
        for (id, note) in self.log.take_notes() {
            match note {
                // It will be sent again, and inspected again.
                Note::Unlogged(attempt) if is_unanswered(attempt.request) => {
                    self.log.remove_note(Some(id));
                }
                Note::Unlogged(attempt) => {
                    let process = attempt.process.and_then(|ExecProcess { id, .. }| {
                        Some(self.exits.follow(Some(id.pid), id.reopen()?))
                    });
                    let result = ExecResult::Unknown(NotInspected::Crashed);
                    self.record(attempt, result, process, Some(id), true);
                }
                Note::Logged { request } if is_unanswered(request) => {
                    self.logged.lock().insert(request, Some(id));
                }
                Note::Logged { .. } => self.log.remove_note(Some(id)),
                Note::Running { request, running, process } => {
                    if is_unanswered(request) {
                        self.logged.lock().insert(request, None);
                    }
                    let pidfd = pidfds.remove(&running.id).or_else(|| process?.reopen());
                    let process = pidfd.map(|pidfd| self.exits.follow(running.pid, pidfd));
                    self.exits.watch(running, process, Some(id));
                }
            }
        }
    }

    /// If the last daemon has logged `request`: its note, to be removed after the reply.
    pub fn take_logged(&self, request: u64) -> Option<Option<NoteId>> {
        self.logged.lock().remove(&request)
    }
}

fn not_started() -> Diagnosis {
    let unknown = Diagnosis::unknown(
        "The file was opened, and then execve failed, or the caller was killed in it.",
        "Run `execfs trace` to see the errno. It is usually E2BIG, for arguments or an environment \
         that are too large, or a security module's EACCES, which `execfs why --pid` explains.",
    );
    Diagnosis { outcome: Outcome::Failed, cause: Cause::NotStarted, ..unknown }
}

fn observed(errno: Errno) -> Diagnosis {
    let unknown = match errno {
        Errno::EMFILE => Diagnosis::unknown(
            "The daemon had no file descriptor left.",
            "Raise its limit: LimitNOFILE= in the unit, or `ulimit -n`.",
        ),
        _ => Diagnosis::unknown(
            format!("The real directory's filesystem answered: {}.", errno.desc()),
            "Look for that filesystem's errors in `dmesg`.",
        ),
    };
    Diagnosis { outcome: Outcome::Failed, errno: Some(errno.into()), ..unknown }
}
