//! One call of a plugin: the states that it passes through, and the notes that outlive a daemon.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::time::ClockId;
use serde::{Deserialize, Serialize};

use super::bad_end::CallContext;
use super::process::CallProcess;
use super::request::{ExecRequest, Reply, Request};
use crate::log::record::{ExecId, Exit};
use crate::log::write::NoteId;
use crate::model::{Caller, Diagnosis, Explanation, Outcome, Owner, Pid, RawName, Uid, Workload};
use crate::plugin;
use crate::sys::pidfd::ProcessId;

/// Counts the calls of one daemon, in the order in which it noticed them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallNumber(pub u64);

pub struct Call {
    pub number: CallNumber,
    pub attempt: Attempt,
    pub state: State,
    /// When the pipeline stops waiting in this state, and goes on with what it knows.
    pub deadline: Instant,
    /// What the next daemon finds if this one dies now.
    pub note: Option<NoteId>,
    /// The caller's process, which becomes the plugin. `None` if it is not followed.
    pub process: Option<CallProcess>,
    /// `None` also for a call that an earlier daemon saw start.
    pub context: Option<Arc<CallContext>>,
    /// The last file on the mount that the plugin, or a child of it, could not read.
    pub refused_read: Option<Box<RefusedRead>>,
}

/// What the `exit` line says if the plugin fails for no other known cause.
pub struct RefusedRead {
    pub explanation: Explanation,
    /// The file, if a `read` grant would open it.
    pub grantable: Option<RawName>,
}

/// A call only ever moves down this list. One that fails skips to the end.
pub enum State {
    /// The caller sleeps in a FUSE request, and the pool reads it.
    Noticed { request: Arc<Request>, reply: Reply },
    /// The caller has its reply. The `exec` line waits until the kernel shows whether it started.
    Answered {
        request: Arc<Request>,
        /// What the line will say if the program starts.
        verdict: Verdict,
        /// When to ask whether the caller is still in execve. `None` while the pool is asking.
        next_check: Option<Instant>,
    },
    /// The `exec` line is written, and the plugin runs.
    Running { id: ExecId },
    /// The `exit` line waits for the pool to find its cause, or for an earlier call's `exit` line.
    Ended { exit: Exit, time: Timestamp, is_explained: bool },
    /// Nothing more will be written.
    Logged,
}

impl Call {
    /// The next state may last for `time`.
    pub fn enter(&mut self, state: State, time: Duration) {
        (self.state, self.deadline) = (state, Instant::now() + time);
    }

    /// The request in which the caller still waits.
    pub fn waiting_request(&self) -> Option<Arc<Request>> {
        let State::Noticed { request, .. } = &self.state else { return None };
        Some(Arc::clone(request))
    }

    /// Keeps something that was read from `/proc`, unless the caller has its reply. After that,
    /// `/proc` may describe another program, or another process with the same id.
    pub fn while_waiting(&mut self, keep: impl FnOnce(&mut Self)) {
        if let State::Noticed { .. } = self.state {
            keep(self);
        }
    }

    /// Whoever gets the reply must send it, and give the call its next state.
    pub fn take_reply(&mut self) -> Option<(Arc<Request>, Reply)> {
        match std::mem::replace(&mut self.state, State::Logged) {
            State::Noticed { request, reply } => Some((request, reply)),
            other => {
                self.state = other;
                None
            }
        }
    }

    /// Whether `later`, a request of the same thread, shows that a file has come or gone since this
    /// call was judged. The line is then for `later` to write.
    pub fn is_outdated_by(&self, later: &Request) -> bool {
        let State::Answered { request, verdict, .. } = &self.state else { return false };
        let has_changed = match verdict {
            Verdict::Missing { name, .. } if later.path == *name => !later.kind.is_missing(),
            Verdict::Missing { name, .. } => later.path.starts_with(name),
            // The symlink's target has gone.
            _ => {
                matches!(request.kind, ExecRequest::Readlink)
                    && later.kind.is_missing()
                    && !request.path.starts_with(&later.path)
            }
        };
        has_changed && later.execve() == request.execve()
    }

    /// The process has ended. What is still to be found out may take `time`.
    pub fn mark_ended(&mut self, time: Duration) {
        if let Some(process) = self.process.as_mut().filter(|process| process.ended.is_none()) {
            (process.ended, self.deadline) = (Some(monotonic_time()), Instant::now() + time);
        }
    }

    /// Whether the call waits for something that has a deadline.
    pub fn is_waiting(&self) -> bool {
        match self.state {
            State::Running { .. } => {
                self.process.as_ref().is_some_and(|process| process.ended.is_some())
            }
            State::Logged => false,
            _ => true,
        }
    }

