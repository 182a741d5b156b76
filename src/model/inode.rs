//! An inode's type, owner, mode and ACL.

use super::{Acl, Gid, Mode, Perms, Uid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileKind {
    Regular,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

impl FileKind {
    pub fn from_st_mode(st_mode: u32) -> Self {
        match st_mode & libc::S_IFMT {
            libc::S_IFDIR => Self::Directory,
            libc::S_IFLNK => Self::Symlink,
            libc::S_IFIFO => Self::Fifo,
            libc::S_IFSOCK => Self::Socket,
            libc::S_IFCHR => Self::CharDevice,
            libc::S_IFBLK => Self::BlockDevice,
            _ => Self::Regular,
        }
    }
}

/// Everything about an inode that a permission check or a grant depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InodePerms {
    pub kind: FileKind,
    pub mode: Mode,
    pub owner: Uid,
    pub group: Gid,
    pub links: u32,
    pub acl: Option<Acl>,
}

impl InodePerms {
    /// An ACL that gives everyone what the inode gives, and that no wider mask would change.
    pub fn effective_acl(&self) -> Acl {
        let mask = self.mode.group();
        let mut acl = Acl::base(self.mode);
        // With an empty mask, the kernel ignores named entries and applies the `other` bits.
        if let Some(stored) = self.acl.as_ref().filter(|_| mask != Perms::NONE) {
            acl.group = stored.group & mask;
            acl.named = stored.named.iter().map(|(&who, &perms)| (who, perms & mask)).collect();
        }
        acl
    }

    /// The same inode with `acl`, and with the permission bits that follow from it.
    pub fn with_acl(&self, mut acl: Acl) -> Self {
        let mask = *acl.mask.insert(acl.group_class());
        let bits = acl.owner.bits() << 6 | mask.bits() << 3 | acl.other.bits();
        Self { mode: Mode::new(self.mode.bits() & !0o777 | bits), acl: Some(acl), ..*self }
    }
}
