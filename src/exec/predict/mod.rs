//! Predicts the result of an execve for one caller, by following the kernel's steps.
//!
//! [`predict`] starts from a path, and the other functions from a FUSE request. They share every
//! check, and name a file on an execfs mount by its path there, so they agree.

mod binprm;
mod kernel_settings;
mod missing;
mod node;
mod other_filesystem;
mod prediction;
mod security;
mod walk;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use super::ExecContext;
use super::error::{ExecError, FailedPath, Place};
use super::{SourceView, access};
use crate::model::{Credentials, RawName, Uid};
use crate::policy::View;
use crate::sys::file;
use crate::sys::mountinfo::Mount;
pub use binprm::{FirstLook, Started, exec_binprm, first_look, privileges_gained};
pub use node::ExecFile;
pub use other_filesystem::may_fix_modes;
pub use prediction::{Prediction, Result, StepResult, WalkStep};
pub use security::{CheckedFile, Operation, SecurityModule};
pub use walk::Walker;

/// The longest name that Linux filesystems store.
const NAME_MAX: usize = 255;

/// An exec that fails at `path`, which is relative to the mount.
pub fn failed_at(path: &Path, error: ExecError) -> Prediction {
    FailedPath { path: path.to_owned(), place: Place::Mount }
        .with_error(error)
        .diagnosis(None)
        .into()
}

/// An exec of `target` whose LOOKUP of `path` found nothing.
pub fn missing(mount: &dyn SourceView, path: &Path, target: &Path) -> Prediction {
    if path.iter().any(|name| name.len() > NAME_MAX) {
        return failed_at(path, ExecError::NameTooLong);
    }
    let directory = path.parent().and_then(|parent| {
        let fd = file::open_path_beneath(mount.source(), parent).ok()?;
        // Only another user's directory can explain anything, and most are root's.
        let stat = file::stat(&fd).ok().filter(|stat| stat.owner != Uid::ROOT)?;
        file::inode_perms_with(fd, &stat).ok().map(View::bare)
    });
    failed_at(path, missing::from_directory(directory.as_ref(), path == target))
}

/// Why the kernel refuses an exec of `target` at `path`, whose permissions are `view`.
pub fn refusal(view: &View, caller: &Credentials, path: &Path, target: &Path) -> ExecError {
    let check = if path == target { access::execute } else { access::search };
    let changed = || ExecError::InspectionFailed("its permissions changed during the exec".into());
    check(view, caller, target).err().unwrap_or_else(changed)
}

/// The rest of an execve whose OPEN of `path` on the mount has succeeded.
pub fn predict_opened(
    context: &ExecContext,
    path: &Path,
    view: View,
    file: Arc<File>,
    grant: Option<String>,
) -> Prediction {
    let subject = FailedPath { path: path.to_owned(), place: Place::Mount };
    // A daemon serves only one mount.
    let served = context.served.first().copied();
    let program =
        ExecFile { subject, path: path.to_owned(), view, file, served, mount_label: None };
    let mut walker = Walker::without_steps(context, grant);
    let end = binprm::exec_binprm(&mut walker, program, RawName::new(path));
    walker.finish(end.map(drop))
}

/// Where the caller's walk of `path` ends, and the way there with no symlink in it.
pub fn resolve(context: &ExecContext, path: &Path) -> Result<(FailedPath, PathBuf)> {
    Walker::without_steps(context, None).find(path)
}

/// The result of an execve of `path`.
pub fn predict(context: &ExecContext, path: &Path) -> Prediction {
    predict_with_mounts(context, &[], path)
}

/// The same, given the caller's mount table. Only that shows an execfs mount to be bound `noexec`,
/// to have another mount inside it, or to be one although it is not served.
pub fn predict_with_mounts(context: &ExecContext, mounts: &[Mount], path: &Path) -> Prediction {
    let mut walker = Walker::with_steps(context, mounts, None);
    let end = execve(&mut walker, path);
    walker.finish(end.map(drop))
}

/// Follows an execve of `path` to the program that the kernel starts.
pub fn execve<'a>(walker: &mut Walker<'a>, path: &Path) -> Result<Option<Started<'a>>> {
    let program = walker.open_program(path)?;
    if kernel_settings::resolves_path_twice() {
        walker.resolve_parent(path);
    }
    binprm::exec_binprm(walker, program, RawName::new(path))
}
