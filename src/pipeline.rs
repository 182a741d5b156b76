//! One exec, from the FUSE request that shows it to its two lines in the log.
//!
//! The kernel never tells a filesystem about an exec. It sends requests while it looks for the file,
//! and the caller sleeps until each is answered. Only then does `/proc` describe the caller and not
//! the new program. So the filesystem hands over such a request together with its reply, and a
//! [`Call`] takes the steps that this file has in order:
//!
//! | Step | Thread | What happens | The call is then |
//! |---|---|---|---|
//! | [`notice`] | FUSE worker | Tells an exec from a stat. | `Noticed` |
//! | [`read_caller`] | pool | Reads who calls what, and judges how that will end. | |
//! | [`answer`] | pool | Sends the reply. A failure gets its `exec` line here. | `Answered` |
//! | [`await_start`] | calls | The kernel shows whether the program started: the `exec` line. | `Running` |
//! | [`await_end`] | calls | The process has ended. The pool looks for a bad end's cause. | `Ended` |
//! | [`log_exit`] | calls | The `exit` line. | `Logged` |
//!
//! Only an OPEN or a READLINK may lead to a start. Any other request shows an exec that fails, and
//! its call goes from `Noticed` straight to `Logged`. But a missing file waits in `Answered` if
//! the kernel will look it up again, as it does with a name that it had cached.
//!
//! [`refusals`] is not about refused execs, but about refused reads, listings and changes.
//! [`events`] has the loop of the `calls` thread.
//!
//! Four rules hold throughout:
//!
//! - **Whatever a caller can block runs on the [`Pool`]**, with no call locked. A caller's memory
//!   or root may be on a filesystem that never answers.
//! - **No step waits longer than [`DEADLINE`].** The `calls` thread then takes the next step with
//!   what is known. A pool thread that comes back late finds the call in another state, and leaves it.
//! - **Whatever callers can use up is divided** among owners: see [`Quota`]. An owner is a uid
//!   together with its pod or service.
//! - **Before its reply is sent, a call has a line or a [`Note`] in the log's backlog.** The backlog
//!   outlives a crash, so the next daemon can finish the call: see [`handover`].
//!
//! [`notice`]: Pipeline::notice
//! [`read_caller`]: Pipeline::read_caller
//! [`answer`]: Pipeline::answer
//! [`await_start`]: Pipeline::await_start
//! [`await_end`]: Pipeline::await_end
//! [`log_exit`]: Pipeline::log_exit
//! [`Quota`]: crate::model::Quota

mod events;
mod handover;
mod refusals;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::audit::bad_end::BadEnd;
use crate::audit::call::{
    Attempt, Call, CallNumber, ExecProcess, Note, SavedCall, State, Verdict, monotonic_time,
};
use crate::audit::dedup::{Deduplicator, Expected};
use crate::audit::denied::DeniedLines;
use crate::audit::inspect::{self, Finding, Inspector, Unknown};
use crate::audit::pool::Pool;
use crate::audit::process::{CallProcess, Processes};
use crate::audit::refusal;
use crate::audit::request::{ExecRequest, Reply, Request};
use crate::exec::{SourceView, predict};
use crate::log::record::{Event, Exec, ExecId, Exit};
use crate::log::write::{Log, NoteId};
use crate::model::{Diagnosis, Outcome, RawName, reason};
use crate::plugin::Kind;
use crate::proc::syscall::Syscall;
use crate::proc::{CallerProc, Process, ThreadState};
use crate::sys::perf::ExecEvent;
use crate::sys::pidfd::{self, ProcessId};
use crate::sys::threads;

/// The longest that a caller waits for its reply, or a line for a start or a cause. A busy host
/// does not reach it. A caller whose own memory or root has stalled does.
const DEADLINE: Duration = Duration::from_secs(3);
/// How often a caller that has neither started nor exited is asked whether it is still in execve.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

type SharedCall = Arc<Mutex<Call>>;

