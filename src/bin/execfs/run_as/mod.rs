//! Running a program as another process would, with limits on its time and output.

mod enter;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, pipe2};
use serde::{Deserialize, Serialize};

use crate::model::{Context, Result, reason};
use crate::sys::child::{ReadEnd, read_until, run_with_timeout, wait_until};
use enter::enter;
pub use enter::{Namespaces, Privileges};

#[derive(Clone, Copy)]
pub struct Limits {
    pub time: Duration,
    pub output: usize,
}

#[derive(Clone, Copy)]
pub struct Streams<'a> {
    /// It must fit in a pipe.
    pub input: &'a [u8],
    pub merges_stderr: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RunStatus {
    NotStarted(String),
    Exited(i32),
    Killed(i32),
    /// It did not end, or left a child that kept its output open.
    TooSlow,
    TooMuchOutput,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunOutput {
    pub status: RunStatus,
    pub output: Vec<u8>,
    /// As much as a pipe holds, unless it is merged into `output`.
    pub stderr: Vec<u8>,
}

/// Runs `command` in those namespaces and with those privileges. If any cannot be set, nothing is run.
pub fn run_as(
    namespaces: &Namespaces,
    privileges: &Privileges,
    command: Command,
    streams: Streams,
    limits: Limits,
) -> Result<RunOutput> {
    let supervise = || {
        enter(namespaces, privileges)?;
        watch(command, streams, limits).cannot("watch the program")
    };
    // The exec itself may hang, before there is anything to watch.
    let ran = run_with_timeout(limits.time + Duration::from_secs(3), supervise)
        .cannot("run the program")?;
    ran.unwrap_or(Ok(RunOutput {
        status: RunStatus::TooSlow,
        output: Vec::new(),
        stderr: Vec::new(),
    }))
}

fn watch(mut command: Command, streams: Streams, limits: Limits) -> io::Result<RunOutput> {
    let deadline = Instant::now() + limits.time;
    let (reader, writer) = io::pipe()?;
    let (stdin, mut input) = io::pipe()?;
    input.write_all(streams.input)?;
    drop(input);
    // It is read only at the end, so a write to it must not wait.
    let (stderr_reader, stderr_writer) = pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)?;
    let stderr = if streams.merges_stderr { writer.try_clone()?.into() } else { stderr_writer };
    command.stdin(stdin).stdout(writer).stderr(stderr).process_group(0);
    let child = command.spawn();
    drop(command);
    let mut child = match child {
        Ok(child) => child,
        Err(error) => {
            let status = RunStatus::NotStarted(reason(error));
            return Ok(RunOutput { status, output: Vec::new(), stderr: Vec::new() });
        }
    };
    let (output, end) = read_until(deadline, limits.output, &reader)?;
    let left = deadline.saturating_duration_since(Instant::now());
    let has_ended =
        end == ReadEnd::Eof && wait_until(left, || !matches!(child.try_wait(), Ok(None)));
    if !has_ended {
        _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
    }
    let exit = child.wait()?;
    let status = match exit.code() {
        _ if end == ReadEnd::TooLong => RunStatus::TooMuchOutput,
        _ if !has_ended => RunStatus::TooSlow,
        Some(code) => RunStatus::Exited(code),
        None => RunStatus::Killed(exit.signal().unwrap_or_default()),
    };
    let mut stderr = Vec::new();
    // EAGAIN, if a child of the program still has it open.
    _ = File::from(stderr_reader).take(limits.output as u64).read_to_end(&mut stderr);
    Ok(RunOutput { status, output, stderr })
}
