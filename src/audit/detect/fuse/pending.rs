//! A FUSE request under inspection. It gets one reply and at most one line in the log: from its
//! inspector or at its deadline, whichever comes first.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::dedup::{Deduplicator, Expected};
use super::request::ExecRequest;
use crate::audit::attempt::{Attempt, ExecProcess, ExecResult, NotInspected};
use crate::audit::process::CallProcess;
use crate::audit::recorder::Recorder;
use crate::exec::error::ExecError;
use crate::log::write::NoteId;
use crate::model::{Perms, RawName, Uid};
use crate::policy::verdict;
use crate::proc::CallerProc;
use crate::proc::syscall::{ExecCall, Syscall};

type ReplyFn = Box<dyn FnOnce(Duration) -> Result<(), ExecError> + Send>;

pub struct PendingRequest {
    pub caller: CallerProc,
    /// Of the node or name that the request is about, relative to the mount.
    pub path: PathBuf,
    pub request: ExecRequest,
    pub deadline: Instant,
    time: Timestamp,
    pub recorder: Arc<Recorder>,
    deduplicator: Arc<Deduplicator>,
    reply: Mutex<Option<ReplyFn>>,
    /// `None` once the request has been recorded or skipped.
    known: Mutex<Option<PartialAttempt>>,
}

/// What the inspection has found out so far.
#[derive(Default)]
pub struct PartialAttempt {
    /// The caller has been seen in an execve.
    is_exec: bool,
    call: Option<ExecCall>,
    pub path: RawName,
    pub verb: Option<&'static str>,
    pub for_pod: Option<RawName>,
    pub process: Option<(ExecProcess, CallProcess)>,
    has_reply: bool,
    note: Option<NoteId>,
}

impl PartialAttempt {
    pub fn set_call(&mut self, call: ExecCall) {
        self.is_exec = true;
        self.call = Some(call);
    }
}

impl PendingRequest {
    pub fn new(
        recorder: Arc<Recorder>,
        deduplicator: Arc<Deduplicator>,
        caller: CallerProc,
        path: PathBuf,
        request: ExecRequest,
        timeout: Duration,
        reply: ReplyFn,
    ) -> Self {
        let known = PartialAttempt {
            is_exec: request.is_open(),
            path: RawName::new(&path),
            ..PartialAttempt::default()
        };
        Self {
            caller,
            path,
            request,
            deadline: Instant::now() + timeout,
            time: Timestamp::now(),
            recorder,
            deduplicator,
            reply: Mutex::new(Some(reply)),
            known: Mutex::new(Some(known)),
        }
    }

    pub fn uid(&self) -> Uid {
        self.caller.who.uid
    }

    pub fn is_finished(&self) -> bool {
        self.known.lock().is_none()
    }

    pub fn update(&self, change: impl FnOnce(&mut PartialAttempt)) {
        self.known.lock().as_mut().map(change);
    }

    /// The caller's execve, once it has been seen in one.
    pub fn call(&self) -> Option<ExecCall> {
        self.known.lock().as_ref()?.call
    }

    /// For a request that gets no inspection. Returns false if the caller is not asleep yet.
    pub fn read_call(&self) -> bool {
        if self.known.lock().as_ref().is_none_or(|known| known.call.is_some()) {
            return true;
        }
        let syscall = self.caller.thread().and_then(Syscall::of);
        if let Ok(Syscall::Exec(call)) = syscall {
            self.update(|known| known.set_call(call));
        }
        !matches!(syscall, Ok(Syscall::Running))
    }

    /// Whether the request is part of an exec that has its line. Waits until `deadline` at most.
    pub fn continues_exec(&self, deadline: Instant) -> bool {
        self.deduplicator.continues(
            self.caller.who,
            self.call(),
            &self.request,
            &self.path,
            deadline,
        )
    }

    /// Notes the attempt, and replies before its result is known. After that, `/proc` describes
    /// the new program. Unless the exec `ends_here`, it may cause more requests.
    pub fn reply_early(&self, timeout: Duration, ends_here: bool) -> Result<(), ExecError> {
        let mut guard = self.known.lock();
        let Some(known) = guard.as_mut() else { return Ok(()) };
        if let Some(call) = known.call.filter(|_| !ends_here) {
            let expected = Expected::after(&self.request, &self.path);
            self.deduplicator.expect(self.caller.who, call, expected, true);
        }
        known.note = self.recorder.note(self.attempt(known));
        drop(guard);
        let result = self.reply(timeout);
        self.update(|known| known.has_reply = true);
        result
    }

    fn reply(&self, timeout: Duration) -> Result<(), ExecError> {
        let reply = self.reply.lock().take();
        reply.map_or(Ok(()), |reply| reply(timeout))
    }

    fn attempt(&self, known: &PartialAttempt) -> Attempt {
        Attempt {
            request: self.caller.who.request,
            time: self.time,
            caller: self.caller.snapshot(),
            path: known.path.clone(),
            verb: known.verb.map(Into::into),
            for_pod: known.for_pod.clone(),
            process: known.process.as_ref().map(|(process, _)| *process),
        }
    }

    /// Records the attempt, if it is known to be one and has not been recorded, and then replies.
    pub fn record(&self, result: ExecResult, expected: Expected) {
        let Some(known) = self.known.lock().take() else { return };
        let mut note = None;
        if known.is_exec {
            if let Some(call) = known.call {
                self.deduplicator.expect(self.caller.who, call, expected, false);
            }
            let attempt = self.attempt(&known);
            let process = known.process.map(|(_, process)| process);
            note = self.recorder.record(attempt, result, process, known.note, known.has_reply);
        }
        _ = self.reply(Duration::ZERO);
        self.recorder.log.remove_note(note);
    }

    /// Whether this is a permission check that passes. It ends nothing: another request follows.
    pub fn is_passed_check(&self) -> bool {
        let ExecRequest::Getattr(view) = &self.request else { return false };
        let own = self.caller.identity().map(|identity| identity.credentials.clone());
        let credentials = own.unwrap_or_else(|| self.caller.credentials());
        verdict::check(&view.shown, &credentials, Perms::EXECUTE).allowed
    }

    /// Records what is known without an inspection. Never waits for the caller.
    pub fn record_unknown(&self, why: NotInspected) {
        if self.is_passed_check() || self.continues_exec(Instant::now()) {
            return self.skip();
        }
        let result = match self.request {
            ExecRequest::LookupFailed(errno) | ExecRequest::OpenFailed(errno) => {
                ExecResult::Observed(errno)
            }
            _ => ExecResult::Unknown(why),
        };
        self.record(result, Expected::after(&self.request, &self.path));
    }

    /// Replies, and records nothing.
    pub fn skip(&self) {
        // Otherwise whoever took it replies, once the attempt is safe from a crash.
        let Some(known) = self.known.lock().take() else { return };
        _ = self.reply(Duration::ZERO);
        self.recorder.log.remove_note(known.note);
        self.deduplicator.replied(self.caller.who);
    }
}
