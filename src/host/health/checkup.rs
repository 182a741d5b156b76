//! Every mount that is on this host, or should be.

use std::path::{Path, PathBuf};

use super::{Expected, Health, check, expected};
use crate::daemon::control::{self, Status};
use crate::daemon::registry::{self, Entry};
use crate::host::holders::Table;
use crate::model::{Device, Result, Text};

/// One mount, and how it is.
pub struct Checkup {
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    /// `None` for a mount that should be there, and has left no trace.
    pub device: Option<Device>,
    /// What its daemon recorded.
    pub entry: Option<Entry>,
    /// The enabled unit that makes it.
    pub unit: Option<String>,
    pub health: Health,
    /// The daemon's own account. It is not asked for if the mount is stalled or dead.
    pub daemon: Option<Result<Status>>,
}

/// One checkup for each mount point. With `dir`, which is resolved, only of the mounts that have
/// it as their source or mount point.
pub fn survey(dir: Option<&Path>) -> Result<Vec<Checkup>> {
    let (entries, units, table) = (registry::all(), expected(), Table::own()?);
    let recorded = entries.iter().map(|it| (&it.source, &it.mountpoint, Some(it.device)));
    let mut places: Vec<_> = recorded.collect();
    for mount in table.mounts.iter().filter(|mount| mount.is_execfs()) {
        if places.iter().all(|&(.., device)| device != Some(mount.device)) {
            places.push((&mount.source, &mount.point, Some(mount.device)));
        }
    }
    places.extend(units.iter().map(|it| (&it.source, &it.mountpoint, None)));
    places.retain(|&(source, point, _)| dir.is_none_or(|dir| dir == source || dir == point));

    let examine = |(source, mountpoint, device): (&PathBuf, &PathBuf, Option<Device>)| {
        let health = device.map_or(Ok(Health::Unmounted), |device| check(mountpoint, device))?;
        let may_answer = matches!(health, Health::Serving | Health::Unmounted);
        Ok(Checkup {
            source: source.clone(),
            mountpoint: mountpoint.clone(),
            device,
            entry: entries.iter().find(|entry| Some(entry.device) == device).cloned(),
            unit: units.iter().find(|unit| unit.mountpoint == *mountpoint).map(Expected::unit),
            health,
            daemon: device.filter(|_| may_answer).map(control::status),
        })
    };
    let mut checkups = places.into_iter().map(examine).collect::<Result<Vec<_>>>()?;
    // What is at a mount point now wins over what was there, and over what should be.
    checkups.sort_by_key(|checkup| (checkup.mountpoint.clone(), checkup.health));
    checkups.dedup_by(|a, b| a.mountpoint == b.mountpoint);
    Ok(checkups)
}

impl Checkup {
    pub fn status(&self) -> Option<&Status> {
        self.daemon.as_ref()?.as_ref().ok()
    }

    /// What its state means for callers.
    pub fn consequence(&self) -> &'static str {
        match self.health {
            Health::Serving => "requests are answered",
            Health::Stalled => "its daemon does not answer, so every caller waits",
            Health::Dead => {
                "its daemon has gone, so callers get \"Transport endpoint is not connected\""
            }
            Health::Unmounted => "callers get the bare directory, with no grant and no log",
        }
    }

    /// The commands that would have it serve again, in order.
    pub fn revival(&self) -> Vec<String> {
        if let Some(unit) = &self.unit {
            return vec![format!("systemctl restart {}", Text::new(unit).shell())];
        }
        let word = |path: &Path| Text::new(path).shell();
        let mut mount = format!("execfs mount {}", word(&self.source));
        if self.mountpoint != self.source {
            mount += &format!(" {}", word(&self.mountpoint));
        }
        if let Some(entry) = &self.entry {
            mount.extend(entry.config_file.iter().map(|file| format!(" --config {}", word(file))));
            mount += &format!(" --log {}", word(&entry.log));
        }
        let clear = format!("execfs unmount {}", word(&self.mountpoint));
        let is_in_the_way = self.health != Health::Unmounted;
        is_in_the_way.then_some(clear).into_iter().chain([mount + " &"]).collect()
    }
}
