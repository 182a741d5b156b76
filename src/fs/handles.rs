//! Open files and directories.
//!
//! A handle keeps its descriptors only within a quota. One that is past it, or that was opened
//! under an earlier daemon, still works: its file is opened again for each request.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::Result;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::nodes::{NodeFd, NodeId};
use super::state_log::{self, StateLog};
use crate::model::{Gid, Permit, Quota, Uid};
use crate::sys::file::scale_to_fd_limit;
use crate::sys::fuse::BackingId;

/// How many handles keep their two descriptors.
const MAX_WITH_FDS: NonZeroUsize = NonZeroUsize::new(224).unwrap();

/// The id of the request that opened it, so that a request which is sent again opens nothing twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HandleId(pub u64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OpenInfo {
    pub node: NodeId,
    pub flags: i32,
    pub uid: Uid,
    pub gid: Gid,
}

impl OpenInfo {
    pub fn writes(&self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_RDONLY
    }
}

/// A handle, or its end, as the state log holds it.
#[derive(Serialize, Deserialize)]
struct HandleRecord(HandleId, Option<(OpenInfo, Option<BackingId>)>);

struct Handle {
    info: OpenInfo,
    file: Option<Arc<File>>,
    pin: Option<(NodeFd, Permit)>,
}

/// The kernel requires that all opens of one inode use the same backing file, or that none does.
struct OpenNode {
    backing: Option<BackingId>,
    handles: usize,
    writers: HashMap<HandleId, CloseState>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CloseState {
    Open,
    /// close(2) was called. If that was the last descriptor, a RELEASE is on its way.
    Flushed,
    /// The kernel is done with it, but our own descriptor is still open.
    Releasing,
}

struct HandleTable {
    handles: HashMap<HandleId, Handle>,
    nodes: HashMap<NodeId, OpenNode>,
}

pub struct Handles {
    table: Mutex<HandleTable>,
    /// Locked only under `table`.
    state_log: Mutex<StateLog<HandleRecord>>,
    writer_left: Condvar,
    /// Whether a handle has come or gone since `wait_for_change` last returned.
    has_changed: (Mutex<bool>, Condvar),
    quota: Quota,
}

impl HandleTable {
    fn insert(&mut self, id: HandleId, handle: Handle, backing: Option<BackingId>) {
        if self.handles.get(&id).is_some_and(|old| old.info.node != handle.info.node) {
            self.remove(id);
        }
        let node = self.nodes.entry(handle.info.node).or_insert_with(|| OpenNode {
            backing,
            handles: 0,
            writers: HashMap::new(),
        });
        if self.handles.insert(id, handle).is_none() {
            node.handles += 1;
        }
    }

    /// Returns the backing file, if this was its last user.
    fn remove(&mut self, id: HandleId) -> Option<BackingId> {
        let node_id = self.handles.remove(&id)?.info.node;
        let node = self.nodes.get_mut(&node_id)?;
        node.writers.remove(&id);
        node.handles -= 1;
        if node.handles == 0 { self.nodes.remove(&node_id)?.backing } else { None }
    }

    fn set_writer(&mut self, id: HandleId, writer: CloseState) {
        let info = self.handles.get(&id).map(|handle| handle.info).filter(OpenInfo::writes);
        if let Some(node) = info.and_then(|info| self.nodes.get_mut(&info.node)) {
            node.writers.insert(id, writer);
        }
    }

    fn record(&self, id: HandleId) -> HandleRecord {
        let with_backing =
            |handle: &Handle| Some((handle.info, self.nodes.get(&handle.info.node)?.backing));
        HandleRecord(id, self.handles.get(&id).and_then(with_backing))
    }

    fn records(&self) -> impl Iterator<Item = HandleRecord> {
        self.handles.keys().map(|&id| self.record(id))
    }

    fn save(&self, id: HandleId, state_log: &mut StateLog<HandleRecord>) {
        state_log.append(&self.record(id), self.handles.len(), || self.records());
    }
}

impl Handles {
    pub fn open(state_log: &Path, resume: bool) -> io::Result<Self> {
        let mut table = HandleTable { handles: HashMap::new(), nodes: HashMap::new() };
        if resume {
            // A restored handle is not counted as a writer: its RELEASE may have been lost.
            for record in state_log::decode(&std::fs::read(state_log)?) {
                match record? {
                    HandleRecord(id, Some((info, backing))) => {
                        table.insert(id, Handle { info, file: None, pin: None }, backing)
                    }
                    HandleRecord(id, None) => _ = table.remove(id),
                }
            }
        }
        let state_log = StateLog::create(state_log, || table.records());
        Ok(Self {
            table: Mutex::new(table),
            state_log: Mutex::new(state_log),
            writer_left: Condvar::new(),
            has_changed: Default::default(),
            quota: Quota::new(scale_to_fd_limit(MAX_WITH_FDS).get()),
        })
    }

