//! Finds each change to a plugin, its directory and the files beside it, and logs it. For a plugin
//! it also raises the inotify event that makes a consumer probe it again, if that watches the
//! directory.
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

use super::changes::{self, Rations};
use super::inventory::{FileState, Inherited, Inventory, MAX_FILES_BESIDE, Role};
use crate::exec::SourceView;
use crate::fs::Filesystem;
use crate::fs::courier::CourierRequest;
use crate::log::record::Event;
use crate::model::{Caller, FileKind, Mode, RawName, Uid};
use crate::policy::Policy;
use crate::sys::dirents;
use crate::sys::file::{self, Stat};
use crate::sys::inotify::{ALL_CHANGES, Inotify};

/// An installer's copy, chmod and rename within this time are one change.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// How often to check what has no watch, or is being written.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const HASHING_TURN: Duration = Duration::from_millis(100);
const MAX_DIRECTORIES: usize = 1024;

/// What is known about a path that has to be checked.
#[derive(Clone, Default)]
struct DirtyPath {
    /// When inotify last reported it. An exec may meet the change before its line is written.
    reported: Option<Timestamp>,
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
    rations: Rations,
    /// The files that were there at the start, and have no digest yet.
    unhashed: Vec<PathBuf>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    unwatched: BTreeSet<PathBuf>,
    dirty: BTreeMap<PathBuf, DirtyPath>,
    due: Option<Instant>,
    /// After the first scan, [`Inherited::All`].
    inherited: Inherited,
}

impl PluginWatcher {
    pub fn new(fs: Arc<Filesystem>, inventory: Inventory, inherited: Inherited) -> Self {
        let mut watcher = Self {
            inotify: Inotify::init(),
            fs,
            inventory,
            rations: Rations::new(),
            unhashed: Vec::new(),
            watched: HashMap::new(),
            unwatched: BTreeSet::new(),
            dirty: BTreeMap::new(),
            due: None,
            inherited,
        };
        watcher.mark_dirty(PathBuf::new());
        // Later, a new file could not be told from those that were there first.
        if inherited == Inherited::Nothing {
            watcher.check_dirty();
        }
        watcher
    }

    /// Handles the queued events. Returns when to call again, if something is left to do.
    pub fn update(&mut self) -> Option<Instant> {
        for event in self.inotify.events().collect::<Vec<_>>() {
            self.handle_event(event);
        }
        for path in self.rations.due() {
            self.mark_dirty(path);
        }
        let now = Instant::now();
        if self.due.is_some_and(|due| due <= now) {
            self.check_dirty();
        }
        // In short turns, so that no change waits for all of them.
        while now.elapsed() < HASHING_TURN
            && let Some(path) = self.unhashed.pop()
        {
            self.add_digest(&path);
        }
        let hashing = (!self.unhashed.is_empty()).then_some(now);
        let copying = self.inventory.update_copy().then(|| now + POLL_INTERVAL);
        [self.due.or(self.rations.next_due()), hashing, copying].into_iter().flatten().min()
    }

