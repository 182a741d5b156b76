//! Who needs a restart once a mount has come or gone.

use serde::Serialize;

use super::consumer::{ConsumerProcess, Watch, discover};
use super::mount_status::HostMounts;
use super::mount_table::MountTable;
use super::mount_users::{self, BindMatcher, BindState, MountTarget, MountUser};
use crate::daemon::control;
use crate::daemon::registry::MountRecord;
use crate::model::{Device, Result, Uid};
use crate::plugin::Kind;
use crate::proc::Process;
use crate::sys::mountinfo;

#[derive(Default, Serialize)]
pub struct Restarts {
    /// The containers that bind the directory and do not see what the host now sees there, and
    /// the consumers with a stale watch.
    pub needs_restart: Vec<MountUser>,
    /// The same for containers that mount a directory above it. Most of them never use it.
    pub mounts_parent: Vec<MountUser>,
}

impl Restarts {
    /// Also before the mount is made, if `target.live` is `None`.
    pub fn after_mount(kind: Kind, target: MountTarget) -> Result<Self> {
        Self::find(kind, target, BindState::Attached)
    }

    /// Also before the unmount. `live` is the mount's device, if a daemon goes on serving it.
    pub fn after_unmount(record: &MountRecord, live: Option<Device>) -> Result<Self> {
        let target = MountTarget { source: &record.source, mountpoint: &record.mountpoint, live };
        Self::find(record.kind, target, BindState::Bypassing)
    }

    /// Once the daemon of `record` has ended. A later mount may have taken its place by then.
    pub fn after_stop(record: &MountRecord) -> Result<Self> {
        let MountRecord { source, mountpoint, .. } = record;
        let later =
            mountinfo::on_top_at(mountpoint).filter(|mount| control::is_listening(mount.device));
        match later.map(|mount| mount.device) {
            None => Self::after_unmount(record, None),
            live => Self::after_mount(record.kind, MountTarget { source, mountpoint, live }),
        }
    }

    /// Whether any of them keeps the mount in use.
    pub fn is_held(&self) -> bool {
        let mut all = self.needs_restart.iter().chain(&self.mounts_parent);
        all.any(|user| user.hold == BindState::Attached && !user.stale_watch)
    }

    /// `of_host` is the hold that the host itself has afterwards.
    fn find(kind: Kind, target: MountTarget, of_host: BindState) -> Result<Self> {
        // With no mount's health, which is slow to learn of a frozen one.
        let host = HostMounts { table: MountTable::own()?, mounts: Vec::new() };
        let matcher = BindMatcher::new(target, &host.table);
        let mut holders = mount_users::find(target)?;
        // A restart would leave an idmapped one unable to start.
        holders.retain(|holder| holder.hold != of_host && !holder.is_idmapped);

        for ConsumerProcess { consumer, process, .. } in discover::all(kind, &host).consumers {
            let is_dead = || target.live.is_none();
            let hold = |mount| matcher.hold(mount, &consumer.directory, is_dead);
            let Some(hold) = consumer.mount.as_ref().and_then(hold) else { continue };
            let namespace = process.read_link("ns/mnt").ok();
            let is_its_namespace = |holder: &&mut MountUser| {
                Process::open(holder.pid).and_then(|first| first.read_link("ns/mnt")).ok()
                    == namespace
                    && (!holder.stale_watch || holder.pid == process.id)
            };
            // Root's watch on the source goes on working under a mount in place.
            let is_about_to_be_stale = consumer.watch == Watch::Directory
                && hold != of_host
                && (hold != BindState::Bypassing || consumer.label.uid != Uid::ROOT)
                && !consumer.mount.as_ref().is_some_and(|mount| mount.idmapped);
            if let Some(holder) = holders.iter_mut().find(is_its_namespace) {
                holder.mounts_parent = false;
            } else if consumer.watch.is_stale() || is_about_to_be_stale {
                let holder = MountUser::new(&process, hold, &consumer.directory);
                holders.push(MountUser { stale_watch: true, ..holder });
            }
        }
        let (mounts_parent, needs_restart) =
            holders.into_iter().partition(|holder| holder.mounts_parent);
        Ok(Self { needs_restart, mounts_parent })
    }
}
