//! What the `calls` thread waits for: the end of a process, the connector, or a timer.
//!
//! Waking a thread costs more than writing a line. So a short call wakes it once, at its end.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::sys::connector::Connector;
use crate::sys::pidfd;

/// The data of these events. Any other is a pidfd's number.
const TIMER: u64 = u64::MAX;
const CONNECTOR: u64 = u64::MAX - 1;

pub struct Wakeup {
    /// The pidfds whose process has ended.
    pub ended: Vec<RawFd>,
    pub is_timer: bool,
}

pub struct Wakeups {
    epoll: Epoll,
    timer: TimerFd,
    process_ended: EpollFlags,
}

impl Wakeups {
    pub fn new() -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER))?;
        // A pidfd has the status once the parent has reaped the process, which raises EPOLLHUP.
        let ended = if pidfd::reports_exit() { EpollFlags::EPOLLHUP } else { EpollFlags::EPOLLIN };
        Ok(Self { epoll, timer, process_ended: ended | EpollFlags::EPOLLET })
    }

    pub fn on_message(&self, connector: &Connector) -> nix::Result<()> {
        self.epoll.add(connector, EpollEvent::new(EpollFlags::EPOLLIN, CONNECTOR))
    }

    /// Wakes once, even if the process has already ended. Closing `pidfd` cancels it.
    pub fn on_end(&self, pidfd: &OwnedFd) -> nix::Result<()> {
        let mut event = EpollEvent::new(self.process_ended, pidfd.as_raw_fd() as u64);
        match self.epoll.add(pidfd, event) {
            Err(Errno::EEXIST) => self.epoll.modify(pidfd, &mut event),
            result => result,
        }
    }

    /// Replaces any earlier delay. `None` stops the timer.
    pub fn after(&self, delay: Option<Duration>) {
        // It fails only for an invalid time.
        _ = match delay {
            Some(delay) => {
                self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())
            }
            None => self.timer.unset(),
        };
    }

    pub fn wait(&self, timeout: EpollTimeout) -> Wakeup {
        let mut events = [EpollEvent::empty(); 16];
        let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
        let data = || events.iter().take(count).map(EpollEvent::data);
        Wakeup {
            ended: data().filter_map(|data| data.try_into().ok()).collect(),
            is_timer: data().any(|data| data == TIMER),
        }
    }
}
