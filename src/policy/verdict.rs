//! The kernel's permission check, as a pure function.
//!
//! The kernel enforces. This explains its verdict, and says what the disk gives a caller, to which
//! a grant may only add.

use std::ops::BitOr;

use crate::model::acl::Principal;
use crate::model::{Capabilities, Credentials, FileKind, InodePerms, Perms, Uid};

/// The mode bits, ACL entry or capability that decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Owner,
    Named(Principal),
    Group,
    Other,
    Capability,
}

#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub allowed: bool,
    pub rule: Rule,
}

/// Whether `caller` gets all of `want` on `inode`.
pub fn check(inode: &InodePerms, caller: &Credentials, want: Perms) -> Verdict {
    let (rule, perms) = applicable(inode, caller, want);
    if !perms.contains(want) && overrides(inode, caller.capabilities, want) {
        return Verdict { allowed: true, rule: Rule::Capability };
    }
    Verdict { allowed: perms.contains(want), rule }
}

/// All that `caller` gets on `inode`, when it asks for one permission at a time.
pub fn allowed(inode: &InodePerms, caller: &Credentials) -> Perms {
    let each = [Perms::READ, Perms::WRITE, Perms::EXECUTE].into_iter();
    each.filter(|&want| check(inode, caller, want).allowed).fold(Perms::NONE, BitOr::bitor)
}

/// What `uid` gets on `inode`, whichever groups it turns out to be in.
pub fn with_any_groups(inode: &InodePerms, uid: Uid) -> Perms {
    let acl = inode.effective_acl();
    match acl.named.get(&Principal::User(uid)) {
        _ if uid == inode.owner => acl.owner,
        Some(&own) => own,
        None => acl.for_everyone(),
    }
}

/// Whether `uid` may execute or search `inode`, whichever groups it turns out to be in.
pub fn may_execute_with_any_groups(inode: &InodePerms, uid: Uid) -> bool {
    with_any_groups(inode, uid).contains(Perms::EXECUTE)
}

fn applicable(inode: &InodePerms, caller: &Credentials, want: Perms) -> (Rule, Perms) {
    if caller.uid == inode.owner {
        return (Rule::Owner, inode.mode.owner());
    }
    let mask = inode.mode.group();
    // The kernel does not look at an ACL whose mask is empty.
    let acl = inode.acl.as_ref().filter(|_| mask != Perms::NONE);
    let named = acl.into_iter().flat_map(|acl| &acl.named).filter(|(who, _)| caller.is(**who));
    let mut entries: Vec<_> =
        named.map(|(&who, &perms)| (Rule::Named(who), perms & mask)).collect();
    if let Some(&user @ (Rule::Named(Principal::User(_)), _)) = entries.first() {
        return user;
    }
    if caller.is(Principal::Group(inode.group)) {
        entries.insert(0, (Rule::Group, acl.map_or(mask, |acl| acl.group & mask)));
    }
    let sufficient = entries.iter().find(|(_, perms)| perms.contains(want));
    sufficient.or(entries.first()).copied().unwrap_or((Rule::Other, inode.mode.other()))
}

fn overrides(inode: &InodePerms, held: Capabilities, want: Perms) -> bool {
    let is_directory = inode.kind == FileKind::Directory;
    let reads = if is_directory { !want.contains(Perms::WRITE) } else { want == Perms::READ };
    let can_run = is_directory || !want.contains(Perms::EXECUTE) || inode.mode.has_execute_bit();
    (reads && held.contains(Capabilities::DAC_READ_SEARCH))
        || (can_run && held.contains(Capabilities::DAC_OVERRIDE))
}