pub struct Pipeline {
    pub log: Arc<Log>,
    pub processes: Processes,
    inspector: Inspector,
    deduplicator: Deduplicator,
    denied: Arc<DeniedLines>,
    pool: Arc<Pool>,
    /// Every call that is not `Logged`. No call may be locked by a thread that holds this lock.
    calls: Mutex<BTreeMap<CallNumber, SharedCall>>,
    next_number: AtomicU64,
    /// The first part of each id in the log, so that no two daemons give out the same one.
    id_prefix: i128,
    /// The requests that the last daemon logged and did not answer, with their notes.
    logged_requests: Mutex<HashMap<u64, Option<NoteId>>>,
    /// Set when the daemon stops. No deadline is later than this.
    last_deadline: Mutex<Option<Instant>>,
}

impl Pipeline {
    pub fn start(
        log: Arc<Log>,
        mount: Arc<dyn SourceView>,
        kind: Kind,
        reads_memory: bool,
    ) -> io::Result<Arc<Self>> {
        let pipeline = Arc::new(Self {
            processes: Processes::new()?,
            inspector: Inspector::new(mount, kind, reads_memory),
            deduplicator: Deduplicator::new(Arc::clone(&log)),
            denied: DeniedLines::new(Arc::clone(&log)),
            log,
            pool: Pool::new(DEADLINE),
            calls: Mutex::default(),
            next_number: 1.into(),
            id_prefix: Timestamp::now().as_nanosecond(),
            logged_requests: Mutex::default(),
            last_deadline: Mutex::default(),
        });
        let this = Arc::clone(&pipeline);
        threads::spawn("calls", move || {
            // The first perf event on a host is slow to open, and no caller should wait for that.
            this.processes.confirms_starts();
            loop {
                this.handle_events();
            }
        })?;
        Ok(pipeline)
    }

    // Noticed.

    /// Takes a request about `path` that may be part of an exec. Calls `reply` at once if it is
    /// not, and otherwise on another thread. A request that may show another kind of refusal goes the
    /// same way as far as [`Self::read_caller`], and then to [`refusals`].
    pub fn notice(
        self: &Arc<Self>,
        caller: CallerProc,
        path: PathBuf,
        kind: ExecRequest,
        reply: Reply,
    ) {
        let request = Request { caller, path, kind };
        if request.kind.restarts_walk() {
            // The second walk gets the line, unless the first has one already.
            self.deduplicator.restart(&request);
            _ = reply(request.error());
            return;
        }
        // After a crash, the kernel sends requests again that may have their line already.
        let resent = self.logged_requests.lock().remove(&request.caller.who.request);
        if resent.is_some() || !(request.may_be_exec() || refusal::may_follow(&request)) {
            _ = reply(request.error());
            return self.log.remove_note(resent.flatten());
        }
        let request = Arc::new(request);
        let mut caller = request.caller.snapshot();
        caller.workload = request.caller.workload().clone();
        let attempt = Attempt {
            request: request.caller.who.request,
            time: Timestamp::now(),
            caller,
            path: RawName::new(&request.path),
            verb: None,
            for_pod: None,
            process: None,
        };
        let owner = attempt.owner();
        let call = self.add(attempt, State::Noticed { request: Arc::clone(&request), reply });
        self.on_pool(owner, &call, Self::read_and_answer);
        self.processes.wake_soon();
        // No caller can block these reads, and they fill the time that a pool thread needs to wake.
        request.caller.identity();
        if request.kind.may_start() {
            request.caller.oom_counter();
        }
    }

    fn read_and_answer(self: &Arc<Self>, call: &SharedCall) {
        let Some(request) = call.lock().waiting_request() else { return };
        let finding = self.read_caller(call, &request);
        request.caller.load();
        if !request.kind.may_start() {
            // This line is written at once, and those of earlier execs must come before it.
            self.advance_all();
        }
        match finding {
            Ok(finding) => self.answer(&mut call.lock(), finding),
            Err(error) => self.answer_unread(&mut call.lock(), Unknown::Failed(reason(error))),
        }
    }

    // Caller read.

