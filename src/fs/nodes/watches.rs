//! An inotify watch on the source for each directory that the kernel has cached, and for files.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::inotify::{AddWatchFlags, WatchDescriptor};

use super::NodeId;
use crate::sys::inotify::{ALL_CHANGES, Inotify};

/// Root's watches are shared with the kubelet and systemd, so we take no more than this.
const MAX_WATCHES: usize = 4096;
/// A file gets one only while fewer than this are in use.
const ROOM_FOR_FILES: usize = 1024;

pub struct Watches {
    pub inotify: Arc<Inotify>,
    by_node: HashMap<NodeId, WatchDescriptor>,
    by_watch: HashMap<WatchDescriptor, NodeId>,
    refused: HashSet<NodeId>,
}

impl Watches {
    pub fn new() -> Self {
        Self {
            inotify: Arc::new(Inotify::init()),
            by_node: HashMap::new(),
            by_watch: HashMap::new(),
            refused: HashSet::new(),
        }
    }

    /// Also for a directory that has a watch, which may have died with an earlier inode.
    pub fn add_directory(&mut self, id: NodeId, dir: impl AsFd) {
        let has_room = self.has(id) || self.by_node.len() < MAX_WATCHES;
        if has_room && self.add(id, dir, ALL_CHANGES).is_some() {
            self.refused.remove(&id);
            return;
        }
        if self.refused.is_empty() {
            tracing::warn!(
                "{}: some directories are cached for only a moment",
                self.inotify.shortage()
            );
        }
        self.remove(id);
        self.refused.insert(id);
    }

    /// Its directory gets no event for a new hard link, or for a change that is made through one.
    pub fn add_file(&mut self, id: NodeId, file: impl AsFd) {
        if self.has_room_for_files() {
            self.add(id, file, AddWatchFlags::IN_ATTRIB);
        }
    }

    pub fn has_room_for_files(&self) -> bool {
        self.by_node.len() < ROOM_FOR_FILES
    }

    fn add(&mut self, id: NodeId, fd: impl AsFd, events: AddWatchFlags) -> Option<()> {
        let watch = self.inotify.add(fd, events)?;
        if let Some(dead) = self.by_node.insert(id, watch) {
            self.by_watch.remove(&dead);
        }
        if let Some(earlier) = self.by_watch.insert(watch, id) {
            self.by_node.remove(&earlier);
        }
        Some(())
    }

    pub fn remove(&mut self, id: NodeId) {
        self.refused.remove(&id);
        if let Some(watch) = self.by_node.remove(&id) {
            self.by_watch.remove(&watch);
            self.inotify.remove(watch);
        }
    }

    pub fn has(&self, id: NodeId) -> bool {
        self.by_node.contains_key(&id)
    }

    pub fn node(&self, watch: WatchDescriptor) -> Option<NodeId> {
        self.by_watch.get(&watch).copied()
    }

    pub fn are_complete(&self) -> bool {
        self.refused.is_empty()
    }
}
