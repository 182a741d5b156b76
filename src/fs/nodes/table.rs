//! Which inode each node id stands for, and under which name the kernel knows it.
//!
//! A node lives until the kernel has forgotten every lookup of it, and until then its id is never
//! given to another inode. It has one name. The other names of a hard-linked file are not cached.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::model::{Device, InodePerms};

/// What the kernel calls a node. Callers see it as the inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The FUSE root, which is mounted nowhere once its one child has been bound.
    pub const FUSE_ROOT: Self = Self(1);
    /// The source directory.
    pub const SOURCE_ROOT: Self = Self(2);
    /// What the courier finds at a name that has been removed. The table never holds these.
    pub const REMOVED_FILE: Self = Self(u64::MAX - 1);
    pub const REMOVED_DIRECTORY: Self = Self(u64::MAX - 2);
    /// See [`crate::fs::self_check`].
    pub const SELF_CHECK: Self = Self(u64::MAX - 3);
    /// A node gets its real inode number if that is free, and one from here on if not.
    const FIRST_SYNTHETIC_ID: u64 = 1 << 62;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub device: Device,
    pub number: u64,
    pub birth: u64,
    pub is_directory: bool,
}

impl Inode {
    /// The same inode, provided that the number has not been used again.
    pub fn has_number_of(&self, other: &Self) -> bool {
        (self.device, self.number, self.is_directory)
            == (other.device, other.number, other.is_directory)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub parent: NodeId,
    pub leaf: Arc<OsStr>,
}

impl Name {
    pub fn new(parent: NodeId, leaf: impl AsRef<OsStr>) -> Self {
        Self { parent, leaf: leaf.as_ref().into() }
    }
}

#[derive(Debug, PartialEq)]
pub struct NodeInfo {
    pub inode: Inode,
    /// Kept when the name is lost: an exec that is under way needs the grant of a replaced driver.
    pub last_name: Name,
    pub lookups: u64,
    /// Once the kernel has been given group bits that stand for an ACL, the node must always have
    /// one. The kernel fetches mode and ACL separately, and would give those bits to the group.
    pub needs_acl: bool,
    /// When the name last led to the inode, as far as this daemon has seen.
    pub confirmed: Option<Instant>,
    /// Of a directory, when it was last reported.
    pub perms: Option<Box<InodePerms>>,
}

impl NodeInfo {
    pub fn new(inode: Inode, last_name: Name, lookups: u64) -> Self {
        Self { inode, last_name, lookups, needs_acl: false, confirmed: None, perms: None }
    }
}

/// Where a node is, relative to the mount.
pub struct NodeLocation {
    pub path: PathBuf,
    /// If not, `path` is where it was last.
    pub is_current: bool,
}

/// One row, as the state log holds it. A row with no lookups is gone.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeRecord {
    id: NodeId,
    inode: Inode,
    parent: NodeId,
    leaf: Vec<u8>,
    has_name: bool,
    lookups: u64,
    needs_acl: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct NodeTable {
    nodes: BTreeMap<NodeId, Box<NodeInfo>>,
    names: BTreeMap<Name, NodeId>,
    /// The nodes whose id is not their inode number.
    displaced: HashMap<(Device, u64), NodeId>,
}

impl NodeTable {
    pub fn get(&self, id: NodeId) -> Option<&NodeInfo> {
        self.nodes.get(&id).map(AsRef::as_ref)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut NodeInfo> {
        self.nodes.get_mut(&id).map(AsMut::as_mut)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.keys().copied()
    }

    pub fn at(&self, name: &Name) -> Option<NodeId> {
        self.names.get(name).copied()
    }

    pub fn name_of(&self, id: NodeId) -> Option<&Name> {
        self.get(id).map(|node| &node.last_name).filter(|name| self.at(name) == Some(id))
    }

    /// The newest node that has the number of `inode`.
    pub fn by_inode_number(&self, inode: &Inode) -> Option<NodeId> {
        let id = self
            .displaced
            .get(&(inode.device, inode.number))
            .copied()
            .unwrap_or(NodeId(inode.number));
        self.get(id).is_some_and(|node| node.inode.has_number_of(inode)).then_some(id)
    }

    /// `id`, and then each directory above it.
    pub fn ancestry(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let parent = |&id: &NodeId| {
            self.get(id).filter(|_| id > NodeId::SOURCE_ROOT).map(|node| node.last_name.parent)
        };
        // The bound is for a cycle, which only a name that has been lost can close.
        std::iter::successors(Some(id), parent).take(self.len() + 1)
    }

    pub fn location(&self, id: NodeId) -> NodeLocation {
        let ancestors: Vec<_> = self.ancestry(id).filter(|&id| id > NodeId::SOURCE_ROOT).collect();
        let leaf = |&id| Some(&*self.get(id)?.last_name.leaf);
        NodeLocation {
            path: ancestors.iter().rev().filter_map(leaf).collect(),
            is_current: ancestors.iter().all(|&id| self.name_of(id).is_some()),
        }
    }

    fn children(&self, parent: NodeId) -> impl Iterator<Item = NodeId> {
        let from_first = self.names.range(Name::new(parent, "")..);
        from_first.take_while(move |(name, _)| name.parent == parent).map(|(_, &id)| id)
    }

    /// `id` and all that is below it.
    pub fn subtree(&self, id: NodeId) -> Vec<NodeId> {
        let mut found = vec![id];
        let mut next = 0;
        while let Some(&parent) = found.get(next).filter(|_| next <= self.len()) {
            found.extend(self.children(parent));
            next += 1;
        }
        found
    }

    /// A new node, with no lookups yet.
    pub fn add(&mut self, inode: Inode, name: Name, has_name: bool) -> NodeId {
        let own = NodeId(inode.number);
        let is_free = own > NodeId::SOURCE_ROOT
            && own.0 < NodeId::FIRST_SYNTHETIC_ID
            && !self.nodes.contains_key(&own);
        let highest = self.nodes.keys().next_back().map_or(0, |last| last.0);
        let spare = highest.saturating_add(1).max(NodeId::FIRST_SYNTHETIC_ID);
        let id = if is_free { own } else { NodeId(spare) };
        self.insert(id, NodeInfo::new(inode, name, 0), has_name);
        id
    }

    pub fn insert(&mut self, id: NodeId, node: NodeInfo, has_name: bool) {
        self.remove_name(id);
        if has_name {
            self.names.insert(node.last_name.clone(), id);
        }
        let number = (node.inode.device, node.inode.number);
        if self.nodes.insert(id, Box::new(node)).is_none() {
            if id.0 == number.1 {
                self.displaced.remove(&number)
            } else {
                self.displaced.insert(number, id)
            };
        }
    }

    /// Gives `id` a name, which whatever had it loses.
    pub fn rename(&mut self, id: NodeId, name: Name) {
        self.remove_name(id);
        if let Some(node) = self.nodes.get_mut(&id) {
            node.last_name = name.clone();
            self.names.insert(name, id);
        }
    }

    pub fn remove_name(&mut self, id: NodeId) {
        if let Some(name) = self.name_of(id).cloned() {
            self.names.remove(&name);
        }
    }

    pub fn remove(&mut self, id: NodeId) {
        // The id may come back as another directory, which must not inherit these.
        for node in self.children(id).chain([id]).collect::<Vec<_>>() {
            self.remove_name(node);
        }
        if let Some(node) = self.nodes.remove(&id) {
            let number = (node.inode.device, node.inode.number);
            if self.displaced.get(&number) == Some(&id) {
                self.displaced.remove(&number);
            }
        }
    }

    pub fn record(&self, id: NodeId) -> Option<NodeRecord> {
        let NodeInfo { inode, last_name, lookups, needs_acl, .. } = self.get(id)?;
        Some(NodeRecord {
            id,
            inode: *inode,
            parent: last_name.parent,
            leaf: last_name.leaf.as_bytes().to_vec(),
            has_name: self.name_of(id).is_some(),
            lookups: *lookups,
            needs_acl: *needs_acl,
        })
    }

    pub fn records(&self) -> impl Iterator<Item = NodeRecord> {
        self.ids().filter_map(|id| self.record(id)).filter(|record| record.lookups > 0)
    }

    pub fn replay(&mut self, record: NodeRecord) {
        let NodeRecord { id, inode, parent, leaf, has_name, lookups, needs_acl } = record;
        if lookups == 0 {
            return self.remove(id);
        }
        let last_name = Name::new(parent, OsString::from_vec(leaf));
        self.insert(
            id,
            NodeInfo { needs_acl, ..NodeInfo::new(inode, last_name, lookups) },
            has_name,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &mut NodeTable, number: u64, birth: u64, parent: NodeId, leaf: &str) -> NodeId {
        let inode =
            Inode { device: Device { major: 8, minor: 1 }, number, birth, is_directory: true };
        let id = table.add(inode, Name::new(parent, leaf), true);
        table.get_mut(id).unwrap().lookups = 1;
        id
    }

    #[test]
    fn a_number_that_is_used_again_gets_another_id() {
        let mut table = NodeTable::default();
        let old = add(&mut table, 50, 1, NodeId::SOURCE_ROOT, "a");
        let new = add(&mut table, 50, 2, NodeId::SOURCE_ROOT, "a");
        assert_eq!(old, NodeId(50));
        assert_ne!(new, old);
        assert_eq!(table.by_inode_number(&table.get(new).unwrap().inode), Some(new));
        assert!(!table.location(old).is_current && table.location(new).is_current);
    }

    #[test]
    fn paths_follow_a_renamed_directory_and_survive_a_replay() {
        let mut table = NodeTable::default();
        let dir = add(&mut table, 10, 0, NodeId::SOURCE_ROOT, "a");
        let child = add(&mut table, 11, 0, dir, "b");
        table.rename(dir, Name::new(NodeId::SOURCE_ROOT, "c"));
        assert_eq!(table.location(child).path, PathBuf::from("c/b"));
        assert_eq!(table.subtree(dir), [dir, child]);

        let mut copy = NodeTable::default();
        table.records().for_each(|record| copy.replay(record));
        assert_eq!(copy, table);
    }

    #[test]
    fn a_new_directory_inherits_nothing_from_a_forgotten_one() {
        let mut table = NodeTable::default();
        let dir = add(&mut table, 10, 0, NodeId::SOURCE_ROOT, "private");
        let child = add(&mut table, 11, 0, dir, "b");
        table.remove(dir);
        assert_eq!(add(&mut table, 10, 1, NodeId::SOURCE_ROOT, "granted"), dir);
        assert!(!table.location(child).is_current);
    }
}
