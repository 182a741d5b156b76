//! The exit status of a process that is not our child, through a pidfd.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::ClockId;

use crate::model::Pid;

/// Names one process, even after its pid has been used again.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ProcessId {
    pub pid: Pid,
    /// A time at which it had the pid, on `CLOCK_BOOTTIME`.
    seen: Option<Duration>,
}

impl ProcessId {
    /// For a process that is known to have `pid` now.
    pub fn of_living(pid: Pid) -> Self {
        Self { pid, seen: ClockId::CLOCK_BOOTTIME.now().ok().map(Duration::from) }
    }

    /// `None` once it has been reaped: a process that started later is another one.
    pub fn reopen(self) -> Option<OwnedFd> {
        let pidfd = open(self.pid).ok()?;
        (start_time(self.pid)? <= self.seen?).then_some(pidfd)
    }
}

/// On `CLOCK_BOOTTIME`. It is field 22 of `stat`, in hundredths of a second.
fn start_time(process: Pid) -> Option<Duration> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let ticks: u64 = after_name.split_ascii_whitespace().nth(19)?.parse().ok()?;
    Some(Duration::from_millis(ticks * 10))
}

pub fn open(process: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes two integers, and returns a new descriptor.
    unsafe { super::owned(libc::syscall(libc::SYS_pidfd_open, process.0, 0)) }
}

/// Also if it is a zombie.
pub fn has_exited(pidfd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

/// `None` until the process has been reaped, and always before Linux 6.15.
pub fn exit_status(pidfd: impl AsFd) -> nix::Result<Option<ExitStatus>> {
    // SAFETY: the structure holds only integers.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = libc::PIDFD_INFO_EXIT.into();
    // SAFETY: the request number carries the size of `info`, and the kernel writes no more.
    Errno::result(unsafe {
        libc::ioctl(pidfd.as_fd().as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info)
    })?;
    Ok((info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0)
        .then(|| ExitStatus::from_raw(info.exit_code)))
}

/// Whether [`exit_status`] can ever have an answer. There is no way to ask without a dead process.
pub fn reports_exit() -> bool {
    kernel_release() >= Some((6, 15))
}

/// The first two numbers of `uname -r`.
pub fn kernel_release() -> Option<(u32, u32)> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
