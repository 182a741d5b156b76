//! A child process, `execfs log-writer`, that does all I/O on the log's disk.
//!
//! A thread that writes to a frozen filesystem cannot be killed. In the daemon it would delay the
//! exit, and so the next daemon and every caller. Nothing waits for this process.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::sys::signal::Signal;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::file::{Append, Appended, LogFile};
use crate::model::reason;
use crate::sys::{memory, send_json};

/// The daemon's end. It starts the process when it is needed, also after a failure.
pub struct WriterProcess {
    path: PathBuf,
    backlog: File,
    child: Option<(Child, UnixStream)>,
}

impl WriterProcess {
    pub fn new(path: &Path, backlog: File) -> Self {
        Self { path: path.to_owned(), backlog, child: None }
    }

    fn send(&mut self, lines: &[u8]) -> io::Result<Appended> {
        let (_, socket) = match &mut self.child {
            Some(running) => running,
            None => {
                let (socket, other_end) = UnixStream::pair()?;
                let child = Command::new("/proc/self/exe")
                    .arg0("execfs")
                    .args(["log-writer", "--"])
                    .arg(&self.path)
                    .process_group(0)
                    .stdin(OwnedFd::from(other_end))
                    .stdout(self.backlog.try_clone()?)
                    .spawn()?;
                let running = self.child.insert((child, socket));
                receive(&running.1)?;
                running
            }
        };
        socket.write_all(&[&lines.len().to_ne_bytes(), lines].concat())?;
        receive(socket)
    }
}

fn receive(socket: &UnixStream) -> io::Result<Appended> {
    let mut reply = String::new();
    match BufReader::new(socket).read_line(&mut reply)? {
        0 => Err(io::ErrorKind::BrokenPipe.into()),
        _ => Ok(serde_json::from_str(&reply)?),
    }
}

impl Append for WriterProcess {
    fn append(&mut self, lines: &[u8]) -> Appended {
        self.send(lines).unwrap_or_else(|error| {
            if let Some((mut child, _)) = self.child.take() {
                _ = child.kill();
                _ = child.wait();
            }
            let error = Some(format!("the process that writes it failed: {}", reason(error)));
            Appended { error, ..Appended::default() }
        })
    }
}

/// The process itself. Its stdin is a socket to the daemon, and its stdout is the backlog.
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
