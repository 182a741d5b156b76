//! What one caller is shown of one inode. There are three rules:
//!
//! 1. A caller that no grant applies to is shown the inode as the disk has it.
//! 2. A grant only adds: the caller keeps all that the disk gives it.
//! 3. A grant adds only the covered files, and the way to them. In a directory that a caller can
//!    reach only by a grant, it gets what is granted and nothing else, whatever the modes there say.

use std::ops::BitOr;
use std::path::{Path, PathBuf};

use super::{Grant, Policy, Workloads, verdict};
use crate::model::acl::{MAX_ENTRIES, Principal};
use crate::model::{Acl, Credentials, FileKind, Gid, InodePerms, Perms, Uid, Workload};

/// The caller whose view is wanted. A FUSE request carries only the two ids. The rest has to be
/// read from `/proc`, so it is asked for only where it decides something.
pub trait Viewer {
    fn uid(&self) -> Uid;

    fn gid(&self) -> Gid;

    /// `None` if its other groups and its capabilities cannot be found out.
    fn credentials(&self) -> Option<&Credentials>;

    /// `None` for a caller that is only assumed, and is taken to be in the pod or unit of any grant.
    fn workload(&self) -> Option<&Workload>;

    /// The root of each mount through which the caller can reach the source, relative to the
    /// source. It is empty if they are unknown, or if the caller could have made them itself.
    fn mount_roots(&self) -> Vec<PathBuf>;
}

/// A caller about which everything has been read already.
pub struct KnownViewer<'a> {
    credentials: &'a Credentials,
    workload: Option<&'a Workload>,
    pub mount_roots: Vec<PathBuf>,
}

impl<'a> KnownViewer<'a> {
    pub fn new(credentials: &'a Credentials, workload: Option<&'a Workload>) -> Self {
        Self { credentials, workload, mount_roots: Vec::new() }
    }
}

impl Viewer for KnownViewer<'_> {
    fn uid(&self) -> Uid {
        self.credentials.uid
    }

    fn gid(&self) -> Gid {
        self.credentials.gid
    }

    fn credentials(&self) -> Option<&Credentials> {
        Some(self.credentials)
    }

    fn workload(&self) -> Option<&Workload> {
        self.workload
    }

    fn mount_roots(&self) -> Vec<PathBuf> {
        self.mount_roots.clone()
    }
}

/// Where an inode is in the source.
#[derive(Clone)]
pub struct Location {
    pub path: PathBuf,
    /// The directories on the way, from the root of the source down to the inode's own.
    pub above: Vec<InodePerms>,
    /// The inode has left `path` for an unknown place, which no grant is known to cover.
    pub has_moved: bool,
}

impl Location {
    pub fn new(path: PathBuf, above: Vec<InodePerms>) -> Self {
        Self { path, above, has_moved: false }
    }
}

/// One inode, as the disk has it and as one caller is shown it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    pub disk: InodePerms,
    pub shown: InodePerms,
    /// Rule 3 applies: the caller is behind a closed directory, and gets only this much.
    pub limit: Option<Perms>,
    /// Explains a refusal, and decides nothing.
    pub other_workload: Option<Box<OtherWorkload>>,
}

/// A grant that names the caller and would give it more, but is for another pod or unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OtherWorkload {
    pub grant: String,
    pub gives: Perms,
    pub is_for: Workloads,
    pub caller: Uid,
    pub caller_is_in: Workload,
}

impl View {
    /// The view of a caller that no grant applies to.
    pub fn bare(disk: InodePerms) -> Self {
        Self { shown: disk.clone(), disk, limit: None, other_workload: None }
    }

    /// Whether the caller is behind a closed directory, and no grant covers the inode for it.
    pub fn is_closed(&self) -> bool {
        self.limit == Some(Perms::NONE)
    }
}

/// How the views of one inode can differ between callers. If they cannot, the kernel may cache it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sharing {
    /// A grant may give some caller more than the disk does.
    pub may_widen: bool,
    /// Rule 3 may give some caller less than the modes say.
    pub may_limit: bool,
    /// Rule 3 may give some caller nothing at all.
    pub may_close: bool,
}

impl Sharing {
    pub fn differs(self) -> bool {
        self.may_widen || self.may_limit
    }
}

impl Policy {
    pub fn sharing(&self, at: &Location, disk: &InodePerms) -> Sharing {
        let gives = |grant: &Grant| grant.gives(&at.path, disk).filter(|_| !at.has_moved);
        let for_everyone = disk.effective_acl().for_everyone();
        let widens = |grant: &Grant| {
            gives(grant).is_some_and(|perms| !for_everyone.contains(perms))
                && grant.principals().any(|principal| principal != Principal::User(disk.owner))
        };
        Sharing {
            may_widen: self.grants.iter().any(widens),
            may_limit: self.opening_the_way(at, disk).next().is_some(),
            may_close: self.opening_the_way(at, disk).any(|grant| gives(grant).is_none()),
        }
    }

