//! Adding, removing and renaming directory entries.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, RenameFlags, openat, renameat2};
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};

use super::labels::LabeledOperation;
use super::{NodeEntry, OpenedFile, open};
use crate::fs::Filesystem;
use crate::fs::handles::HandleId;
use crate::fs::nodes::{Name, NodeFd, NodeId};
use crate::model::{FileKind, Requester};
use crate::sys::{creds, file};

#[derive(Clone, Copy)]
pub enum NewEntry<'a> {
    Directory {
        mode: u32,
        umask: u32,
    },
    /// The type is in `mode`.
    Special {
        mode: u32,
        umask: u32,
        rdev: u32,
    },
    Symlink(&'a Path),
    Link(NodeId),
}

/// The number of the inode at `name` in `parent`, or 0 if there is none.
fn inode_at(parent: &NodeFd, name: &Name) -> u64 {
    file::stat_cached(parent, &name.leaf).map_or(0, |stat| stat.inode)
}

/// Opens the file that an earlier daemon has created for this request, unless it is another's.
fn open_created(who: Requester, parent: &NodeFd, name: &Name, flags: i32) -> Result<OwnedFd> {
    let fd = Arc::new(file::open_path_beneath(parent, &*name.leaf)?);
    let stat = file::stat(&fd)?;
    if (stat.kind, stat.owner, stat.size) != (FileKind::Regular, who.uid, 0) {
        return Err(Errno::EEXIST);
    }
    open::reopen(&fd, flags).map(OwnedFd::from)
}

impl Filesystem {
    pub fn make(&self, who: Requester, name: &Name, new: NewEntry) -> Result<NodeEntry> {
        let parent = self.tree.nodes.directory(name.parent)?;
        let leaf = &*name.leaf;
        let path = self.path_to(name);
        let logged: &[&Path] =
            if matches!(new, NewEntry::Directory { .. }) { &[] } else { &[&path] };
        let changed = match new {
            NewEntry::Link(node) => vec![name.parent, node],
            _ => vec![name.parent],
        };
        let create = |kind| LabeledOperation::Create(name, kind, None);
        let operation = match new {
            NewEntry::Directory { .. } => create(FileKind::Directory),
            NewEntry::Special { mode, .. } => create(FileKind::from_st_mode(mode)),
            NewEntry::Symlink(_) => create(FileKind::Symlink),
            NewEntry::Link(node) => LabeledOperation::Link(node, name),
        };
        let new_label = self.check_labels(who, operation)?;
        let is_done = self.begun_changes.is_done(who, inode_at(&parent, name));
        self.change(who, &changed, logged, || match new {
            _ if is_done => Ok(()),
            NewEntry::Directory { mode, umask } => {
                creds::set_thread_umask(umask)?;
                mkdirat(&parent, leaf, Mode::from_bits_truncate(mode))
            }
            NewEntry::Special { mode, umask, rdev } => {
                creds::set_thread_umask(umask)?;
                let kind = SFlag::from_bits_retain(mode & libc::S_IFMT);
                mknodat(&parent, leaf, kind, Mode::from_bits_truncate(mode), rdev.into())
            }
            NewEntry::Symlink(target) => symlinkat(target, &parent, leaf),
            NewEntry::Link(node) => {
                let fd = self.tree.nodes.fd(node)?;
                let target = file::magic_link(&fd);
                linkat(AT_FDCWD, &target, &parent, leaf, AtFlags::AT_SYMLINK_FOLLOW)
            }
        })?;
        drop(new_label);
        Ok(self.register_node(&parent, name, file::open_path_beneath(&parent, leaf)?)?.1)
    }

    /// Creates and opens a file. With `O_TMPFILE` in `flags` it gets no name.
    pub fn create(
        &self,
        who: Requester,
        handle: HandleId,
        name: &Name,
        mode: u32,
        umask: u32,
        flags: i32,
    ) -> Result<(NodeEntry, OpenedFile)> {
        let parent = self.tree.nodes.directory(name.parent)?;
        let asked = OFlag::from_bits_retain(flags);
        let is_tmpfile = asked.contains(OFlag::O_TMPFILE);
        // Always exclusive: the kernel has checked no permission on a file that is there already.
        let (leaf, how) = if is_tmpfile {
            (Path::new("."), asked & (OFlag::O_TMPFILE | OFlag::O_EXCL))
        } else {
            (Path::new(&name.leaf), OFlag::O_CREAT | OFlag::O_EXCL)
        };
        let new_label =
            self.check_labels(who, LabeledOperation::Create(name, FileKind::Regular, Some(flags)))?;
        let is_done = self.begun_changes.is_done(who, inode_at(&parent, name));
        let created = self.change(who, &[name.parent], &[&self.path_to(name)], || {
            if is_done {
                return open_created(who, &parent, name, flags);
            }
            creds::set_thread_umask(umask)?;
            let flags = open::source_flags(flags) | how | OFlag::O_CLOEXEC;
            openat(&parent, leaf, flags, Mode::from_bits_truncate(mode))
        });
        drop(new_label);
        let file = File::from(created.map_err(|errno| match errno {
            Errno::EEXIST if !asked.contains(OFlag::O_EXCL) => Errno::ESTALE,
            errno => errno,
        })?);

        let (node, entry) =
            self.register_node(&parent, name, OwnedFd::from(file::reopen(&file, OFlag::O_PATH)?))?;
        if is_tmpfile {
            self.tree.nodes.remove_name(name);
        }
        let id = node.id;
        let fd = self.tree.nodes.fd(id).inspect_err(|_| self.tree.nodes.forget(id, 1))?;
        let opened = self.add_handle(who, handle, flags, &node, fd, &Arc::new(file));
        Ok((entry, opened))
    }

    pub fn remove(&self, who: Requester, name: &Name, what: UnlinkatFlags) -> Result<()> {
        let parent = self.tree.nodes.directory(name.parent)?;
        if !self.begun_changes.is_done(who, inode_at(&parent, name)) {
            self.check_labels(who, LabeledOperation::Remove(name))?;
            let unlink = || unlinkat(&parent, &*name.leaf, what);
            self.change(who, &[name.parent], &[&self.path_to(name)], unlink)?;
        }
        self.tree.nodes.remove_name(name);
        Ok(())
    }

    pub fn rename(&self, who: Requester, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let nodes = &self.tree.nodes;
        let from_dir = nodes.directory(from.parent)?;
        let to_dir = nodes.directory(to.parent)?;
        let (moved, other) = (nodes.at(from), nodes.at(to));
        let now = inode_at(&from_dir, from);
        let moving = self.begun_changes.begin(who, now);
        if moving == now {
            self.check_labels(who, LabeledOperation::Rename(from, to, flags))?;
            let paths: [&Path; 2] = [&self.path_to(from), &self.path_to(to)];
            self.change(who, &[from.parent, to.parent], &paths, || {
                renameat2(&from_dir, &*from.leaf, &to_dir, &*to.leaf, flags)
            })?;
        } else if moved.and_then(|id| nodes.inode(id)).is_none_or(|inode| inode.number != moving) {
            // The daemon that crashed has updated the table too.
            return Ok(());
        }
        // Another path has other grants.
        let exchange = flags.contains(RenameFlags::RENAME_EXCHANGE);
        self.invalidate(nodes.renamed((from, moved), (to, other), exchange));
        Ok(())
    }
}
