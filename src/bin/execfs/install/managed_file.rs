//! Whether a file is still as `install` wrote it, or has been edited since.
//!
//! The first line holds a checksum of the rest, so that nothing else has to be remembered.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::model::{Context, RawName, Result};

pub enum FileState {
    Missing,
    /// As `install` wrote it, checksum included.
    Unedited(String),
    /// Edited, or somebody else's. A symlink always is.
    UserEdited,
}

pub struct ManagedFile {
    pub path: PathBuf,
    pub state: FileState,
}

impl ManagedFile {
    pub fn read(path: PathBuf) -> Result<Self> {
        let state = file_state(&path).cannot(format_args!("read {}", RawName::new(&path)))?;
        Ok(Self { path, state })
    }
}

fn file_state(path: &Path) -> io::Result<FileState> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(FileState::Missing),
        Ok(metadata) if !metadata.is_file() => Ok(FileState::UserEdited),
        _ => {
            let text =
                String::from_utf8(fs::read(path)?).ok().filter(|text| has_valid_checksum(text));
            Ok(text.map_or(FileState::UserEdited, FileState::Unedited))
        }
    }
}

pub fn with_checksum(text: &str) -> String {
    // FNV-1a, which unlike the standard hasher is the same in every release.
    let step = |sum: u64, byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let sum = text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    format!(
        "# Written by `execfs install`, which leaves it alone once edited. Sum: {sum:016x}\n{text}"
    )
}

fn has_valid_checksum(file: &str) -> bool {
    file.split_once('\n').is_some_and(|(_, text)| with_checksum(text) == file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_edit_invalidates_the_checksum() {
        let file = with_checksum("users = [65534]\n");
        assert!(has_valid_checksum(&file));
        for edited in [file.replace("65534", "65533"), format!("{file}\n"), format!("#\n{file}")] {
            assert!(!has_valid_checksum(&edited), "{edited}");
        }
    }

    /// Otherwise a release would take an earlier one's files for edited.
    #[test]
    fn the_checksum_never_changes() {
        assert!(has_valid_checksum(
            "# Written by `execfs install`, which leaves it alone once edited. Sum: af63dc4c8601ec8c\na"
        ));
    }
}
