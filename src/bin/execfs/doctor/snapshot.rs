//! All that doctor knows about the host and one kind of plugin, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calls::{HungCall, LoggedCalls};
use super::finding::Check;
use crate::coverage::PrivilegedPlugin;
use crate::host::blindness::Blindness;
use crate::host::consumer::log::Run;
use crate::host::consumer::running::WaitedFor;
use crate::host::consumer::units::Unit;
use crate::host::consumer::{Consumer, ConsumerId, Program};
use crate::host::mount_status::{HostMounts, MountStatus};
use crate::host::mount_users::MountUser;
use crate::host::platform::Platform;
use crate::host::stale_source::StaleSource;
use crate::model::{Cause, Explanation, Gid, RawName, Uid};
use crate::plugin::layout::Listed;
use crate::plugin::logs::Event;
use crate::plugin::settings::runtime::Runtime;
use crate::plugin::settings::{Change, Unreadable};
use crate::plugin::{Defect, Kind, Reply, Secrets, reply};
use crate::run_as::{Limits, RunOutput};
use crate::sys::mountinfo::Mount;

#[derive(Default)]
pub struct Snapshot {
    pub kind: Kind,
    /// The real directory behind the one that the operator named.
    pub named_source: Option<PathBuf>,
    pub platform: Option<&'static Platform>,
    pub has_systemd: bool,
    pub host_name: String,
    pub kernel: KernelFacts,
    /// Only the mounts of this kind, unless the operator named a directory.
    pub host: HostMounts,
    /// By mount point, for each serving mount that is to be checked.
    pub serving: BTreeMap<PathBuf, MountFacts>,
    pub dead_binds: Vec<DeadBind>,
    /// The containers with an idmapped bind of a mount point, or of a consumer's directory.
    pub idmapped: BTreeMap<PathBuf, Vec<MountUser>>,
    /// The units that start consumers.
    pub units: Vec<UnitFacts>,
    pub failing_manager: Option<FailingManager>,
    /// Each consumer's process or unit, also if its directory is not known.
    pub programs: Vec<Program>,
    /// The container runtimes that are in use.
    pub runtimes: Vec<RuntimeFacts>,
    /// When a pod that still exists last got its network. Only read if an ADD has failed.
    pub last_add: Option<Timestamp>,
    /// What was and was not looked at, where the other facts do not show that.
    pub checks: Vec<Check>,
    pub running: Vec<Consumer>,
    pub unverified: Vec<ConsumerId>,
    /// The consumers to check, running or assumed.
    pub checked: Vec<ConsumerFacts>,
    /// The well-known plugin directories that exist.
    pub known_directories: Vec<&'static Path>,
    /// The plugins in each source that is well known, named, or read by a consumer.
    pub installed: BTreeMap<PathBuf, BTreeSet<RawName>>,
}

impl Snapshot {
    /// Whether no plugin is installed in any directory that we know of.
    pub fn has_no_plugin(&self) -> bool {
        self.installed.values().all(BTreeSet::is_empty)
    }

    /// The files that could not be read, each with the consumer that uses it.
    pub fn unreadable(&self) -> impl Iterator<Item = (&ConsumerId, &Unreadable)> {
        let programs = self.programs.iter().filter(|_| self.named_source.is_none());
        let of_settings =
            programs.filter_map(|program| Some((&program.label, program.settings.as_ref().err()?)));
        let of_plugins = self.checked.iter().flat_map(|ConsumerFacts { consumer, .. }| {
            consumer
                .configuration
                .iter()
                .flat_map(|own| &own.unreadable)
                .map(|file| (&consumer.label, file))
        });
        of_settings.chain(of_plugins)
    }

    pub fn checked_mounts(&self) -> impl Iterator<Item = &MountStatus> {
        let named = self.named_source.as_ref();
        self.host
            .mounts
            .iter()
            .filter(move |mount| named.is_none_or(|dir| dir.starts_with(&mount.source)))
    }
}

/// What consumers have logged, oldest first.
pub type Events = Vec<(Timestamp, Event)>;

pub struct UnitFacts {
    pub unit: Unit,
    /// No other process does its work.
    pub is_needed: bool,
    /// From its journal, if it has exited.
    pub runs: Vec<Run>,
    /// The kinds for which it would now give its kubelet another directory.
    pub changed_flags: Vec<Kind>,
}

/// A controller manager whose pod is in CrashLoopBackOff.
pub struct FailingManager {
    pub last_error: Option<String>,
}

pub struct RuntimeFacts {
    pub label: ConsumerId,
    pub started: Option<Timestamp>,
    pub restart_command: Option<String>,
    pub runtime: Runtime,
    /// A kubelet uses it, or the operator named it.
    pub is_required: bool,
    pub is_frozen: bool,
    /// One for each of its handlers' programs, or why that is not known. `None` if it is not running.
    pub programs: Option<Result<Vec<ProgramFacts>, String>>,
    pub events: Events,
}

/// A shim or an OCI runtime.
#[derive(Default, Serialize, Deserialize)]
pub struct ProgramFacts {
    pub failure: Option<Explanation>,
    pub changed: Option<Timestamp>,
}

