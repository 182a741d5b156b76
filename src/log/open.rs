//! Opening a file of the log as root, in a directory that others may be able to write.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

pub const MODE: u32 = 0o640;

/// Opens the log for appending. Makes it and its directory, if they are missing.
pub fn create(path: &Path) -> io::Result<File> {
    if let Some(directory) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    }
    let is_new = fs::symlink_metadata(path).is_err();
    let file = open_regular(path, File::options().read(true).append(true).create(true).mode(MODE))?;
    let metadata = file.metadata()?;
    // Whoever made a link to another file would have root append to that.
    if metadata.nlink() > 1 {
        return Err(io::Error::other("it has more than one hard link"));
    }
    let mode = if is_new { MODE } else { metadata.mode() & MODE };
    if metadata.mode() & 0o7777 != mode {
        // Some filesystems have no modes, and a log there is better than none.
        _ = file.set_permissions(Permissions::from_mode(mode));
    }
    Ok(file)
}

/// Opens only a regular file, and never through a symlink.
pub fn open_regular(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let check = |metadata: Metadata| match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_symlink() => Err(io::Error::other("it is a symlink")),
        _ => Err(io::Error::other("it is not a regular file")),
    };
    fs::symlink_metadata(path).map_or(Ok(()), check)?;
    let file =
        options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    check(file.metadata()?).map(|()| file)
}
