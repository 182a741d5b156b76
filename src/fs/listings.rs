//! Positions in a directory stream that stay valid without a descriptor, and across a takeover.
//!
//! On overlayfs, and on tmpfs before Linux 6.6, `d_off` counts entries, so it means something only
//! to the descriptor that returned it. There we list in the order of each name's hash, and the hash
//! is the position.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::Hasher;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use lru::LruCache;
use nix::Result;
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs};
use parking_lot::Mutex;

use super::handles::HandleId;
use crate::model::FileKind;
use crate::sys::dirents::{self, Dirent};

/// Set in each of our positions, so that none is 0, which stands for the start.
const HASHED: u64 = 1 << 62;
/// Beyond this many streams, a directory is read again for each request.
const STREAMS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

struct HashedEntry {
    position: u64,
    inode: u64,
    kind: Option<FileKind>,
    name: OsString,
}

/// The sorted entries of the directories that are being read.
pub struct Listings(Mutex<LruCache<HandleId, Arc<[HashedEntry]>>>);

impl Default for Listings {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(STREAMS)))
    }
}

impl Listings {
    /// Passes `add` the entries of `dir` after `position`, until it returns true for "full".
    pub fn read(
        &self,
        handle: HandleId,
        dir: &File,
        position: u64,
        mut add: impl FnMut(Dirent) -> bool,
    ) -> Result<()> {
        if has_stable_positions(dir)? {
            return dirents::read(dir, position, add);
        }
        // Position 0 is also rewinddir(3), which must show the directory as it is now.
        let kept = self.0.lock().pop(&handle).filter(|_| position != 0);
        let entries = kept.map_or_else(|| read_sorted(dir), Ok)?;
        let start = entries.partition_point(|entry| entry.position <= position);
        for &HashedEntry { position, inode, kind, ref name } in entries.iter().skip(start) {
            if add(Dirent { inode, next: position, kind, name }) {
                break;
            }
        }
        self.0.lock().put(handle, entries);
        Ok(())
    }

    pub fn remove(&self, handle: HandleId) {
        self.0.lock().pop(&handle);
    }
}

fn has_stable_positions(dir: &File) -> Result<bool> {
    let stable = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC];
    Ok(stable.contains(&fstatfs(dir)?.filesystem_type()))
}

fn read_sorted(dir: &File) -> Result<Arc<[HashedEntry]>> {
    let mut entries = Vec::new();
    dirents::read(dir, 0, |Dirent { inode, kind, name, .. }| {
        entries.push(HashedEntry { position: position_of(name), inode, kind, name: name.into() });
        false
    })?;
    entries.sort_unstable_by_key(|entry| entry.position);
    Ok(entries.into())
}

/// The next daemon must compute the same, whatever its version.
fn position_of(name: &OsStr) -> u64 {
    let hash = match name.as_bytes() {
        b"." => 0,
        b".." => 1,
        name => {
            #[expect(deprecated, reason = "the algorithm of DefaultHasher may change")]
            let mut hasher = std::hash::SipHasher::new();
            hasher.write(name);
            (hasher.finish() % HASHED).max(2)
        }
    };
    HASHED | hash
}
