//! One change to the host, and how to undo it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::service;
use crate::daemon::registry::MountRecord;
use crate::daemon::unmount;
use crate::host::systemd::systemctl;
use crate::model::{Context, RawName, Result};
use crate::sys::{atomic_write, file};

/// This leads to the running program even where its path does not, as on a pod's host.
pub const OWN_BINARY: &str = "/proc/self/exe";

pub enum InstallStep {
    MakeDirectory(PathBuf),
    /// Copies the running program to `path`, in place of the file `before`.
    CopyBinary {
        path: PathBuf,
        before: Option<File>,
    },
    Write {
        path: PathBuf,
        text: String,
        before: Option<String>,
    },
    /// Also removes the directory, if it is a unit's own and is then empty.
    Remove {
        path: PathBuf,
        before: String,
    },
    /// What `systemctl enable` does, but in an image too.
    Enable {
        unit: String,
        links: Vec<PathBuf>,
        target: PathBuf,
    },
    Disable {
        unit: String,
        links: Vec<PathBuf>,
    },
    DaemonReload,
    Start(String),
    Restart(String),
    /// Like `Disable` and `Uncover`, only for `uninstall`, which undoes nothing.
    Stop(String),
    Uncover(MountRecord),
}

impl InstallStep {
    pub fn apply(&self) -> Result<()> {
        let (action, target) = self.describe();
        let done = match self {
            Self::MakeDirectory(path) => make_directory(path),
            Self::CopyBinary { path, .. } => {
                File::open(OWN_BINARY).and_then(|own| write_program(path, &own))
            }
            Self::Write { path, text, .. } => write(path, text),
            Self::Remove { path, .. } => remove(path),
            Self::Enable { links, target, .. } => {
                links.iter().try_for_each(|path| link(path, target))
            }
            Self::Disable { links, .. } => links.iter().try_for_each(|path| remove(path)),
            Self::DaemonReload => return systemctl::run(&["daemon-reload"]).map(drop),
            Self::Start(unit) | Self::Restart(unit) => return service::start(action, unit),
            Self::Stop(unit) => return service::stop(unit),
            Self::Uncover(record) => return unmount::unmount_lazy(record),
        };
        done.cannot(format_args!("{action} {target}"))
    }

    /// The step may have failed, and so be done in part or not at all.
    fn undo(&self) -> Result<()> {
        let undone = match self {
            Self::MakeDirectory(path) => fs::remove_dir(path),
            Self::CopyBinary { path, before: Some(file) } => write_program(path, file),
            Self::CopyBinary { path, before: None } | Self::Write { path, before: None, .. } => {
                fs::remove_file(path)
            }
            Self::Write { path, before: Some(text), .. } | Self::Remove { path, before: text } => {
                let is_intact = fs::read_to_string(path).is_ok_and(|present| present == *text);
                if is_intact { Ok(()) } else { write(path, text) }
            }
            // Anything else in a link's place is not ours: it is why symlink(2) failed.
            Self::Enable { links, .. } => {
                links.iter().filter(|path| path.is_symlink()).try_for_each(|path| remove(path))
            }
            Self::Start(unit) => return service::stop(unit),
            Self::DaemonReload | Self::Restart(_) => return self.apply(),
            Self::Disable { .. } | Self::Stop(_) | Self::Uncover(_) => {
                Err(io::ErrorKind::Unsupported.into())
            }
        };
        let (action, target) = self.describe();
        match undone {
            Err(_) if self.new_path().is_some_and(is_missing) => Ok(()),
            undone => undone.cannot(format_args!("undo `{action} {target}`")),
        }
    }

    /// The path that this step creates.
    fn new_path(&self) -> Option<&Path> {
        match self {
            Self::MakeDirectory(path)
            | Self::CopyBinary { path, before: None }
            | Self::Write { path, before: None, .. } => Some(path),
            _ => None,
        }
    }

    fn describe(&self) -> (&'static str, RawName) {
        match self {
            Self::MakeDirectory(path) => ("mkdir", RawName::new(path)),
            Self::CopyBinary { path, .. } => ("copy", RawName::new(path)),
            Self::Write { path, before: None, .. } => ("write", RawName::new(path)),
            Self::Write { path, .. } => ("update", RawName::new(path)),
            Self::Remove { path, .. } => ("remove", RawName::new(path)),
            Self::Enable { unit, .. } => ("enable", RawName::new(unit)),
            Self::Disable { unit, .. } => ("disable", RawName::new(unit)),
            Self::DaemonReload => ("reload", RawName::new("systemd")),
            Self::Start(unit) => ("start", RawName::new(unit)),
            Self::Restart(unit) => ("restart", RawName::new(unit)),
            Self::Stop(unit) => ("stop", RawName::new(unit)),
            Self::Uncover(record) => ("uncover", RawName::new(&record.mountpoint)),
        }
    }
}

/// Applies the steps and then runs `check`. If any of that fails, the steps are undone, and the
/// error also names whatever could not be.
pub fn apply_all_or_none(steps: &[InstallStep], check: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut begun = Vec::new();
    let begin = |step| {
        begun.push(step);
        InstallStep::apply(step)
    };
    let Err(mut error) = steps.iter().try_for_each(begin).and_then(|()| check()) else {
        return Ok(());
    };
    // These two are undone by repeating them, in order, once the old files are back.
    let (repeated, reversed): (Vec<_>, Vec<_>) = begun
        .into_iter()
        .partition(|step| matches!(step, InstallStep::DaemonReload | InstallStep::Restart(_)));
    for step in reversed.into_iter().rev().chain(repeated) {
        if let Err(failure) = step.undo() {
            error.message += &format!("\n  while undoing the install: {failure}");
        }
    }
    Err(error)
}

/// Adds the steps that make `dir`, except those that `steps` already has.
pub fn make_directories(steps: &mut Vec<InstallStep>, dir: &Path) {
    let is_planned = |dir: &Path| {
        steps
            .iter()
            .any(|step| matches!(step, InstallStep::MakeDirectory(planned) if planned == dir))
    };
    let missing = dir.ancestors().take_while(|dir| is_missing(dir) && !is_planned(dir));
    let missing: Vec<_> = missing.map(|dir| InstallStep::MakeDirectory(dir.into())).collect();
    steps.extend(missing.into_iter().rev());
}

/// A dead or stalled mount at `path` does no harm.
pub fn is_missing(path: &Path) -> bool {
    file::open_path(path).err() == Some(nix::errno::Errno::ENOENT)
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    let write = |mut file: &File| file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    atomic_write::replace_with(path, 0o644, write).map(drop)
}

fn write_program(path: &Path, mut program: &File) -> io::Result<()> {
    let copy = |mut file: &File| io::copy(&mut program, &mut file).and_then(|_| file.sync_all());
    atomic_write::replace_with(path, 0o755, copy).map(drop)
}

fn make_directory(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))
}

fn link(path: &Path, target: &Path) -> io::Result<()> {
    path.parent().filter(|dir| !dir.exists()).map_or(Ok(()), make_directory)?;
    symlink(target, path)
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)?;
    let is_unit_directory =
        |dir: &&Path| dir.extension().is_some_and(|end| end == "wants" || end == "d");
    _ = path.parent().filter(is_unit_directory).map(fs::remove_dir);
    Ok(())
}

impl fmt::Display for InstallStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (action, target) = self.describe();
        write!(f, "{action:<8}{target}")
    }
}

impl Serialize for InstallStep {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (action, target) = self.describe();
        let mut step = serializer.serialize_struct("Step", 2)?;
        step.serialize_field("action", action)?;
        step.serialize_field("target", &target)?;
        step.end()
    }
}
