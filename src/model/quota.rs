//! The one rule by which callers share whatever they could use up: threads, descriptors, and room in
//! the log's backlog.
//!
//! A uid may hold three quarters of what the other uids leave. Within that, each of its pods or
//! services may hold three quarters of what the others leave. So one pod cannot take all that its
//! uid has, and many pods together cannot take more than their uid has.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{Uid, Workload};

/// The uid, its pod or service, and the plugin that it calls.
const MAX_LEVELS: usize = 3;

/// Who holds something: a uid, and the ever narrower parts of that uid's share. Each level is a hash,
/// which means nothing to another process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    levels: [u64; MAX_LEVELS],
    depth: usize,
}

impl Owner {
    /// Only a name that a caller cannot choose counts, so none can use up another's share.
    pub fn of(uid: Uid, workload: &Workload) -> Self {
        Self::from(uid).within(workload.lasting_name())
    }

    /// The part of this owner's share that goes to `name`.
    pub fn within(mut self, name: impl Hash) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let hash = HASHER.hash_one((self.levels, name));
        if let Some(level) = self.levels.get_mut(self.depth) {
            (*level, self.depth) = (hash, self.depth + 1);
        }
        self
    }

    fn levels(self) -> impl Iterator<Item = u64> {
        self.levels.into_iter().take(self.depth)
    }
}

impl From<Uid> for Owner {
    fn from(uid: Uid) -> Self {
        Self { levels: [0; MAX_LEVELS], depth: 0 }.within(uid)
    }
}

/// How much each owner holds.
#[derive(Default)]
pub struct Shares {
    used: usize,
    held: HashMap<u64, usize>,
}

impl Shares {
    /// Whether `owner` may take `amount` more, if there is `total` for all.
    pub fn has_room(&self, owner: Owner, amount: usize, total: usize) -> bool {
        let (mut room, mut used) = (total, self.used);
        for level in owner.levels() {
            let own = self.held.get(&level).copied().unwrap_or(0);
            let left_by_others = room.saturating_sub(used - own);
            (room, used) = (left_by_others - left_by_others / 4, own);
        }
        used + amount <= room
    }

    pub fn add(&mut self, owner: Owner, amount: usize) {
        self.used += amount;
        owner.levels().for_each(|level| *self.held.entry(level).or_default() += amount);
    }

    /// `amount` has been added for `owner`.
    pub fn remove(&mut self, owner: Owner, amount: usize) {
        self.used -= amount;
        for level in owner.levels() {
            if let Some(own) = self.held.remove(&level).filter(|&own| own > amount) {
                self.held.insert(level, own - amount);
            }
        }
    }
}

/// A number of units that threads take and give back.
#[derive(Clone)]
pub struct Quota {
    total: usize,
    shares: Arc<Mutex<Shares>>,
}

/// One unit, given back when dropped.
pub struct Permit {
    quota: Quota,
    owner: Owner,
}

impl Quota {
    pub fn new(total: usize) -> Self {
        Self { total, shares: Arc::default() }
    }

    pub fn take(&self, owner: impl Into<Owner>) -> Option<Permit> {
        let (owner, mut shares) = (owner.into(), self.shares.lock());
        shares.has_room(owner, 1, self.total).then(|| {
            shares.add(owner, 1);
            Permit { quota: self.clone(), owner }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.quota.shares.lock().remove(self.owner, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grab(quota: &Quota, owner: Owner) -> Vec<Permit> {
        std::iter::from_fn(|| quota.take(owner)).collect()
    }

    #[test]
    fn greedy_users_leave_room_for_a_newcomer() {
        let quota = Quota::new(64);
        let held = [1, 2, 3].map(|uid| grab(&quota, Uid(uid).into()));
        assert_eq!(held.each_ref().map(Vec::len), [48, 12, 3]);
        drop(held);
        assert_eq!(grab(&quota, Uid(3).into()).len(), 48);
    }

    #[test]
    fn pods_share_what_their_uid_has() {
        let quota = Quota::new(1024);
        let pods =
            Vec::from_iter((0..100).map(|pod| grab(&quota, Owner::from(Uid(1)).within(pod))));
        assert_eq!([pods[0].len(), pods[1].len()], [576, 144]);
        assert_eq!(pods.iter().map(Vec::len).sum::<usize>(), 768);
        assert_eq!(grab(&quota, Uid(2).into()).len(), 192);
    }
}
