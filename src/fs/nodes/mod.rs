//! The nodes that the kernel knows, and the way from each to its inode in the source.
//!
//! Recent nodes, and open ones, hold an `O_PATH` descriptor, so they outlive being replaced. Any
//! other is found again by name. If that now leads to another inode the answer is ESTALE, on which
//! the kernel walks the path again, and never ENOENT.

#[cfg(test)]
mod fuzz;
mod names;
mod table;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Weak};

use lru::LruCache;
use nix::Result;
use nix::errno::Errno;
use parking_lot::Mutex;

use super::state_log::{self, StateLog};
use crate::model::{FileKind, Gid, InodePerms, Mode, Uid};
use crate::sys::file::{self, Stat};
pub use table::{Inode, Name, NodeId, NodeLocation};
use table::{NodeInfo, NodeRecord, NodeTable};

const RECENT: NonZeroUsize = NonZeroUsize::new(192).unwrap();
const PROGRAMS: NonZeroUsize = NonZeroUsize::new(32).unwrap();

pub type NodeFd = Arc<OwnedFd>;

impl From<&Stat> for Inode {
    fn from(stat: &Stat) -> Self {
        Self {
            device: stat.device,
            number: stat.inode,
            birth: stat.birth,
            is_directory: stat.kind == FileKind::Directory,
        }
    }
}

pub struct Nodes {
    source: NodeFd,
    state: Mutex<NodeState>,
}

struct NodeState {
    table: NodeTable,
    state_log: StateLog<NodeRecord>,
    recent: LruCache<NodeId, NodeFd>,
    /// Descriptors that have left `recent`, but that an open file keeps.
    pinned: HashMap<NodeId, Weak<OwnedFd>>,
    /// Files that were run lately, open for reading: this avoids an open(2) for each exec.
    programs: LruCache<NodeId, Arc<File>>,
}

impl NodeState {
    fn save(&mut self, id: NodeId) {
        if let Some(record) = self.table.record(id) {
            self.state_log.append(&record, self.table.len(), || self.table.records());
        }
    }

    fn held(&mut self, id: NodeId) -> Option<NodeFd> {
        self.recent.get(&id).cloned().or_else(|| self.pinned.get(&id)?.upgrade())
    }

    /// Returns what was evicted. Closing a deleted file is slow, so do that after unlocking.
    #[must_use]
    fn hold(&mut self, id: NodeId, fd: &NodeFd) -> Option<NodeFd> {
        let fd = self.held(id).unwrap_or_else(|| Arc::clone(fd));
        let (evicted_id, evicted) = self.recent.push(id, fd)?;
        if evicted_id != id && Arc::strong_count(&evicted) > 1 {
            self.pinned.retain(|_, fd| fd.strong_count() > 0);
            self.pinned.insert(evicted_id, Arc::downgrade(&evicted));
        }
        Some(evicted)
    }

    /// The node for `inode`, which was found at `name`.
    fn identify(&mut self, inode: &Inode, name: &Name) -> Option<NodeId> {
        let id = self.table.by_inode_number(inode)?;
        // A descriptor keeps the number from being used again. And on overlayfs the birth time of
        // a directory changes with the first write below it, which must not end a consumer's watch.
        let is_certain =
            self.held(id).is_some() || (inode.is_directory && self.table.at(name) == Some(id));
        let node = self.table.get_mut(id)?;
        (is_certain || node.inode == *inode).then(|| {
            node.inode = *inode;
            id
        })
    }
}

impl Nodes {
    pub fn open(state_log: &Path, resume: bool, source: OwnedFd) -> io::Result<Self> {
        let mut table = NodeTable::default();
        let root =
            NodeInfo::new((&file::stat(&source)?).into(), Name::new(NodeId::FUSE_ROOT, ""), 1);
        table.insert(NodeId::SOURCE_ROOT, root, false);
        if resume {
            for record in state_log::decode(&std::fs::read(state_log)?) {
                table.replay(record?);
            }
        }
        let state_log = StateLog::create(state_log, || table.records());
        let state = NodeState {
            table,
            state_log,
            recent: LruCache::new(file::scale_to_fd_limit(RECENT)),
            pinned: HashMap::new(),
            programs: LruCache::new(file::scale_to_fd_limit(PROGRAMS)),
        };
        Ok(Self { source: Arc::new(source), state: Mutex::new(state) })
    }

    pub fn save_if_unsaved(&self) -> io::Result<()> {
        let NodeState { state_log, table, .. } = &mut *self.state.lock();
        state_log.save_if_unsaved(table.records())
    }

    pub fn source(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }

    pub fn fd(&self, id: NodeId) -> Result<NodeFd> {
        let mut missing = Vec::new();
        let mut state = self.state.lock();
        let mut above = id;
        let mut fd = loop {
            if above <= NodeId::SOURCE_ROOT {
                break Arc::clone(&self.source);
            } else if let Some(fd) = state.held(above) {
                break fd;
            }
            let name = state
                .table
                .name_of(above)
                .filter(|_| missing.len() < state.table.len())
                .ok_or(Errno::ESTALE)?;
            missing.push((above, name.clone()));
            above = name.parent;
        };
        drop(state);

        for (id, name) in missing.into_iter().rev() {
            let stale = |errno| if errno == Errno::ENOENT { Errno::ESTALE } else { errno };
            fd = Arc::new(file::open_path_beneath(&fd, &*name.leaf).map_err(stale)?);
            let inode = (&file::stat(&fd)?).into();
            let mut state = self.state.lock();
            if state.identify(&inode, &name) != Some(id) {
                return Err(Errno::ESTALE);
            }
            let _evicted = state.hold(id, &fd);
            fd = state.held(id).unwrap_or(fd);
            drop(state);
        }
        Ok(fd)
    }