#[derive(Default)]
pub struct KernelFacts {
    pub release: Option<(u32, u32)>,
    pub has_fuse: bool,
    pub is_selinux_enforcing: bool,
}

#[derive(Default)]
pub struct MountFacts {
    /// `None` if the source did not answer in time.
    pub granted_files: Option<Looked<Vec<GrantedFile>>>,
    /// The units in `Before=` of its unit, if it has one.
    pub starts_before: Option<Looked<Vec<String>>>,
    /// The systemd service that its daemon runs in.
    pub daemon_service: Option<String>,
    pub blindness: Option<Blindness>,
    pub has_replaced_binary: bool,
    pub stale_source: Option<Looked<StaleSource>>,
    pub privileged: Option<Looked<Vec<PrivilegedPlugin>>>,
    /// The oldest first.
    pub hung: Vec<HungCall>,
}

/// A fact, or why it could not be found out.
pub type Looked<T> = Result<T, String>;

/// A bind on the host, as for a subPath, of an execfs mount that has ended.
pub struct DeadBind {
    pub mount: Mount,
    pub users: Vec<MountUser>,
}

/// A file that a grant lets somebody execute, or a directory that could hold one.
#[derive(Serialize, Deserialize)]
pub struct GrantedFile {
    pub path: RawName,
    pub is_directory: bool,
    pub mode: u32,
    pub owner: Uid,
    pub group: Gid,
    /// Those who may write by the group bits or by the ACL.
    pub writing_users: Vec<Uid>,
    pub writing_groups: Vec<Gid>,
}

pub struct ConsumerFacts {
    pub consumer: Consumer,
    pub started: Option<Timestamp>,
    /// A kubelet's configuration file that has changed since it started.
    pub newer_settings: Option<Change>,
    pub scan: DirectoryScan,
    pub probe: Option<ProbeFacts>,
    pub calls: LoggedCalls,
    /// Since it started.
    pub events: Events,
    pub waiting: Vec<WaitedFor>,
}

/// The plugin directory, as one consumer sees it.
#[derive(Serialize, Deserialize)]
pub enum DirectoryScan {
    /// It is on an execfs mount that is stalled or dead.
    Skipped,
    TimedOut,
    Failed {
        errno: i32,
    },
    Listed {
        listing: Vec<Listed>,
        /// Its mode and owner, if the consumer may search it but not read it.
        unlistable: Option<String>,
        plugins: Vec<PluginFacts>,
    },
}

impl DirectoryScan {
    pub fn plugins(&self) -> &[PluginFacts] {
        match self {
            Self::Listed { plugins, .. } => plugins,
            _ => &[],
        }
    }

    pub fn has_installed_plugin(&self) -> bool {
        self.plugins().iter().any(|plugin| plugin.is_installed)
    }

    /// Relative to the plugin directory.
    pub fn runnable(&self) -> impl Iterator<Item = &RawName> {
        self.plugins().iter().filter(|plugin| plugin.failures.is_empty()).map(|plugin| &plugin.path)
    }
}

#[derive(Serialize, Deserialize)]
pub struct PluginFacts {
    /// Relative to the plugin directory.
    pub path: RawName,
    pub is_installed: bool,
    pub changed: Option<Timestamp>,
    /// Why an exec would fail; after a refusal, also why it would fail once it is allowed.
    pub failures: Vec<PredictedFailure>,
}

#[derive(Serialize, Deserialize)]
pub struct PredictedFailure {
    pub class: FailureClass,
    pub cause: Cause,
    pub detail: String,
    pub remedy: String,
    /// The file at fault: the host's path if it is in the plugin directory, else the consumer's.
    pub path: RawName,
    pub is_in_plugin_directory: bool,
}

/// The failures that doctor treats differently from `why`.
#[derive(Serialize, Deserialize)]
pub enum FailureClass {
    MissingPlugin,
    Noexec,
    NotExecutable {
        mode: u32,
    },
    /// `wanted` is the host's path that a grant must name.
    Refused {
        can_be_granted: bool,
        wanted: Option<RawName>,
    },
    Other,
}

pub struct ProbeFacts {
    pub verb: &'static str,
    pub limits: Limits,
    /// What confines the consumer and could not be applied to the probe.
    pub skipped_confinement: Vec<&'static str>,
    /// Nothing was run, since the consumer is confined and nothing shows that it is genuine.
    pub is_withheld: bool,
    pub runs: Vec<(RawName, RunOutput)>,
    /// Those in the consumer's environment.
    pub secrets: Secrets,
}

impl ProbeFacts {
    pub fn defect(&self, kind: Kind, run: &RunOutput) -> Option<Defect> {
        reply::judge(
            kind,
            &Reply {
                verb: Some(self.verb),
                api_version: None,
                status: &run.status,
                output: Some(&run.output),
                other_output: &run.stderr,
                secrets: &self.secrets.clone().with_output(&run.output).with_output(&run.stderr),
                limits: self.limits,
            },
        )
    }
}
