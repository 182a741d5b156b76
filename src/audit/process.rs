//! What the kernel tells about the process of a call: whether its execve succeeded, and how it ended.
//!
//! The `calls` thread sleeps here. Waking a thread costs more than writing a line, so a short call
//! wakes it once, at its end. While no call waits for anything, nothing wakes it.

use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::call::CallNumber;
use crate::model::{Owner, Permit, Pid, Quota};
use crate::sys::connector::{Connector, Subscription};
use crate::sys::perf::ExecEvent;
use crate::sys::pidfd;

/// How many processes are followed at once.
const MAX_FOLLOWED: u64 = 2048;
/// Each has up to three descriptors, and most of RLIMIT_NOFILE must stay with the filesystem.
const DESCRIPTORS_PER_FOLLOWED: u64 = 8;
/// No event marks a start or a deadline, so calls that wait for one are looked at this often. Most
/// calls have ended sooner.
const TICK: Duration = Duration::from_millis(50);

/// The data of these epoll events. That of any other is a call's number.
const TIMER: u64 = u64::MAX;
const CONNECTOR: u64 = u64::MAX - 1;

pub struct Processes {
    epoll: Epoll,
    timer: TimerFd,
    is_timer_set: AtomicBool,
    /// Since Linux 6.15. Earlier kernels send each exit status to the `connector` instead.
    pidfds_have_status: bool,
    connector: Option<Arc<Connector>>,
    /// Shows that such events work here, and spares each caller the wait for the first one.
    own_event: OnceLock<Option<ExecEvent>>,
    quota: Quota,
}

pub struct CallProcess {
    pub pidfd: OwnedFd,
    /// By [`super::call::monotonic_time`].
    pub started: Duration,
    /// When epoll reported the pidfd, by the same clock.
    pub ended: Option<Duration>,
    subscription: Option<Subscription>,
    /// On the thread in execve, until that is known to have succeeded.
    start: Option<ExecEvent>,
    _permit: Permit,
}

impl Processes {
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER))?;
        let pidfds_have_status = pidfd::reports_exit();
        let connector = if pidfds_have_status { None } else { Connector::open().ok() };
        if let Some(connector) = &connector {
            epoll.add(connector, EpollEvent::new(EpollFlags::EPOLLIN, CONNECTOR))?;
        }
        let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(Self {
            epoll,
            timer,
            is_timer_set: false.into(),
            pidfds_have_status,
            connector,
            own_event: OnceLock::new(),
            quota: Quota::new(MAX_FOLLOWED.min(descriptors / DESCRIPTORS_PER_FOLLOWED) as usize),
        })
    }

    pub fn reports_exits(&self) -> bool {
        self.pidfds_have_status || self.connector.is_some()
    }

    pub fn confirms_starts(&self) -> bool {
        self.own_event.get_or_init(|| ExecEvent::open(Pid(std::process::id())).ok()).is_some()
    }

    /// `None` if `owner` has its share of the processes that are followed.
    pub fn permit(&self, owner: Owner) -> Option<Permit> {
        self.quota.take(owner)
    }

    /// From now on, [`Self::wait`] reports the end of the process, even if it has ended already.
    pub fn follow(
        &self,
        call: CallNumber,
        (pid, pidfd): (Option<Pid>, OwnedFd),
        started: Duration,
        start: Option<ExecEvent>,
        permit: Permit,
    ) -> Option<CallProcess> {
        let subscribe = |(connector, pid): (&Arc<Connector>, _)| connector.subscribe(pid).ok();
        let subscription = self.connector.as_ref().zip(pid).and_then(subscribe);
        // A pidfd has the status once the parent has reaped the process, which raises EPOLLHUP.
        let ended =
            if self.pidfds_have_status { EpollFlags::EPOLLHUP } else { EpollFlags::EPOLLIN };
        self.epoll.add(&pidfd, EpollEvent::new(ended | EpollFlags::EPOLLET, call.0)).ok()?;
        Some(CallProcess { pidfd, started, ended: None, subscription, start, _permit: permit })
    }

    /// What [`Self::wait`] reports of `process`, asked directly.
    pub fn has_ended(&self, process: &CallProcess) -> bool {
        match self.pidfds_have_status {
            true => process.exit_status().is_some(),
            false => process.has_exited(),
        }
    }

    /// Makes [`Self::wait`] return within a [`TICK`].
    pub fn wake_soon(&self) {
        if !self.is_timer_set.swap(true, Ordering::SeqCst) {
            // It fails only for an invalid time.
            _ = self.timer.set(Expiration::OneShot(TICK.into()), TimerSetTimeFlags::empty());
        }
    }

    /// The calls whose process has ended, which after a tick may be none.
    pub fn wait(&self) -> Vec<CallNumber> {
        let mut events = [EpollEvent::empty(); 256];
        loop {
            let count = self.epoll.wait(&mut events, EpollTimeout::NONE).unwrap_or(0);
            let (mut ended, mut has_ticked) = (Vec::new(), false);
            for event in events.iter().take(count) {
                match event.data() {
                    TIMER => has_ticked = self.is_timer_set.swap(false, Ordering::SeqCst),
                    // It has a message for every process on the host.
                    CONNECTOR => self.connector.iter().for_each(|connector| connector.receive()),
                    call => ended.push(CallNumber(call)),
                }
            }
            if has_ticked || !ended.is_empty() {
                return ended;
            }
        }
    }
}

impl CallProcess {
    /// Whether the kernel has yet to show that execve succeeded, and can be asked.
    pub fn awaits_start(&self) -> bool {
        self.start.is_some()
    }

    /// Also true where the kernel cannot be asked. Asking interrupts a program that is running.
    pub fn has_started(&mut self) -> bool {
        self.start.take_if(|event| event.has_occurred());
        self.start.is_none()
    }

    /// Also if it is a zombie.
    pub fn has_exited(&self) -> bool {
        self.ended.is_some() || pidfd::has_exited(&self.pidfd)
    }

    /// Of a process that has ended.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        match &self.subscription {
            Some(subscription) => subscription.status(),
            None => pidfd::exit_status(&self.pidfd).ok()?,
        }
    }

    /// The connector sends a status a moment after the process has ended.
    pub fn status_may_follow(&self) -> bool {
        self.subscription.is_some()
    }
}
