//! The files as they were last logged, saved so that no change is missed while no daemon runs.
//!
//! The list is kept under /run, where a takeover finds it exact. A copy beside the log outlasts a
//! stop and a reboot. A child process writes that copy, because a thread that writes to a frozen
//! filesystem would keep the daemon from exiting.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::fs::state_log::{self, StateLog};
use crate::log::record::{ChangeKind, FileFacts};
use crate::model::{Gid, Mode, RawName, Uid};
use crate::sys::file::{self, Stat};
use crate::sys::threads;

/// Other files may take only a part of the room, so that they cannot keep a plugin out.
const MAX_FILES: usize = 6144;
const MAX_OTHER_FILES: usize = 2048;
pub const MAX_FILES_BESIDE: usize = 256;
const MAX_COPY_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Plugin,
    Directory,
    /// A file beside a plugin, such as a script that the plugin sources, or its scratch file.
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileState {
    pub role: Role,
    pub version: Version,
    /// `None` until it is computed, and for what is not hashed.
    pub sha256: Option<String>,
}

/// What stat(2) and the ACL show. The `drivers` file of execfs 0.1 has this same layout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// Inode number, birth, size and time of modification.
    contents: (u64, u64, u64, i128),
    /// Mode, owner, group and ACL.
    permissions: (u32, Uid, Gid, Option<Vec<u8>>),
    changed: i128,
}

impl FileState {
    pub fn of(role: Role, fd: impl AsFd, stat: &Stat) -> Self {
        let nanos = |time: SystemTime| {
            jiff::Timestamp::try_from(time).map_or(0, jiff::Timestamp::as_nanosecond)
        };
        let acl =
            file::inode_perms_with(fd, stat).ok().and_then(|disk| disk.acl).map(|acl| acl.encode());
        let (contents, changed) = match role {
            // Each entry that comes or goes changes the times of its directory.
            Role::Directory => Default::default(),
            _ => ((stat.inode, stat.birth, stat.size, nanos(stat.modified)), nanos(stat.changed)),
        };
        let permissions = (stat.mode.bits(), stat.owner, stat.group, acl);
        Self { role, version: Version { contents, permissions, changed }, sha256: None }
    }

    /// `written` and the digests each catch a rewrite that has put the size and the times back.
    pub fn change_since(&self, before: &Self, written: bool) -> Option<ChangeKind> {
        let digests = before.sha256.as_ref().zip(self.sha256.as_ref());
        let (before, now) = (&before.version, &self.version);
        if before.contents != now.contents
            || written && before != now
            || digests.is_some_and(|(before, now)| before != now)
        {
            return Some(ChangeKind::Replaced);
        }
        (before.permissions != now.permissions).then_some(ChangeKind::Permissions)
    }

    pub fn facts(&self) -> FileFacts {
        let Version { contents: (_, _, size, _), permissions: (mode, owner, group, _), .. } =
            self.version;
        FileFacts {
            mode: Some(Mode::new(mode).to_string()),
            owner: Some(owner),
            group: Some(group),
            size: (self.role != Role::Directory).then_some(size),
            sha256: self.sha256.clone(),
        }
    }
}

/// Which files the last daemon listed. At the start, any other file is added with no line in the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inherited {
    Nothing,
    Plugins,
    All,
}

/// A file, or its removal, as the state log holds it.
type Record<T = FileState> = (RawName, Option<T>);

pub struct Inventory {
    files: BTreeMap<PathBuf, FileState>,
    state_log: StateLog<Record>,
    path: PathBuf,
    copy: PathBuf,
    is_copied: bool,
    copier: Option<Child>,
}

impl Inventory {
    /// A takeover does not touch the log's disk, which may be stalled.
    pub fn open(run_dir: &Path, copy: PathBuf, is_takeover: bool) -> (Self, Inherited) {
        let path = run_dir.join("files");
        let (files, inherited) = match if is_takeover { fs::read(&path) } else { read_copy(&copy) }
        {
            Ok(saved) => (replay(&saved, |state| state), Inherited::All),
            // If both are lost, the worst is that every plugin is logged as installed again.
            Err(_) if is_takeover => {
                let saved = fs::read(run_dir.join("drivers")).unwrap_or_default();
                let plugin = |version| FileState { role: Role::Plugin, version, sha256: None };
                (replay(&saved, plugin), Inherited::Plugins)
            }
            Err(_) => (BTreeMap::new(), Inherited::Nothing),
        };
        let state_log = StateLog::create(&path, || records(&files));
        (Self { files, state_log, path, copy, is_copied: false, copier: None }, inherited)
    }

