//! Each way in which an exec can go wrong, with its cause and errno.

use std::path::PathBuf;

use nix::errno::Errno;

use super::format::FormatError;
use crate::model::{Cause, ErrnoName, FileKind, InodePerms, Mode, RawName, Uid};
use crate::policy::OtherWorkload;
use crate::sys::selinux::Label;

/// The file or directory at which an exec goes wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedPath {
    pub path: PathBuf,
    pub place: Place,
}

/// Whether a path is on an execfs mount, which decides whether a grant can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On an execfs mount, to which its path is relative.
    Mount,
    /// On an execfs mount whose daemon could not be asked. Its path is the caller's.
    UnknownMount,
    /// Anywhere else. Its path is the caller's.
    OutsideExecfs,
}

/// Why the kernel wants a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileRole {
    /// The caller named it.
    Program,
    /// The `#!` line of a script, or a binfmt_misc handler, names it.
    Interpreter(RawName),
    /// A dynamically linked program names it.
    Loader(RawName),
}

/// A failed permission check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub caller: Uid,
    pub disk: InodePerms,
    /// The file that the caller wants to run, which is what a grant has to name.
    pub wanted: PathBuf,
    /// The modes would let the caller in, but it has come this far only by a grant.
    pub is_behind_closed_directory: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExecError {
    MissingFile,
    MissingDirectory,
    /// One of those two, with a reason.
    Missing {
        is_file: bool,
        why: Absence,
    },
    NotADirectory,
    NotAFile(FileKind),
    NameTooLong,
    SymlinkLoop,
    /// The path leads through a symlink on a mount that has the option `nosymfollow`.
    Nosymfollow,
    ProtectedSymlink,
    NotExecutable(Mode),
    /// The same on a filesystem of this kind, where `chmod` may have no effect.
    FixedMode(Mode, &'static str),
    NoSearch(Refusal),
    NoPermission(Refusal),
    Unreadable(Refusal),
    WrongWorkload(Box<OtherWorkload>),
    FilesystemRefuses {
        by: FilesystemRefusal,
        errno: ErrnoName,
    },
    Denied {
        denial: Denial,
        fails_execve: bool,
    },
    /// Why it is not known what a security module would say.
    SecurityUnknown(String),
    Noexec,
    Busy,
    DeadMount,
    Format(FormatError),
    InterpreterLoop,
    /// The `#!` line ends in a carriage return, which becomes part of an argument.
    CrlfArgument,
    /// What stops a program after execve has succeeded. Only commands look for this.
    Startup {
        cause: Cause,
        detail: String,
        remedy: String,
        /// With which the program then exits.
        statuses: &'static [i32],
    },
    /// Inspection failed, for this reason.
    InspectionFailed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Absence {
    /// Root without capabilities may not create it in its directory, which has these permissions.
    Unwritable(InodePerms),
    /// It is a symlink to this, which only the host has.
    OnlyOnHost(RawName),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilesystemRefusal {
    /// A FUSE mount without `allow_other`.
    OnlyFor {
        owner: Uid,
        caller: Uid,
    },
    Server {
        caller: Uid,
    },
    /// The filesystem under an execfs mount refuses the daemon.
    Source,
}

/// A security module's refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Denial {
    Selinux {
        source: Label,
        target: Label,
        permission: &'static str,
    },
    /// The same for a label in a mount's source, which the daemon enforces.
    SelinuxOnDisk {
        source: Label,
        target: Label,
        permission: &'static str,
    },
    AppArmor {
        profile: RawName,
        path: RawName,
    },
    /// The file must have capabilities that the caller cannot gain.
    FileCapabilities,
}

impl ExecError {
    /// `None` unless `errno`, which a filesystem has returned, is a refusal.
    pub fn refused_by(by: FilesystemRefusal, errno: Errno) -> Option<Self> {
        matches!(errno, Errno::EACCES | Errno::EPERM)
            .then(|| Self::FilesystemRefuses { by, errno: errno.into() })
    }

    /// The same error on a `filesystem` that may set every mode by its own options.
    pub fn on_filesystem(self, filesystem: Option<&'static str>) -> Self {
        match (self, filesystem) {
            (Self::NotExecutable(mode), Some(filesystem)) => Self::FixedMode(mode, filesystem),
            (error, _) => error,
        }
    }

    /// The cause, when it is the program itself that has this error, and what execve returns.
    pub fn code(&self) -> (Cause, Option<ErrnoName>) {
        use ErrnoName::*;
        match self {
            Self::MissingFile | Self::Missing { is_file: true, .. } => {
                (Cause::MissingFile, Some(Enoent))
            }
            Self::MissingDirectory | Self::Missing { .. } => {
                (Cause::MissingDirectory, Some(Enoent))
            }
            Self::NotADirectory => (Cause::NotADirectory, Some(Enotdir)),
            Self::NotAFile(_) => (Cause::NotAFile, Some(Eacces)),
            Self::NameTooLong => (Cause::NameTooLong, Some(Enametoolong)),
            Self::SymlinkLoop | Self::Nosymfollow => (Cause::SymlinkLoop, Some(Eloop)),
            Self::ProtectedSymlink => (Cause::ProtectedSymlink, Some(Eacces)),
            Self::NotExecutable(_) | Self::FixedMode(..) => (Cause::NotExecutable, Some(Eacces)),
            Self::NoSearch(_) => (Cause::NoSearch, Some(Eacces)),
            Self::NoPermission(_) => (Cause::NoPermission, Some(Eacces)),
            Self::Unreadable(_) => (Cause::UnreadableScript, None),
            Self::WrongWorkload(_) => (Cause::WrongWorkload, Some(Eacces)),
            Self::FilesystemRefuses { errno, .. } => (Cause::NoPermission, Some(errno.clone())),
            Self::Denied { denial: Denial::FileCapabilities, .. } => {
                (Cause::SecurityModule, Some(Errno::EPERM.into()))
            }
            Self::Denied { fails_execve, .. } => {
                (Cause::SecurityModule, fails_execve.then_some(Eacces))
            }
            Self::Noexec => (Cause::Noexec, Some(Eacces)),
            Self::Busy => (Cause::Busy, Some(Etxtbsy)),
            Self::DeadMount => (Cause::DeadMount, Some(Enotconn)),
            Self::Format(error) => error.code(),
            Self::InterpreterLoop => (Cause::InterpreterLoop, Some(Eloop)),
            Self::CrlfArgument => (Cause::CrlfShebang, None),
            Self::Startup { cause, .. } => (cause.clone(), None),
            Self::InspectionFailed(_) | Self::SecurityUnknown(_) => (Cause::Unknown, None),
        }
    }
}

/// An error, and the file at which it occurs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocatedError {
    pub subject: FailedPath,
    pub role: FileRole,
    pub problem: ExecError,
}

impl FailedPath {
    /// Boxed, since it is large and is returned in the `Err` of every step of a walk.
    pub fn with_error(self, problem: ExecError) -> Box<LocatedError> {
        Box::new(LocatedError { subject: self, role: FileRole::Program, problem })
    }
}

impl LocatedError {
    pub fn with_role(mut self: Box<Self>, role: &FileRole) -> Box<Self> {
        self.role = role.clone();
        self
    }
}
