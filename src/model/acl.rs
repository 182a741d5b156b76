//! POSIX access ACLs, and their form as an extended attribute.

use std::collections::BTreeMap;
use std::ffi::CStr;

use super::{Gid, Mode, Perms, Uid};

pub const ACCESS_XATTR: &CStr = c"system.posix_acl_access";

/// The kernel reads a FUSE inode's ACL into one page, which may be as small as 4 KiB.
pub const MAX_ENTRIES: usize = (4096 - 4) / 8;

const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;
const USER_OBJ: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP_OBJ: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

/// Whom a named entry, or a grant, is for. Sorts as the kernel wants its entries sorted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Principal {
    User(Uid),
    Group(Gid),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Acl {
    pub owner: Perms,
    pub group: Perms,
    pub other: Perms,
    pub mask: Option<Perms>,
    pub named: BTreeMap<Principal, Perms>,
}

impl Acl {
    /// The ACL that means the same as `mode`.
    pub fn base(mode: Mode) -> Self {
        Self { owner: mode.owner(), group: mode.group(), other: mode.other(), ..Self::default() }
    }

    pub fn decode(xattr: &[u8]) -> Option<Self> {
        let (version, entries) = xattr.split_first_chunk()?;
        let (entries, rest) = entries.as_chunks::<8>();
        if u32::from_le_bytes(*version) != VERSION || !rest.is_empty() {
            return None;
        }
        let (mut owner, mut group, mut other, mut mask) = (None, None, None, None);
        let mut named = BTreeMap::new();
        for &[t0, t1, perms, _, id @ ..] in entries {
            let perms = Perms::from_bits(perms.into());
            let id = u32::from_le_bytes(id);
            match u16::from_le_bytes([t0, t1]) {
                USER_OBJ => owner = Some(perms),
                GROUP_OBJ => group = Some(perms),
                OTHER => other = Some(perms),
                MASK => mask = Some(perms),
                // The kernel stores a repeated id. Keeping the first never gives more than it does.
                USER => _ = named.entry(Principal::User(Uid(id))).or_insert(perms),
                GROUP => _ = named.entry(Principal::Group(Gid(id))).or_insert(perms),
                _ => return None,
            }
        }
        (named.is_empty() || mask.is_some()).then_some(Self {
            owner: owner?,
            group: group?,
            other: other?,
            mask,
            named,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut entries = vec![
            (USER_OBJ, NO_ID, self.owner),
            (GROUP_OBJ, NO_ID, self.group),
            (OTHER, NO_ID, self.other),
        ];
        entries.extend(self.mask.map(|mask| (MASK, NO_ID, mask)));
        entries.extend(self.named.iter().map(|(principal, &perms)| match *principal {
            Principal::User(Uid(id)) => (USER, id, perms),
            Principal::Group(Gid(id)) => (GROUP, id, perms),
        }));
        entries.sort_by_key(|&(tag, id, _)| (tag, id));

        let mut xattr = VERSION.to_le_bytes().to_vec();
        for (tag, id, perms) in entries {
            xattr.extend(tag.to_le_bytes());
            xattr.extend([perms.bits() as u8, 0]);
            xattr.extend(id.to_le_bytes());
        }
        xattr
    }

    pub fn entry_count(&self) -> usize {
        3 + usize::from(self.mask.is_some()) + self.named.len()
    }

    /// All that the entries under the mask ask for.
    pub fn group_class(&self) -> Perms {
        self.named.values().fold(self.group, |all, &perms| all | perms)
    }

    /// What every entry gives, apart from the owner's. The mask is not applied.
    pub fn for_everyone(&self) -> Perms {
        self.named.values().fold(self.group & self.other, |common, &perms| common & perms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the kernel stores after `chmod 0550; setfacl -m u:65534:rx`.
    const STORED: &[u8] = b"\x02\0\0\0\x01\0\x05\0\xff\xff\xff\xff\x02\0\x05\0\xfe\xff\0\0\
        \x04\0\x05\0\xff\xff\xff\xff\x10\0\x05\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";

    #[test]
    fn reads_and_writes_the_kernels_bytes() {
        let acl = Acl::decode(STORED).unwrap();
        assert_eq!(acl.named[&Principal::User(Uid::NOBODY)], Perms::READ_EXECUTE);
        assert_eq!(acl.other, Perms::NONE);
        assert_eq!(acl.encode(), STORED);
    }

    #[test]
    fn refuses_every_truncation() {
        for length in 0..STORED.len() {
            assert_eq!(Acl::decode(&STORED[..length]), None, "{length} bytes");
        }
    }
}
