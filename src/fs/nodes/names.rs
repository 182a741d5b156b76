//! Keeps the name of each node current: at a lookup, at a rename, and while it is held open.

use std::time::Instant;

use nix::Result;
use nix::errno::Errno;
use parking_lot::MutexGuard;

use super::{Inode, Name, NodeFd, NodeId, NodeState, Nodes};
use crate::fs::CACHE_TIME;
use crate::sys::file::{self, Stat};

/// The result of a lookup.
pub struct LookupResult {
    pub id: NodeId,
    /// The node's name is the one that was looked up, and not another hard link or a newer name.
    pub has_this_name: bool,
    /// The node was known, but not by this name.
    pub has_moved: bool,
}

/// Whether the table may record that `name` leads to `inode`, as a stat showed a moment ago.
///
/// Concurrent stats can finish out of order. If the table disagrees, it may be the newer, and a
/// running exec would lose its grant with the name. So this stats once more.
fn revalidate(
    state: &mut MutexGuard<NodeState>,
    name: &Name,
    inode: &Inode,
    stat_name: impl Fn() -> Option<Stat>,
) -> bool {
    let table_state = |NodeState { table, .. }: &NodeState| {
        let node = table.by_inode_number(inode);
        let holder = table.at(name);
        (node != holder).then(|| (node.and_then(|id| table.name_of(id).cloned()), holder))
    };
    while let Some(before) = table_state(state) {
        if MutexGuard::unlocked(state, &stat_name)
            .is_none_or(|now| !inode.has_number_of(&(&now).into()))
        {
            return false;
        }
        if table_state(state) == Some(before) {
            break;
        }
    }
    true
}

impl NodeState {
    /// Moves `id` to `name`, unless that would put a directory below itself.
    fn relocate(&mut self, id: NodeId, name: &Name) -> Result<()> {
        if self.table.ancestry(name.parent).any(|above| above == id) {
            return Err(Errno::ESTALE);
        }
        self.table.rename(id, name.clone());
        self.save(id);
        Ok(())
    }
}

impl Nodes {
    /// Counts a lookup of `name` in `parent`, which led to `fd`.
    pub fn found(
        &self,
        parent: &NodeFd,
        name: &Name,
        fd: &NodeFd,
        stat: &Stat,
    ) -> Result<LookupResult> {
        let inode = stat.into();
        let mut state = self.state.lock();
        let stat_name = || file::stat_cached(parent, &name.leaf).ok();
        let is_there = revalidate(&mut state, name, &inode, stat_name);
        // A deleted file has the grant of its last name, and it is no longer known which came last.
        // So each lookup that raced with the deletion gets a node of its own.
        let is_deleted = !is_there
            && MutexGuard::unlocked(&mut state, || file::stat(fd)).is_ok_and(|now| now.links == 0);
        let known = if is_deleted { None } else { state.identify(&inode, name) };
        let id = known.unwrap_or_else(|| state.table.add(inode, name.clone(), is_there));
        let current = state.table.name_of(id).cloned();
        let keeps_other_name =
            current.as_ref().is_some_and(|current| current != name) && stat.has_other_names();
        let mut has_moved = false;
        if is_there && keeps_other_name {
            state.table.at(name).inspect(|&other| state.table.remove_name(other));
        } else if is_there && current.as_ref() != Some(name) {
            has_moved = true;
            state.relocate(id, name)?;
        }
        let has_this_name = is_there && !keeps_other_name;
        if let Some(node) = state.table.get_mut(id) {
            node.lookups = node.lookups.saturating_add(1);
            node.confirmed = has_this_name.then(Instant::now).or(node.confirmed);
        }
        state.save(id);
        let _evicted = state.hold(id, fd);
        drop(state);
        Ok(LookupResult { id, has_this_name, has_moved })
    }

    /// Takes its name from `id`, or from a directory above it, that has been moved in the source.
    ///
    /// A caller that holds a descriptor, a working directory or a bind mount sends no LOOKUP, and
    /// would otherwise keep the grant of the old path for ever.
    pub fn confirm_names(&self, id: NodeId) {
        // Longer than the kernel caches a name, so a caller that walks the path costs nothing here,
        // and neither does a rename through the mount that is under way.
        let is_due = |confirmed: Instant| confirmed.elapsed() > 2 * CACHE_TIME;
        let due: Vec<_> = {
            let table = &self.state.lock().table;
            let with_name = |id| Some((id, table.get(id)?, table.name_of(id)?));
            let named = table.ancestry(id).filter_map(with_name);
            let due = named.filter(|(_, node, _)| node.confirmed.is_none_or(is_due));
            due.map(|(id, node, name)| (id, node.inode, name.clone(), node.confirmed)).collect()
        };
        for (id, inode, name, confirmed) in due {
            let found = self.fd(name.parent).and_then(|fd| file::stat_cached(fd, &name.leaf));
            let is_there = match found {
                Ok(stat) => inode.has_number_of(&(&stat).into()),
                Err(Errno::ENOENT | Errno::ESTALE) => false,
                Err(_) => continue,
            };
            let mut state = self.state.lock();
            // A lookup that has come meanwhile knows better.
            match state.table.get_mut(id).filter(|node| node.confirmed == confirmed) {
                Some(node) if is_there => node.confirmed = Some(Instant::now()),
                Some(node) if node.last_name == name => {
                    state.table.remove_name(id);
                    state.save(id);
                }
                _ => {}
            }
        }
    }

