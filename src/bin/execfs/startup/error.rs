//! A program that starts, and is stopped by its loader, `env` or the processor.

use super::cpu_level::CpuLevel;
use crate::exec::error::{ExecError, FailedPath, LocatedError};
use crate::model::{Cause, RawName};

pub enum StartupError {
    MissingLibrary {
        library: RawName,
        library_path: LibraryPath,
        /// What is wrong with a file of that name, if there is one.
        unusable: Option<Box<LocatedError>>,
    },
    LibraryVersion {
        version: RawName,
        library: FailedPath,
    },
    CpuLevel {
        needed: CpuLevel,
        host: CpuLevel,
    },
    GoCpuLevel {
        needed: CpuLevel,
        host: CpuLevel,
    },
    IllegalInstruction {
        host: Option<CpuLevel>,
    },
    MissingCommand {
        command: RawName,
        /// The `PATH` that was searched, unless the command has a slash.
        path: Option<RawName>,
        is_path_known: bool,
        unusable: Option<Box<LocatedError>>,
    },
}

/// What became of the caller's `LD_LIBRARY_PATH`.
pub enum LibraryPath {
    Searched,
    Unknown,
    Ignored,
}

impl StartupError {
    /// The same, as an error of the file `subject`.
    pub fn at(self, subject: &FailedPath) -> Box<LocatedError> {
        let (cause, statuses): (_, &[_]) = match self {
            Self::MissingLibrary { .. } => (Cause::MissingLibrary, &[127]),
            Self::LibraryVersion { .. } => (Cause::LibraryVersion, &[1]),
            Self::CpuLevel { .. } => (Cause::CpuLevel, &[127]),
            Self::GoCpuLevel { .. } => (Cause::CpuLevel, &[1]),
            Self::IllegalInstruction { .. } => (Cause::CpuLevel, &[]),
            Self::MissingCommand { .. } => (Cause::MissingCommand, &[126, 127]),
        };
        let (detail, remedy) = describe(&subject.name(), &self);
        subject.clone().with_error(ExecError::Startup { cause, detail, remedy, statuses })
    }
}

fn describe(name: &str, error: &StartupError) -> (String, String) {
    const REBUILD: &str = "Install a build for older processors (GOAMD64=v1 for Go, -march=x86-64 \
                           for C), or give a virtual machine its host's processor model";
    let cannot_use = |what: String, fault: &LocatedError| {
        let (detail, remedy) = fault.describe_as_dependency();
        (format!("{name} needs {what}, which cannot be used: {detail}"), remedy)
    };
    match error {
        StartupError::MissingLibrary { library, unusable: Some(fault), .. } => {
            cannot_use(format!("the library {}", library.shell()), fault)
        }
        StartupError::MissingLibrary { library, library_path, .. } => (
            format!(
                "{name} needs the library {}, which its loader does not find in the caller's root{}",
                library.shell(),
                match library_path {
                    LibraryPath::Searched => "",
                    LibraryPath::Unknown => " without LD_LIBRARY_PATH",
                    LibraryPath::Ignored => {
                        "; the loader ignores LD_LIBRARY_PATH for a program that is setuid or \
                         setgid, or has file capabilities"
                    }
                },
            ),
            format!(
                "Add {} to a library directory of the caller's image or host, or link the program \
                 statically",
                library.shell()
            ),
        ),
        StartupError::LibraryVersion { version, library } => (
            format!(
                "{name} needs the symbol version {}, which {} in the caller's root does not define",
                version.shell(),
                library.name()
            ),
            "Build it against the library that the caller has, or link it statically \
             (CGO_ENABLED=0 for Go), or upgrade that library"
                .into(),
        ),
        StartupError::CpuLevel { needed, host } | StartupError::GoCpuLevel { needed, host } => {
            (format!("{name} is built for {needed}, and this processor is {host}"), REBUILD.into())
        }
        StartupError::IllegalInstruction { host } => (
            format!(
                "{name} was killed by SIGILL: it ran an instruction that this processor{} lacks, \
                 or it stopped itself with a trap",
                host.map(|level| format!(" ({level})")).unwrap_or_default()
            ),
            match host {
                Some(_) => REBUILD.into(),
                None => "Install a build for older processors".into(),
            },
        ),
        StartupError::MissingCommand { command, unusable: Some(fault), .. } => {
            cannot_use(format!("the command {}", command.shell()), fault)
        }
        StartupError::MissingCommand { command, path, is_path_known, .. } => {
            let whose = if *is_path_known { "the caller's" } else { "the usual" };
            let place = path.as_ref().map(|path| format!(" on {whose} PATH, {}", path.shell()));
            let has_arguments = command.as_bytes().iter().any(u8::is_ascii_whitespace);
            let command = command.shell();
            (
                format!(
                    "{name} has env run {command}, which is not in the caller's root{}",
                    place.unwrap_or_default()
                ),
                match has_arguments {
                    true => "Write `env -S` in the #! line: the kernel does not split the rest of \
                             that line into words"
                        .into(),
                    false => format!(
                        "Add {command} to the caller's image or host, or install a statically \
                         linked program in place of the script"
                    ),
                },
            )
        }
    }
}
