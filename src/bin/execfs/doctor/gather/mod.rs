//! Reading the host into a [`Snapshot`].
//!
//! A plugin directory is only touched in a child process, so a stalled mount is a fact and not a
//! hang. Nothing is changed, and only [`probe`] runs a plugin.

mod calls;
mod mounts;
mod plugins;
mod probe;
mod programs;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::mem::take;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::finding::{Check, Subject};
use super::snapshot::{ConsumerFacts, Events, KernelFacts, Snapshot};
use crate::host::consumer::discover::{self, Discovered};
use crate::host::consumer::units::{self, Unit, UnitState};
use crate::host::consumer::{Consumer, ConsumerProcess, Program, kind, running, source_behind};
use crate::host::mount_status::{HostMounts, MountStatus};
use crate::host::mount_table::MountTable;
use crate::host::systemd::InstallRoot;
use crate::host::{mount_users, platform, timeout};
use crate::model::{Credentials, Gid, Pid, Result, reason, word};
use crate::plugin::logs::Event;
use crate::plugin::{ConsumerRole, Kind};
use crate::sys::mount::health::Health;
use crate::sys::pidfd::kernel_release;
use programs::{Endpoints, Logs, RuntimeUse};

pub struct DoctorOptions {
    pub kind: Option<Kind>,
    /// With no symlink in it.
    pub directory: Option<PathBuf>,
    pub pid: Option<Pid>,
    /// Run each plugin, for at most this long.
    pub probe: Option<Duration>,
}

/// One for each kind to check. There is none if the kind of the named directory is not known.
pub fn snapshots(options: &DoctorOptions) -> Result<Vec<Snapshot>> {
    let mut checks = Vec::new();
    let units = if options.pid.is_some() { Ok(Vec::new()) } else { units::wanted_after_trial() };
    let units = units.unwrap_or_else(|error| {
        checks.push(Check::not_made(Subject::Consumers, "the consumers' units", reason(error)));
        Vec::new()
    });
    let platform = platform::detect().unwrap_or_else(|error| {
        checks.push(Check::not_made(
            Subject::Consumers,
            "which distribution this is",
            reason(error),
        ));
        None
    });
    let host = HostMounts::gather(None)?;
    let mut found =
        BTreeMap::from_iter(Kind::all().map(|kind| (kind, discover(kind, &units, &host))));
    let mounts = Vec::from_iter(
        host.mounts.iter().map(|mount| (mount, kinds_of_mount(mount, &found, &host))),
    );
    let kinds = kinds(options, &found, &host);
    let mut endpoints = found.get(&Kind::FlexVolume).map(Endpoints::of).unwrap_or_default();
    if let Some(pid) = options.pid {
        let named =
            |&kind| Ok((kind, discover::named(kind, pid, options.directory.as_deref(), &host)?));
        found = kinds.iter().map(named).collect::<Result<_>>()?;
        endpoints = Endpoints::default();
    }

    let mut logs = Logs::default();
    let mut units = programs::units(&units, &kinds, &found, &endpoints, &mut logs);
    let pod_events = logs.events_of_pods(&found, &endpoints);
    let mut dead_binds = mounts::dead_binds(&host)?;
    let mut snapshots = Vec::new();
    for kind in kinds {
        let own =
            mounts.iter().filter(|(_, kinds)| kinds.contains(&kind) || options.directory.is_some());
        let mounts = own.map(|&(mount, _)| mount.clone()).collect();
        let mut snapshot = Snapshot {
            kind,
            named_source: options.directory.as_deref().map(source_behind),
            platform,
            has_systemd: InstallRoot::HOST.has_systemd(),
            host_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            kernel: kernel(),
            host: HostMounts { table: MountTable::own()?, mounts },
            known_directories: platform::existing_directories(kind),
            // These are about the host, and go with the first kind.
            dead_binds: take(&mut dead_binds),
            units: take(&mut units),
            checks: take(&mut checks),
            ..Snapshot::default()
        };
        let found = found.remove(&kind).unwrap_or_default();
        if kind == Kind::FlexVolume {
            snapshot.failing_manager = programs::failing_manager(&found, &pod_events, &mut logs);
        }
        let mut reader = ConsumerReader {
            options,
            endpoints: &endpoints,
            pod_events: &pod_events,
            logs: &mut logs,
        };
        reader.add(found, &mut snapshot)?;
        snapshot.checks.append(&mut logs.checks);
        add_directories(&mut snapshot)?;
        snapshots.push(snapshot);
    }
    Ok(snapshots)
}

