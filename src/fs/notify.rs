//! Answers the courier's requests, whose only purpose is an inotify event. None changes the source.
//!
//! The kernel raises IN_CREATE and IN_DELETE only for a call that succeeds on the mount. So the
//! courier makes that call, and we report as done what has already happened in the source.

use std::time::Duration;

use nix::Result;
use nix::errno::Errno;

use super::Filesystem;
use super::courier::NameEvent;
use super::nodes::{Name, NodeId};
use super::ops::NodeEntry;
use crate::model::{FileKind, Requester};
use crate::sys::file;

impl Filesystem {
    /// Shows `name` as it was before `event`. The kernel may cache none of this.
    pub(super) fn lookup_before(
        &self,
        who: Requester,
        event: NameEvent,
        name: &Name,
    ) -> Result<NodeEntry> {
        let (id, kind) = match event {
            // Whoever watches it is holding its node. And ENOENT would detach what is mounted on it.
            NameEvent::DirectoryCreated if self.tree.nodes.at(name).is_some() => {
                return self.lookup(who, name);
            }
            NameEvent::DirectoryCreated => return Err(Errno::ENOENT),
            NameEvent::FileRemoved => (NodeId::REMOVED_FILE, FileKind::Regular),
            NameEvent::DirectoryRemoved => (NodeId::REMOVED_DIRECTORY, FileKind::Directory),
        };
        if self.require_absent(name).is_err() {
            return self.lookup(who, name);
        }
        let mut node = self.attrs(name.parent)?.for_kernel();
        node.id = id;
        node.stat.kind = kind;
        node.stat.links = 1;
        node.cache_for = Duration::ZERO;
        Ok(NodeEntry { node, cache_name_for: Duration::ZERO, is_unrunnable: false })
    }

    /// The answer to the courier's UNLINK and RMDIR.
    pub(super) fn require_absent(&self, name: &Name) -> Result<()> {
        match file::stat_cached(self.tree.nodes.directory(name.parent)?, &name.leaf) {
            Ok(_) => Err(Errno::EEXIST),
            Err(Errno::ENOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}
