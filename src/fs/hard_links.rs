//! The name by which a thread reached a file that has several hard links.
//!
//! A node has one name, and the kernel asks about it by number. But no name of such a file is
//! cached, so a thread that uses one has just looked it up.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use lru::LruCache;
use parking_lot::Mutex;

use super::NodeId;
use super::view::NodeAttrs;
use crate::model::{Pid, Requester};

const THREADS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub struct HardLinkLookups(Mutex<LruCache<Pid, (NodeId, PathBuf)>>);

impl Default for HardLinkLookups {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(THREADS)))
    }
}

impl HardLinkLookups {
    pub fn note(&self, who: Requester, node: &NodeAttrs, path: PathBuf) {
        if let Some(thread) = who.thread.filter(|_| node.stat.has_other_names()) {
            self.0.lock().put(thread, (node.id, path));
        }
    }

    pub fn path_for(&self, who: Requester, node: &NodeAttrs) -> PathBuf {
        self.other_name(who, node).unwrap_or_else(|| node.location.path.clone())
    }

    /// The path by which `who` has just reached `node`, if that is not the node's own.
    pub fn other_name(&self, who: Requester, node: &NodeAttrs) -> Option<PathBuf> {
        let thread = who.thread.filter(|_| node.stat.has_other_names())?;
        let (id, path) = self.0.lock().peek(&thread).cloned()?;
        (id == node.id && path != node.location.path).then_some(path)
    }
}
