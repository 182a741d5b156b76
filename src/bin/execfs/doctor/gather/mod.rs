//! Reading the host into a [`Snapshot`].
//!
//! A plugin directory is only touched in a child process, so a stalled mount is a fact and not a
//! hang. Nothing is changed, and only [`probe`] runs a plugin.

mod calls;
mod mounts;
mod plugins;
mod probe;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::snapshot::{ConsumerFacts, KernelFacts, Snapshot};
use crate::host::consumer::{Consumer, ConsumerProcess, discover, kind, source_behind};
use crate::host::mount_status::{HostMounts, MountStatus};
use crate::host::mount_table::MountTable;
use crate::host::systemd::InstallRoot;
use crate::host::{mount_users, platform, timeout};
use crate::model::{Credentials, Gid, Pid, Result};
use crate::plugin::Kind;
use crate::sys::mount::health::Health;
use crate::sys::pidfd::kernel_release;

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
    let mut host = HostMounts::gather(None)?;
    let mut dead_binds = mounts::dead_binds(&host)?;
    // A mount that was given no kind may be over plugins of any.
    let is_unsure = |it: &MountStatus| it.kind == Kind::default() && it.health == Health::Serving;
    let kind_of = |it| is_unsure(it).then(|| kind::of_directory(&it.source, None, &host))?;
    let found: Vec<_> = host.mounts.iter().map(kind_of).collect();
    host.mounts.iter_mut().zip(found).for_each(|(it, kind)| it.kind = kind.unwrap_or(it.kind));
    let mut snapshots = Vec::new();
    for kind in kinds(options, &host) {
        let is_own = |it: &mut MountStatus| it.kind == kind || options.directory.is_some();
        let mounts = host.mounts.extract_if(.., is_own).collect();
        let snapshot = snapshot(options, kind, HostMounts { table: MountTable::own()?, mounts })?;
        snapshots.push(Snapshot { dead_binds: std::mem::take(&mut dead_binds), ..snapshot });
    }
    Ok(snapshots)
}

fn kinds(options: &DoctorOptions, host: &HostMounts) -> Vec<Kind> {
    match (options.kind, &options.directory, options.pid) {
        (Some(kind), ..) => vec![kind],
        (None, Some(dir), pid) => Vec::from_iter(kind::of_directory(dir, pid, host)),
        (None, None, Some(pid)) => {
            let runs = |&kind: &Kind| discover::named(kind, pid, None, host).is_ok();
            let kinds: Vec<_> = Kind::all().filter(runs).collect();
            // Any one gives the error.
            if kinds.is_empty() { vec![Kind::default()] } else { kinds }
        }
        (None, None, None) => Kind::all().collect(),
    }
}

fn snapshot(options: &DoctorOptions, kind: Kind, host: HostMounts) -> Result<Snapshot> {
    let (directory, pid) = (options.directory.as_deref(), options.pid);
    let found = match pid {
        Some(pid) => discover::named(kind, pid, directory, &host)?,
        None => discover::all(kind, &host),
    };
    let mut snapshot = Snapshot {
        kind,
        named_source: directory.map(source_behind),
        platform: platform::detect(),
        has_systemd: InstallRoot::HOST.has_systemd(),
        host_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
        kernel: kernel(),
        host,
        running: found.consumers.iter().map(|it| it.consumer.clone()).collect(),
        unverified: found.unverified,
        known_directories: platform::existing_directories(kind),
        ..Snapshot::default()
    };

    let mut checked = found.consumers;
    if checked.is_empty() {
        checked = discover::stopped(kind, &snapshot.host);
    }
    let is_asked_for = options.kind.is_some() || directory.is_some() || pid.is_some();
    checked.retain(|it| is_asked_for || is_in_use(&it.consumer));
    if let (Some(named), None) = (&snapshot.named_source, pid) {
        // A consumer with no hostPath is kept too: the missing hostPath may be the fault.
        checked.retain(|it| it.consumer.source.as_ref().is_none_or(|source| source == named));
    }
    if checked.is_empty() {
        checked = assumed_consumers(directory, is_asked_for, &snapshot)?;
    }
    for process in checked {
        let scan = plugins::scan(kind, &process)?;
        let probe = match options.probe {
            Some(time) => probe::run(kind, &process, &scan, time, pid.is_some())?,
            None => None,
        };
        let consumer = process.consumer;
        let calls = calls::read(kind, &consumer, &scan, &snapshot.host);
        snapshot.checked.push(ConsumerFacts { consumer, scan, probe, calls });
    }
    for source in sources_to_compare(&snapshot) {
        let plugins = plugins::installed_in(kind, &source)?;
        snapshot.installed.extend(plugins.map(|plugins| (source, plugins)));
    }
    let serving = snapshot.checked_mounts().filter(|it| it.health == Health::Serving);
    let facts = serving.map(|it| Ok((it.mountpoint.clone(), mounts::facts(it, &snapshot.host)?)));
    snapshot.serving = facts.collect::<Result<_>>()?;
    let read = snapshot.checked.iter().filter_map(|it| it.consumer.backing.host_directory());
    let directories: BTreeSet<_> = read.chain(snapshot.serving.keys().map(Path::new)).collect();
    let idmapped = directories.into_iter().map(|dir| Ok((dir.into(), mount_users::idmapped(dir)?)));
    snapshot.idmapped = idmapped.collect::<Result<_>>()?;
    Ok(snapshot)
}

/// A container runtime has a plugin directory even if it never makes a network.
fn is_in_use(consumer: &Consumer) -> bool {
    consumer.configuration.as_ref().is_none_or(|it| !it.is_empty()) || !consumer.holds.is_empty()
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
        let status = mounts.iter().find(|it| it.mountpoint == dir).and_then(MountStatus::status);
        let granted = status.iter().flat_map(|it| &it.config.grants).flat_map(|it| &it.users);
        // If the policy is not for the usual user, the consumer will be one that it names.
        let uid = granted.copied().min_by_key(|&uid| uid != usual).unwrap_or(usual);
        discover::assumed(snapshot.kind, Credentials::plain(uid, Gid(uid.0)), dir, &snapshot.host)
    };
    directories.into_iter().map(assume).collect()
}

/// The directories that consumers read, and the others in which plugins may have been installed.
fn sources_to_compare(snapshot: &Snapshot) -> BTreeSet<PathBuf> {
    let mut sources: BTreeSet<_> =
        snapshot.running.iter().filter_map(|it| it.source.clone()).collect();
    if !snapshot.running.is_empty() {
        let known = snapshot.known_directories.iter();
        sources.extend(known.map(|dir| source_behind(&timeout::resolve(dir))));
        sources.extend(snapshot.named_source.clone());
    }
    for mount in snapshot.host.mounts.iter().filter(|it| plugins::is_down(it.health)) {
        sources.retain(|source| !source.starts_with(&mount.mountpoint));
    }
    sources
}

fn kernel() -> KernelFacts {
    let enforce = fs::read("/sys/fs/selinux/enforce");
    KernelFacts {
        release: kernel_release(),
        has_fuse: fs::metadata("/dev/fuse").is_ok_and(|it| it.file_type().is_char_device()),
        is_selinux_enforcing: enforce.is_ok_and(|it| it.starts_with(b"1")),
    }
}
