//! Results go to stdout and all else to stderr. A closed pipe is not an error.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::LazyLock;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::model::{Context, Error, Result};

/// Runs `write` on a buffered stdout.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.cannot("write to standard output"),
    }
}

/// What `write` writes.
pub fn collect(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<String> {
    let mut bytes = Vec::new();
    write(&mut bytes).cannot("format the output")?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// `text` has its own newlines.
pub fn text(text: impl Display) -> Result<()> {
    print(|out| write!(out, "{text}"))
}

pub fn line(text: impl Display) -> Result<()> {
    print(|out| writeln!(out, "{text}"))
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    print(|out| {
        serde_json::to_writer(&mut *out, value)?;
        writeln!(out)
    })
}

/// Whether the reader of stdout has gone, for a command that may have nothing to write for long.
pub fn is_closed() -> bool {
    let stdout = io::stdout();
    let mut watch = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
    poll(&mut watch, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
}

pub fn note(message: impl Display) {
    _ = writeln!(io::stderr(), "execfs: {message}");
}

pub fn warn(message: impl Display) {
    _ = writeln!(io::stderr(), "execfs: warning: {message}");
}

pub fn error(error: &Error) {
    _ = writeln!(io::stderr(), "execfs: {error}");
    if let Some(step) = &error.next_step {
        _ = writeln!(io::stderr(), "  next: {step}");
    }
}

/// 0 if all is well, and 1 if a problem was found.
pub fn exit_status(fine: bool) -> ExitCode {
    if fine { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[derive(Clone, Copy)]
pub enum Style {
    Good,
    Warning,
    Bad,
    Heading,
}

/// `text` for stdout, in colour if that is a terminal which wants it.
pub fn paint(style: Style, text: impl Display) -> String {
    static COLOUR: LazyLock<bool> = LazyLock::new(|| {
        io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
    });
    let code = match style {
        Style::Good => "32",
        Style::Warning => "33",
        Style::Bad => "1;31",
        Style::Heading => "1",
    };
    if *COLOUR { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_string() }
}
