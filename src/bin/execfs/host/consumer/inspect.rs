//! From a process and its configured directory to what the kernel shows it there.

use std::path::{Path, PathBuf};

use super::facts::{Consumer, Program, VolumeSource, Watch};
use super::root::ProcessRoot;
use super::watch;
use crate::daemon::registry;
use crate::host::mount_status::HostMounts;
use crate::host::mount_table::{MountTable, is_removed, source_of};
use crate::host::mount_users::{BindMatcher, BindState, MountTarget};
use crate::host::timeout::FILE_TIMEOUT;
use crate::model::{Context, Credentials, Pid, RawName, Result, Uid};
use crate::plugin::{Kind, PluginDirSetting};
use crate::proc::Process;
use crate::sys::child;
use crate::sys::mount::health::{self, Health};
use crate::sys::mountinfo::{EXECFS_ROOT, FsPath, Mount, rebase};

/// A consumer, with the descriptors that are needed to learn more about it.
pub struct ConsumerProcess {
    pub consumer: Consumer,
    pub process: Process,
    pub root: ProcessRoot,
}

impl ConsumerProcess {
    /// With `assumed`, the process only supplies the root for a consumer that is not running.
    pub(super) fn inspect(
        kind: Kind,
        program: &Program,
        setting: &PluginDirSetting,
        assumed: Option<Credentials>,
        host: &HostMounts,
    ) -> Result<Self> {
        let pid = program.label.pid.unwrap_or(Pid(std::process::id()));
        let action = format!("examine process {pid}");
        let process = Process::open(pid).cannot(&action)?;
        let root = ProcessRoot::of(&process).cannot(&action);
        let mut root =
            root.map_err(|error| error.next("run this as root, while the process runs"))?;
        if let Some(credentials) = assumed {
            root.context.credentials = credentials;
            root.context.workload = None;
        }

        let resolve = || RawName::new(root.resolve(&setting.directory));
        let directory = match child::run_with_timeout(FILE_TIMEOUT, resolve).cannot(&action)? {
            Some(path) => path.as_path().to_owned(),
            None => root.absolute(&setting.directory),
        };
        let mount = MountTable::of(&process).cannot(&action)?.mount_at(&directory).cloned();
        let backing = match &mount {
            Some(mount) => backing(mount, &directory, &host.table),
            // After a chroot, mountinfo leaves out the mount that holds the root.
            None if process.shares_our_namespace("mnt") => {
                Some(VolumeSource::HostDir(root.unchrooted(&directory)))
            }
            None => None,
        };
        let backing = backing.unwrap_or(VolumeSource::ContainerOnly);
        let mut consumer = Consumer {
            label: program.label.clone(),
            role: setting.role,
            configuration: setting.configuration.clone(),
            health: mount.as_ref().and_then(|mount| health_of(mount, pid, host)),
            source: backing.host_directory().map(source_behind),
            holds: Default::default(),
            watch: Watch::None,
            restart_command: program.restart_command.clone(),
            service: program.service.clone(),
            directory,
            mount,
            backing,
        };
        for status in &host.mounts {
            let (source, mountpoint) = (&status.source, &status.mountpoint);
            let target = MountTarget { source, mountpoint, live: status.device };
            if let Some(hold) = hold(&consumer, &BindMatcher::new(target, &host.table)) {
                consumer.holds.insert(mountpoint.clone(), hold);
            }
        }
        if program.label.pid.is_some()
            && program.settings.as_ref().is_ok_and(|own| !own.is_supervisor)
            && kind.protocol().consumer_watches_directory
        {
            consumer.watch = watch::find(&consumer, &process, &root, &host.table);
        }
        Ok(Self { consumer, process, root })
    }
}

fn hold(consumer: &Consumer, matcher: &BindMatcher) -> Option<BindState> {
    let MountTarget { source, mountpoint, .. } = matcher.target;
    // Root needs no grant, so a kubelet is meant to read the source of a separate mount.
    let needs_grant = consumer.label.uid != Uid::ROOT;
    if let VolumeSource::HostDir(path) = &consumer.backing
        && (path.starts_with(mountpoint) || needs_grant && path.starts_with(source))
    {
        return Some(BindState::Bypassing);
    }
    let mount = consumer.mount.as_ref().filter(|_| consumer.source.is_some())?;
    matcher.hold(mount, &consumer.directory, || consumer.health == Some(Health::Dead))
}

fn health_of(mount: &Mount, pid: Pid, host: &HostMounts) -> Option<Health> {
    mount.is_execfs().then_some(())?;
    let on_host = host.mounts.iter().find(|status| status.device == Some(mount.device));
    on_host.map(|status| status.health).filter(|&health| health != Health::Unmounted).or_else(
        || {
            let root = PathBuf::from(format!("/proc/{pid}/root"));
            health::ask(&rebase(&mount.point, Path::new("/"), &root)?).ok()
        },
    )
}

/// `dir`, or the directory that is shown there if it is on an execfs mount.
pub fn source_behind(dir: &Path) -> PathBuf {
    let source =
        registry::all().iter().find_map(|record| rebase(dir, &record.mountpoint, &record.source));
    source.unwrap_or_else(|| dir.to_owned())
}

fn backing(mount: &Mount, directory: &Path, host: &MountTable) -> Option<VolumeSource> {
    if mount.is_execfs() {
        return source_of(mount, directory).map(VolumeSource::Execfs);
    }
    if is_removed(mount) {
        return Some(VolumeSource::Removed);
    }
    let path = host.path_to(&FsPath::on(mount, directory)?)?;
    // The host has each container's image mounted somewhere, but that is no hostPath.
    let is_image = mount.point == Path::new("/") && path != directory;
    (!is_image).then_some(VolumeSource::HostDir(path))
}

/// Where `process` has the host's `directory`, or else the same path.
pub(super) fn path_in(process: &Process, directory: &Path, host: &MountTable) -> PathBuf {
    let records = registry::all();
    let source = source_behind(directory);
    let mut names: Vec<_> = records
        .iter()
        .filter_map(|record| rebase(&source, &record.source, &record.mountpoint))
        .collect();
    names.push(source.clone());
    let Ok(table) = MountTable::of(process) else { return directory.to_owned() };

    let through = |mount: &Mount| {
        let path = if mount.is_execfs() {
            let path = rebase(&source, &mount.source, &Path::new("/").join(EXECFS_ROOT))?;
            FsPath { device: mount.device, path }.path_on(mount)?
        } else {
            names.iter().find_map(|name| host.fs_path_beneath(name)?.path_on(mount))?
        };
        // Prefer an explicit bind to an inherited copy of the host's mounts.
        let rank = (!names.contains(&path), mount.is_execfs());
        (table.mount_at(&path)?.id == mount.id).then_some((rank, path))
    };
    table.mounts.iter().filter_map(through).max().map_or(directory.to_owned(), |(_, path)| path)
}
