//! The checks that the kernel's binary format handlers (binfmt) make on a file's bytes.

mod architecture;
pub mod binfmt_misc;
mod contents;
mod download;
pub mod elf;
mod error;
#[cfg(test)]
mod fuzz;
pub mod script;

use std::io;

pub use architecture::Architecture;
pub use contents::{Contents, FileHeaders, Head};
pub use error::FormatError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Format {
    Script(script::Shebang),
    Elf(elf::Program),
    /// No built-in handler takes it.
    Rejected(FormatError),
}

/// Which built-in handler takes `file`. An error means that this could not be found out.
pub fn identify(file: &(impl Contents + ?Sized)) -> io::Result<Format> {
    let head = file.head()?;
    Ok(match head {
        [b'#', b'!', ..] => script::parse(&head).map_or_else(Format::Rejected, Format::Script),
        [0x7f, b'E', b'L', b'F', ..] => {
            elf::parse(&head, file)?.map_or_else(Format::Rejected, Format::Elf)
        }
        _ if file.size() == 0 => Format::Rejected(FormatError::Empty),
        [0xef, 0xbb, 0xbf, b'#', b'!', ..] => Format::Rejected(FormatError::ByteOrderMark),
        [b'M', b'Z', ..] => Format::Rejected(FormatError::Foreign("a Windows program")),
        [0xcf, 0xfa, 0xed, 0xfe, ..] => Format::Rejected(FormatError::Foreign("a macOS program")),
        [0x1f, 0x8b, ..] => Format::Rejected(FormatError::Foreign("a gzip archive")),
        [b'P', b'K', 3, 4, ..] => Format::Rejected(FormatError::Foreign("a zip archive")),
        [0xfd, b'7', b'z', b'X', ..] => Format::Rejected(FormatError::Foreign("an xz archive")),
        _ => Format::Rejected(
            download::identify(&head)
                .map_or(FormatError::Unrecognised, FormatError::FailedDownload),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_start_of_a_real_program_passes_for_whole() {
        let mut program = std::fs::read("/bin/sh").unwrap();
        program.truncate(2048);
        for length in 0..program.len() {
            let whole = matches!(
                identify(&program[..length]).unwrap(),
                Format::Elf(elf::Program { error: None, .. })
            );
            assert!(!whole, "{length} bytes");
        }
    }
}
