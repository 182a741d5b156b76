//! Passing calls from one daemon to the next, so that each gets its lines exactly once.
//!
//! A daemon that stops in order finishes every call but those that are running, and hands over their
//! pidfds. One that crashes leaves only notes in the backlog. The kernel knows the rest: whether each
//! noted request was answered, and whether its process still lives.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::errno::Errno;

use super::Pipeline;
use crate::audit::call::{Attempt, Call, ExecProcess, Note, SavedCall, State};
use crate::audit::inspect::Unknown;
use crate::log::record::NO_ID;
use crate::log::write::NoteId;
use crate::model::{Caller, Diagnosis, Gid};
use crate::sys::child::wait_until;
use crate::sys::fuse::{Connection, RESENT};

/// How long a stopping daemon waits for the pool. Callers wait for the next daemon meanwhile.
const STOP_DEADLINE: Duration = Duration::from_secs(1);

impl Pipeline {
    /// Answers every request, and writes every line but the `exit` lines of running plugins. No
    /// request may be noticed after this.
    pub fn drain(self: &Arc<Self>) {
        *self.last_deadline.lock() = Some(Instant::now() + STOP_DEADLINE);
        self.look_for_ended_processes();
        wait_until(STOP_DEADLINE, || !self.advance_all());
        *self.last_deadline.lock() = Some(Instant::now());
        self.advance_all();
        self.denied.flush();
    }

    /// After [`Self::drain`]: stops following the plugins that still run, and returns their pidfds.
    /// Their notes stay in the backlog.
    pub fn take_running(&self) -> Vec<(SavedCall, OwnedFd)> {
        let take = |call: &mut Call| {
            let State::Running { id } = &call.state else { return None };
            let process = call.process.take()?;
            Some((SavedCall::new(id.clone(), &call.attempt, process.started), process.pidfd))
        };
        self.all_calls().iter().filter_map(|call| take(&mut call.lock())).collect()
    }

    /// Finishes what the last daemon left. Call it before the kernel resends any request.
    pub fn resume(&self, connection: &Connection, handed_over: Vec<(SavedCall, OwnedFd)>) {
        // Version 1 of the state has no backlog, and so no notes.
        if !self.log.has_inherited_backlog() {
            for (running, pidfd) in handed_over {
                let note = Note::Running { request: 0, running: running.clone(), process: None };
                self.resume_running(running, Some(pidfd), self.log.note(None, &note));
            }
            return;
        }
        let mut pidfds: HashMap<_, _> =
            handed_over.into_iter().map(|(running, pidfd)| (running.id, pidfd)).collect();
        for (note, contents) in self.log.take_notes() {
            match contents {
                // It will be sent again, and noticed again.
                Note::Unlogged(attempt) if connection.is_unanswered(attempt.request) => {
                    self.log.remove_note(Some(note));
                }
                Note::Unlogged(attempt) => self.resume_unlogged(attempt, note),
                Note::Missing(attempt, diagnosis) => {
                    let is_unanswered = connection.is_unanswered(attempt.request);
                    self.resume_missing(attempt, diagnosis, note, is_unanswered);
                }
                // If it were sent again, the file might have changed, and the line would be wrong.
                Note::Logged { request, errno: Some(errno) } => {
                    for id in [request, request | RESENT] {
                        _ = connection.fail_request(id, Errno::from_raw(errno));
                    }
                    self.log.remove_note(Some(note));
                }
                Note::Logged { request, .. } if connection.is_unanswered(request) => {
                    self.logged_requests.lock().insert(request, Some(note));
                }
                Note::Logged { .. } => self.log.remove_note(Some(note)),
                Note::Running { request, running, process } => {
                    // Only a daemon with version 2 of the state logged a start before its reply.
                    if connection.is_unanswered(request) {
                        self.logged_requests.lock().insert(request, None);
                    }
                    let pidfd = pidfds.remove(&running.id).or_else(|| process?.reopen());
                    self.resume_running(running, pidfd, Some(note));
                }
            }
        }
    }

    /// The perf event ended with the last daemon, so nothing shows whether this exec started.
    fn resume_unlogged(&self, attempt: Attempt, note: NoteId) {
        let call = self.add(attempt, State::Logged);
        let call = &mut *call.lock();
        call.note = Some(note);
        if let Some(ExecProcess { id, started }) = call.attempt.process {
            self.follow_again(call, id.reopen(), started);
        }
        self.log_exec(call, Unknown::Crashed.into());
    }

    /// The exec's later requests are expected, and get no line of their own.
    fn resume_missing(
        &self,
        attempt: Attempt,
        diagnosis: Diagnosis,
        note: NoteId,
        is_unanswered: bool,
    ) {
        let request = attempt.request;
        let call = self.add(attempt, State::Logged);
        let call = &mut *call.lock();
        call.note = Some(note);
        self.write_exec_line(call, diagnosis, Some(&Note::Logged { request, errno: None }));
        if is_unanswered {
            self.logged_requests.lock().insert(request, call.note.take());
        }
        self.remove(call);
    }

    /// There is no `pidfd` if the process was reaped while no daemon followed it.
    fn resume_running(&self, running: SavedCall, pidfd: Option<OwnedFd>, note: Option<NoteId>) {
        let SavedCall { id, path, verb, pid, uid, workload, started } = running;
        let caller = Caller { pid, workload, ..Caller::anonymous(uid, Gid(NO_ID)) };
        let time = Timestamp::now();
        let attempt =
            Attempt { request: 0, time, caller, path, verb, for_pod: None, process: None };
        let call = self.add(attempt, State::Running { id });
        let call = &mut *call.lock();
        call.note = note;
        self.follow_again(call, pidfd, started);
        if call.process.is_none() {
            self.lose_exit_line(call);
        }
    }

    fn follow_again(&self, call: &mut Call, pidfd: Option<OwnedFd>, started: Duration) {
        let (number, pid) = (call.number, call.attempt.caller.pid);
        call.process = pidfd.and_then(|pidfd| {
            let permit = self.processes.permit(call.attempt.owner_of_plugin())?;
            self.processes.follow(number, (pid, pidfd), started, None, permit)
        });
    }
}