    /// Notifies the consumer of each plugin to which the policy gives more access than `old` did.
    pub fn notify_of_grants_since(&mut self, old: &Policy) {
        let new = self.fs.tree.policy();
        for plugin in self.inventory.plugins_below(Path::new("")) {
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
        } else if let Some(directory) = self.watched.get(&event.wd) {
            // A directory's parent reports its changes too, but the top has no watched parent.
            let Some(path) = event.name.map(|name| directory.join(name)) else {
                if directory.as_os_str().is_empty() {
                    self.mark_dirty(PathBuf::new());
                }
                return;
            };
            let details = self.mark_dirty(path);
            details.reported = Some(Timestamp::now());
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
            let state = found
                .as_ref()
                .and_then(|(fd, stat)| Some(FileState::of(self.role(&path, stat)?, fd, stat)));
            let is_plugin = state.as_ref().is_some_and(|state| state.role == Role::Plugin);
            if is_plugin && found.as_ref().is_some_and(|(fd, stat)| is_being_written(fd, stat)) {
                unfinished.insert(path, details);
                continue;
            }
            let is_admitted = self.admit(&path, state.as_ref());
            // Who wrote a file is kept for as long as its line waits.
            let source = self.fs.tree.source();
            let writer = is_admitted.then(|| self.fs.recent_writers.take(source, &path)).flatten();
            let details = DirtyPath { writer: writer.or(details.writer), ..details };
            if self.fs.protocol.can_hold_plugins(&path) {
                let directory = found.as_ref().filter(|(_, stat)| stat.kind == FileKind::Directory);
                self.scan_directory(&path, directory.map(|(fd, _)| fd), &details);
            }
            // The kernel has raised the event for a change that was made through the mount.
            if found.is_none() && details.writer.is_none() && self.has_listener() {
                self.notify_of_removal(&path, details.removed);
            }
            if is_admitted {
                self.record(&path, found, state, details);
            }
        }
        self.inherited = Inherited::All;
        self.dirty = unfinished;
        self.due = (!self.dirty.is_empty() || !self.unwatched.is_empty())
            .then(|| Instant::now() + POLL_INTERVAL);
        let polls = !self.unwatched.is_empty();
        if !self.fs.polls_plugins.swap(polls, Ordering::Relaxed) && polls {
            tracing::warn!("{}: polling for changes to plugins", self.inotify.shortage());
        }
    }

    /// `None` for a socket, a FIFO or a device.
    fn role(&self, path: &Path, stat: &Stat) -> Option<Role> {
        let protocol = self.fs.protocol;
        match stat.kind {
            FileKind::Directory => Some(Role::Directory),
            kind if protocol.is_plugin_path(path) && protocol.is_plugin(path, kind, stat.mode) => {
                Some(Role::Plugin)
            }
            FileKind::Regular | FileKind::Symlink => Some(Role::Other),
            _ => None,
        }
    }

    /// Whether the last daemon did not list such a file, so that it may have been there all along.
    fn is_unlisted(&self, role: Role) -> bool {
        match self.inherited {
            Inherited::Nothing => true,
            Inherited::Plugins => role != Role::Plugin,
            Inherited::All => false,
        }
    }

    /// Whether to record `state` now. If its line has to wait, the path comes again.
    fn admit(&mut self, path: &Path, state: Option<&FileState>) -> bool {
        let before = self.inventory.get(path);
        let has_room = state.is_none_or(|state| self.inventory.has_room_for(path, state.role));
        let has_changed = before.map(|old| &old.version) != state.map(|new| &new.version);
        let is_rationed = before.into_iter().chain(state).all(|file| file.role == Role::Other);
        if has_room && has_changed && is_rationed && !self.is_unlisted(Role::Other) {
            return self.rations.admit(path, before.is_none());
        }
        self.rations.forget(path);
        has_room
    }

    fn has_listener(&self) -> bool {
        self.fs.protocol.consumer_watches_directory
    }

    fn notify_of_removal(&self, path: &Path, reported: Option<FileKind>) {
        // No event is reported while no daemon runs, or where there is no watch.
        let plugin = self.inventory.get(path).filter(|state| state.role == Role::Plugin);
        let known = plugin.map(|_| FileKind::Regular);
        let had_plugins =
            || (!self.inventory.plugins_below(path).is_empty()).then_some(FileKind::Directory);
        let Some(kind) = reported.or(known).or_else(had_plugins) else { return };
        // At the removal of any other file in a driver's directory, Kubernetes probes the driver.
        let protocol = self.fs.protocol;
        if protocol.is_plugin_path(path)
            && (path.iter().count() == 1 || protocol.is_plugin(path, kind, Mode::new(0)))
        {
            let is_directory = kind == FileKind::Directory;
            let path = RawName::new(path);
            self.fs.courier.send(CourierRequest::NotifyRemoved { path, is_directory });
        }
    }

