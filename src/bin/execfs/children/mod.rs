//! The daemon's child processes. They run as root, but no caller can send them a request.
//!
//! A thread that waits for its own mount, or for a frozen disk, cannot be killed, and would keep a
//! dead daemon from exiting. So the daemon leaves such work to these, and never waits for them.

pub mod courier;
pub mod log_writer;

use std::fs::File;
use std::io;
use std::path::Path;

use crate::sys::atomic_write;

/// `execfs copy-inventory` saves the list of plugins, which is its standard input, beside the log.
pub fn copy_inventory(to: &Path) -> io::Result<()> {
    let write =
        |mut copy: &File| io::copy(&mut io::stdin(), &mut copy).and_then(|_| copy.sync_all());
    atomic_write::replace_with(to, 0o600, write).map(drop)
}