/// The running consumers, and those of the units that are not running.
fn discover(kind: Kind, units: &[Unit], host: &HostMounts) -> Discovered {
    let mut found = discover::all(kind, host);
    let has_no_process = |unit: &&Unit| {
        !matches!(unit.state, UnitState::Running(_))
            && found.programs.iter().all(|program| program.service.as_ref() != Some(&unit.name))
    };
    let stopped = discover::stopped(
        kind,
        &Vec::from_iter(units.iter().filter(has_no_process).cloned()),
        host,
    );
    found.programs.extend(stopped.programs);
    found.consumers.extend(stopped.consumers);
    found
}

fn consumers(found: &BTreeMap<Kind, Discovered>) -> impl Iterator<Item = (Kind, &Consumer)> {
    found.iter().flat_map(|(&kind, found)| {
        found.consumers.iter().map(move |process| (kind, &process.consumer))
    })
}

/// A mount that was given no kind may be over plugins of any, and one directory may hold two.
fn kinds_of_mount(
    mount: &MountStatus,
    found: &BTreeMap<Kind, Discovered>,
    host: &HostMounts,
) -> Vec<Kind> {
    let mut kinds = kind::all_of_directory(&mount.source, consumers(found), host);
    kinds.extend(Some(mount.kind).filter(|&own| own != Kind::default()));
    kinds
}

fn kinds(
    options: &DoctorOptions,
    found: &BTreeMap<Kind, Discovered>,
    host: &HostMounts,
) -> Vec<Kind> {
    let of_named = |kind| Some((kind, discover::named(kind, options.pid?, None, host).ok()?));
    match (options.kind, &options.directory, options.pid) {
        (Some(kind), ..) => vec![kind],
        (None, Some(dir), _) => {
            let named = Kind::all().filter_map(of_named).collect();
            kind::all_of_directory(dir, consumers(&named).chain(consumers(found)), host)
        }
        (None, None, Some(_)) => {
            let kinds = Vec::from_iter(Kind::all().filter_map(of_named).map(|(kind, _)| kind));
            // Any one gives the error.
            if kinds.is_empty() { vec![Kind::default()] } else { kinds }
        }
        (None, None, None) => Kind::all().collect(),
    }
}

/// Chooses the consumers of one kind to check, and gathers the facts about each.
struct ConsumerReader<'a> {
    options: &'a DoctorOptions,
    endpoints: &'a Endpoints,
    pod_events: &'a Events,
    logs: &'a mut Logs,
}

