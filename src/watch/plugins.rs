//! Logs each change to a plugin, and raises the inotify event that makes a consumer probe it
//! again, if that watches the directory.
//!
//! A failed probe after an event starts a stream of errors. So there is no event for an empty
//! directory, or for a plugin that is still open for writing. Only IN_DELETE ends such a stream.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::fcntl::OFlag;
use nix::sys::inotify::{AddWatchFlags, InotifyEvent, WatchDescriptor};

use super::inventory::{Inventory, PluginVersion};
use crate::exec::SourceView;
use crate::fs::Filesystem;
use crate::fs::helper::HelperRequest;
use crate::log::record::{Change, ChangeKind, Event, FileFacts};
use crate::model::{Caller, FileKind, Mode, RawName, Uid};
use crate::policy::Policy;
use crate::sys::dirents;
use crate::sys::file::{self, Stat};
use crate::sys::inotify::{ALL_CHANGES, Inotify};

/// An installer's copy, chmod and rename within this time are one change.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// How often to check what has no watch, or is being written.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const MAX_DIRECTORIES: usize = 1024;

/// What is known about a path that has to be checked.
#[derive(Clone, Default)]
struct DirtyPath {
    written: bool,
    /// Access to it has changed, so notify the consumer even if the file has not.
    notify: bool,
    /// inotify reported that a file or a directory of this name was deleted or moved away.
    removed: Option<FileKind>,
    /// Who moved the directory that it is in.
    writer: Option<Caller>,
}

pub struct PluginWatcher {
    pub inotify: Inotify,
    fs: Arc<Filesystem>,
    inventory: Inventory,
    watched: HashMap<WatchDescriptor, PathBuf>,
    unwatched: BTreeSet<PathBuf>,
    dirty: BTreeMap<PathBuf, DirtyPath>,
    due: Option<Instant>,
    /// The plugins that exist when the mount is made are not logged.
    is_initial_scan: bool,
}

impl PluginWatcher {
    pub fn new(fs: Arc<Filesystem>, inventory: Inventory, resume: bool) -> Self {
        let mut watcher = Self {
            inotify: Inotify::init(),
            fs,
            inventory,
            watched: HashMap::new(),
            unwatched: BTreeSet::new(),
            dirty: BTreeMap::new(),
            due: None,
            is_initial_scan: !resume,
        };
        watcher.mark_dirty(PathBuf::new());
        if watcher.is_initial_scan {
            watcher.check_dirty();
            watcher.is_initial_scan = false;
        }
        watcher
    }

    /// Handles the queued events. Returns when to call again, if something is left to do.
    pub fn update(&mut self) -> Option<Instant> {
        for event in self.inotify.events().collect::<Vec<_>>() {
            self.handle_event(event);
        }
        if self.due.is_some_and(|due| due <= Instant::now()) {
            self.check_dirty();
        }
        self.due
    }

    /// Notifies the consumer of each plugin to which the policy gives more access than `old` did.
    pub fn notify_of_grants_since(&mut self, old: &Policy) {
        let new = self.fs.tree.policy();
        for plugin in self.inventory.below(Path::new("")) {
            let gains_access = |path| {
                let Some((fd, _)) = self.open(path) else { return false };
                let Ok(disk) = file::inode_perms(fd) else { return false };
                new.gives_more_than(old, path, &disk)
            };
            if plugin.ancestors().any(gains_access) {
                self.mark_dirty(plugin).notify = true;
            }
        }
    }

    fn mark_dirty(&mut self, path: PathBuf) -> &mut DirtyPath {
        let soon = Instant::now() + DEBOUNCE;
        self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
        self.dirty.entry(path).or_default()
    }

