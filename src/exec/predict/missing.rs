//! Why a file is missing, where more can be said than that it is.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::node::{NodeOrigin, PathNode};
use crate::exec::ExecContext;
use crate::exec::error::{Absence, ExecError};
use crate::model::{Capabilities, Credentials, Gid, Perms, RawName, Uid};
use crate::policy::{View, verdict};
use crate::sys::file;
use crate::sys::mountinfo::{self, EXECFS_ROOT, FsPath, Mount};

/// The error for a name that `directory` does not have.
///
/// An installer in a hardened pod is root with no capabilities, so modes apply to it.
pub fn from_directory(directory: Option<&View>, is_file: bool) -> ExecError {
    let installer =
        Credentials { capabilities: Capabilities::NONE, ..Credentials::plain(Uid::ROOT, Gid(0)) };
    let may_create =
        |view: &View| verdict::check(&view.disk, &installer, Perms::WRITE | Perms::EXECUTE).allowed;
    match directory.filter(|view| view.disk.owner != Uid::ROOT && !may_create(view)) {
        Some(view) => ExecError::Missing { is_file, why: Absence::Unwritable(view.disk.clone()) },
        None if is_file => ExecError::MissingFile,
        None => ExecError::MissingDirectory,
    }
}

/// Calls `resolves` with the host's root, and the path there of what `link` leads to.
pub fn resolves_on_host(
    context: &ExecContext,
    table: &[Mount],
    link: &PathNode,
    target: &RawName,
    resolves: impl FnOnce(&ExecContext, &Path) -> bool,
) -> Option<bool> {
    let path = match target.as_path() {
        absolute if absolute.has_root() => absolute.to_owned(),
        _ => on_host(table, link)?,
    };
    let root = file::open_path(Path::new("/")).ok()?;
    let credentials = &Credentials::plain(Uid::ROOT, Gid(0));
    Some(resolves(&ExecContext { credentials, root: root.as_fd(), cwd: None, ..*context }, &path))
}

/// Where our own mount namespace has `node`.
fn on_host(table: &[Mount], node: &PathNode) -> Option<PathBuf> {
    let on_disk = match &node.origin {
        NodeOrigin::Source { served, path, .. } => {
            FsPath { device: served.device(), path: Path::new("/").join(EXECFS_ROOT).join(path) }
        }
        _ => FsPath::on(mountinfo::crossed(table, &node.path).pop()?, &node.path)?,
    };
    mountinfo::own().ok()?.iter().find_map(|mount| on_disk.path_on(mount))
}