    pub fn get(&self, path: &Path) -> Option<&FileState> {
        self.files.get(path)
    }

    pub fn has_room_for(&self, path: &Path, role: Role) -> bool {
        let beside = || self.below(path.parent().unwrap_or(path)).map(|(other, _)| other.parent());
        self.files.contains_key(path)
            || match role {
                Role::Plugin => self.files.len() < MAX_FILES,
                Role::Directory | Role::Other => {
                    self.files.len() < MAX_OTHER_FILES
                        && beside().filter(|&parent| parent == path.parent()).count()
                            < MAX_FILES_BESIDE
                }
            }
    }

    /// What is in `directory`, at any depth.
    pub fn below(&self, directory: &Path) -> impl Iterator<Item = (&PathBuf, &FileState)> {
        let from = self.files.range(directory.to_owned()..);
        from.take_while(move |(path, _)| path.starts_with(directory))
            .filter(move |(path, _)| *path != directory)
    }

    pub fn plugins_below(&self, directory: &Path) -> Vec<PathBuf> {
        let plugins = self.below(directory).filter(|(_, state)| state.role == Role::Plugin);
        plugins.map(|(path, _)| path.clone()).collect()
    }

    pub fn set(&mut self, path: &Path, state: Option<FileState>) {
        // A directory that comes or goes is not worth a write to the disk.
        let is_file = |state: &FileState| state.role != Role::Directory;
        self.is_copied &= match (self.files.get(path), &state) {
            (None, Some(state)) | (Some(state), None) => !is_file(state),
            _ => false,
        };
        match state.clone() {
            Some(state) => self.files.insert(path.to_owned(), state),
            None => self.files.remove(path),
        };
        // Nothing else tries again, since a takeover can do without this file.
        _ = self.state_log.save_if_unsaved(records(&self.files));
        let record = (RawName::new(path), state);
        self.state_log.append(&record, self.files.len(), || records(&self.files));
    }

    /// Brings the copy beside the log up to date. Returns whether that is still under way.
    pub fn update_copy(&mut self) -> bool {
        self.copier.take_if(|copier| !matches!(copier.try_wait(), Ok(None)));
        if self.copier.is_none() && !std::mem::replace(&mut self.is_copied, true) {
            let mut copier = Command::new("/proc/self/exe");
            copier.arg0("execfs").args(["copy-inventory", "--"]).arg(&self.copy).process_group(0);
            let list = &self.path;
            // Until its execve, a child holds our descriptors. One that an installer has written
            // through would make the new driver busy.
            let spawned =
                threads::with_own_descriptors(move || copier.stdin(File::open(list)?).spawn());
            let warn = |error: &_| tracing::warn!("cannot save the list of plugins: {error}");
            self.copier = spawned.inspect_err(warn).ok();
        }
        self.copier.is_some()
    }
}

/// Others may be able to write in the log's directory.
fn read_copy(path: &Path) -> io::Result<Vec<u8>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || Uid(metadata.uid()) != Uid::ROOT {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = Vec::new();
    file.take(MAX_COPY_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

fn records(files: &BTreeMap<PathBuf, FileState>) -> impl Iterator<Item = Record> {
    files.iter().map(|(path, state)| (RawName::new(path), Some(state.clone())))
}

fn replay<T: serde::de::DeserializeOwned>(
    saved: &[u8],
    state: impl Fn(T) -> FileState,
) -> BTreeMap<PathBuf, FileState> {
    let mut files = BTreeMap::new();
    for (path, entry) in state_log::decode::<Record<T>>(saved).flatten() {
        match entry {
            Some(entry) => files.insert(path.as_path().to_owned(), state(entry)),
            None => files.remove(path.as_path()),
        };
    }
    files
}
