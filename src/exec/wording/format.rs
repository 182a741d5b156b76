//! A file that the kernel cannot load.

use crate::exec::format::{Architecture, FormatError};

const REINSTALL: &str = "Install the file again from a good copy";

pub(super) fn format_error(name: &str, error: &FormatError) -> (String, String) {
    let host = Architecture::HOST;
    let build = format!("Install a build for Linux on {host}");
    let shebang = "Start the script with a line such as #!/bin/sh";
    let (detail, remedy) = match error {
        FormatError::Empty => ("is empty".into(), REINSTALL),
        FormatError::Unrecognised => (
            "is neither an ELF program nor a script that starts with #!".into(),
            "Start it with a line such as #!/bin/sh if it is a script, or else install it again",
        ),
        FormatError::ByteOrderMark => (
            "has a byte order mark before its #!".into(),
            "Save the script as UTF-8 without a byte order mark",
        ),
        FormatError::Foreign(what) => (format!("is {what}"), &*build),
        FormatError::FailedDownload(what) => (
            format!("is {what}, not a program: it looks like a failed download"),
            "Read it, correct the URL or the credentials, and fetch the real file, as with `curl \
             --fail --location` or `git lfs pull`",
        ),
        FormatError::NotALibrary => ("is not an ELF file".into(), REINSTALL),
        FormatError::NoInterpreter => ("names no interpreter after its #!".into(), shebang),
        FormatError::LongShebang => (
            "names an interpreter that does not end within the first 256 bytes".into(),
            "Give the interpreter a shorter path",
        ),
        FormatError::InterpretedHandler => (
            "needs an interpreter itself, which a binfmt_misc handler with the flag O or C forbids"
                .into(),
            "Register a compiled program as the handler, or take that flag out",
        ),
        FormatError::WrongArchitecture(built_for) => {
            (format!("is built for {built_for}, which this {host} host cannot run"), &*build)
        }
        FormatError::NotAProgram => (
            "is an ELF object file or core dump, not a program".into(),
            "Install the linked program",
        ),
        FormatError::BadHeaders | FormatError::InvalidOffset => {
            ("has ELF headers that are damaged or cut short".into(), REINSTALL)
        }
        FormatError::ShortRead => ("ends in the middle of its ELF headers".into(), REINSTALL),
        FormatError::NotALoader => (
            "is not an ELF file for the same processor as the program".into(),
            "Install the C library that the program was linked against, or link it statically",
        ),
        FormatError::Truncated { size, needed } => (
            format!("has {size} bytes of at least {needed}, so it is likely to crash as it starts"),
            "Install the file again, and check that the disk is not full",
        ),
        FormatError::Unmappable => {
            ("has ELF segments that cannot be loaded, so it is killed at once".into(), REINSTALL)
        }
    };
    (format!("{name} {detail}"), remedy.into())
}
