//! Taking a mount away, from inside its daemon or from outside.

use super::control;
use super::registry::{self, Entry};
use crate::model::{Context, Device, Result, Text};
use crate::sys::mount;

/// Shows the real directory on the host again, at once, whatever state the mount is in. Whoever
/// holds the mount keeps it, and its daemon exits when the last of them has let go.
pub fn uncover(entry: &Entry) -> Result<()> {
    while entry.is_mounted() {
        mount::detach(&entry.mountpoint)
            .cannot(format_args!("unmount {}", Text::new(&entry.mountpoint)))?;
    }
    Ok(())
}

/// Removes the record that a dead daemon has left, once the mount point no longer leads there.
pub fn forget(entry: &Entry) -> Result<()> {
    let _lock = registry::lock()?;
    // The device number, and so the record, may have gone to a new mount meanwhile.
    let is_recorded = registry::all().contains(entry);
    if is_recorded && !entry.is_mounted() && !control::is_listening(entry.device) {
        entry.remove();
    }
    Ok(())
}

/// Ends the connection: every waiting caller is released, and every holder left with a dead mount.
/// `device` must be known to be in use by execfs, since the kernel gives the number out again.
pub fn abort(device: Device) -> Result<()> {
    match mount::abort_connection(device) {
        Err(nix::Error::ENOENT) => Ok(()),
        result => result.cannot("end the FUSE connection"),
    }
}