    pub fn view(&self, caller: &impl Viewer, at: &Location, disk: InodePerms) -> View {
        if !self.sharing(at, &disk).differs() {
            return View::bare(disk);
        }
        let (applying, others): (Vec<_>, Vec<_>) = self
            .covering(&at.path, &disk)
            .filter(|(grant, _)| !at.has_moved && grant.names_viewer(caller))
            .partition(|(grant, _)| grant.applies_to(caller));
        let granted = applying.iter().map(|&(_, perms)| perms).fold(Perms::NONE, BitOr::bitor);
        let mut others = others.into_iter().filter(|_| caller.uid() != disk.owner);
        let other_workload =
            others.find(|(_, gives)| !granted.contains(*gives)).map(|(grant, gives)| {
                Box::new(OtherWorkload {
                    grant: grant.name.clone(),
                    gives,
                    is_for: grant.workloads.clone(),
                    caller: caller.uid(),
                    caller_is_in: caller.workload().cloned().unwrap_or_default(),
                })
            });

        // In a user namespace, a caller may have capabilities over any owner's files but root's.
        let is_limited = !(disk.owner == Uid::ROOT && exceeds_disk(caller, &disk, granted))
            && self.opening_the_way(at, &disk).any(|grant| grant.applies_to(caller))
            && is_behind_closed_directory(caller, at);
        let acl = match is_limited {
            true => Some(Acl {
                owner: disk.mode.owner() & granted,
                named: [(Principal::User(caller.uid()), granted)].into(),
                ..Acl::default()
            }),
            false => widened(caller, &disk, granted),
        };
        let shown = acl.map_or_else(|| disk.clone(), |acl| disk.with_acl(acl));
        View { disk, shown, limit: is_limited.then_some(granted), other_workload }
    }

    /// The grants that lead into the inode's directory, if that or one above it is closed to anyone.
    /// Like its name, the target of a symlink is part of the directory's listing.
    fn opening_the_way(&self, at: &Location, disk: &InodePerms) -> impl Iterator<Item = &Grant> {
        let is_open = |directory: &InodePerms| {
            directory.effective_acl().for_everyone().contains(Perms::EXECUTE)
        };
        let is_behind = disk.kind != FileKind::Symlink && !at.above.iter().all(is_open);
        let parent = at.path.parent().filter(|_| is_behind);
        parent
            .into_iter()
            .flat_map(|parent| self.grants.iter().filter(move |grant| grant.passes_through(parent)))
    }
}

/// Whether the caller's way to the inode leads through a directory that the disk closes to it.
fn is_behind_closed_directory(caller: &impl Viewer, at: &Location) -> bool {
    let may_search = |directory: &InodePerms| {
        let is_in_group =
            |credentials| verdict::check(directory, credentials, Perms::EXECUTE).allowed;
        verdict::may_execute_with_any_groups(directory, caller.uid())
            || caller.credentials().is_some_and(is_in_group)
    };
    let Some(depth) = at.above.iter().rposition(|directory| !may_search(directory)) else {
        return false;
    };
    // A container that has only a bind mount of something further down never passes that directory.
    let is_below = |root: &Path| root.iter().count() > depth;
    let roots = caller.mount_roots();
    let mut ways = roots.iter().filter(|root| at.path.starts_with(root)).peekable();
    ways.peek().is_none() || !ways.all(|root| is_below(root))
}

/// Whether `granted` is all that the disk could give the caller, or more, as with the usual driver.
/// Its groups and its way there then change nothing, and need not be read.
fn exceeds_disk(caller: &impl Viewer, disk: &InodePerms, granted: Perms) -> bool {
    let acl = disk.effective_acl();
    granted != Perms::NONE
        && granted.contains(acl.group_class() | acl.other)
        && ![disk.owner, Uid::ROOT].contains(&caller.uid())
}

/// The disk's ACL with `granted` added for the caller, unless that adds nothing.
fn widened(caller: &impl Viewer, disk: &InodePerms, granted: Perms) -> Option<Acl> {
    let mut acl = disk.effective_acl();
    // The kernel never reads an ACL for the owner.
    if caller.uid() == disk.owner || acl.for_everyone().contains(granted) {
        return None;
    }
    let (principal, kept) = match exceeds_disk(caller, disk, granted) {
        true => (Principal::User(caller.uid()), Perms::NONE),
        false => entry_to_extend(caller, disk, granted)?,
    };
    acl.named.insert(principal, kept | granted);
    acl.mask = Some(acl.group_class());
    (acl.entry_count() <= MAX_ENTRIES).then_some(acl)
}

