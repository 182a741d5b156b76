//! A child process, `execfs log-writer`, that does all I/O on the log's disk.
//!
//! A thread that writes to a frozen filesystem cannot be killed. In the daemon it would delay the
//! exit, and so the next daemon and every caller. Nothing waits for this process. This is the
//! daemon's end: the process itself is `children/log_writer` in the binary.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde::{Deserialize, Serialize};

use crate::model::reason;

/// The most that one call of [`Append::append`] is given.
pub const MAX_WRITE_BYTES: usize = 128 << 10;

/// The log file, here or in another process.
pub trait Append: Send + 'static {
    fn append(&mut self, lines: &[u8]) -> Appended;
}

#[derive(Default, Serialize, Deserialize)]
pub struct Appended {
    /// How many of the lines are in the file.
    pub lines: usize,
    /// Why the others are not.
    pub error: Option<String>,
    /// Something that went wrong without costing a line.
    pub warning: Option<String>,
}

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