    fn handle_event(&mut self, event: InotifyEvent) {
        if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
            self.mark_dirty(PathBuf::new());
        } else if event.mask.contains(AddWatchFlags::IN_IGNORED) {
            self.watched.remove(&event.wd);
        } else if let (Some(directory), Some(name)) = (self.watched.get(&event.wd), event.name)
            && let path = directory.join(name)
            && self.fs.protocol.is_plugin_path(&path)
        {
            let details = self.mark_dirty(path);
            details.written |= event.mask.contains(AddWatchFlags::IN_MODIFY);
            details.notify |=
                event.mask.contains(AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_ISDIR);
            if event.mask.intersects(AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVED_FROM) {
                let is_directory = event.mask.contains(AddWatchFlags::IN_ISDIR);
                details.removed =
                    Some(if is_directory { FileKind::Directory } else { FileKind::Regular });
            }
        }
    }

    fn check_dirty(&mut self) {
        for directory in std::mem::take(&mut self.unwatched) {
            self.mark_dirty(directory);
        }
        let mut unfinished = BTreeMap::new();
        // A directory comes before what is in it, and adds that.
        while let Some((path, details)) = self.dirty.pop_first() {
            self.fs.refresh(&path);
            let found = self.open(&path);
            let plugin = found
                .as_ref()
                .filter(|(_, stat)| self.fs.protocol.is_plugin(&path, stat.kind, stat.mode));
            if plugin.is_some_and(|(fd, stat)| is_being_written(fd, stat)) {
                unfinished.insert(path, details);
                continue;
            }
            let writer =
                self.fs.recent_writers.take(self.fs.tree.source(), &path).or(details.writer);
            let details = DirtyPath { writer, ..details };
            // Only where a directory could hold a plugin.
            if self.fs.protocol.is_plugin_path(&path.join("plugin")) {
                let directory = found.as_ref().filter(|(_, stat)| stat.kind == FileKind::Directory);
                self.scan_directory(&path, directory.map(|(fd, _)| fd), &details);
            }
            // The kernel has raised the event for a change that was made through the mount.
            if found.is_none() && details.writer.is_none() && self.has_listener() {
                self.notify_of_removal(&path, details.removed);
            }
            self.record(&path, plugin.map(|(fd, stat)| PluginVersion::of(fd, stat)), details);
        }
        self.dirty = unfinished;
        self.due = (!self.dirty.is_empty() || !self.unwatched.is_empty())
            .then(|| Instant::now() + POLL_INTERVAL);
        let polls = !self.unwatched.is_empty();
        if !self.fs.polls_plugins.swap(polls, Ordering::Relaxed) && polls {
            tracing::warn!("{}: polling for changes to plugins", self.inotify.shortage());
        }
    }

    fn has_listener(&self) -> bool {
        self.fs.protocol.consumer_watches_directory
    }

    fn notify_of_removal(&self, path: &Path, reported: Option<FileKind>) {
        // No event is reported while no daemon runs, or where there is no watch.
        let known = self.inventory.get(path).map(|_| FileKind::Regular);
        let had_plugins =
            || (!self.inventory.below(path).is_empty()).then_some(FileKind::Directory);
        let Some(kind) = reported.or(known).or_else(had_plugins) else { return };
        // At the removal of any other file in a driver's directory, Kubernetes probes the driver.
        if path.iter().count() == 1 || self.fs.protocol.is_plugin(path, kind, Mode::new(0)) {
            let is_directory = kind == FileKind::Directory;
            let path = RawName::new(path);
            self.fs.helper.send(HelperRequest::NotifyRemoved { path, is_directory });
        }
    }

    fn open(&self, path: &Path) -> Option<(OwnedFd, Stat)> {
        let fd = file::open_path_beneath(self.fs.tree.source(), path).ok()?;
        file::stat(&fd).ok().map(|stat| (fd, stat))
    }

    /// `fd` is `None` if no directory is there, any more.
    fn scan_directory(&mut self, path: &Path, fd: Option<&OwnedFd>, details: &DirtyPath) {
        let mut paths = self.inventory.below(path);
        // Their directories too, which may be gone.
        let parents = paths.iter().filter_map(|it| it.parent()).filter(|&parent| parent != path);
        paths.extend(parents.map(Path::to_owned).collect::<Vec<_>>());
        if let Some(fd) = fd.filter(|fd| self.watch(path, fd)) {
            let protocol = self.fs.protocol;
            for name in dirents::names(fd).into_iter().flatten() {
                let path = path.join(&name);
                if protocol.is_plugin_path(&path)
                    && let Ok(Stat { kind, mode, .. }) = file::stat_cached(fd, &name)
                    && (kind == FileKind::Directory || protocol.is_plugin(&path, kind, mode))
                {
                    paths.push(path);
                }
            }
        }
        for path in paths {
            let inner = self.dirty.entry(path).or_insert_with(|| DirtyPath {
                writer: details.writer.clone(),
                ..DirtyPath::default()
            });
            inner.notify |= details.notify;
        }
    }

    /// Returns whether the directory is followed, by a watch or by polling.
    fn watch(&mut self, path: &Path, fd: &OwnedFd) -> bool {
        let Some(watch) = self.inotify.add(fd, ALL_CHANGES) else {
            return self.unwatched.len() < MAX_DIRECTORIES
                && self.unwatched.insert(path.to_owned());
        };
        if self.watched.insert(watch, path.to_owned()).is_none()
            && self.watched.len() > MAX_DIRECTORIES
        {
            self.watched.remove(&watch);
            self.inotify.remove(watch);
            return false;
        }
        true
    }

    fn record(&mut self, path: &Path, now: Option<PluginVersion>, details: DirtyPath) {
        let before = self.inventory.get(path);
        if (before == now.as_ref() && !details.notify) || !self.inventory.has_room_for(path) {
            return;
        }
        let is_file = || self.open(path).is_some_and(|(_, stat)| stat.kind == FileKind::Regular);
        let change = match (before, &now) {
            (_, Some(now)) => now.change_since(before, details.written),
            // It has lost its execute bits.
            (Some(_), None) if is_file() => Some(ChangeKind::Permissions),
            (Some(_), None) => Some(ChangeKind::Removed),
            (None, None) => None,
        };
        if !self.is_initial_scan {
            if let Some(change) = change {
                let mode = now.as_ref().map(|now| now.mode().to_string());
                let queue = details
                    .writer
                    .as_ref()
                    .map(|writer| writer.uid)
                    .filter(|&uid| uid != Uid::ROOT);
                let change = Change {
                    path: RawName::new(path),
                    change,
                    now: FileFacts { mode, ..FileFacts::default() },
                    was: None,
                    caller: details.writer,
                };
                self.fs.pipeline.log.record(queue, Timestamp::now(), Event::Change(change));
            }
            if let Some(directory) = path.parent().filter(|_| now.is_some() && self.has_listener())
            {
                self.fs
                    .helper
                    .send(HelperRequest::NotifyDirChanged { directory: RawName::new(directory) });
            }
        }
        self.inventory.set(path, now);
    }
}

fn is_being_written(fd: &OwnedFd, stat: &Stat) -> bool {
    let open = || file::reopen(fd, OFlag::O_RDONLY | OFlag::O_NONBLOCK);
    stat.kind == FileKind::Regular && open().is_ok_and(|file| file::has_writer(&file) == Some(true))
}
