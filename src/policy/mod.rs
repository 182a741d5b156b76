//! Who may run what. Pure: no file is read and no system call is made here.
//!
//! [`Policy::view`] turns an inode as the disk has it into the inode that one caller is shown, and
//! [`verdict::check`] predicts what the kernel makes of either.

#[cfg(test)]
mod fuzz;
mod pattern;
pub mod verdict;
mod view;
mod workloads;

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::model::acl::Principal;
use crate::model::{Credentials, FileKind, Gid, InodePerms, Perms, Uid, Workload};
pub use pattern::{Pattern, PatternError};
pub use view::{KnownViewer, Location, OtherWorkload, Sharing, View, Viewer};
pub use workloads::{NamePattern, Workloads};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Execute,
    Read,
}

/// One `[[grant]]` of a policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub name: String,
    pub users: Vec<Uid>,
    pub groups: Vec<Gid>,
    pub paths: Vec<Pattern>,
    pub access: Access,
    #[serde(flatten)]
    pub workloads: Workloads,
}

impl Grant {
    /// Lets `users` execute `paths`, in any pod or unit.
    pub fn execute(name: String, users: Vec<Uid>, paths: Vec<Pattern>) -> Self {
        let workloads = Workloads::default();
        Self { name, users, groups: Vec::new(), paths, access: Access::Execute, workloads }
    }

    pub fn names(&self, caller: &Credentials) -> bool {
        self.principals().any(|principal| caller.is(principal))
    }

    pub fn principals(&self) -> impl Iterator<Item = Principal> + '_ {
        let users = self.users.iter().copied().map(Principal::User);
        users.chain(self.groups.iter().copied().map(Principal::Group))
    }

    /// Asks for the caller's groups, and then for its pod or unit, only if they decide.
    pub fn applies_to(&self, caller: &impl Viewer) -> bool {
        self.names_viewer(caller)
            && (!self.workloads.is_narrowed()
                || caller.workload().is_none_or(|workload| self.workloads.include(workload)))
    }

    fn names_viewer(&self, caller: &impl Viewer) -> bool {
        self.users.contains(&caller.uid())
            || self.groups.contains(&caller.gid())
            || (!self.groups.is_empty() && caller.credentials().is_some_and(|ids| self.names(ids)))
    }

    fn passes_through(&self, directory: &Path) -> bool {
        self.paths.iter().any(|pattern| pattern.passes_through(directory))
    }

    /// What this gives on the inode at `path`.
    fn gives(&self, path: &Path, disk: &InodePerms) -> Option<Perms> {
        let perms = match (disk.kind, self.access) {
            (FileKind::Directory, _) => {
                return self.passes_through(path).then_some(Perms::READ_EXECUTE);
            }
            // Another name for the same inode would carry the grant to a path that it does not cover.
            _ if disk.links > 1 => return None,
            (FileKind::Regular, Access::Read) => Perms::READ,
            (FileKind::Regular, Access::Execute) if disk.mode.has_execute_bit() => {
                Perms::READ_EXECUTE
            }
            _ => return None,
        };
        self.paths.iter().any(|pattern| pattern.matches(path)).then_some(perms)
    }
}

/// Every path is relative to the mount, and is empty for its root.
pub struct Policy {
    grants: Vec<Grant>,
}

impl Policy {
    pub fn new(grants: Vec<Grant>) -> Self {
        Self { grants }
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    /// The grants that cover the inode at `path`, in the file's order, and what each gives.
    pub fn covering(
        &self,
        path: &Path,
        disk: &InodePerms,
    ) -> impl Iterator<Item = (&Grant, Perms)> {
        self.grants.iter().filter_map(move |grant| Some((grant, grant.gives(path, disk)?)))
    }

    /// Whether a glob matches all of `path`, whatever is there.
    pub fn matches_path(&self, path: &Path) -> bool {
        self.grants.iter().flat_map(|grant| &grant.paths).any(|pattern| pattern.matches(path))
    }

    /// Whether a glob goes on below `path`.
    pub fn passes_through(&self, path: &Path) -> bool {
        self.grants.iter().any(|grant| grant.passes_through(path))
    }

    /// Whether a glob goes on below `path`, and none ends there.
    pub fn expects_directory(&self, path: &Path) -> bool {
        self.passes_through(path) && !self.matches_path(path)
    }

    /// Whether this gives anyone access to the inode at `path` that neither the disk nor `old` does.
    pub fn gives_more_than(&self, old: &Self, path: &Path, disk: &InodePerms) -> bool {
        let before: Vec<_> = old.covering(path, disk).collect();
        let had = |principal, workloads: &Workloads, perms| {
            before.iter().any(|(grant, given)| {
                given.contains(perms)
                    && grant.principals().any(|named| named == principal)
                    && (!grant.workloads.is_narrowed() || grant.workloads == *workloads)
            })
        };
        let for_everyone = disk.effective_acl().for_everyone();
        let mut adding =
            self.covering(path, disk).filter(|&(_, perms)| !for_everyone.contains(perms));
        adding.any(|(grant, perms)| {
            let mut others =
                grant.principals().filter(|&named| named != Principal::User(disk.owner));
            others.any(|principal| !had(principal, &grant.workloads, perms))
        })
    }

    /// The grant that `caller` relies on for `want`, if the disk alone would refuse it. Without a
    /// `workload`, a grant counts whichever pod or unit it is for.
    pub fn grant_needed(
        &self,
        path: &Path,
        disk: &InodePerms,
        caller: &Credentials,
        workload: Option<&Workload>,
        want: Perms,
    ) -> Option<&Grant> {
        if caller.uid == disk.owner || verdict::check(disk, caller, want).allowed {
            return None;
        }
        let caller = KnownViewer::new(caller, workload);
        let mut helping = self.covering(path, disk).filter(|(_, perms)| perms.contains(want));
        helping.find(|(grant, _)| grant.applies_to(&caller)).map(|(grant, _)| grant)
    }
}
