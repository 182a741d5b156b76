//! Follows the kernel's exec path for one caller, without running anything.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Served;
use crate::model::{Credentials, Diagnosis};
use crate::policy::View;

/// Who makes the exec, and where that process stands.
pub struct Scene<'a> {
    pub credentials: &'a Credentials,
    /// The caller's root directory.
    pub root: BorrowedFd<'a>,
    /// Its working directory, if that is known.
    pub cwd: Option<BorrowedFd<'a>>,
    /// The execfs mounts to go round.
    pub served: &'a [&'a dyn Served],
}

/// How far the daemon saw an exec get.
pub struct Sighting {
    /// The node that the kernel asked about, relative to the mount.
    pub path: PathBuf,
    pub stage: Stage,
}

pub enum Stage {
    /// There is no such name.
    Missing,
    /// The kernel will go no further: the permissions say no, or this is the wrong kind of file.
    Refused(View),
    /// The source is on a `noexec` mount.
    Noexec,
    /// The file is open for writing.
    Busy,
    /// The kernel has opened the file, and goes on without telling the daemon.
    Opened { view: View, file: Arc<File>, grant: Option<String> },
}

/// The verdict on an exec of `target`, which is the sighted path or one below it.
pub fn explain(_scene: &Scene, _sighting: &Sighting, _target: &Path) -> Diagnosis {
    Diagnosis::unknown("The file was not examined.", "Run the driver by hand.")
}

/// A whole exec, worked out from its path.
pub struct Trace {
    pub diagnosis: Diagnosis,
    /// In order, the mount-relative path of every symlink read and every file opened on a served
    /// mount, and of the node there at which the exec fails, if it does.
    pub on_mount: Vec<PathBuf>,
}

/// What an execve of `path` would come to.
pub fn trace(_scene: &Scene, _path: &Path) -> Trace {
    Trace {
        diagnosis: Diagnosis::unknown("The file was not examined.", "Run the driver by hand."),
        on_mount: Vec::new(),
    }
}