    /// Returns `None` for a request that needs no line of its own.
    fn read_caller(
        self: &Arc<Self>,
        call: &SharedCall,
        request: &Request,
    ) -> io::Result<Option<Finding>> {
        let execve = match request.caller.state(DEADLINE)?.into() {
            Syscall::Exec(execve) => execve,
            Syscall::Other if request.kind.is_open() => {
                return Err(io::Error::other("its system call is not one that execfs knows"));
            }
            _ => {
                self.look_for_refusal(request, || call.lock().waiting_request().is_some());
                return Ok(None);
            }
        };
        let args = self.inspector.read_args(request, execve)?;
        // Before the ids, which the worker may still be reading.
        request.caller.exe();
        // A permission check that passes is followed by another request, which gets the line.
        if request.is_passed_check()
            || self.inspector.leaves_line_to_later_request(request, &args)?
            || self.continues_earlier_call(request)
        {
            return Ok(None);
        }
        call.lock().while_waiting(|call| {
            call.attempt.verb = args.verb.map(Into::into);
            call.attempt.for_pod = args.for_pod.clone();
        });
        if !request.kind.may_start() {
            return self.inspector.judge(request, &args).map(Some);
        }

        let confirms_start = self.follow(call, request)?;
        let context = Arc::new(self.inspector.context(request)?);
        call.lock().while_waiting(|call| call.context = Some(Arc::clone(&context)));
        let ExecRequest::Open { view, file, wait_for_writer } = &request.kind else {
            return self.inspector.judge(request, &args).map(Some);
        };
        wait_for_writer();
        self.inspector.judge_opened(request, (view, file), &context, confirms_start).map(Some)
    }

    /// Whether `request` is a later step of an exec that has been noticed, such as the OPEN of an
    /// interpreter that is on the mount too. If not, the thread's earlier call is over.
    fn continues_earlier_call(&self, request: &Request) -> bool {
        let is_of_this_thread = |call: &SharedCall| match &call.lock().state {
            State::Answered { request: earlier, .. } => {
                earlier.caller.who.thread == request.caller.who.thread
            }
            _ => false,
        };
        let earlier = self.all_calls().into_iter().find(is_of_this_thread);
        let Some(earlier) = earlier else { return self.deduplicator.continues(request) };
        self.predict_in_full(&earlier);
        let earlier = &mut *earlier.lock();
        if earlier.is_outdated_by(request) {
            self.remove(earlier);
            return false;
        }
        let continues = self.deduplicator.continues(request);
        if !continues {
            self.log_returned(earlier);
        } else if request.kind.is_missing() && !request.kind.may_be_repeated() {
            self.log_if_missing(earlier);
        }
        continues
    }

    /// Starts to follow the caller's process, so that it gets its `exit` line even if the rest of
    /// the inspection fails. Returns whether the kernel will confirm its start.
    fn follow(self: &Arc<Self>, call: &SharedCall, request: &Request) -> io::Result<bool> {
        let pid = request.caller.identity().ok_or(io::ErrorKind::NotFound)?.process;
        let owner = call.lock().attempt.owner_of_plugin();
        let permit = self.processes.permit(owner).or_else(|| {
            // On a busy host, the share may be held by processes that have long ended.
            self.look_for_ended_processes();
            self.advance_all();
            self.processes.permit(owner)
        });
        let thread = request.caller.thread()?.id;
        let opened = permit.and_then(|permit| {
            Some((pidfd::open(pid).ok()?, ExecEvent::open(thread).ok(), permit))
        });
        let mut call = call.lock();
        call.while_waiting(|call| {
            let started = monotonic_time();
            call.attempt.process = Some(ExecProcess { id: ProcessId::of_living(pid), started });
            call.process = opened.and_then(|(pidfd, start, permit)| {
                self.processes.follow(call.number, (Some(pid), pidfd), started, start, permit)
            });
        });
        Ok(call.process.as_ref().is_some_and(CallProcess::awaits_start))
    }

    // Answered.