    /// The same, for a directory that is about to be searched or changed.
    pub fn directory(&self, id: NodeId) -> Result<NodeFd> {
        let fd = self.fd(id)?;
        // The source is a mount of its own, so `..` fails in what has been moved out of it.
        match file::stat_cached(&fd, "..".as_ref()) {
            Err(Errno::ENOENT) => Err(Errno::ESTALE),
            _ => Ok(fd),
        }
    }

    /// The open file of `id`, from an earlier exec.
    pub fn program(&self, id: NodeId) -> Option<Arc<File>> {
        self.state.lock().programs.get(&id).cloned()
    }

    pub fn keep_program(&self, id: NodeId, file: File) -> Arc<File> {
        let file = Arc::new(file);
        let _evicted = self.state.lock().programs.push(id, Arc::clone(&file));
        file
    }

    pub fn forget(&self, id: NodeId, lookups: u64) {
        let mut state = self.state.lock();
        let Some(node) = state.table.get_mut(id).filter(|_| id > NodeId::SOURCE_ROOT) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(lookups);
        let is_gone = node.lookups == 0;
        state.save(id);
        if is_gone {
            state.table.remove(id);
            state.pinned.remove(&id);
            let _closed = (state.recent.pop(&id), state.programs.pop(&id));
            drop(state);
        }
    }

    pub fn at(&self, name: &Name) -> Option<NodeId> {
        self.state.lock().table.at(name)
    }

    pub fn at_path(&self, path: &Path) -> Option<NodeId> {
        let table = &self.state.lock().table;
        path.iter().try_fold(NodeId::SOURCE_ROOT, |parent, leaf| table.at(&Name::new(parent, leaf)))
    }

    /// The directory that `id` is in, or was last in.
    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        self.state.lock().table.ancestry(id).nth(1)
    }

    pub fn location(&self, id: NodeId) -> NodeLocation {
        self.state.lock().table.location(id)
    }

    pub fn inode(&self, id: NodeId) -> Option<Inode> {
        self.state.lock().table.get(id).map(|node| node.inode)
    }

    pub fn all(&self) -> Vec<NodeId> {
        self.state.lock().table.ids().collect()
    }

    pub fn subtree(&self, id: NodeId) -> Vec<NodeId> {
        self.state.lock().table.subtree(id)
    }

    /// Whether `id` must be shown with an ACL, given whether it `needs_one` now.
    pub fn needs_acl(&self, id: NodeId, needs_one: bool) -> bool {
        let mut state = self.state.lock();
        let Some(node) = state.table.get_mut(id) else { return true };
        let before = node.needs_acl;
        if needs_one && !before {
            node.needs_acl = true;
            state.save(id);
        }
        before || needs_one
    }

    /// Keeps a directory's permissions for [`Self::directories_to`]. Returns whether they are new.
    pub fn remember_directory(&self, id: NodeId, perms: &InodePerms) -> bool {
        // The link count changes with each new subdirectory, and decides nothing.
        let perms = InodePerms { links: 1, ..perms.clone() };
        let mut state = self.state.lock();
        let Some(node) = state.table.get_mut(id) else { return false };
        node.perms.replace(Box::new(perms.clone())).is_some_and(|before| *before != perms)
    }

    /// The permissions of each directory from the source's root down to `id`, as they were last
    /// reported. The kernel has let a caller through by those, so they need not be any newer.
    pub fn directories_to(&self, id: NodeId) -> Vec<InodePerms> {
        let remembered: Vec<_> = {
            let table = &self.state.lock().table;
            let perms = |id| table.get(id)?.perms.as_deref().cloned();
            table.ancestry(id).map(|id| (id, perms(id))).collect()
        };
        let read = |id| {
            let perms = self.fd(id).and_then(file::inode_perms).ok()?;
            self.remember_directory(id, &perms);
            Some(perms)
        };
        let (kind, mode) = (FileKind::Directory, Mode::new(0));
        let closed =
            InodePerms { kind, mode, owner: Uid::ROOT, group: Gid(0), links: 1, acl: None };
        let each = remembered.into_iter().rev();
        each.map(|(id, perms)| perms.or_else(|| read(id)).unwrap_or(closed.clone())).collect()
    }

    /// The descriptors that the next daemon could not open by name.
    pub fn unlinked_fds(&self) -> Vec<(NodeId, NodeFd)> {
        let mut state = self.state.lock();
        let mut held: Vec<_> =
            state.pinned.keys().chain(state.recent.iter().map(|(id, _)| id)).copied().collect();
        held.retain(|&id| !state.table.location(id).is_current);
        held.into_iter().filter_map(|id| Some((id, state.held(id)?))).collect()
    }

    /// Takes over a stored descriptor, unless `id` has gone to another inode since it was stored.
    pub fn adopt(&self, id: NodeId, fd: OwnedFd) -> Option<NodeFd> {
        let inode = (&file::stat(&fd).ok()?).into();
        let fd = self.inode(id)?.has_number_of(&inode).then(|| Arc::new(fd))?;
        _ = self.state.lock().hold(id, &fd);
        Some(fd)
    }
}
