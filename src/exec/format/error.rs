//! Why the kernel rejects a file's contents.

use super::architecture::Architecture;
use crate::model::{Cause, ErrnoName};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FormatError {
    Empty,
    Unrecognised,
    ByteOrderMark,
    /// Made for another system, or packed: "a Windows program".
    Foreign(&'static str),
    /// What was saved in the program's place: "an HTML page".
    FailedDownload(&'static str),
    NoInterpreter,
    LongShebang,
    /// It needs an interpreter, and is itself that of a binfmt_misc handler with the flag `O`.
    InterpretedHandler,
    WrongArchitecture(Architecture),
    NotAProgram,
    BadHeaders,
    /// The file ends before something that the kernel reads, rather than maps.
    ShortRead,
    /// The name of its loader lies beyond the end of any possible file.
    InvalidOffset,
    NotALoader,
    NotALibrary,
    Truncated {
        size: u64,
        needed: u64,
    },
    /// The kernel finds out only once the caller's old program is gone.
    Unmappable,
}

impl FormatError {
    pub fn code(&self) -> (Cause, Option<ErrnoName>) {
        match self {
            Self::Empty
            | Self::Unrecognised
            | Self::ByteOrderMark
            | Self::Foreign(_)
            | Self::FailedDownload(_)
            | Self::NotALibrary
            | Self::NoInterpreter
            | Self::LongShebang
            | Self::InterpretedHandler
            | Self::NotAProgram
            | Self::BadHeaders => (Cause::BadFormat, Some(ErrnoName::Enoexec)),
            Self::WrongArchitecture(_) => (Cause::WrongArchitecture, Some(ErrnoName::Enoexec)),
            Self::ShortRead => (Cause::BadFormat, Some(ErrnoName::Eio)),
            Self::InvalidOffset => (Cause::BadFormat, Some(ErrnoName::Einval)),
            Self::NotALoader => (Cause::BadLoader, Some(ErrnoName::Elibbad)),
            Self::Truncated { .. } => (Cause::Truncated, None),
            Self::Unmappable => (Cause::CorruptElf, None),
        }
    }
}
