//! What `execfs status` shows: each mount, with the consumers that hold it.

use std::path::Path;

use super::consumer::{Consumer, discover};
use super::features::{FEATURES, Feature};
use super::mount_status::{HostMounts, MountStatus};
use super::mount_users::BindState;
use super::stale_source::StaleSource;
use crate::model::Result;
use crate::plugin::Kind;
use crate::sys::mount::health::Health;

pub struct MountReport {
    pub mount: MountStatus,
    pub consumers: Vec<(Consumer, BindState)>,
    pub stale_source: Option<StaleSource>,
}

pub fn gather(dir: Option<&Path>) -> Result<Vec<MountReport>> {
    let host = HostMounts::gather(dir)?;
    let kinds = Kind::all().filter(|&kind| host.mounts.iter().any(|it| it.kind == kind));
    let found = kinds.flat_map(|kind| discover::all(kind, &host).consumers);
    let mut consumers: Vec<_> = found.map(|it| it.consumer).collect();
    // k3s is the kubelet and the controller manager.
    consumers.dedup_by(|a, b| a.label == b.label && a.directory == b.directory);
    let report = |mount| {
        let holders = consumers.iter().filter_map(|it| Some((it.clone(), it.hold(&mount)?)));
        let stale_source = StaleSource::find(&mount, &host.table);
        MountReport { consumers: holders.collect(), stale_source, mount }
    };
    Ok(host.mounts.into_iter().map(report).collect())
}

/// Whether there is a mount, and every mount is serving its source.
pub fn is_up(reports: &[MountReport]) -> bool {
    !reports.is_empty()
        && reports.iter().all(|it| it.mount.health == Health::Serving && it.stale_source.is_none())
}

impl MountReport {
    pub fn missing_features(&self) -> impl Iterator<Item = &'static Feature> {
        let status = self.mount.status();
        FEATURES.iter().filter(move |it| status.is_some_and(|status| !(it.is_in)(&status.features)))
    }
}
