//! Writes the `exit` line of each plugin that started.

use std::collections::HashMap;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::epoll::EpollTimeout;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::note::Running;
use super::process::CallProcess;
use super::running_call::RunningCall;
use super::wakeups::Wakeups;
use crate::log::record::{Event, Exit};
use crate::log::write::{Log, NoteId};
use crate::model::{Explanation, Permit, Pid, Quota, Uid};
use crate::proc::Process;
use crate::sys::connector::Connector;
use crate::sys::{file, pidfd, threads};

/// How many processes are watched at once.
const MAX_RUNNING: NonZeroUsize = NonZeroUsize::new(192).unwrap();
/// How many threads look for the cause of a bad end. A caller can block one for ever.
const MAX_EXPLAINING: usize = 64;
/// How long a stopping daemon waits for those threads.
const STOP_TIMEOUT: Duration = Duration::from_millis(100);

struct Watched {
    running: Running,
    process: CallProcess,
    note: Option<NoteId>,
    permit: Permit,
}

/// An `exit` line that waits for its cause, or for an earlier line of the same user.
struct Ended {
    exit: Exit,
    uid: Uid,
    time: Timestamp,
    note: Option<NoteId>,
    explanation: Receiver<Explanation>,
    deadline: Instant,
    _permit: Permit,
}

#[derive(Default)]
struct Calls {
    watched: HashMap<RawFd, Watched>,
    /// Those that have exited, and the time until which the connector may send their status.
    overdue: HashMap<RawFd, Instant>,
    ended: Vec<Ended>,
}

pub struct Exits {
    log: Arc<Log>,
    pidfds_report: bool,
    connector: Option<Arc<Connector>>,
    wakeups: Arc<Wakeups>,
    timeout: Duration,
    running_quota: Quota,
    explaining_quota: Quota,
    calls: Mutex<Calls>,
}

impl Exits {
    pub fn new(log: Arc<Log>, wakeups: Arc<Wakeups>, timeout: Duration) -> io::Result<Self> {
        let pidfds_report = pidfd::reports_exit();
        let connector = if pidfds_report { None } else { Connector::open().ok() };
        if let Some(connector) = &connector {
            wakeups.on_message(connector)?;
        }
        Ok(Self {
            log,
            pidfds_report,
            connector,
            wakeups,
            timeout,
            running_quota: Quota::new(file::scale_to_fd_limit(MAX_RUNNING).get()),
            explaining_quota: Quota::new(MAX_EXPLAINING),
            calls: Mutex::default(),
        })
    }

    pub fn are_reported(&self) -> bool {
        self.pidfds_report || self.connector.is_some()
    }

    /// From now on, the end of the process is not missed.
    pub fn follow(&self, pid: Option<Pid>, pidfd: OwnedFd) -> CallProcess {
        let subscription =
            self.connector.as_ref().zip(pid).and_then(|(it, pid)| it.subscribe(pid).ok());
        CallProcess { pidfd, subscription, start: None, context: None }
    }

    /// There is no `process` if it was reaped while no daemon followed it.
    pub fn watch(&self, running: Running, process: Option<CallProcess>, note: Option<NoteId>) {
        let Some((process, permit)) = process.zip(self.running_quota.take(running.uid)) else {
            return self.lose(note);
        };
        let key = process.pidfd.as_raw_fd();
        let mut calls = self.calls.lock();
        match self.wakeups.on_end(&process.pidfd) {
            Ok(()) => _ = calls.watched.insert(key, Watched { running, process, note, permit }),
            Err(_) => self.lose(note),
        }
    }

    /// The oldest first.
    pub fn running(&self) -> Vec<RunningCall> {
        let mut alive = Vec::new();
        for Watched { running, process, .. } in self.calls.lock().watched.values_mut() {
            alive.extend((process.has_started() && !process.has_exited()).then(|| running.clone()));
        }
        alive.sort_by_key(|running| running.started);
        let call = |Running { path, verb, pid, uid, started, .. }| {
            let seconds = Running::now().saturating_sub(started).as_secs();
            let workload = pid.and_then(|pid| Some(Process::open(pid).ok()?.workload()));
            RunningCall { path, verb, pid, uid, seconds, workload: workload.unwrap_or_default() }
        };
        alive.into_iter().map(call).collect()
    }