    /// Sends the reply, unless the deadline has done so.
    fn answer(&self, call: &mut Call, finding: Option<Finding>) {
        let Some((request, reply)) = call.take_reply() else { return };
        let error = request.error();
        let Some(Finding { path, verdict, expected }) = finding else {
            _ = reply(error);
            self.deduplicator.answered(request.caller.who);
            return self.remove(call);
        };
        call.attempt.caller = request.caller.snapshot();
        path.into_iter().for_each(|path| call.attempt.path = RawName::new(path));
        // An exec sends several requests, and the rest of them must not get lines of their own.
        self.deduplicator.expect(&request, expected);

        let note = if let Verdict::Missing { diagnosis, .. } = &verdict {
            // If this process starts a program, it will be by another call.
            call.process = None;
            Note::Missing(call.attempt.clone(), diagnosis.clone())
        } else if request.kind.may_start() {
            Note::Unlogged(call.attempt.clone())
        } else {
            // The exec fails once the kernel has this reply.
            let errno = error.map(|errno| errno as i32);
            let logged = Note::Logged { request: call.attempt.request, errno };
            self.write_exec_line(call, verdict.diagnosis(), Some(&logged));
            _ = reply(error);
            return self.remove(call);
        };
        call.note = self.log.note(None, &note);
        let awaits_start = call.process.as_ref().is_some_and(CallProcess::awaits_start);
        // Making the reply can still fail, and the exec then fails with that error.
        match (reply(error), verdict) {
            (Err(error), Verdict::LooksHealthy { .. } | Verdict::Predicted(_)) => {
                self.deduplicator.finished(request.caller.who);
                self.log_exec(call, predict::failed_at(&request.path, error).diagnosis);
            }
            (Ok(()), verdict) if verdict.needs_confirmation(awaits_start) => {
                let next_check = Some(Instant::now() + CHECK_PERIOD);
                call.enter(State::Answered { request, verdict, next_check }, DEADLINE);
            }
            (_, verdict) => self.log_exec(call, verdict.diagnosis()),
        }
    }

    /// Replies for a caller that could not be read, and logs what the request shows by itself.
    fn answer_unread(&self, call: &mut Call, why: Unknown) {
        let Some(request) = call.waiting_request() else { return };
        let is_exec = request.kind.is_open() || request.execve().is_some();
        if !is_exec || request.is_passed_check() || self.deduplicator.continues(&request) {
            return self.answer(call, None);
        }
        let diagnosis = match request.kind {
            ExecRequest::LookupFailed(errno) | ExecRequest::OpenFailed(errno) => {
                inspect::failed_in_source(&request.path, errno)
            }
            _ => why.into(),
        };
        let (verdict, expected) = (Verdict::Unread(diagnosis), Expected::after(&request));
        self.answer(call, Some(Finding { path: None, verdict, expected }));
    }

    /// Answers in place of a pool thread that is late, or that the call's owner will not get.
    fn await_answer(&self, call: &mut Call) {
        let Some(request) = call.waiting_request() else { return };
        let is_overdue = self.is_overdue(call);
        if is_overdue || self.pool.is_stuck(call.attempt.owner()) {
            let is_asleep = !matches!(request.syscall(), Ok(Syscall::Running));
            if is_asleep || is_overdue {
                request.caller.load();
                self.answer_unread(call, Unknown::Timeout);
            }
        }
    }

    // Started.

    /// Writes the `exec` line once the program has started. execve can still fail after its last
    /// request: for its interpreter, with ENOMEM, with a security module's EACCES, or since Linux 6.8
    /// with E2BIG.
    fn await_start(self: &Arc<Self>, shared: &SharedCall, call: &mut Call) {
        if self.log_if_started(call) {
            return;
        }
        let (is_overdue, is_stopping) = (self.is_overdue(call), self.is_stopping());
        let has_ended = call.process.as_ref().is_some_and(|process| process.ended.is_some());
        if is_overdue {
            self.log_if_missing(call);
        }
        let State::Answered { next_check, .. } = &mut call.state else { return };
        if is_overdue {
            self.log_exec(call, Unknown::Unconfirmed.into());
        } else if next_check
            .take_if(|due| has_ended || is_stopping || *due < Instant::now())
            .is_some()
        {
            self.on_pool(call.attempt.owner(), shared, Self::check_for_failure);
        }
    }

