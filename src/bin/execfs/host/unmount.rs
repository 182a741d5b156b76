//! Unmounting from outside the daemon, and finding who is left holding the mount.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::restarts::Restarts;
use crate::daemon::registry::{self, MountRecord};
use crate::daemon::{control, submounts, unmount};
use crate::model::{Context, Error, RawName, Result};
use crate::plugin::Kind;
use crate::sys::child::wait_until;
use crate::sys::mountinfo;

/// How long an idle daemon may take to flush its log and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Unmounted {
    pub restarts: Restarts,
    pub is_still_served: bool,
}

/// With `force`, also ends the FUSE connection, so that holders get ENOTCONN.
pub fn unmount(record: &MountRecord, force: bool) -> Result<Unmounted> {
    if !force && is_hidden(record) {
        let point = RawName::new(&record.mountpoint);
        return Err(Error::failed(format!("another mount hides the one at {point}"))
            .next("find it with `findmnt`, and unmount it first"));
    }
    if !force {
        require_no_mounts_on_top(record)?;
    }
    let is_served = || control::is_listening(record.device);
    if force && (record.is_mounted() || is_served()) {
        unmount::abort(record.device)?;
    }
    unmount::unmount_lazy(record)?;

    let live = (!force && is_served()).then_some(record.device);
    let restarts = Restarts::after_unmount(record, live)?;
    let is_still_served =
        if restarts.is_held() { is_served() } else { !wait_until(EXIT_TIMEOUT, || !is_served()) };
    if !is_still_served {
        remove_stale_record(record)?;
    }
    Ok(Unmounted { restarts, is_still_served })
}

/// An unmount would take those along, and a tmpfs would lose its files.
pub fn require_no_mounts_on_top(record: &MountRecord) -> Result<()> {
    let on_top = submounts::only_on_top(record).cannot("read the mount table")?;
    let Some(first) = on_top.first() else { return Ok(()) };
    let point = RawName::new(record.mountpoint.join(first));
    let message = format!("another filesystem is mounted at {point}, and would be unmounted too");
    Err(Error::failed(message).next(format!(
        "unmount it first, with `umount {}`; or stop the daemon, which moves it onto the real \
         directory",
        point.shell()
    )))
}

/// Whether it is still attached, but beneath a later mount at its mount point or above it.
fn is_hidden(record: &MountRecord) -> bool {
    let mut mounts = mountinfo::own().into_iter().flatten();
    !record.is_mounted()
        && mounts.any(|mount| {
            mount.is_execfs() && mount.device == record.device && mount.point == record.mountpoint
        })
}

/// The mount at `dir`, for when its record in /run is gone.
pub fn unrecorded(dir: &Path) -> Option<MountRecord> {
    let mount =
        mountinfo::on_top_at(&registry::resolve(dir)).filter(mountinfo::Mount::is_execfs)?;
    Some(MountRecord {
        device: mount.device,
        name: String::new(),
        kind: Kind::default(),
        source: mount.source,
        mountpoint: mount.point,
        log: PathBuf::new(),
        config_file: None,
    })
}

/// Removes the record that a dead daemon has left, once the mount point no longer leads there.
pub fn remove_stale_record(record: &MountRecord) -> Result<()> {
    let _lock = registry::lock()?;
    // The device number, and so the record, may have gone to a new mount meanwhile.
    let is_recorded = registry::all().contains(record);
    if is_recorded && !record.is_mounted() && !control::is_listening(record.device) {
        record.remove();
    }
    Ok(())
}
