//! Names: looking one up, reading a link, listing a directory.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::labels::LabeledOperation;
use crate::exec::SourceView;
use crate::fs::handles::HandleId;
use crate::fs::nodes::{Name, NodeFd, NodeId};
use crate::fs::view::{NodeAttrs, ReportedAttrs};
use crate::fs::{CACHE_TIME, Filesystem, self_check};
use crate::model::{FileKind, Requester};
use crate::proc::CallerProc;
use crate::sys::dirents::{self, Dirent};
use crate::sys::file;

/// The answer to a lookup, which the kernel counts until it forgets the node.
pub struct NodeEntry {
    pub node: ReportedAttrs,
    pub cache_name_for: Duration,
    /// The kernel would end an exec here without asking us, so the name is never cached.
    pub is_unrunnable: bool,
}

impl Filesystem {
    pub fn lookup(&self, who: Requester, name: &Name) -> Result<NodeEntry> {
        if name.parent == NodeId::FUSE_ROOT {
            let node = match *name.leaf == *self_check::FILE_NAME {
                true => self.self_check_attrs(0, Duration::ZERO)?,
                false => self.attrs(NodeId::SOURCE_ROOT)?.for_kernel(),
            };
            return Ok(NodeEntry { node, cache_name_for: CACHE_TIME, is_unrunnable: false });
        }
        let nodes = &self.tree.nodes;
        let (parent, cached) = (nodes.directory(name.parent)?, nodes.at(name));
        let fd = file::open_path_beneath(&parent, &*name.leaf)
            .inspect_err(|_| cached.into_iter().for_each(|node| nodes.doubt_name(node)))?;
        let (node, entry) = self.register_node(&parent, name, fd)?;
        let path = self.path_to(name);
        let is_own_name = path == node.location.path && !node.location.has_moved;
        if !self.may_look_up(&CallerProc::new(who), name.parent, &path, &node, is_own_name) {
            nodes.forget(node.id, 1);
            // On any other error the kernel drops a name that it has cached, and with it detaches
            // whatever is mounted there.
            return Err(if cached.is_some() { Errno::ENOMEM } else { Errno::EACCES });
        }
        self.hard_links.note(who, &node, path);
        self.drop_stale_pages(&node);
        Ok(entry)
    }

    /// Makes a node of `fd`, which was found at `name` in `parent`.
    pub(super) fn register_node(
        &self,
        parent: &NodeFd,
        name: &Name,
        fd: OwnedFd,
    ) -> Result<(NodeAttrs, NodeEntry)> {
        let (nodes, stat, fd) = (&self.tree.nodes, file::stat(&fd)?, Arc::new(fd));
        let found = nodes.found(parent, name, &fd, &stat)?;
        if found.has_moved {
            self.invalidate(nodes.subtree(found.id));
        }
        let node = self.attrs_of_fd(found.id, &fd).inspect_err(|_| nodes.forget(found.id, 1))?;
        let is_unrunnable = self.is_unrunnable(&node, &fd);
        let is_cached = found.has_this_name && !is_unrunnable && !node.needs_each_lookup();
        let cache_name_for = if is_cached { CACHE_TIME } else { Duration::ZERO };
        let entry = NodeEntry { node: node.for_kernel(), cache_name_for, is_unrunnable };
        Ok((node, entry))
    }

    fn is_unrunnable(&self, node: &NodeAttrs, fd: &NodeFd) -> bool {
        match node.stat.kind {
            FileKind::Symlink => false,
            // A file where the grants expect a directory: an exec through it gets ENOTDIR.
            FileKind::Regular => self.tree.policy().expects_directory(&node.location.path),
            // What a container runtime leaves when it binds a plugin that is not there.
            FileKind::Directory => {
                let is_empty = || dirents::names(fd).is_ok_and(|mut names| names.next().is_none());
                self.tree.policy().matches_path(&node.location.path) && is_empty()
            }
            _ => true,
        }
    }

    pub fn path_to(&self, name: &Name) -> PathBuf {
        self.tree.nodes.location(name.parent).path.join(&*name.leaf)
    }

    pub fn read_link(&self, who: Requester, node: NodeId) -> Result<OsString> {
        self.check_labels(who, LabeledOperation::ReadLink(node))?;
        nix::fcntl::readlinkat(self.tree.nodes.fd(node)?, "")
    }

    /// Passes `add` the entries from `position` on, until it returns true for "full".
    pub fn list(
        &self,
        node: NodeId,
        handle: HandleId,
        position: u64,
        mut add: impl FnMut(&Dirent, FileKind) -> bool,
    ) -> Result<()> {
        let fd = self.tree.nodes.directory(node)?;
        let (dir, _) = self.handles.file(handle, |_| file::reopen(&fd, OFlag::O_DIRECTORY))?;
        let listed = self.listings.read(handle, &dir, position, |entry| {
            let kind = entry.kind.or_else(|| Some(file::stat_cached(&fd, entry.name).ok()?.kind));
            add(&entry, kind.unwrap_or(FileKind::Regular))
        });
        // ENOENT: the directory has been removed, and so is empty.
        if listed == Err(Errno::ENOENT) { Ok(()) } else { listed }
    }
}