    pub fn save_if_unsaved(&self) -> io::Result<()> {
        let table = self.table.lock();
        self.state_log.lock().save_if_unsaved(table.records())
    }

    /// Adds a handle, and returns its backing file. `register` makes one if the node is not open.
    pub fn insert(
        &self,
        id: HandleId,
        info: OpenInfo,
        node: NodeFd,
        file: &Arc<File>,
        register: impl FnOnce() -> Option<BackingId>,
    ) -> Option<BackingId> {
        let pin = self.quota.take(info.uid).map(|permit| (node, permit));
        let handle = Handle { info, file: pin.is_some().then(|| Arc::clone(file)), pin };
        let mut table = self.table.lock();
        let backing = table.nodes.get(&info.node).map_or_else(register, |node| node.backing);
        table.insert(id, handle, backing);
        table.set_writer(id, CloseState::Open);
        table.save(id, &mut self.state_log.lock());
        self.mark_changed();
        backing
    }

    /// The file of a handle. `reopen` is for one that has not kept it.
    pub fn file(
        &self,
        id: HandleId,
        reopen: impl FnOnce(OpenInfo) -> Result<File>,
    ) -> Result<(Arc<File>, OpenInfo)> {
        let (file, info) = {
            let table = self.table.lock();
            let handle = table.handles.get(&id).ok_or(nix::Error::EBADF)?;
            (handle.file.clone(), handle.info)
        };
        Ok((file.map_or_else(|| reopen(info).map(Arc::new), Ok)?, info))
    }

    pub fn flushed(&self, id: HandleId) {
        self.table.lock().set_writer(id, CloseState::Flushed);
    }

    /// Ends a handle, and returns the backing file if nothing uses it any more.
    pub fn remove(&self, id: HandleId) -> Option<BackingId> {
        let mut table = self.table.lock();
        table.set_writer(id, CloseState::Releasing);
        self.writer_left.notify_all();
        let descriptors =
            table.handles.get_mut(&id).map(|handle| (handle.file.take(), handle.pin.take()));
        // Closing may write back, or free, a whole file.
        parking_lot::MutexGuard::unlocked(&mut table, || drop(descriptors));
        let unused = table.remove(id);
        table.save(id, &mut self.state_log.lock());
        self.mark_changed();
        unused
    }

    /// Whether the daemon itself may have `node` open for writing.
    pub fn is_writing(&self, node: NodeId) -> bool {
        self.table.lock().nodes.get(&node).is_some_and(|node| !node.writers.is_empty())
    }

    /// Whether callers are only reading `node`, and doing so from the mount's own page cache.
    pub fn is_read_from_cache(&self, node: NodeId) -> bool {
        let table = self.table.lock();
        table.nodes.get(&node).is_some_and(|node| node.backing.is_none() && node.writers.is_empty())
    }

    /// The caller that most surely has `node` open for writing. The kernel sends RELEASE in the
    /// background, so one that has called close(2) is given some time.
    pub fn writer(&self, node: NodeId, timeout: Duration) -> Option<CloseState> {
        let deadline = Instant::now() + timeout;
        let mut table = self.table.lock();
        loop {
            match table.nodes.get(&node)?.writers.values().copied().min()? {
                CloseState::Releasing => return None,
                CloseState::Flushed if Instant::now() < deadline => {
                    _ = self.writer_left.wait_until(&mut table, deadline)
                }
                writer => return Some(writer),
            }
        }
    }

    fn mark_changed(&self) {
        let (has_changed, signal) = &self.has_changed;
        *has_changed.lock() = true;
        signal.notify_one();
    }

    pub fn wait_for_change(&self) {
        let (has_changed, signal) = &self.has_changed;
        signal.wait_while(&mut has_changed.lock(), |has_changed| !std::mem::take(has_changed));
    }

    /// The nodes that are pinned by a handle, apart from directories.
    pub fn pinned_files(&self) -> HashMap<NodeId, NodeFd> {
        let table = self.table.lock();
        let files =
            table.handles.values().filter(|handle| handle.info.flags & libc::O_DIRECTORY == 0);
        files
            .filter_map(|handle| Some((handle.info.node, Arc::clone(&handle.pin.as_ref()?.0))))
            .collect()
    }

    /// Pins the nodes of the handles that an earlier daemon opened.
    pub fn pin_all(&self, fd_of: impl Fn(NodeId) -> Option<NodeFd>) {
        for handle in self.table.lock().handles.values_mut() {
            let permit = self.quota.take(handle.info.uid);
            handle.pin = permit.and_then(|permit| Some((fd_of(handle.info.node)?, permit)));
        }
    }
}
