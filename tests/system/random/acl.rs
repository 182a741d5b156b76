//! POSIX ACLs, in code that shares nothing with execfs's own.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fastrand::Rng;
use rustix::fs::XattrFlags;
use rustix::io::{Errno, Result};

use super::{GIDS, UIDS, User, some};

pub const ACCESS: &str = "system.posix_acl_access";
pub const DEFAULT: &str = "system.posix_acl_default";

/// Whether `user` is shown the ACL that the disk has. On the disk, an empty mask gives the named
/// entries the `other` bits. Where a grant makes the kernel read such an ACL, it gets the mode's.
pub fn is_shown(inode: &Metadata, user: &User) -> bool {
    inode.mode() & 0o070 != 0 || inode.mode() & 0o007 == 0 || [0, inode.uid()].contains(&user.uid)
}

/// In the order that the kernel wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tag {
    Owner,
    User(u32),
    OwningGroup,
    Group(u32),
    Mask,
    Other,
}

#[derive(Clone, PartialEq)]
pub struct Acl(pub BTreeMap<Tag, u32>);

impl Acl {
    pub fn of_mode(mode: u32) -> Self {
        let shifts = [(Tag::Owner, 6), (Tag::OwningGroup, 3), (Tag::Other, 0)];
        Self(shifts.map(|(tag, shift)| (tag, mode >> shift & 7)).into())
    }

    pub fn random(random: &mut Rng) -> Self {
        let mut acl = Self::of_mode(random.u32(..0o1000));
        let users = some(random, &UIDS).into_iter().map(Tag::User);
        let groups = some(random, &GIDS).into_iter().map(Tag::Group);
        acl.0.extend(users.chain(groups).chain([Tag::Mask]).map(|tag| (tag, random.u32(..8))));
        acl
    }

    /// The access ACL of `path`, or the one that its mode stands for.
    pub fn read(path: &Path) -> Self {
        let mut bytes = [0; 256];
        let length = match rustix::fs::lgetxattr(path, ACCESS, &mut bytes) {
            Err(Errno::NODATA) => return Self::of_mode(path.metadata().unwrap().mode()),
            length => length.unwrap(),
        };
        let entry = |&[tag, _, bits, _, id @ ..]: &[u8; 8]| {
            let id = u32::from_le_bytes(id);
            let tags = [
                Tag::Owner,
                Tag::User(id),
                Tag::OwningGroup,
                Tag::Group(id),
                Tag::Mask,
                Tag::Other,
            ];
            (tags[tag.ilog2() as usize], bits.into())
        };
        Self(bytes[4..length].as_chunks().0.iter().map(entry).collect())
    }

    pub fn write(&self, path: &Path, name: &str) -> Result<()> {
        let entry = |(&tag, &bits): (&Tag, &u32)| match tag {
            Tag::Owner => [0x01 | bits << 16, u32::MAX],
            Tag::User(id) => [0x02 | bits << 16, id],
            Tag::OwningGroup => [0x04 | bits << 16, u32::MAX],
            Tag::Group(id) => [0x08 | bits << 16, id],
            Tag::Mask => [0x10 | bits << 16, u32::MAX],
            Tag::Other => [0x20 | bits << 16, u32::MAX],
        };
        let words = [2].into_iter().chain(self.0.iter().flat_map(entry));
        let bytes: Vec<_> = words.flat_map(u32::to_le_bytes).collect();
        rustix::fs::lsetxattr(path, name, &bytes, XattrFlags::empty())
    }
}

impl fmt::Debug for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
