//! What is known about one consumer, as plain data.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;

use crate::host::mount_status::MountStatus;
use crate::host::mount_users::BindState;
use crate::model::{Pid, RawName, Uid, Workload};
use crate::plugin::settings::{Read, Settings};
use crate::plugin::{Configuration, ConsumerRole};
use crate::sys::mount::health::Health;
use crate::sys::mountinfo::Mount;

/// How a report names a consumer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ConsumerId {
    pub name: RawName,
    /// `None` for one that is only assumed.
    pub pid: Option<Pid>,
    pub uid: Uid,
    #[serde(flatten)]
    pub workload: Workload,
}

impl ConsumerId {
    /// Whether a process may be this consumer or its child: nothing that is known says otherwise.
    pub fn may_be(&self, uid: Uid, theirs: &Workload) -> bool {
        let ours = &self.workload;
        let is_unknown = |own: &Workload| own.pod.is_none() && own.unit.is_none();
        let is_same = ours.pod == theirs.pod && (ours.pod.is_some() || ours.unit == theirs.unit);
        uid == self.uid && (is_same || is_unknown(ours) || is_unknown(theirs))
    }
}

impl fmt::Display for ConsumerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (", self.name)?;
        self.pid.iter().try_for_each(|pid| write!(f, "pid {pid}, "))?;
        self.workload.describe().iter().try_for_each(|names| write!(f, "{names}, "))?;
        write!(f, "uid {})", self.uid)
    }
}

/// A process that runs plugins, or the unit of one that is not running.
pub struct Program {
    pub label: ConsumerId,
    pub started: Option<Timestamp>,
    /// The systemd service that runs it, unless it is in a container.
    pub service: Option<String>,
    /// `None` for one that is not running.
    pub restart_command: Option<String>,
    pub settings: Read<Settings>,
}

/// What is behind a consumer's plugin directory. Paths are the host's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSource {
    /// A directory of the host, with no execfs in between.
    HostDir(PathBuf),
    /// An execfs mount, which shows this directory.
    Execfs(PathBuf),
    /// A bind of a directory that the host has since removed.
    Removed,
    /// Nothing of the host's: a part of the container's own image, say.
    ContainerOnly,
}

/// Where a consumer has the inotify watch by which it notices a new plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    /// It is not known to have set one.
    None,
    /// Its directory did not answer, so the watches could not be compared with it.
    Unknown,
    Directory,
    /// On the source of its execfs mount. It is root, so it misses only the events for grants.
    Source,
    /// On the directory that was there before the execfs mount.
    Covered,
    /// On a mount that has ended or been unmounted, or on a directory that has been replaced.
    Lost,
}

impl Watch {
    pub fn is_stale(self) -> bool {
        matches!(self, Self::Covered | Self::Lost)
    }
}

#[derive(Clone)]
pub struct Consumer {
    pub label: ConsumerId,
    pub role: ConsumerRole,
    /// `None` if it runs whatever is in the directory, or if that is not known.
    pub configuration: Option<Configuration>,
    /// In its own root, and with no symlink.
    pub directory: PathBuf,
    /// The mount that it has there.
    pub mount: Option<Mount>,
    /// Of that mount if it is execfs, even if the host no longer has it.
    pub health: Option<Health>,
    pub backing: VolumeSource,
    /// The real directory, so that a mount and its source count as one.
    pub source: Option<PathBuf>,
    /// By mount point, for each of the host's execfs mounts that concerns it.
    pub holds: BTreeMap<PathBuf, BindState>,
    pub watch: Watch,
    /// `None` for one that is only assumed.
    pub restart_command: Option<String>,
    /// The systemd service that runs it, unless it is in a container.
    pub service: Option<String>,
}

impl VolumeSource {
    /// The host's path for the directory. For an execfs mount, that is in its source.
    pub fn host_directory(&self) -> Option<&Path> {
        match self {
            Self::HostDir(path) | Self::Execfs(path) => Some(path),
            Self::Removed | Self::ContainerOnly => None,
        }
    }
}

impl Consumer {
    /// The host's path for something in its directory, or its own if the host has none.
    pub fn on_host(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.backing.host_directory().unwrap_or(&self.directory).join(relative).iter().collect()
    }

    /// Whether it runs this plugin, as far as is known.
    pub fn needs(&self, plugin: &RawName) -> bool {
        self.configuration.as_ref().is_none_or(|own| own.plugin(plugin.as_path()).is_some())
    }

    pub fn hold(&self, mount: &MountStatus) -> Option<BindState> {
        self.holds.get(&mount.mountpoint).copied()
    }
}
