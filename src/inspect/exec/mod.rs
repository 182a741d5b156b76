//! Follows the kernel's exec path for one caller, without running anything.
//!
//! [`explain`] starts from what the daemon saw, and [`trace`] from a path. They share every
//! judgement, and name what is on a served mount by its path there, so they cannot disagree.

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

/// The verdict on an exec of `target`, which is the sighted path or one below it. The trace
/// begins after the sighting.
pub fn explain(scene: &Scene, sighting: &Sighting, target: &Path) -> Trace {
    let subject = Subject { path: sighting.path.clone(), place: Place::Mount };
    let is_last = sighting.path == target;
    let problem = match &sighting.stage {
        Stage::Missing if sighting.path.iter().any(|name| name.len() > NAME_MAX) => {
            Problem::NameTooLong
        }
        Stage::Missing if is_last => Problem::MissingFile,
        Stage::Missing => Problem::MissingDirectory,
        Stage::Refused(view) => {
            let judge = if is_last { access::execute } else { access::search };
            judge(view, scene.credentials, target).err().unwrap_or_else(|| {
                Problem::Unexamined("its permissions changed during the exec".into())
            })
        }
        Stage::Noexec => Problem::Noexec,
        Stage::Busy => Problem::Busy,
        Stage::Opened { view, file, grant } => {
            // Nothing says which mount was sighted, but a daemon serves only one.
            let served = scene.served.first().copied();
            let program = Opened { subject, view: view.clone(), file: Arc::clone(file), served };
            let mut walker = Walker::hurried(scene, grant.clone());
            let end = launch::launch(&mut walker, program, Text::new(target));
            return walker.conclude(end);
        }
    };
    subject.has(problem).diagnosis(None).into()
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
