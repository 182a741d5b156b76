//! Follows the kernel's exec path for one caller, without running anything.
//!
//! [`explain`] and [`trace_opened`] start from what the daemon saw, and [`trace`] from a path. They
//! share every judgement, and name what is on a served mount by its path there, so they agree.

mod contents;
mod host;
mod launch;
mod node;
mod routes;
mod step;
mod walk;

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Served;
use crate::diagnose::{Fault, Place, Problem, Subject, access};
use crate::model::{Credentials, Diagnosis, Text};
use crate::policy::View;
use crate::sys::mountinfo::Mount;
use launch::Opened;
pub use launch::starts_unaided;
pub use step::{Finding, Step};
use walk::Walker;

/// The longest name that Linux filesystems store.
const NAME_MAX: usize = 255;

type Result<T> = std::result::Result<T, Box<Fault>>;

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

/// Where the daemon saw an exec end.
pub enum Stage<'a> {
    /// There is no such name.
    Missing,
    /// The kernel will go no further: the permissions say no, or this is the wrong kind of file.
    Refused(&'a View),
    /// The source is on a `noexec` mount.
    Noexec,
    /// The file is open for writing.
    Busy,
}

/// The verdict on an exec of `target` that got as far as `path`. Both are relative to the mount.
pub fn explain(caller: &Credentials, path: &Path, stage: Stage, target: &Path) -> Diagnosis {
    let is_last = path == target;
    let problem = match stage {
        Stage::Missing if path.iter().any(|name| name.len() > NAME_MAX) => Problem::NameTooLong,
        Stage::Missing if is_last => Problem::MissingFile,
        Stage::Missing => Problem::MissingDirectory,
        Stage::Refused(view) => {
            let judge = if is_last { access::execute } else { access::search };
            judge(view, caller, target).err().unwrap_or_else(|| {
                Problem::Unexamined("its permissions changed during the exec".into())
            })
        }
        Stage::Noexec => Problem::Noexec,
        Stage::Busy => Problem::Busy,
    };
    Subject { path: path.to_owned(), place: Place::Mount }.has(problem).diagnosis(None)
}

/// The course of an exec.
pub struct Trace {
    pub diagnosis: Diagnosis,
    /// What the diagnosis puts into words, unless all is well.
    pub fault: Option<Box<Fault>>,
    /// In order, the mount-relative path of every symlink read and every file opened on a served
    /// mount, and of the node there at which the exec fails, if it does.
    pub on_mount: Vec<PathBuf>,
    pub steps: Vec<Step>,
}

impl From<Diagnosis> for Trace {
    fn from(diagnosis: Diagnosis) -> Self {
        Self { diagnosis, fault: None, on_mount: Vec::new(), steps: Vec::new() }
    }
}

/// What the kernel does, without telling the daemon, after it has opened `path` on the mount.
pub fn trace_opened(
    scene: &Scene,
    path: &Path,
    view: View,
    file: Arc<File>,
    grant: Option<String>,
) -> Trace {
    let subject = Subject { path: path.to_owned(), place: Place::Mount };
    // Nothing says which mount it is, but a daemon serves only one.
    let program = Opened { subject, view, file, served: scene.served.first().copied() };
    let mut walker = Walker::hurried(scene, grant);
    let end = launch::launch(&mut walker, program, Text::new(path));
    walker.conclude(end)
}

/// What an execve of `path` would come to.
pub fn trace(scene: &Scene, path: &Path) -> Trace {
    trace_among(scene, &[], path)
}

/// The same, given the caller's mount table. Only that shows an execfs mount to be bound `noexec`,
/// to have another mount inside it, or to be one although it is not served.
pub fn trace_among(scene: &Scene, mounts: &[Mount], path: &Path) -> Trace {
    let mut walker = Walker::thorough(scene, mounts);
    let end = walker.open(path).and_then(|program| {
        if host::walks_twice() {
            walker.approach(path);
        }
        launch::launch(&mut walker, program, Text::new(path))
    });
    walker.conclude(end)
}