    /// Explains an execve that has returned. One that goes on is checked again later.
    fn check_for_failure(self: &Arc<Self>, shared: &SharedCall) {
        let (thread, has_exited) = match &*shared.lock() {
            Call { state: State::Answered { request, .. }, process, .. } => {
                (request.caller.who.thread, process.as_ref().map(CallProcess::has_exited))
            }
            _ => return,
        };
        // Reading this takes a lock that an execve can hold for ever.
        let state = || ThreadState::of(&Process::open(thread?).ok()?).ok();
        let has_returned = has_exited == Some(true)
            || state().map_or(has_exited.is_none(), |state| Syscall::from(state) == Syscall::Other);
        if has_returned || self.is_stopping() {
            self.predict_in_full(shared);
        }
        let call = &mut *shared.lock();
        match &mut call.state {
            _ if has_returned => self.log_returned(call),
            // The execve may be waiting for the next daemon, so the prediction has to do.
            State::Answered {
                verdict:
                    Verdict::Predicted(predicted) | Verdict::Missing { diagnosis: predicted, .. },
                ..
            } if self.is_stopping() => {
                let predicted = predicted.clone();
                self.log_exec(call, predicted);
            }
            State::Answered { next_check, .. } => *next_check = Some(Instant::now() + CHECK_PERIOD),
            _ => {}
        }
    }

    /// Does the walk that a call was spared because it looked healthy, unless it has started.
    fn predict_in_full(&self, shared: &SharedCall) {
        let mut call = shared.lock();
        self.log_if_started(&mut call);
        let (State::Answered { request, verdict: Verdict::LooksHealthy { .. }, .. }, Some(context)) =
            (&call.state, &call.context)
        else {
            return;
        };
        let (request, context) = (Arc::clone(request), Arc::clone(context));
        drop(call);
        let ExecRequest::Open { view, file, .. } = &request.kind else { return };
        let found = self.inspector.predict_opened(&request, (view, file), &context, None);
        if let State::Answered { verdict, .. } = &mut shared.lock().state {
            // An exec sends several requests, and the rest of them must not get lines of their own.
            self.deduplicator.expect(&request, found.expected);
            *verdict = found.verdict;
        }
    }

    fn log_if_started(&self, call: &mut Call) -> bool {
        let State::Answered { request, verdict, .. } = &call.state else { return false };
        if !call.process.as_mut().is_some_and(CallProcess::has_started) {
            return false;
        }
        self.deduplicator.finished(request.caller.who);
        let diagnosis = match verdict.clone().diagnosis() {
            predicted if predicted.outcome == Outcome::Started => predicted,
            // The walk was cut short, or was wrong. The kernel knows better.
            predicted => Diagnosis::ok(predicted.grant),
        };
        self.log_exec(call, diagnosis);
        true
    }

    /// Ends the wait of a call whose file was missing, and has not come.
    fn log_if_missing(&self, call: &mut Call) {
        if let State::Answered { verdict: Verdict::Missing { diagnosis, .. }, .. } = &call.state {
            self.log_exec(call, diagnosis.clone());
        }
    }

    /// For a caller that is known to be out of its execve: it has started by now, or it never will.
    fn log_returned(&self, call: &mut Call) {
        self.log_if_started(call);
        if let State::Answered { request, verdict, .. } = &call.state {
            self.deduplicator.finished(request.caller.who);
            self.log_exec(call, inspect::not_started(verdict.clone().diagnosis()));
        }
    }

    /// Writes the `exec` line of a call that has its reply. Unless it has failed, it is `Running`.
    fn log_exec(&self, call: &mut Call, diagnosis: Diagnosis) {
        let process = call.attempt.process.filter(|_| diagnosis.outcome != Outcome::Failed);
        let Some(ExecProcess { id: process, started }) = process else {
            self.write_exec_line(call, diagnosis, None);
            return self.remove(call);
        };
        let id = self.exec_id(call);
        let running = SavedCall::new(id.clone(), &call.attempt, started);
        let note = Note::Running { request: call.attempt.request, running, process: Some(process) };
        self.write_exec_line(call, diagnosis, Some(&note));
        call.enter(State::Running { id }, DEADLINE);
        if call.process.is_none() {
            self.lose_exit_line(call);
        }
    }