    /// Records those that have ended, and returns the others.
    pub fn take_all(&self) -> Vec<(Running, OwnedFd)> {
        let mut calls = self.calls.lock();
        Vec::from_iter(calls.watched.keys().copied())
            .into_iter()
            .for_each(|key| self.check(&mut calls, key));
        let deadline = Instant::now() + STOP_TIMEOUT;
        for mut ended in std::mem::take(&mut calls.ended) {
            ended.is_explained(deadline.saturating_duration_since(Instant::now()));
            self.record(ended);
        }
        calls.overdue.clear();
        calls.watched.drain().map(|(_, it)| (it.running, it.process.pidfd)).collect()
    }

    /// Records what can be, now that the processes of `pidfds` have ended. Returns when to try again.
    pub fn record_ended(&self, pidfds: Vec<RawFd>) -> EpollTimeout {
        self.connector.iter().for_each(|connector| connector.receive());
        let mut calls = self.calls.lock();
        let overdue = Vec::from_iter(calls.overdue.keys().copied());
        for key in overdue.into_iter().chain(pidfds) {
            self.check(&mut calls, key);
        }
        for mut ended in std::mem::take(&mut calls.ended) {
            // In order, since the last end of a verb says whether it is failing.
            let is_next = calls.ended.iter().all(|earlier| earlier.uid != ended.uid);
            if is_next && (ended.is_explained(Duration::ZERO) || ended.deadline < Instant::now()) {
                self.record(ended);
            } else {
                calls.ended.push(ended);
            }
        }
        let is_idle = calls.ended.is_empty() && calls.overdue.is_empty();
        if is_idle { EpollTimeout::NONE } else { 1_u8.into() }
    }

    /// Stops watching a process if it has ended.
    fn check(&self, calls: &mut Calls, key: RawFd) {
        let Some(watched) = calls.watched.get(&key).filter(|it| it.process.has_exited()) else {
            return;
        };
        let status = watched.process.exit_status();
        let may_come = match status {
            Some(_) => false,
            None if watched.process.subscription.is_none() => self.pidfds_report,
            None => {
                Instant::now() < *calls.overdue.entry(key).or_insert(Instant::now() + self.timeout)
            }
        };
        if may_come {
            return;
        }
        calls.overdue.remove(&key);
        let Some(mut watched) = calls.watched.remove(&key) else { return };
        match status {
            // The status is the caller's own.
            _ if !watched.process.has_started() => self.log.remove_note(watched.note),
            Some(status) => calls.ended.push(self.end(watched, status)),
            None => self.lose(watched.note),
        }
    }

    fn end(&self, watched: Watched, status: ExitStatus) -> Ended {
        let Watched { running, process, note, permit } = watched;
        let Running { id, path, verb, uid, started, .. } = running;
        let (sender, explanation) = mpsc::channel();
        if let Some(context) = process.context.filter(|_| !status.success())
            && let Some(permit) = self.explaining_quota.take(uid)
        {
            let path = path.clone();
            _ = threads::spawn("bad-end", move || {
                _ = context.explain(path.as_path(), status).map(|it| sender.send(it));
                drop(permit);
            });
        }
        let name = |number| {
            Signal::try_from(number)
                .map_or_else(|_| format!("SIG{number}"), |signal| signal.as_str().into())
        };
        let exit = Exit {
            id,
            path,
            verb,
            status: status.code(),
            signal: status.signal().map(name),
            duration_ms: Running::now().saturating_sub(started).as_micros() as f64 / 1000.0,
            explanation: None,
        };
        let deadline = Instant::now() + self.timeout;
        Ended { exit, uid, time: Timestamp::now(), note, explanation, deadline, _permit: permit }
    }

    fn record(&self, Ended { exit, uid, time, note, .. }: Ended) {
        self.log.complete(Some(uid), time, Event::Exit(exit), note, None::<&()>);
    }

    fn lose(&self, note: Option<NoteId>) {
        if self.are_reported() { self.log.count_lost(note) } else { self.log.remove_note(note) }
    }
}

impl Ended {
    /// Whether the search for a cause is over, or there was none.
    fn is_explained(&mut self, wait: Duration) -> bool {
        match self.explanation.recv_timeout(wait) {
            Ok(explanation) => self.exit.explanation = Some(explanation),
            Err(RecvTimeoutError::Disconnected) => {}
            Err(RecvTimeoutError::Timeout) => return false,
        }
        true
    }
}
