//! Keeps a crash from repeating a change, or from reporting as failed a change that was made.
//!
//! The kernel sends the next daemon each request that the last one did not answer. A second mkdir
//! would fail with EEXIST, and a second append would write the data again. So before such a change
//! the daemon saves a number that the change will alter: the inode at a name, or a file's size.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::model::Requester;

/// A request's slot is used again only after this many others.
const SLOTS: u64 = 4096;

pub struct BegunChanges(File);

impl BegunChanges {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).open(path).map(Self)
    }

    /// Saves `now` for this request. If an earlier daemon had begun it, returns what that one saved.
    pub fn begin(&self, who: Requester, now: u64) -> u64 {
        let mut slot = [[0; 8]; 2];
        // The kernel's ids are even.
        let offset = who.request / 2 % SLOTS * size_of_val(&slot) as u64;
        let request = who.request.to_le_bytes();
        if self.0.read_exact_at(slot.as_flattened_mut(), offset).is_ok() && slot[0] == request {
            return u64::from_le_bytes(slot[1]);
        }
        // A full /run must not stop every change. It also stops a takeover, and `status` says so.
        _ = self.0.write_all_at([request, now.to_le_bytes()].as_flattened(), offset);
        now
    }

    /// Whether an earlier daemon has made this change, which alters the number that is `now`.
    pub fn is_done(&self, who: Requester, now: u64) -> bool {
        self.begin(who, now) != now
    }
}
