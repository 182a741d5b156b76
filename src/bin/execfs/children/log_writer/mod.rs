//! `execfs log-writer` does all I/O on the log's disk, so that the daemon never waits for it.

mod file;
mod history;
#[cfg(test)]
mod tests;

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::signal::Signal;
use rustix::fs::{FlockOperation, fcntl_lock};

use crate::log::write::{Append, Appended};
use crate::sys::{memory, send_json};
use file::LogFile;

/// Standard input is a socket to the daemon, and standard output is the backlog.
pub fn run(path: &Path) -> io::Result<()> {
    memory::keep_heap_small();
    // The next daemon sends the same lines again, to a process of its own.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    // The last daemon's process may still be in a write. This lock is released when it has ended.
    fcntl_lock(io::stdout(), FlockOperation::LockExclusive)?;

    let mut file = LogFile::new(path);
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // The first reply says that the lock is held. It fails if the daemon died before prctl(2).
    let mut reply = Appended::default();
    let mut length = 0_usize.to_ne_bytes();
    while send_json(&socket, &reply).and_then(|()| socket.read_exact(&mut length)).is_ok() {
        let mut lines = vec![0; usize::from_ne_bytes(length)];
        socket.read_exact(&mut lines)?;
        reply = file.append(&lines);
    }
    Ok(())
}