    /// `name` no longer leads to the node that had it.
    pub fn remove_name(&self, name: &Name) {
        let mut state = self.state.lock();
        if let Some(id) = state.table.at(name) {
            state.table.remove_name(id);
            state.save(id);
        }
    }

    /// A lookup has found nothing at the name of `id`.
    pub fn doubt_name(&self, id: NodeId) {
        self.state.lock().table.get_mut(id).map(|node| node.confirmed.take());
        self.confirm_names(id);
    }

    /// Applies a rename, and returns every node whose path has changed. The two nodes are those that
    /// had the two names before it, since a lookup may have moved them in the meantime.
    pub fn renamed(
        &self,
        (from, moved): (&Name, Option<NodeId>),
        (to, other): (&Name, Option<NodeId>),
        exchange: bool,
    ) -> Vec<NodeId> {
        let mut state = self.state.lock();
        other.inspect(|&other| state.table.remove_name(other));
        let moves = moved
            .map(|id| (id, to))
            .into_iter()
            .chain(other.filter(|_| exchange).map(|id| (id, from)));
        let mut changed = Vec::new();
        for (id, name) in moves {
            if state.relocate(id, name).is_err() {
                state.table.remove_name(id);
            }
            changed.extend(state.table.subtree(id));
        }
        other.inspect(|&other| state.save(other));
        changed
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::*;

    /// A directory with the files `draft` and `driver`.
    struct TestSource {
        dir: tempfile::TempDir,
        nodes: Nodes,
    }

    fn name(leaf: &str) -> Name {
        Name::new(NodeId::SOURCE_ROOT, leaf)
    }

    impl TestSource {
        fn new() -> Self {
            let dir = tempfile::tempdir().unwrap();
            for leaf in ["draft", "driver"] {
                fs::write(dir.path().join(leaf), "").unwrap();
            }
            let fd = file::open_path(dir.path()).unwrap();
            Self { nodes: Nodes::open(&dir.path().join("journal"), false, fd).unwrap(), dir }
        }

        /// Makes the first half of a lookup, and returns the second.
        fn begin_lookup(&self, leaf: &'static str) -> impl FnOnce() -> LookupResult {
            let fd = NodeFd::new(file::open_path(&self.dir.path().join(leaf)).unwrap());
            let (parent, stat) = (Arc::clone(&self.nodes.source), file::stat(&fd).unwrap());
            move || self.nodes.found(&parent, &name(leaf), &fd, &stat).unwrap()
        }

        /// Renames the draft, and looks the driver up.
        fn install(&self) -> NodeId {
            fs::rename(self.dir.path().join("draft"), self.dir.path().join("driver")).unwrap();
            self.begin_lookup("driver")().id
        }
    }

    #[test]
    fn a_lookup_that_lost_a_race_leaves_the_new_driver_its_name() {
        for (leaf, was_known) in
            [("draft", false), ("draft", true), ("driver", false), ("driver", true)]
        {
            let source = TestSource::new();
            if was_known {
                source.begin_lookup(leaf)();
            }
            let finish = source.begin_lookup(leaf);
            let driver = source.install();
            assert!(!finish().has_this_name, "{leaf} {was_known}");
            assert_eq!(source.nodes.at(&name("driver")), Some(driver), "{leaf} {was_known}");
        }
    }

    #[test]
    fn a_deleted_file_is_shown_under_the_name_that_it_was_found_by() {
        let source = TestSource::new();
        source.begin_lookup("draft")();
        let as_draft = source.begin_lookup("draft");
        fs::rename(source.dir.path().join("draft"), source.dir.path().join("driver")).unwrap();
        let as_driver = source.begin_lookup("driver");
        fs::remove_file(source.dir.path().join("driver")).unwrap();
        let paths = [as_driver().id, as_draft().id].map(|id| source.nodes.location(id).path);
        assert_eq!(paths, ["driver", "draft"].map(std::path::PathBuf::from));
    }
}
