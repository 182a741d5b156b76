//! The unit's `ExecStopPost=` script, which has to be there even if this binary goes missing.
//!
//! Without it, any failure stops the unit. A daemon with version 1 of the state does not write it,
//! so an upgrade must do so before `daemon-reload` gives that daemon the new unit.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use super::registry::RUN_DIR;
use crate::sys::atomic_write;

/// Does nothing once it has succeeded.
pub fn write() -> io::Result<()> {
    const SCRIPT: &[u8] = include_bytes!("../../systemd/stop-post");
    static IS_WRITTEN: AtomicBool = AtomicBool::new(false);
    let path = Path::new(RUN_DIR).join("stop-post");
    let is_current = || fs::read(&path).is_ok_and(|present| present == SCRIPT);
    if !IS_WRITTEN.load(Ordering::Relaxed) && !is_current() {
        fs::create_dir_all(RUN_DIR)
            .and_then(|()| atomic_write::replace(&path, 0o644, SCRIPT))
            // Another instance may have been writing it at the same time.
            .or_else(|error| if is_current() { Ok(()) } else { Err(error) })?;
    }
    IS_WRITTEN.store(true, Ordering::Relaxed);
    Ok(())
}
