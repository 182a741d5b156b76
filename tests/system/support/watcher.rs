//! Watches a mount as Kubernetes does: inotify on the root and on each directory in it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

use super::wait_until;

pub struct Watcher {
    inotify: Inotify,
    directories: HashMap<WatchDescriptor, PathBuf>,
}

impl Watcher {
    pub fn new(root: &Path) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        let changes = AddWatchFlags::IN_ATTRIB
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE;
        let below = root.read_dir().unwrap().map(|entry| PathBuf::from(entry.unwrap().file_name()));
        let watch = |path: PathBuf| (inotify.add_watch(&root.join(&path), changes).unwrap(), path);
        let directories = below.chain([PathBuf::new()]).map(watch).collect();
        Self { inotify, directories }
    }

    /// What each event since the last call was about, relative to the mount.
    pub fn take(&self) -> Vec<String> {
        let events = std::iter::from_fn(|| self.inotify.read_events().ok()).flatten();
        let events = events.filter(|event| !event.mask.intersects(AddWatchFlags::IN_IGNORED));
        // The root's watch has reported this already, and a read may come between the two.
        let is_second_report = |event: &InotifyEvent| {
            event.name.is_none()
                && event.mask.contains(AddWatchFlags::IN_ATTRIB)
                && self.directories[&event.wd] != Path::new("")
        };
        let events = events.filter(|event| !is_second_report(event));
        let path = |event: InotifyEvent| {
            self.directories[&event.wd].iter().chain(event.name.as_deref()).collect::<PathBuf>()
        };
        events.map(|event| path(event).to_str().unwrap().to_owned()).collect()
    }

    /// Waits for an event on `path`, and returns the others that came with or before it.
    #[track_caller]
    pub fn wait_for(&self, path: &str) -> Vec<String> {
        let mut seen = Vec::new();
        wait_until(&format!("an event on {path}"), || {
            seen.extend(self.take());
            seen.iter().any(|seen| seen == path)
        });
        seen.retain(|seen| seen != path);
        seen
    }
}
