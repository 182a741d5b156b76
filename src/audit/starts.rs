//! Holds back the line of an exec that should start, until the kernel shows whether it did.
//!
//! execve can still fail after its last request: E2BIG, ENOMEM, or a security module's EACCES.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::attempt::{Attempt, ExecResult, NotInspected};
use super::process::CallProcess;
use super::wakeups::Wakeups;
use crate::log::write::NoteId;
use crate::model::{Diagnosis, Permit, Pid, Quota, Uid};
use crate::proc::Process;
use crate::proc::syscall::Syscall;
use crate::sys::{file, threads};

const MAX_STARTING: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// No event marks a start, so it is asked for when the process ends, and this often until then.
/// Asking interrupts a program that is running.
const POLL: Duration = Duration::from_millis(5);
/// When a caller that has neither started nor exited is asked whether it is still in execve.
const SLOW: Duration = Duration::from_millis(50);

pub struct Starting {
    pub attempt: Attempt,
    pub predicted: Diagnosis,
    pub process: CallProcess,
    pub note: Option<NoteId>,
}

struct Held {
    starting: Starting,
    since: Instant,
    /// Set when the thread is seen outside execve. `None` until the call is [`SLOW`].
    has_returned: Option<Arc<AtomicBool>>,
    permit: Arc<Permit>,
}

pub struct Starts {
    held: Mutex<Vec<Held>>,
    wakeups: Arc<Wakeups>,
    quota: Quota,
    timeout: Duration,
}

/// What is known beyond what the kernel shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Poll,
    /// This thread is in a new execve, so its last one has returned.
    NewExec(Pid),
    /// The daemon is stopping, and the prediction has to do.
    Stop,
}

impl Starts {
    pub fn new(wakeups: Arc<Wakeups>, timeout: Duration) -> Self {
        let quota = Quota::new(file::scale_to_fd_limit(MAX_STARTING).get());
        Self { held: Mutex::default(), wakeups, quota, timeout }
    }

    pub fn permit(&self, uid: Uid) -> Option<Permit> {
        self.quota.take(uid)
    }

    pub fn hold(&self, starting: Starting, permit: Permit) {
        let mut held = self.held.lock();
        if held.is_empty() {
            self.wakeups.after(Some(POLL));
        }
        // If this fails, the timer still finds the start.
        _ = self.wakeups.on_end(&starting.process.pidfd);
        held.push(Held {
            starting,
            since: Instant::now(),
            has_returned: None,
            permit: permit.into(),
        });
    }

    /// Passes on those that have a result, oldest first. Never waits for a caller.
    pub fn release(&self, occasion: Occasion, record: impl Fn(Starting, ExecResult)) {
        let mut held = self.held.lock();
        if held.is_empty() {
            return;
        }
        for mut it in std::mem::take(&mut *held) {
            match it.result(occasion, self.timeout) {
                Some(result) => record(it.starting, result),
                None => held.push(it),
            }
        }
        if occasion == Occasion::Poll {
            self.wakeups.after((!held.is_empty()).then_some(POLL));
        }
    }
}

impl Held {
    fn result(&mut self, occasion: Occasion, timeout: Duration) -> Option<ExecResult> {
        let Starting { process, predicted, .. } = &mut self.starting;
        let thread = process.start.as_ref().map(|(thread, _)| *thread);
        // A caller is waiting, so the others are left for later.
        if matches!(occasion, Occasion::NewExec(new) if Some(new) != thread) {
            return None;
        }
        // First, or the program could start and end between the two questions.
        let is_over = matches!(occasion, Occasion::NewExec(_))
            || self.has_returned.as_ref().is_some_and(|it| it.load(Ordering::SeqCst))
            || process.has_exited();
        if process.has_started() || occasion == Occasion::Stop && !is_over {
            return Some(ExecResult::Predicted(predicted.clone()));
        }
        if is_over {
            return Some(ExecResult::NotStarted);
        }
        if self.since.elapsed() > SLOW && self.has_returned.is_none() {
            let flag = Arc::downgrade(self.has_returned.insert(Arc::default()));
            let (thread, permit) = (thread?, Arc::clone(&self.permit));
            _ = threads::spawn("caller", move || {
                wait_for_return(thread, &flag);
                drop(permit);
            });
        }
        (self.since.elapsed() > timeout).then_some(ExecResult::Unknown(NotInspected::Unconfirmed))
    }
}

/// Reading `/proc/TID/syscall` takes a lock that an execve can hold for ever.
fn wait_for_return(thread: Pid, has_returned: &Weak<AtomicBool>) {
    let Ok(thread) = Process::open(thread) else { return };
    while let (Ok(syscall), Some(has_returned)) = (Syscall::of(&thread), has_returned.upgrade()) {
        if syscall == Syscall::Other {
            return has_returned.store(true, Ordering::SeqCst);
        }
        std::thread::sleep(2 * POLL);
    }
}