    /// The line and the `next` note replace the call's note. A crash leaves both done, or neither.
    fn write_exec_line(&self, call: &mut Call, diagnosis: Diagnosis, next: Option<&Note>) {
        let Attempt { time, caller, path, verb, for_pod, .. } = call.attempt.clone();
        let exec = Exec { id: self.exec_id(call), path, verb, for_pod, caller, diagnosis };
        let caller = &call.attempt.caller;
        call.note = self.log.complete(caller, time, Event::Exec(exec), call.note.take(), next);
    }

    fn exec_id(&self, call: &Call) -> ExecId {
        ExecId(format!("{:x}-{}", self.id_prefix, call.number.0))
    }

    // Ended.

    /// A plugin may run for as long as it likes. The deadline counts from the end of its process.
    fn await_end(self: &Arc<Self>, shared: &SharedCall, call: &mut Call) {
        let is_overdue = self.is_overdue(call);
        let (State::Running { id }, Some(process)) = (&call.state, &mut call.process) else {
            return;
        };
        let Some(ended) = process.ended else { return };
        // Its line says `unknown`, and execve failed. The status is the caller's own.
        if !process.has_started() {
            return self.remove(call);
        }
        let status = match process.exit_status() {
            Some(status) => status,
            None if process.status_may_follow() && !is_overdue => return,
            None => return self.lose_exit_line(call),
        };
        let duration = ended.saturating_sub(process.started);
        let exit = exit_line(id, &call.attempt, status, duration);
        let is_explained = status.success();
        call.enter(State::Ended { exit, time: Timestamp::now(), is_explained }, DEADLINE);
        if !is_explained {
            let explain = move |this: &Arc<Self>, call: &SharedCall| {
                this.explain_end(call, status, duration);
                this.advance_all();
            };
            self.on_pool(call.attempt.owner(), shared, explain);
        }
    }

    fn explain_end(&self, shared: &SharedCall, status: ExitStatus, duration: Duration) {
        let (attempt, context) = {
            let call = shared.lock();
            (call.attempt.clone(), call.context.clone())
        };
        let Inspector { mount, protocol, .. } = &self.inspector;
        let (mount, context, attempt) = (&**mount, context.as_deref(), &attempt);
        let explanation = BadEnd { mount, protocol, context, attempt, status, duration }.explain();
        let call = &mut *shared.lock();
        if let State::Ended { exit, is_explained, .. } = &mut call.state {
            (exit.explanation, *is_explained) = (explanation, true);
            let verb = exit.verb.as_deref().zip(exit.status);
            let has_failed = !verb.is_some_and(|(verb, status)| protocol.declines(verb, status));
            if let Some(refused) =
                call.refused_read.take_if(|_| has_failed && exit.explanation.is_none())
            {
                (exit.explanation, exit.refused_path) =
                    (Some(refused.explanation), refused.grantable);
            }
        }
    }

    // Logged.

    fn log_exit(&self, call: &mut Call) {
        let State::Ended { exit, time, is_explained } = &call.state else { return };
        if *is_explained || self.is_overdue(call) {
            let (caller, event) = (&call.attempt.caller, Event::Exit(exit.clone()));
            self.log.complete(caller, *time, event, call.note.take(), None::<&Note>);
            self.remove(call);
        }
    }

    /// Counts the line in a `lost` line, unless this kernel gives no exit status at all.
    fn lose_exit_line(&self, call: &mut Call) {
        if self.processes.reports_exits() {
            self.log.count_lost(call.note.take());
        }
        self.remove(call);
    }

    fn remove(&self, call: &mut Call) {
        self.log.remove_note(call.note.take());
        (call.state, call.process, call.context) = (State::Logged, None, None);
        self.calls.lock().remove(&call.number);
    }
}

fn exit_line(id: &ExecId, attempt: &Attempt, status: ExitStatus, duration: Duration) -> Exit {
    let name = |number| {
        Signal::try_from(number).map_or_else(|_| format!("SIG{number}"), |name| name.to_string())
    };
    Exit {
        id: id.clone(),
        path: attempt.path.clone(),
        verb: attempt.verb.clone(),
        status: status.code(),
        signal: status.signal().map(name),
        duration_ms: duration.as_micros() as f64 / 1000.0,
        explanation: None,
        refused_path: None,
    }
}
