//! Starting and interrupting the threads of this process.

use std::io;

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// Gives `signal` a handler that does nothing. Unlike `SIG_IGN`, that is not passed on at an exec.
pub fn survive(signal: Signal) -> nix::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing, so it is safe wherever it runs.
    unsafe { sigaction(signal, &action) }.map(drop)
}

/// Makes each thread whose name starts with `prefix` restart its blocking system call, so that
/// it notices a descriptor which has been replaced under it.
pub fn restart_system_calls(prefix: &str) -> io::Result<()> {
    const SIGNAL: Signal = Signal::SIGURG;
    survive(SIGNAL)?;
    for task in std::fs::read_dir("/proc/self/task")?.flatten() {
        let name = std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
        if name.starts_with(prefix)
            && let Ok(id) = task.file_name().to_string_lossy().parse::<libc::pid_t>()
        {
            // SAFETY: the call takes three integers, and reaches only our own threads.
            unsafe {
                libc::syscall(libc::SYS_tgkill, std::process::id(), id, SIGNAL as libc::c_int)
            };
        }
    }
    Ok(())
}

/// Runs `work` on a thread that has none of this process's descriptors but the first three.
///
/// There it can open files although the process is at its limit (EMFILE), and a child that it starts
/// never holds one of ours. It must use no descriptor that it has not opened, and return none.
pub fn with_own_descriptors<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let in_thread = || {
        let (first, last, flags) = (3, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE);
        // SAFETY: this gives the thread a table of its own, and closes nothing in the process's.
        Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) })?;
        // SAFETY: this is now the thread's own copy of stdout, which it does not use. That leaves room
        // for one file under the lowest limit.
        unsafe { libc::close(1) };
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, in_thread)?;
        thread.join().map_err(|_| io::ErrorKind::Other)?
    })
}

/// Starts a thread that nothing joins.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
