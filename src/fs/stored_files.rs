//! Keeps a descriptor for each open file of a local filesystem in systemd's store.
//!
//! A driver may be replaced while it runs, even while no daemon does. The next daemon cannot open
//! it by name, and without passthrough the driver would get SIGBUS at its next page fault.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::statfs::{self, FsType, fstatfs};

use super::Filesystem;
use super::nodes::NodeId;
use crate::sys::systemd::{self, Keep};
use crate::sys::threads;

/// In the store, this is followed by the node's id.
pub const STORED_NODE: &str = "node.";
/// For each message, so that no caller can keep PID 1 busy.
const PAUSE: Duration = Duration::from_millis(2);

impl Filesystem {
    /// Takes over what an earlier daemon stored, and pins the nodes that have handles. No request
    /// may have been read yet.
    pub fn adopt_files(&self, stored: Vec<(NodeId, OwnedFd)>) {
        self.expire_inherited_cache();
        let nodes = &self.tree.nodes;
        self.adopted.lock().extend(stored.iter().map(|&(node, _)| node));
        let _held: Vec<_> = stored.into_iter().map(|(node, fd)| nodes.adopt(node, fd)).collect();
        self.handles.pin_all(|node| nodes.fd(node).ok());
    }

    /// On a thread of its own, because sd_notify(3) blocks while systemd is busy.
    pub fn start_storing_open_files(self: &Arc<Self>) -> io::Result<()> {
        if !systemd::is_supervising() {
            return Ok(());
        }
        let fs = Arc::clone(self);
        threads::spawn("fd-store", move || {
            let mut stored = std::mem::take(&mut *fs.adopted.lock());
            let name = |node: NodeId| format!("{STORED_NODE}{}", node.0);
            loop {
                let open: HashMap<_, _> = fs.handles.pinned_files();
                let mut messages = 0;
                for node in stored.extract_if(|node| !open.contains_key(node)) {
                    systemd::discard(&name(node));
                    messages += 1;
                }
                for (node, fd) in open.into_iter().filter(|&(node, _)| stored.insert(node)) {
                    if is_local(&fd) {
                        _ = systemd::store(&name(node), fd.as_fd(), Keep::Always);
                    }
                    messages += 1;
                }
                std::thread::sleep(PAUSE * (1 + messages));
                fs.handles.wait_for_change();
            }
        })
    }
}

/// PID 1 calls fstat(2) on each descriptor that it stores, and would wait for an NFS or FUSE server.
fn is_local(fd: &OwnedFd) -> bool {
    const ZFS_SUPER_MAGIC: FsType = FsType(0x2fc1_2fc1);
    const LOCAL: [FsType; 7] = [
        statfs::BTRFS_SUPER_MAGIC,
        statfs::EXT4_SUPER_MAGIC,
        statfs::F2FS_SUPER_MAGIC,
        statfs::OVERLAYFS_SUPER_MAGIC,
        statfs::TMPFS_MAGIC,
        statfs::XFS_SUPER_MAGIC,
        ZFS_SUPER_MAGIC,
    ];
    fstatfs(fd).is_ok_and(|statfs| LOCAL.contains(&statfs.filesystem_type()))
}