impl ConsumerReader<'_> {
    fn add(&mut self, found: Discovered, snapshot: &mut Snapshot) -> Result<()> {
        let Discovered { mut consumers, programs, unverified } = found;
        let DoctorOptions { kind, directory, pid, .. } = self.options;
        // The networks of a runtime that serves no kubelet are left over from something else.
        for program in
            programs.iter().filter(|program| self.use_of(program) == Some(RuntimeUse::Unused))
        {
            let own =
                consumers.iter_mut().filter(|process| process.consumer.label == program.label);
            own.for_each(|process| process.consumer.configuration = Some(Default::default()));
        }
        let running = consumers
            .iter()
            .map(|process| &process.consumer)
            .filter(|consumer| consumer.label.pid.is_some());
        snapshot.running = running.cloned().collect();
        snapshot.unverified = unverified;

        let is_asked_for = kind.is_some() || directory.is_some() || pid.is_some();
        let is_any_running = snapshot.running.iter().any(is_in_use);
        consumers.retain(|ConsumerProcess { consumer, .. }| {
            // A consumer with no hostPath is kept too: the missing hostPath may be the fault.
            let reads = |named| {
                pid.is_some() || consumer.source.as_ref().is_none_or(|source| source == named)
            };
            (is_asked_for || is_in_use(consumer))
                && (consumer.label.pid.is_some() || !is_any_running)
                && snapshot.named_source.as_ref().is_none_or(reads)
        });
        // A guess at the directory would blame a host whose consumer reads another.
        let is_unknown =
            directory.is_none() && programs.iter().any(|program| program.settings.is_err());
        if consumers.is_empty() && !is_unknown && pid.is_none() {
            consumers = assumed_consumers(directory.as_deref(), is_asked_for, snapshot)?;
        }
        for process in consumers {
            let program = programs.iter().find(|program| program.label == process.consumer.label);
            let facts = self.facts(process, program, snapshot)?;
            snapshot.checked.push(facts);
        }
        if snapshot.kind == Kind::Cni {
            snapshot.checks.extend(self.endpoints.unknown_runtimes(&programs));
            let has_failed = |(_, event): &(_, Event)| event.failed_kind() == Some(Kind::Cni);
            snapshot.last_add = self
                .pod_events
                .iter()
                .any(has_failed)
                .then(programs::last_successful_add)
                .flatten();
        }
        for mut program in programs {
            self.add_runtime(&mut program, snapshot);
            snapshot.programs.push(program);
        }
        Ok(())
    }

    fn use_of(&self, program: &Program) -> Option<RuntimeUse> {
        Some(self.endpoints.use_of(programs::runtime_of(program)?))
    }

    fn facts(
        &mut self,
        process: ConsumerProcess,
        program: Option<&Program>,
        snapshot: &mut Snapshot,
    ) -> Result<ConsumerFacts> {
        let kind = snapshot.kind;
        let scan = plugins::scan(kind, &process)?;
        let probe = match self.options.probe {
            Some(time) => probe::run(kind, &process, &scan, time, self.options.pid.is_some())?,
            None => None,
        };
        let label = &process.consumer.label;
        let mut waiting = Vec::new();
        if label.pid.is_some() {
            let what = format!("the calls that {} is waiting for", label.name);
            match running::calls(kind, &process) {
                Ok(calls) => {
                    waiting = calls;
                    snapshot.checks.push(Check::made(Subject::RunningCalls, what));
                }
                Err(error) => snapshot.checks.push(Check::not_made(
                    Subject::RunningCalls,
                    &what,
                    reason(error),
                )),
            }
        }
        let events = match program {
            Some(program) if kind == Kind::FlexVolume => self.logs.events_of(program),
            Some(program) => programs::since(program.started, self.pod_events),
            None => Events::new(),
        };
        let consumer = process.consumer;
        let calls = calls::read(kind, &consumer, &scan, &snapshot.host);
        let started = program.and_then(|program| program.started);
        let changed = program.and_then(|program| program.settings.as_ref().ok()?.changed.clone());
        let is_kubelet = consumer.role == ConsumerRole::Kubelet;
        let newer_settings =
            changed.filter(|change| is_kubelet && started.is_some_and(|time| change.time > time));
        Ok(ConsumerFacts { consumer, started, newer_settings, scan, probe, calls, events, waiting })
    }

    fn add_runtime(&self, program: &mut Program, snapshot: &mut Snapshot) {
        let mut consumers = snapshot.checked.iter().map(|facts| &facts.consumer);
        let own = consumers.find(|consumer| consumer.label == program.label);
        let is_required = match self.use_of(program) {
            _ if self.options.directory.is_some() && own.is_none() => return,
            Some(RuntimeUse::Required) => true,
            Some(RuntimeUse::Unknown) if self.options.pid.is_some() => true,
            Some(RuntimeUse::Unknown) if own.is_some_and(is_in_use) => false,
            _ => return,
        };
        if let Some(runtime) =
            program.settings.as_mut().ok().and_then(|settings| settings.runtime.take())
        {
            snapshot.runtimes.push(programs::runtime(
                program,
                runtime,
                is_required,
                self.pod_events,
            ));
        }
    }
}

