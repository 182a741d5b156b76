//! The threads that do whatever a caller can block: reading its memory, or walking its root.
//!
//! Such a thread may never come back. So nobody waits for a job, and each owner gets only a few
//! threads. The others' jobs pass those that are stuck.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::model::{Owner, Permit, Quota};
use crate::sys::threads;

const MAX_THREADS: usize = 64;
/// More would serve one owner no faster.
const THREADS_PER_OWNER: usize = 4;

pub struct Pool {
    /// A job that has waited this long is dropped, and one that has run this long is stuck.
    deadline: Duration,
    threads: Quota,
    state: Mutex<PoolState>,
    job_is_ready: Condvar,
}

struct Job {
    owner: Owner,
    submitted: Instant,
    work: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct PoolState {
    /// Jobs whose owner has no thread to spare, oldest first.
    waiting: VecDeque<Job>,
    /// Jobs that the next free thread takes.
    ready: VecDeque<(Job, Permit)>,
    /// The owner of each job that is ready or running, and when it was submitted.
    admitted: Vec<(Owner, Instant)>,
    idle_threads: usize,
}

impl PoolState {
    fn admitted_for(&self, owner: Owner) -> impl Iterator<Item = Instant> {
        self.admitted.iter().filter(move |job| job.0 == owner).map(|job| job.1)
    }
}

impl Pool {
    pub fn new(deadline: Duration) -> Arc<Self> {
        let threads = Quota::new(MAX_THREADS);
        Arc::new(Self { deadline, threads, state: Mutex::default(), job_is_ready: Condvar::new() })
    }

    /// Runs `work` on another thread, or drops it if `owner` gets none before the deadline.
    pub fn submit(self: &Arc<Self>, owner: Owner, work: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.waiting.push_back(Job { owner, submitted: Instant::now(), work: Box::new(work) });
        if !self.admit_one(&mut state) {
            return;
        }
        let has_thread = state.idle_threads >= state.ready.len();
        drop(state);
        if has_thread {
            self.job_is_ready.notify_one();
        } else {
            let pool = Arc::clone(self);
            // If this fails, the job waits for a thread that is busy now.
            _ = threads::spawn("pool", move || pool.work());
        }
    }

    /// Whether all the threads that `owner` may have are past the deadline.
    pub fn is_stuck(&self, owner: Owner) -> bool {
        let state = self.state.lock();
        let overdue = state.admitted_for(owner).filter(|since| since.elapsed() > self.deadline);
        overdue.count() == THREADS_PER_OWNER
    }

    /// Makes the oldest job ready whose owner may have another thread.
    fn admit_one(&self, state: &mut PoolState) -> bool {
        while state.waiting.front().is_some_and(|job| job.submitted.elapsed() > self.deadline) {
            state.waiting.pop_front();
        }
        let next = state.waiting.iter().enumerate().find_map(|(index, job)| {
            let has_room = state.admitted_for(job.owner).count() < THREADS_PER_OWNER;
            Some((index, has_room.then(|| self.threads.take(job.owner))??))
        });
        let Some((index, permit)) = next else { return false };
        let Some(job) = state.waiting.remove(index) else { return false };
        state.admitted.push((job.owner, job.submitted));
        state.ready.push_back((job, permit));
        true
    }

    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            let Some((Job { owner, submitted, work }, permit)) = state.ready.pop_front() else {
                state.idle_threads += 1;
                self.job_is_ready.wait(&mut state);
                state.idle_threads -= 1;
                continue;
            };
            MutexGuard::unlocked(&mut state, work);
            drop(permit);
            if let Some(index) = state.admitted.iter().position(|&job| job == (owner, submitted)) {
                state.admitted.swap_remove(index);
            }
            self.admit_one(&mut state);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::model::{RawName, Uid, Workload};

    #[test]
    fn the_stuck_jobs_of_one_pod_leave_threads_for_another_with_the_same_uid() {
        let pool = Pool::new(Duration::from_secs(600));
        let in_pod = |name: &str| {
            let workload = Workload { pod: Some(RawName::new(name)), ..Workload::default() };
            Owner::of(Uid::NOBODY, &workload)
        };
        let gate = Arc::new(Mutex::new(()));
        let closed = gate.lock();
        let (done, finished) = mpsc::channel();
        for _ in 0..2 * MAX_THREADS {
            let (gate, done) = (Arc::clone(&gate), done.clone());
            pool.submit(in_pod("ns/stuck"), move || {
                drop(gate.lock());
                done.send("stuck").unwrap();
            });
        }
        pool.submit(in_pod("ns/healthy"), move || done.send("healthy").unwrap());
        assert_eq!(finished.recv().unwrap(), "healthy");
        drop(closed);
        assert_eq!(finished.iter().count(), 2 * MAX_THREADS);
    }
}
