//! Our own threads.

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// Makes each thread whose name starts with `prefix` begin its blocking system call anew, so that
/// it notices a descriptor which has been replaced under it.
pub fn restart_system_calls(prefix: &str) -> std::io::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    const SIGNAL: Signal = Signal::SIGURG;
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing, so it is safe wherever it runs.
    unsafe { sigaction(SIGNAL, &action) }?;
    for task in std::fs::read_dir("/proc/self/task")?.flatten() {
        let named = std::fs::read_to_string(task.path().join("comm"))
            .is_ok_and(|name| name.starts_with(prefix));
        if let Some(id) = task
            .file_name()
            .to_str()
            .and_then(|id| id.parse::<libc::pid_t>().ok())
            .filter(|_| named)
        {
            // SAFETY: the call takes three integers, and reaches only our own threads.
            unsafe {
                libc::syscall(libc::SYS_tgkill, std::process::id(), id, SIGNAL as libc::c_int)
            };
        }
    }
    Ok(())
}

/// Starts a thread that nothing joins.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

/// The same, for a thread that keeps none of the process's descriptors open, and must use none.
pub fn spawn_without_descriptors(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<()> {
    spawn(name, move || {
        // SAFETY: this closes them in a table of the thread's own, so every owner keeps its
        // descriptor. `work` is written to open what it needs.
        unsafe {
            libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE)
        };
        work();
    })
}