/// Adds what is in each directory that may matter, and the facts about the mounts.
fn add_directories(snapshot: &mut Snapshot) -> Result<()> {
    for source in sources_to_compare(snapshot) {
        match plugins::installed_in(snapshot.kind, &source) {
            Ok(plugins) => _ = snapshot.installed.insert(source, plugins),
            Err(why) => {
                let what = format!("which plugins are in {}", word(source));
                snapshot.checks.push(Check::not_made(Subject::Plugins, &what, why));
            }
        }
    }
    let serving = snapshot.checked_mounts().filter(|mount| mount.health == Health::Serving);
    let facts =
        serving.map(|mount| Ok((mount.mountpoint.clone(), mounts::facts(mount, &snapshot.host)?)));
    snapshot.serving = facts.collect::<Result<_>>()?;
    let read = snapshot.checked.iter().filter_map(|facts| facts.consumer.backing.host_directory());
    let directories: BTreeSet<_> = read.chain(snapshot.serving.keys().map(Path::new)).collect();
    let idmapped = directories.into_iter().map(|dir| Ok((dir.into(), mount_users::idmapped(dir)?)));
    snapshot.idmapped = idmapped.collect::<Result<_>>()?;
    Ok(())
}

/// A container runtime has a plugin directory even if it never makes a network.
fn is_in_use(consumer: &Consumer) -> bool {
    consumer.configuration.as_ref().is_none_or(|own| !own.is_empty()) || !consumer.holds.is_empty()
}

/// The usual consumer for the named directory, or for each likely one.
fn assumed_consumers(
    named: Option<&Path>,
    is_asked_for: bool,
    snapshot: &Snapshot,
) -> Result<Vec<ConsumerProcess>> {
    let protocol = snapshot.kind.protocol();
    let usual = protocol.usual_user;
    let mounts = snapshot.host.mounts.as_slice();
    let directories = match (named, mounts) {
        (Some(dir), _) => {
            let mount = mounts.iter().find(|mount| mount.source == dir);
            vec![mount.map_or(dir, |mount| &mount.mountpoint)]
        }
        // Where a consumer runs only what it is configured to, files alone do not show any use.
        (None, []) if is_asked_for || protocol.consumer_watches_directory => {
            snapshot.known_directories.clone()
        }
        (None, _) => mounts.iter().map(|mount| mount.mountpoint.as_path()).collect(),
    };
    let assume = |dir: &Path| {
        let status =
            mounts.iter().find(|mount| mount.mountpoint == dir).and_then(MountStatus::status);
        let granted =
            status.iter().flat_map(|status| &status.config.grants).flat_map(|grant| &grant.users);
        // If the policy is not for the usual user, the consumer will be one that it names.
        let uid = granted.copied().min_by_key(|&uid| uid != usual).unwrap_or(usual);
        discover::assumed(snapshot.kind, Credentials::plain(uid, Gid(uid.0)), dir, &snapshot.host)
    };
    directories.into_iter().map(assume).collect()
}

/// The directories that consumers read, and the others in which plugins may have been installed.
fn sources_to_compare(snapshot: &Snapshot) -> BTreeSet<PathBuf> {
    let mut sources: BTreeSet<_> =
        snapshot.running.iter().filter_map(|consumer| consumer.source.clone()).collect();
    if !snapshot.running.is_empty() || !snapshot.programs.is_empty() {
        let known = snapshot.known_directories.iter();
        sources.extend(known.map(|dir| source_behind(&timeout::resolve(dir))));
        sources.extend(snapshot.named_source.clone());
    }
    for mount in snapshot.host.mounts.iter().filter(|mount| plugins::is_down(mount.health)) {
        sources.retain(|source| !source.starts_with(&mount.mountpoint));
    }
    sources
}

fn kernel() -> KernelFacts {
    let enforce = fs::read("/sys/fs/selinux/enforce");
    KernelFacts {
        release: kernel_release(),
        has_fuse: fs::metadata("/dev/fuse").is_ok_and(|device| device.file_type().is_char_device()),
        is_selinux_enforcing: enforce.is_ok_and(|mode| mode.starts_with(b"1")),
    }
}
