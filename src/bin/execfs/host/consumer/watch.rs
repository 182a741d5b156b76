//! Whether a consumer's inotify watch is on the directory that it reads.
//!
//! A watch stays on the inode that it was set on, and ends with that filesystem (IN_UNMOUNT).
//! Kubernetes sets it once, so only a restart of the consumer moves it.

use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::facts::{Consumer, Watch};
use super::root::ProcessRoot;
use super::stat;
use crate::daemon::registry;
use crate::daemon_client::DaemonClient;
use crate::exec::SourceView;
use crate::host::mount_table::MountTable;
use crate::host::timeout::{SCAN_TIMEOUT, in_child};
use crate::model::{RawName, Uid};
use crate::plugin::ConsumerRole;
use crate::proc::Process;
use crate::sys::file;
use crate::sys::mount::health::Health;
use crate::sys::mountinfo::Mount;

/// An inode, as `/proc/PID/fdinfo` names it. The device is mountinfo's: on btrfs, stat's differs.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct WatchedInode {
    device: u32,
    number: u64,
}

/// A consumer's directory, and those that an execfs mount hides from it.
#[derive(Serialize, Deserialize)]
struct Directories {
    own: WatchedInode,
    source: Option<WatchedInode>,
    covered: Option<WatchedInode>,
}

pub fn find(
    consumer: &Consumer,
    process: &Process,
    root: &ProcessRoot,
    host: &MountTable,
) -> Watch {
    let instances = instances(process);
    if instances.is_empty() || matches!(consumer.health, Some(Health::Stalled | Health::Dead)) {
        return Watch::None;
    }
    let found = match in_child(SCAN_TIMEOUT, || directories(consumer, root, host)) {
        Ok(Some(found)) => found,
        // There is no directory to watch, which the scan reports.
        Ok(None) => return Watch::None,
        Err(_) => return Watch::Unknown,
    };
    let watches = |inode: Option<WatchedInode>| {
        instances.iter().flatten().any(|&watched| Some(watched) == inode)
    };
    let mounts = process.mounts().unwrap_or_default();
    let is_reachable =
        |inode: &WatchedInode| mounts.iter().any(|on| on.device.internal_number() == inode.device);
    let has_lost_instance = instances.iter().any(|watches| !watches.iter().any(is_reachable));
    if watches(Some(found.own)) {
        Watch::Directory
    } else if watches(found.source) && consumer.label.uid == Uid::ROOT {
        Watch::Source
    } else if watches(found.source) || watches(found.covered) {
        Watch::Covered
    } else if consumer.role == ConsumerRole::Kubelet || has_lost_instance {
        Watch::Lost
    } else {
        // A standby controller manager watches its certificates, and no plugin directory yet.
        Watch::None
    }
}

/// The watches of each inotify instance.
fn instances(process: &Process) -> Vec<Vec<WatchedInode>> {
    let parse = |line: &str| {
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
        Some(WatchedInode {
            device: u32::from_str_radix(field("sdev:")?, 16).ok()?,
            number: u64::from_str_radix(field("ino:")?, 16).ok()?,
        })
    };
    let read = |(fd, link): (u32, RawName)| {
        (link.as_bytes() == b"anon_inode:inotify").then_some(())?;
        let info = process.read(&format!("fdinfo/{fd}")).ok()?;
        Some(String::from_utf8_lossy(&info).lines().filter_map(parse).collect())
    };
    stat::descriptors(process).into_iter().filter_map(read).collect()
}

/// This may hang.
fn directories(consumer: &Consumer, root: &ProcessRoot, host: &MountTable) -> Option<Directories> {
    let on =
        |mount: &Mount, number| WatchedInode { device: mount.device.internal_number(), number };
    let mount = consumer.mount.as_ref()?;
    let own = file::stat_cached(root.open_path(&consumer.directory).ok()?, "".as_ref()).ok()?;
    let source = || {
        let path = consumer.backing.host_directory().filter(|_| mount.is_execfs())?;
        let below = path.strip_prefix(&mount.source).ok()?.as_os_str();
        let daemon = DaemonClient::connect(mount.device).ok()?;
        Some(on(host.mount_beneath(path)?, file::stat_cached(daemon.source(), below).ok()?.inode))
    };
    let covered = || {
        let point =
            registry::all().into_iter().find(|record| record.device == mount.device)?.mountpoint;
        Some(on(host.mount_beneath(&point)?, covered_inode(&point)?))
    };
    Some(Directories { own: on(mount, own.inode), source: source(), covered: covered() })
}

/// getdents64(2) does not cross a mount point.
fn covered_inode(point: &Path) -> Option<u64> {
    let mut entries = fs::read_dir(point.parent()?).ok()?.flatten();
    entries.find(|entry| entry.path() == point).map(|entry| entry.ino())
}
