//! Facts about a file and a caller in; cause, errno, detail and remedy out. Pure.
//!
//! [`access`] judges an inode and [`format`] a file's contents. Either may find a [`Problem`], and
//! [`Fault::diagnosis`] is the one place where a problem is put into words.

pub mod access;
pub mod format;
mod wording;

use std::path::PathBuf;

use crate::model::{Cause, ErrnoName, FileKind, Mode, Text};

/// The file or directory at which an exec goes wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub path: PathBuf,
    pub place: Place,
}

/// Where a subject is, which decides what a grant can do for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On an execfs mount, to which its path is relative.
    Mount,
    /// On an execfs mount whose daemon could not be asked. Its path is the caller's.
    UnknownMount,
    /// Anywhere else. Its path is the caller's.
    Elsewhere,
}

/// Why the kernel wants a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The caller named it.
    Program,
    /// The `#!` line of a script, or a binfmt_misc handler, names it.
    Interpreter(Text),
    /// A dynamically linked program names it.
    Loader(Text),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    MissingFile,
    MissingDirectory,
    NotADirectory,
    NotAFile(FileKind),
    NameTooLong,
    SymlinkLoop,
    ProtectedSymlink,
    NotExecutable(Mode),
    NoSearch(access::Refusal),
    NoPermission(access::Refusal),
    Unreadable(access::Refusal),
    Noexec,
    Busy,
    DeadMount,
    Format(format::Flaw),
    InterpreterLoop,
    /// The `#!` line ends in a carriage return, which becomes part of an argument.
    CrlfArgument,
    /// Inspection failed, for this reason.
    Unexamined(String),
}

impl Problem {
    /// The cause, when it is the program itself that has this problem, and what execve returns.
    fn code(&self) -> (Cause, Option<ErrnoName>) {
        use ErrnoName::*;
        match self {
            Self::MissingFile => (Cause::MissingFile, Some(Enoent)),
            Self::MissingDirectory => (Cause::MissingDirectory, Some(Enoent)),
            Self::NotADirectory => (Cause::NotADirectory, Some(Enotdir)),
            Self::NotAFile(_) => (Cause::NotAFile, Some(Eacces)),
            Self::NameTooLong => (Cause::NameTooLong, Some(Enametoolong)),
            Self::SymlinkLoop => (Cause::SymlinkLoop, Some(Eloop)),
            Self::ProtectedSymlink => (Cause::ProtectedSymlink, Some(Eacces)),
            Self::NotExecutable(_) => (Cause::NotExecutable, Some(Eacces)),
            Self::NoSearch(_) => (Cause::NoSearch, Some(Eacces)),
            Self::NoPermission(_) => (Cause::NoPermission, Some(Eacces)),
            Self::Unreadable(_) => (Cause::UnreadableScript, None),
            Self::Noexec => (Cause::Noexec, Some(Eacces)),
            Self::Busy => (Cause::Busy, Some(Etxtbsy)),
            Self::DeadMount => (Cause::DeadMount, Some(Enotconn)),
            Self::Format(flaw) => flaw.code(),
            Self::InterpreterLoop => (Cause::InterpreterLoop, Some(Eloop)),
            Self::CrlfArgument => (Cause::CrlfShebang, None),
            Self::Unexamined(_) => (Cause::Unknown, None),
        }
    }
}

/// A problem, and where it was met.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub subject: Subject,
    pub role: Role,
    pub problem: Problem,
}

impl Subject {
    /// Boxed, since a fault is large and travels in the `Err` of every step of a walk.
    pub fn has(self, problem: Problem) -> Box<Fault> {
        Box::new(Fault { subject: self, role: Role::Program, problem })
    }
}

impl Fault {
    pub fn met_as(mut self: Box<Self>, role: &Role) -> Box<Self> {
        self.role = role.clone();
        self
    }
}
