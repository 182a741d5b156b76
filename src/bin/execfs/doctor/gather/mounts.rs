//! Facts about a serving mount, from its daemon and from systemd.

use std::fs;
use std::path::{Path, PathBuf};

use crate::coverage::privileged_plugins;
use crate::daemon_client::DaemonClient;
use crate::doctor::calls::HungCall;
use crate::doctor::snapshot::{DeadBind, GrantedFile, MountFacts};
use crate::exec::SourceView;
use crate::host::blindness::Blindness;
use crate::host::mount_status::{HostMounts, MountStatus};
use crate::host::mount_table::is_bind;
use crate::host::mount_users::{self, MountTarget};
use crate::host::stale_source::StaleSource;
use crate::host::systemd::systemctl;
use crate::host::timeout::{SCAN_TIMEOUT, try_in_child};
use crate::model::acl::Principal;
use crate::model::{Context, FileKind, InodePerms, Perms, RawName, Result};
use crate::policy::Access;
use crate::proc::Process;
use crate::sys::mount::health::{self, Health};
use crate::sys::{child, file};

pub fn facts(mount: &MountStatus, host: &HostMounts) -> Result<MountFacts> {
    let source = RawName::new(&mount.source);
    let connect = || {
        let device = mount.device.ok_or("it is not mounted")?;
        DaemonClient::connect(device).map_err(|error| error.to_string())
    };
    let files = child::run_with_timeout(SCAN_TIMEOUT, || Ok(granted_files(mount, &connect()?)));
    let before = |unit: &str| {
        let show = || systemctl::run(&["show", "--property=Before", "--value", unit]);
        Ok(try_in_child(SCAN_TIMEOUT, show)?.split_whitespace().map(String::from).collect())
    };
    let privileged = || connect().map(|client| privileged_plugins(client.source(), mount.kind));
    let daemon = mount.status().and_then(|status| Process::open(status.pid).ok());
    Ok(MountFacts {
        granted_files: files.cannot(format_args!("examine {source}"))?,
        starts_before: mount.unit.as_deref().map(before),
        daemon_service: daemon.as_ref().and_then(mount_users::service),
        stale_source: StaleSource::find(mount, &host.table).transpose(),
        privileged: Some(try_in_child(SCAN_TIMEOUT, privileged)),
        blindness: mount.status().and_then(|status| Blindness::of(status.pid)),
        has_replaced_binary: mount.has_replaced_binary(),
        hung: hung_calls(mount),
    })
}

fn hung_calls(mount: &MountStatus) -> Vec<HungCall> {
    let calls =
        mount.status().into_iter().flat_map(|status| &status.running).filter(|call| call.is_hung());
    let workload = |pid| Some(Process::open(pid).ok()?.workload());
    calls
        .map(|call| HungCall {
            call: call.clone(),
            workload: call.pid.and_then(workload).unwrap_or_default(),
        })
        .collect()
}

fn granted_files(mount: &MountStatus, client: &DaemonClient) -> Vec<GrantedFile> {
    let policy = client.policy();
    let mut pending = vec![PathBuf::new()];
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        child::report_progress();
        let Ok(fd) = file::open_path_beneath(client.source(), &path) else { continue };
        let Ok(disk) = file::inode_perms(&fd) else { continue };
        if policy.covering(&path, &disk).any(|(grant, _)| grant.access == Access::Execute) {
            files.push(describe(&mount.source.join(&path), &disk));
            if let Ok(entries) = fs::read_dir(file::magic_link(&fd)) {
                pending.extend(entries.flatten().map(|entry| path.join(entry.file_name())));
            }
        }
    }
    files
}

fn describe(path: &Path, disk: &InodePerms) -> GrantedFile {
    let mut file = GrantedFile {
        path: RawName::new(path.iter().collect::<PathBuf>()),
        is_directory: disk.kind == FileKind::Directory,
        mode: disk.mode.bits(),
        owner: disk.owner,
        group: disk.group,
        writing_users: Vec::new(),
        writing_groups: Vec::new(),
    };
    let acl = disk.effective_acl();
    let entries = acl.named.into_iter().chain([(Principal::Group(disk.group), acl.group)]);
    // With an ACL, the group bits are its mask.
    for (who, _) in entries.filter(|&(_, it)| (it & disk.mode.group()).contains(Perms::WRITE)) {
        match who {
            Principal::User(uid) => file.writing_users.push(uid),
            Principal::Group(gid) => file.writing_groups.push(gid),
        }
    }
    file
}

/// The host's further binds of execfs mounts that have ended.
pub fn dead_binds(host: &HostMounts) -> Result<Vec<DeadBind>> {
    let mut dead = Vec::new();
    for bind in host.table.mounts.iter().filter(|mount| is_bind(mount)) {
        let status = host.mounts.iter().find(|mount| mount.device == Some(bind.device));
        // A stalled mount is slow to say so again.
        if status.is_some_and(|status| status.health == Health::Stalled)
            || health::check(&bind.point, bind.device).ok() != Some(Health::Dead)
        {
            continue;
        }
        let target = MountTarget { source: &bind.source, mountpoint: &bind.source, live: None };
        let mut users = mount_users::find(target)?;
        users.retain(|user| user.has_subpath(bind) && !user.mounts_parent);
        dead.push(DeadBind { mount: bind.clone(), users });
    }
    Ok(dead)
}
