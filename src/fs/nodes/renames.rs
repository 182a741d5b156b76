//! Names that come to mean something else, through the mount or in the source.

use nix::Result;
use nix::errno::Errno;
use parking_lot::MutexGuard;

use super::{Name, NodeId, Nodes};
use crate::model::FileKind;
use crate::sys::file::Stat;

/// While this lives, the watcher does not take a change to these names for one made in the source.
pub struct Flux<'a> {
    nodes: &'a Nodes,
    name: Name,
}

impl Drop for Flux<'_> {
    fn drop(&mut self) {
        let in_flux = &mut self.nodes.state.lock().in_flux;
        if let Some(index) = in_flux.iter().position(|name| *name == self.name) {
            in_flux.swap_remove(index);
        }
    }
}

/// What a name turned out to lead to.
#[derive(Default)]
pub struct Reconciled {
    /// The node for that inode, if the kernel has one.
    pub node: Option<NodeId>,
    /// Names that the kernel may have cached, and that now mean another inode or none.
    pub lost_names: Vec<Name>,
    /// Nodes whose path has changed.
    pub moved: Vec<NodeId>,
}

impl Nodes {
    pub fn changing(&self, name: &Name) -> Flux<'_> {
        let mut state = self.state.lock();
        state.in_flux.push(name.clone());
        state.fluxes += 1;
        Flux { nodes: self, name: name.clone() }
    }

    /// `name` no longer leads to the node that had it, which is returned.
    pub fn unname(&self, name: &Name) -> Option<NodeId> {
        let mut state = self.state.lock();
        let id = state.table.at(name)?;
        state.table.unname(id);
        state.save(id);
        Some(id)
    }

    /// Applies a rename, and returns every node whose path has changed.
    pub fn renamed(&self, from: &Name, to: &Name, exchange: bool) -> Vec<NodeId> {
        let mut state = self.state.lock();
        let (moved, other) = (state.table.at(from), state.table.at(to));
        other.inspect(|&other| state.table.unname(other));
        let moves = moved
            .map(|id| (id, to))
            .into_iter()
            .chain(other.filter(|_| exchange).map(|id| (id, from)));
        let mut changed = Vec::new();
        for (id, name) in moves {
            if state.relocate(id, name).is_err() {
                state.table.unname(id);
            }
            changed.extend(state.table.subtree(id));
        }
        other.inspect(|&other| state.save(other));
        changed
    }

    /// Brings `name` into line with the source, where `look` says what it leads to. EAGAIN means
    /// that a request got in between.
    pub fn reconcile(
        &self,
        name: &Name,
        look: impl FnOnce() -> Result<Option<Stat>>,
    ) -> Result<Reconciled> {
        let mut state = self.state.lock();
        let (before, fluxes) = (state.table.at(name), state.fluxes);
        if state.in_flux.contains(name) {
            return Err(Errno::EAGAIN);
        }
        let stat = MutexGuard::unlocked(&mut state, look)?;
        if (state.table.at(name), state.fluxes) != (before, fluxes) {
            return Err(Errno::EAGAIN);
        }
        let now = stat.and_then(|stat| state.identify(&(&stat).into(), name));
        let mut outcome = Reconciled { node: now, ..Reconciled::default() };
        if now == before {
            return Ok(outcome);
        }
        if let Some(id) = before {
            state.table.unname(id);
            state.save(id);
            outcome.lost_names.push(name.clone());
            outcome.moved.extend(state.table.subtree(id));
        }
        let has_one_name =
            stat.is_some_and(|stat| stat.links == 1 || stat.kind == FileKind::Directory);
        if let Some(id) = now.filter(|_| has_one_name) {
            outcome.lost_names.extend(state.table.name_of(id).cloned());
            _ = state.relocate(id, name);
            outcome.moved.extend(state.table.subtree(id));
        }
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::sys::file;

    #[test]
    fn a_name_that_went_and_came_back_during_a_look_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let journal = dir.path().join("journal");
        let nodes = Nodes::open(&journal, false, file::locate(dir.path()).unwrap()).unwrap();
        let [here, there] = ["journal", "other"].map(|leaf| Name::new(NodeId::ROOT, leaf));
        let fd = Arc::new(file::locate(&journal).unwrap());
        let id = nodes.found(&here, &fd, &file::stat(&fd).unwrap()).unwrap().id;
        let look = || {
            for (from, to) in [(&here, &there), (&there, &here)] {
                let _flux = (nodes.changing(from), nodes.changing(to));
                nodes.renamed(from, to, false);
            }
            Ok(None)
        };
        assert_eq!(nodes.reconcile(&here, look).err(), Some(Errno::EAGAIN));
        assert_eq!(nodes.at(&here), Some(id));
    }
}