    /// `None` unless the plugin is running now.
    pub fn as_running(&mut self) -> Option<RunningCall> {
        let (State::Running { .. }, Some(process)) = (&self.state, &mut self.process) else {
            return None;
        };
        let Attempt { path, verb, caller, .. } = self.attempt.clone();
        let Caller { pid, uid, workload, .. } = caller;
        let seconds = monotonic_time().saturating_sub(process.started).as_secs();
        let is_running = process.has_started() && !process.has_exited();
        is_running.then_some(RunningCall { path, verb, pid, uid, seconds, workload })
    }
}

/// How an exec will end, as far as the daemon has looked.
#[derive(Clone)]
pub enum Verdict {
    /// A first look found nothing wrong, so the interpreter and the loader were not followed.
    LooksHealthy { grant: Option<String> },
    /// Every step that the kernel takes was followed.
    Predicted(Diagnosis),
    /// The exec needs this name on the mount, and nothing has it. But the kernel has a LOOKUP of it
    /// still to send, and a file may be there by then.
    Missing { name: PathBuf, diagnosis: Diagnosis },
    /// The caller could not be read, so not even a start would show that all is well.
    Unread(Diagnosis),
}

impl Verdict {
    /// Whether the `exec` line waits for what the kernel does next.
    pub fn needs_confirmation(&self, confirms_start: bool) -> bool {
        match self {
            Self::LooksHealthy { .. } => confirms_start,
            Self::Predicted(diagnosis) => confirms_start && diagnosis.outcome != Outcome::Failed,
            Self::Missing { .. } => true,
            Self::Unread(_) => false,
        }
    }

    pub fn diagnosis(self) -> Diagnosis {
        match self {
            Self::LooksHealthy { grant } => Diagnosis::ok(grant),
            Self::Predicted(diagnosis)
            | Self::Missing { diagnosis, .. }
            | Self::Unread(diagnosis) => diagnosis,
        }
    }
}

/// Who called what. It is complete before the caller gets its reply.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// The FUSE request in which the caller waits.
    pub request: u64,
    pub time: Timestamp,
    pub caller: Caller,
    /// Relative to the mount.
    pub path: RawName,
    pub verb: Option<String>,
    pub for_pod: Option<RawName>,
    /// Set if the exec may start, so that an `exit` line is owed if it does.
    pub process: Option<ExecProcess>,
}

/// The process that calls execve, in a form that the next daemon can find again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ExecProcess {
    pub id: ProcessId,
    /// By [`monotonic_time`].
    pub started: Duration,
}

impl Attempt {
    /// Whose share of the pool the call uses.
    pub fn owner(&self) -> Owner {
        Owner::of(self.caller.uid, &self.caller.workload)
    }

    /// The same, for this plugin alone. So calls that hang leave room to follow other plugins.
    pub fn owner_of_plugin(&self) -> Owner {
        self.owner().within(&self.path)
    }
}

/// A call in the backlog. It has one note at a time, which each of its lines replaces or removes.
///
/// This is a stored format: every later release must read it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Note {
    /// The caller may have its reply, and there is no `exec` line yet.
    Unlogged(Attempt),
    /// The same for an exec whose file is missing. The line will say this, unless the file comes.
    Missing(Attempt, Diagnosis),
    /// There is an `exec` line, and the caller may not have its reply. That reply is `errno`, if it
    /// is an error. Version 2 of the state had no `errno`.
    Logged { request: u64, errno: Option<i32> },
    /// There is an `exec` line, and an `exit` line is to follow. Version 1 of the state had no `process`.
    Running { request: u64, running: SavedCall, process: Option<ProcessId> },
}

/// A running call, as a note and `state.json` store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedCall {
    pub id: ExecId,
    pub path: RawName,
    pub verb: Option<String>,
    pub pid: Option<Pid>,
    pub uid: Uid,
    #[serde(default)]
    pub workload: Workload,
    /// By [`monotonic_time`].
    pub started: Duration,
}

impl SavedCall {
    pub fn new(id: ExecId, attempt: &Attempt, started: Duration) -> Self {
        let Attempt { path, verb, caller, .. } = attempt.clone();
        Self {
            id,
            path,
            verb,
            pid: caller.pid,
            uid: caller.uid,
            workload: caller.workload,
            started,
        }
    }
}

/// A call that has not ended, as `status`, the summary and `doctor` see it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunningCall {
    pub path: RawName,
    pub verb: Option<String>,
    /// Unknown for a call that was handed over in version 1 of the state.
    pub pid: Option<Pid>,
    pub uid: Uid,
    pub seconds: u64,
    #[serde(flatten)]
    pub workload: Workload,
}

impl RunningCall {
    /// A call with no known verb may be a daemon, so it is never hung.
    pub fn is_hung(&self) -> bool {
        let limit = |verb| Some(plugin::protocol_with_verb(verb)?.hung_after(verb));
        self.verb.as_deref().and_then(limit).is_some_and(|limit| self.seconds >= limit.as_secs())
    }
}

/// `CLOCK_MONOTONIC`. Unlike an `Instant`, it can be handed to the next daemon.
pub fn monotonic_time() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}