    fn open(&self, path: &Path) -> Option<(OwnedFd, Stat)> {
        let fd = file::open_path_beneath(self.fs.tree.source(), path).ok()?;
        file::stat(&fd).ok().map(|stat| (fd, stat))
    }

    /// `fd` is `None` if no directory is there, any more.
    fn scan_directory(&mut self, path: &Path, fd: Option<&OwnedFd>, details: &DirtyPath) {
        let mut paths = Vec::from_iter(self.inventory.below(path).map(|(known, _)| known.clone()));
        // Their directories too, which may be gone.
        let parents =
            paths.iter().filter_map(|known| known.parent()).filter(|&parent| parent != path);
        paths.extend(parents.map(Path::to_owned).collect::<Vec<_>>());
        if let Some(fd) = fd.filter(|fd| self.watch(path, fd)) {
            let mut others = 0;
            for name in dirents::names(fd).into_iter().flatten() {
                let path = path.join(&name);
                let role =
                    file::stat_cached(fd, &name).ok().and_then(|stat| self.role(&path, &stat));
                others += usize::from(role == Some(Role::Other));
                if role.is_some_and(|role| role != Role::Other || others <= MAX_FILES_BESIDE) {
                    paths.push(path);
                }
            }
        }
        for path in paths {
            let inner = self.dirty.entry(path).or_insert_with(|| DirtyPath {
                reported: details.reported,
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

    fn record(
        &mut self,
        path: &Path,
        found: Option<(OwnedFd, Stat)>,
        mut now: Option<FileState>,
        details: DirtyPath,
    ) {
        let before = self.inventory.get(path).cloned();
        let is_same =
            before.as_ref().map(|old| &old.version) == now.as_ref().map(|new| &new.version);
        let is_baseline =
            before.is_none() && now.as_ref().is_some_and(|new| self.is_unlisted(new.role));
        if let (Some(now), Some((fd, stat))) = (&mut now, &found) {
            if is_same || is_baseline {
                now.sha256 = before.as_ref().and_then(|old| old.sha256.clone());
                let lacks_digest = now.sha256.is_none() && stat.kind == FileKind::Regular;
                self.unhashed.extend(lacks_digest.then(|| path.to_owned()));
            } else {
                now.sha256 = changes::sha256(fd, stat);
            }
        }
        if !is_baseline {
            let DirtyPath { reported, written, notify, writer, .. } = details;
            let queue = writer.as_ref().map(|writer| writer.uid).filter(|&uid| uid != Uid::ROOT);
            if let Some(change) =
                changes::describe(path, before.as_ref(), now.as_ref(), written, writer)
            {
                let time = reported.unwrap_or_else(Timestamp::now);
                self.fs.pipeline.log.record(queue, time, Event::Change(change));
            }
            let is_plugin = now.as_ref().is_some_and(|new| new.role == Role::Plugin);
            if is_plugin && (notify || !is_same) && self.has_listener() {
                let directory = RawName::new(path.parent().unwrap_or(path));
                self.fs.courier.send(CourierRequest::NotifyDirChanged { directory });
            }
        }
        if !is_same {
            self.inventory.set(path, now);
        }
    }

    /// So that the first change to a file can say what the file was.
    fn add_digest(&mut self, path: &Path) {
        let Some((known, (fd, stat))) = self.inventory.get(path).zip(self.open(path)) else {
            return;
        };
        let now = FileState::of(known.role, &fd, &stat);
        if now == *known
            && let Some(digest) = changes::sha256(&fd, &stat)
        {
            self.inventory.set(path, Some(FileState { sha256: Some(digest), ..now }));
        }
    }
}

fn is_being_written(fd: &OwnedFd, stat: &Stat) -> bool {
    let open = || file::reopen(fd, OFlag::O_RDONLY | OFlag::O_NONBLOCK);
    stat.kind == FileKind::Regular && open().is_ok_and(|file| file::has_writer(&file) == Some(true))
}
