//! A plain copy of the source that has the grants as real ACLs.
//!
//! `setfacl -m` would not do: it widens the mask for everyone whom the ACL already names.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};

use super::acl::{ACCESS, Acl, Tag};
use super::grants::{Policy, WRITE};
use super::walk;

/// Succeeds if, and only if, the caller can also read it.
const SCRIPT: &str = "#!/bin/sh\n";

/// Makes a directory, a FIFO or a script.
pub fn make(path: &Path, kind: FileType) {
    match kind {
        FileType::Directory => fs::create_dir(path).unwrap(),
        FileType::Fifo => rustix::fs::mkfifoat(CWD, path, Mode::empty()).unwrap(),
        _ => fs::write(path, SCRIPT).unwrap(),
    }
}

pub fn build(source: &Path, copy: &Path, policy: &Policy) {
    _ = fs::remove_dir_all(copy);
    for path in walk(source) {
        let (from, to) = (source.join(&path), copy.join(&path));
        let inode = from.symlink_metadata().unwrap();
        if inode.is_symlink() {
            symlink(from.read_link().unwrap(), to).unwrap();
            continue;
        }
        make(&to, FileType::from_raw_mode(inode.mode()));
        lchown(&to, Some(inode.uid()), Some(inode.gid())).unwrap();
        granted(Acl::read(&from), &inode, &policy.gives(&path, &inode)).write(&to, ACCESS).unwrap();
    }
}

fn granted(disk: Acl, inode: &Metadata, grants: &[(Tag, u32)]) -> Acl {
    let before = unmasked(&disk, inode.mode());
    let is_fallback = |tag: &Tag| matches!(tag, Tag::OwningGroup | Tag::Group(_) | Tag::Other);
    let fallbacks = before.iter().filter(|(tag, _)| is_fallback(tag));
    let everyone_has = fallbacks.fold(7, |common, (_, bits)| common & bits);

    let mut after = before.clone();
    for &(tag, bits) in grants {
        let is_needless = tag == Tag::User(inode.uid())
            || tag == Tag::Group(inode.gid()) && before[&Tag::OwningGroup] & bits == bits
            || before.get(&tag).unwrap_or(&everyone_has) & bits == bits;
        if !is_needless {
            *after.entry(tag).or_insert(everyone_has & !WRITE) |= bits;
        }
    }
    if after == before {
        return disk;
    }
    // No wider than it must be: root may run a file that has any execute bit, the mask's included.
    let masked = after.iter().filter(|(tag, _)| !matches!(tag, Tag::Owner | Tag::Other));
    after.insert(Tag::Mask, masked.fold(inode.mode() >> 3 & 7, |mask, (_, bits)| mask | bits));
    Acl(after)
}

/// Entries that give what `acl` gives, and need no mask.
fn unmasked(acl: &Acl, mode: u32) -> BTreeMap<Tag, u32> {
    let mask = mode >> 3 & 7;
    if mask == 0 {
        // The kernel then goes by the mode alone.
        return Acl::of_mode(mode).0;
    }
    let cut = |(&tag, &bits): (&Tag, &u32)| match tag {
        Tag::Mask => None,
        Tag::Owner | Tag::Other => Some((tag, bits)),
        _ => Some((tag, bits & mask)),
    };
    acl.0.iter().filter_map(cut).collect()
}
