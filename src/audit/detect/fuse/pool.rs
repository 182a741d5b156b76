//! The inspector threads. A caller can block one for ever, so each uid gets only a few.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::inspect::Inspector;
use super::pending::PendingRequest;
use crate::audit::attempt::NotInspected;
use crate::model::{Permit, Quota, Uid};
use crate::sys::threads;

const PER_USER: usize = 4;
const MAX_THREADS: usize = 64;
/// Requests that wait for an inspector, or have one.
const MAX_PENDING: usize = 512;

pub struct InspectorPool {
    inspector: Inspector,
    state: Mutex<PoolState>,
    quota: Quota,
    work_arrived: Condvar,
    deadline_arrived: Condvar,
}

#[derive(Default)]
struct PoolState {
    waiting: VecDeque<(Arc<PendingRequest>, Permit)>,
    /// The deadline of each request that a thread is inspecting, by user.
    busy: HashMap<Uid, Vec<Instant>>,
    /// Every request whose deadline has not passed, oldest first.
    deadlines: VecDeque<(Instant, Weak<PendingRequest>)>,
    /// Requests that get no inspector. Until its caller is asleep, each may be an exec or a stat.
    refused: Vec<Arc<PendingRequest>>,
    threads: usize,
}

impl PoolState {
    fn busy_with(&self, uid: Uid) -> &[Instant] {
        self.busy.get(&uid).map_or(&[], Vec::as_slice)
    }

    fn take_next(&mut self) -> Option<(Arc<PendingRequest>, Permit)> {
        let index = self
            .waiting
            .iter()
            .position(|(pending, _)| self.busy_with(pending.uid()).len() < PER_USER)?;
        let (pending, permit) = self.waiting.remove(index)?;
        self.busy.entry(pending.uid()).or_default().push(pending.deadline);
        Some((pending, permit))
    }

    fn finish(&mut self, uid: Uid, deadline: Instant) {
        let Some(deadlines) = self.busy.get_mut(&uid) else { return };
        if let Some(index) = deadlines.iter().position(|&other| other == deadline) {
            deadlines.swap_remove(index);
        }
        if deadlines.is_empty() {
            self.busy.remove(&uid);
        }
    }

    /// Whether every thread that could take a request of `uid` is past its deadline.
    fn is_stuck_for(&self, uid: Uid, now: Instant) -> bool {
        let overdue =
            |deadlines: &[Instant]| deadlines.iter().filter(|&&deadline| deadline <= now).count();
        overdue(self.busy_with(uid)) == PER_USER
            || self.busy.values().map(|deadlines| overdue(deadlines)).sum::<usize>() == MAX_THREADS
    }

    fn lacks_thread_for(&self, uid: Uid) -> bool {
        let idle = self.threads - self.busy.values().map(Vec::len).sum::<usize>();
        let own_waiting = self.waiting.iter().filter(|(pending, _)| pending.uid() == uid).count();
        self.threads < MAX_THREADS
            && idle < self.waiting.len()
            && self.busy_with(uid).len() + own_waiting <= PER_USER
    }
}

impl InspectorPool {
    pub fn start(inspector: Inspector) -> io::Result<Arc<Self>> {
        let pool = Arc::new(Self {
            inspector,
            state: Mutex::default(),
            quota: Quota::new(MAX_PENDING),
            work_arrived: Condvar::new(),
            deadline_arrived: Condvar::new(),
        });
        let shared = Arc::clone(&pool);
        threads::spawn("deadlines", move || shared.enforce_deadlines())?;
        Ok(pool)
    }

    pub fn submit(self: &Arc<Self>, pending: PendingRequest) {
        let uid = pending.uid();
        let mut state = self.state.lock();
        let Some(permit) =
            self.quota.take(uid).filter(|_| !state.is_stuck_for(uid, Instant::now()))
        else {
            drop(state);
            pending.caller.load();
            if pending.read_call() {
                return pending.record_unknown(NotInspected::TooMany);
            }
            self.state.lock().refused.push(Arc::new(pending));
            self.deadline_arrived.notify_one();
            return;
        };
        let pending = Arc::new(pending);
        let is_first = state.deadlines.is_empty();
        state.deadlines.push_back((pending.deadline, Arc::downgrade(&pending)));
        state.waiting.push_back((Arc::clone(&pending), permit));
        if state.lacks_thread_for(uid) {
            let shared = Arc::clone(self);
            state.threads +=
                usize::from(threads::spawn("inspector", move || shared.inspect()).is_ok());
        }
        drop(state);
        self.work_arrived.notify_one();
        if is_first {
            self.deadline_arrived.notify_one();
        }
        // In parallel with the inspector, because the caller waits for both.
        pending.caller.load();
        if pending.request.may_start() {
            pending.caller.oom_counter();
        }
    }

    pub fn drain(&self, deadline: Instant) -> bool {
        loop {
            let state = self.state.lock();
            let now = Instant::now();
            // The request of a blocked thread leaves this list at its deadline.
            let is_working = !state.refused.is_empty()
                || state.deadlines.iter().any(|(_, pending)| pending.strong_count() > 0);
            if !is_working || now >= deadline {
                return !is_working;
            }
            drop(state);
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn inspect(&self) {
        let mut state = self.state.lock();
        loop {
            let Some((pending, permit)) = state.take_next() else {
                self.work_arrived.wait(&mut state);
                continue;
            };
            let (uid, deadline) = (pending.uid(), pending.deadline);
            MutexGuard::unlocked(&mut state, move || {
                self.inspector.run(&pending);
                drop((pending, permit));
            });
            state.finish(uid, deadline);
        }
    }

    fn enforce_deadlines(&self) {
        let mut state = self.state.lock();
        loop {
            let is_due = state.deadlines.front().is_some_and(|(due, _)| *due <= Instant::now());
            if !state.refused.is_empty() && !is_due {
                let refused = state.refused.clone();
                MutexGuard::unlocked(&mut state, move || {
                    std::thread::sleep(Duration::from_micros(500));
                    (refused.iter().filter(|it| it.read_call() || it.deadline <= Instant::now()))
                        .for_each(|pending| pending.record_unknown(NotInspected::TooMany));
                });
                state.refused.retain(|pending| !pending.is_finished());
                continue;
            }
            match state.deadlines.front().map(|(deadline, pending)| (*deadline, pending.upgrade()))
            {
                None => self.deadline_arrived.wait(&mut state),
                Some((deadline, Some(pending))) if deadline <= Instant::now() => {
                    state.waiting.retain(|(other, _)| !Arc::ptr_eq(other, &pending));
                    MutexGuard::unlocked(&mut state, move || {
                        pending.read_call();
                        pending.record_unknown(NotInspected::Timeout)
                    });
                    state.deadlines.pop_front();
                }
                // The last one is kept until it is due, so that a stream of execs seldom wakes us.
                Some((deadline, None))
                    if state.deadlines.len() > 1 || deadline <= Instant::now() =>
                {
                    _ = state.deadlines.pop_front()
                }
                Some((deadline, pending)) => {
                    drop(pending);
                    self.deadline_arrived.wait_until(&mut state, deadline);
                }
            }
        }
    }
}