/// The ACL entry that will carry a grant, and what it must keep. The kernel stops at an entry that
/// names the caller, so that entry has to hold all that the caller had. `None` if the disk gives
/// all of `granted` already.
fn entry_to_extend(
    caller: &impl Viewer,
    disk: &InodePerms,
    granted: Perms,
) -> Option<(Principal, Perms)> {
    let (user, acl) = (Principal::User(caller.uid()), disk.effective_acl());
    let create = Perms::WRITE | Perms::EXECUTE;
    let (principal, had, may_create) = match caller.credentials() {
        Some(credentials) if verdict::check(disk, credentials, granted).allowed => return None,
        Some(credentials) => {
            let may_create = verdict::check(disk, credentials, create).allowed;
            (user, verdict::allowed(disk, credentials), may_create)
        }
        // The kernel tries each group entry that matches, so one for the caller's own group leaves
        // it whatever its unknown groups have.
        None => {
            let has_entry = acl.named.contains_key(&user);
            let principal = if has_entry { user } else { Principal::Group(caller.gid()) };
            let had = acl.named.get(&principal).copied().unwrap_or(acl.for_everyone());
            (principal, had, had.contains(create))
        }
    };
    // Write without search changes nothing in a directory. With the granted search it would.
    let is_idle_write = disk.kind == FileKind::Directory && !may_create;
    Some((principal, if is_idle_write { had - Perms::WRITE } else { had }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Mode;
    use crate::policy::{Access, Pattern};

    fn inode(kind: FileKind, mode: u32) -> InodePerms {
        let (owner, group) = (Uid(0), Gid(7));
        InodePerms { kind, mode: Mode::new(mode), owner, group, links: 1, acl: None }
    }

    fn file(mode: u32) -> InodePerms {
        inode(FileKind::Regular, mode)
    }

    fn nobody(gid: u32) -> Credentials {
        Credentials::plain(Uid::NOBODY, Gid(gid))
    }

    /// The view of `a/b`, under a grant of `*/*` to nobody. `directory` is the mode of `a`.
    fn view(access: Access, caller: &KnownViewer, directory: u32, disk: InodePerms) -> View {
        let paths = vec![Pattern::new("*/*").unwrap()];
        let grant = Grant { access, ..Grant::execute("g".into(), vec![Uid::NOBODY], paths) };
        let above = [0o755, directory].map(|mode| inode(FileKind::Directory, mode)).into();
        Policy::new(vec![grant]).view(caller, &Location::new("a/b".into(), above), disk)
    }

    fn gets(access: Access, caller: &Credentials, directory: u32, disk: InodePerms) -> String {
        let view = view(access, &KnownViewer::new(caller, None), directory, disk);
        verdict::allowed(&view.shown, caller).to_string()
    }

    #[test]
    fn a_grant_opens_a_driver_to_its_user_alone() {
        assert_eq!(gets(Access::Execute, &nobody(1), 0o755, file(0o700)), "r-x");
        for uid in [0, 1234] {
            let caller = Credentials::plain(Uid(uid), Gid(7));
            let view = view(Access::Execute, &KnownViewer::new(&caller, None), 0o700, file(0o700));
            assert_eq!(view, View::bare(file(0o700)));
        }
    }

    #[test]
    fn nothing_is_added_where_it_must_not_or_need_not_be() {
        let linked = InodePerms { links: 2, ..file(0o550) };
        for disk in [file(0o600), file(0o755), linked, inode(FileKind::Fifo, 0o700)] {
            let caller = nobody(1);
            let view = view(Access::Execute, &KnownViewer::new(&caller, None), 0o755, disk.clone());
            assert_eq!(view, View::bare(disk));
        }
    }

    #[test]
    fn a_grant_adds_its_own_access_and_takes_none_away() {
        assert_eq!(gets(Access::Read, &nobody(1), 0o755, file(0o700)), "r--");
        assert_eq!(gets(Access::Read, &nobody(7), 0o755, file(0o730)), "rwx");
        assert_eq!(gets(Access::Execute, &nobody(1), 0o755, file(0o720)), "r-x");
        assert_eq!(gets(Access::Execute, &nobody(7), 0o755, file(0o702)), "r-x");
        assert_eq!(gets(Access::Execute, &nobody(1), 0o755, file(0o702)), "rwx");
    }

    #[test]
    fn behind_a_closed_directory_a_caller_gets_only_what_is_granted() {
        assert_eq!(gets(Access::Execute, &nobody(1), 0o750, file(0o644)), "---");
        assert_eq!(gets(Access::Execute, &nobody(1), 0o750, file(0o777)), "r-x");
        assert_eq!(gets(Access::Read, &nobody(1), 0o750, file(0o777)), "r--");
        // The directory is not closed to its group.
        assert_eq!(gets(Access::Execute, &nobody(7), 0o750, file(0o664)), "rw-");
    }

    #[test]
    fn a_bind_mount_counts_only_if_no_other_leads_through_the_closed_directory() {
        let credentials = nobody(1);
        let is_closed = |roots: &[&str]| {
            let mut caller = KnownViewer::new(&credentials, None);
            caller.mount_roots = roots.iter().map(PathBuf::from).collect();
            view(Access::Execute, &caller, 0o700, file(0o644)).is_closed()
        };
        assert!(!is_closed(&["a/b"]) && !is_closed(&["a/b", "other"]));
        assert!(is_closed(&["a"]) && is_closed(&["", "a/b"]) && is_closed(&["other/b"]));
    }
}
