//! Child processes, for work that may never end.
//!
//! A thread that waits on a stalled FUSE mount may ignore SIGKILL, and then its process cannot
//! exit. So such work runs in a child, which the parent leaves behind after a timeout.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::statfs::statfs;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::send_json;

/// In a child of [`run_with_timeout`], the pipe for its result.
static TO_PARENT: Mutex<Option<PipeWriter>> = Mutex::new(None);

/// Starts the timeout of [`run_with_timeout`] again, so that much work is not taken for a stall.
pub fn report_progress() {
    if let Some(pipe) = &mut *TO_PARENT.lock() {
        // JSON may begin with white space.
        _ = pipe.write_all(b" ");
    }
}

/// The result of `work`, done in a copy of this process, or `None` if it makes no progress.
///
/// Fails if this process has a second thread, which could hold a lock that the child needs. The
/// child shares every descriptor that this process has opened, so hold no file lock here.
pub fn run_with_timeout<T: Serialize + DeserializeOwned>(
    timeout: Duration,
    work: impl FnOnce() -> T,
) -> io::Result<Option<T>> {
    if !is_single_threaded() {
        return Err(io::Error::other("a process with more than one thread must not fork"));
    }
    let (reader, writer) = io::pipe()?;
    // SAFETY: this is the only thread, so the child may do anything.
    let ForkResult::Parent { child } = (unsafe { unistd::fork() })? else {
        *TO_PARENT.lock() = writer.try_clone().ok();
        let result = close_inherited_fds().and_then(|()| send_json(writer, &work()));
        // SAFETY: this ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(result.is_err().into()) }
    };
    drop(writer);
    let mut json = Vec::new();
    loop {
        // With a limit of 0 it returns as soon as anything has arrived.
        match read_until(Instant::now() + timeout, 0, &reader) {
            Ok((bytes, ReadEnd::TooLong)) => json.extend(bytes),
            Ok((_, ReadEnd::Eof)) => break,
            failure => {
                abandon(child);
                return failure.map(|_| None);
            }
        }
    }
    waitpid(child, None)?;
    Ok(Some(serde_json::from_slice(&json)?))
}

pub fn is_single_threaded() -> bool {
    fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

/// Closes what our own parent passed to us, such as a pipe that it reads or a lock that it holds.
/// Also closes BPF links, or a child that hangs would keep a program attached.
fn close_inherited_fds() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    for entry in fs::read_dir("/proc/self/fd")? {
        let entry = entry?;
        if let Ok(fd @ 3..) = entry.file_name().to_string_lossy().parse::<libc::c_int>() {
            let target = fs::read_link(entry.path()).unwrap_or_default();
            let is_bpf = target.as_os_str().as_bytes().starts_with(b"anon_inode:bpf");
            // SAFETY: we open everything with FD_CLOEXEC, so no object owns a descriptor without it.
            // The child neither uses nor drops the owner of a BPF descriptor.
            unsafe {
                if is_bpf || libc::fcntl(fd, libc::F_GETFD) == 0 {
                    libc::close(fd);
                }
            }
        }
    }
    Ok(())
}

/// The result of statfs(2) on `path`, or `None` if it takes too long.
///
/// The daemon may call this at any time: it works with threads, and the child keeps no descriptor.
pub fn statfs_with_timeout(timeout: Duration, path: &Path) -> io::Result<Option<nix::Result<()>>> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the child makes three system calls, and neither allocates nor takes a lock.
    let ForkResult::Parent { child } = (unsafe { unistd::fork() })? else {
        // SAFETY: the child uses no descriptor again, and runs no exit handler.
        unsafe {
            libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, 0);
            libc::_exit(statfs(path.as_c_str()).map_or_else(|errno| errno as i32, |_| 0))
        }
    };
    let mut status = Ok(WaitStatus::StillAlive);
    wait_until(timeout, || {
        status = waitpid(child, Some(WaitPidFlag::WNOHANG));
        status != Ok(WaitStatus::StillAlive)
    });
    match status? {
        WaitStatus::StillAlive => {
            abandon(child);
            Ok(None)
        }
        WaitStatus::Exited(_, 0) => Ok(Some(Ok(()))),
        WaitStatus::Exited(_, errno) => Ok(Some(Err(Errno::from_raw(errno)))),
        _ => Err(Errno::EINTR.into()),
    }
}

fn abandon(child: Pid) {
    _ = kill(child, Signal::SIGKILL);
    _ = waitpid(child, Some(WaitPidFlag::WNOHANG));
}

/// Starts a child that gets SIGTERM when this thread ends, even by SIGKILL.
pub fn spawn_dependent(command: &mut Command) -> io::Result<Child> {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGTERM)?)) }.spawn()
}

/// What `command` prints, unless it fails to start, takes too long or prints more than 1 MiB.
/// This starts no thread, so `run_with_timeout` still works afterwards.
pub fn stdout_with_timeout(command: &mut Command, timeout: Duration) -> Option<Vec<u8>> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let read = read_until(Instant::now() + timeout, 1 << 20, child.stdout.take()?);
    _ = child.kill();
    _ = child.wait();
    read.ok().and_then(|(bytes, end)| (end == ReadEnd::Eof).then_some(bytes))
}

/// Polls `done`, and returns whether it became true in time.
pub fn wait_until(timeout: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_micros(250);
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(pause);
        pause = Duration::from_millis(10).min(pause * 2);
    }
    true
}

#[derive(PartialEq)]
pub enum ReadEnd {
    Eof,
    TimedOut,
    TooLong,
}

/// Reads until the pipe is closed, the time is up, or there are more than `limit` bytes.
pub fn read_until(
    deadline: Instant,
    limit: usize,
    mut pipe: impl Read + AsFd,
) -> io::Result<(Vec<u8>, ReadEnd)> {
    let mut bytes = Vec::new();
    let mut chunk = [0; 8192];
    while bytes.len() <= limit {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left) {
            Ok(0) => return Ok((bytes, ReadEnd::TimedOut)),
            Ok(_) => match pipe.read(&mut chunk)? {
                0 => return Ok((bytes, ReadEnd::Eof)),
                length => bytes.extend(chunk.iter().take(length)),
            },
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok((bytes, ReadEnd::TooLong))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_statfs_forks_beside_another_thread() {
        let timeout = Duration::from_secs(60);
        let second_thread = std::thread::spawn(move || {
            run_with_timeout(timeout, || ()).unwrap_err();
            statfs_with_timeout(timeout, "/dev/null/file".as_ref()).unwrap()
        });
        assert_eq!(second_thread.join().unwrap(), Some(Err(Errno::ENOTDIR)));
    }
}
