//! The table of calls, and what moves them on: the end of a process, a tick, or a pool thread.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;

use super::{DEADLINE, Pipeline, SharedCall};
use crate::audit::call::{Attempt, Call, CallNumber, RunningCall, State};
use crate::model::Owner;

impl Pipeline {
    /// Waits for a process to end or the timer to tick, and then takes every step that is due.
    pub(super) fn handle_events(self: &Arc<Self>) {
        for number in self.processes.wait() {
            let call = self.calls.lock().get(&number).cloned();
            call.into_iter().for_each(|call| call.lock().mark_ended(DEADLINE));
        }
        if self.advance_all() {
            self.processes.wake_soon();
        }
    }

    /// For a thread that cannot wait until the `calls` thread has got to their events.
    pub(super) fn look_for_ended_processes(&self) {
        for call in self.all_calls() {
            let mut call = call.lock();
            if call.process.as_ref().is_some_and(|process| self.processes.has_ended(process)) {
                call.mark_ended(DEADLINE);
            }
        }
    }

    /// Takes each call as far as it can go now, the oldest first. Never waits for a caller.
    /// Returns whether any call waits for something other than the end of its plugin.
    pub(super) fn advance_all(self: &Arc<Self>) -> bool {
        let mut is_any_waiting = false;
        // The last `exit` line of a plugin says whether it is failing, so they keep their order.
        let mut behind_an_exit_line = HashSet::new();
        for shared in self.all_calls() {
            let call = &mut *shared.lock();
            self.await_answer(call);
            self.await_start(&shared, call);
            self.await_end(&shared, call);
            if let State::Ended { .. } = call.state {
                let plugin = call.attempt.owner_of_plugin();
                if !behind_an_exit_line.contains(&plugin) {
                    self.log_exit(call);
                }
                behind_an_exit_line.extend(call.is_waiting().then_some(plugin));
            }
            is_any_waiting |= call.is_waiting();
        }
        is_any_waiting
    }

    pub(super) fn add(&self, attempt: Attempt, state: State) -> SharedCall {
        let number = CallNumber(self.next_number.fetch_add(1, Ordering::Relaxed));
        let deadline = Instant::now() + DEADLINE;
        let call = Call {
            number,
            attempt,
            state,
            deadline,
            note: None,
            process: None,
            context: None,
            refused_read: None,
        };
        let call = Arc::new(Mutex::new(call));
        self.calls.lock().insert(number, Arc::clone(&call));
        call
    }

    pub(super) fn all_calls(&self) -> Vec<SharedCall> {
        self.calls.lock().values().cloned().collect()
    }

    pub(super) fn on_pool(
        self: &Arc<Self>,
        owner: Owner,
        call: &SharedCall,
        step: impl FnOnce(&Arc<Self>, &SharedCall) + Send + 'static,
    ) {
        let (this, call) = (Arc::clone(self), Arc::clone(call));
        self.pool.submit(owner, move || step(&this, &call));
    }

    pub(super) fn is_overdue(&self, call: &Call) -> bool {
        let last = *self.last_deadline.lock();
        Instant::now() >= last.map_or(call.deadline, |last| last.min(call.deadline))
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.last_deadline.lock().is_some()
    }

    /// The plugins that are running, the oldest first.
    pub fn running(&self) -> Vec<RunningCall> {
        let mut running =
            Vec::from_iter(self.all_calls().iter().filter_map(|call| call.lock().as_running()));
        running.sort_by_key(|call| std::cmp::Reverse(call.seconds));
        running
    }
}
