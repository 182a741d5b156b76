//! Whether the directory that a consumer has is the host's, and can hold plugins.

use std::path::Path;

use super::remedies;
use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::{ConsumerFacts, DirectoryScan, Snapshot};
use crate::host::consumer::{Consumer, VolumeSource, Watch};
use crate::host::mount_status::MountStatus;
use crate::host::mount_users::BindState;
use crate::model::{Cause, Uid, word};
use crate::plugin::{self, ConsumerRole};
use crate::sys::mount::health::Health;

pub fn check(snapshot: &Snapshot, facts: &ConsumerFacts) -> Vec<Finding> {
    let ConsumerFacts { consumer, scan, .. } = facts;
    if let Some(finding) = needs_restart(facts) {
        return vec![finding];
    }
    // Several distributions give the controller manager no directory until a driver needs one.
    let may_lack_directory = consumer.role == ConsumerRole::ControllerManager
        && snapshot.has_no_plugin()
        && scan.plugins().is_empty();
    let if_needed = |finding: Finding| {
        (!may_lack_directory || !snapshot.serving.is_empty())
            .then(|| finding.warning_if(may_lack_directory))
    };
    let mut findings: Vec<_> = match consumer.backing {
        VolumeSource::HostDir(_) | VolumeSource::Execfs(_) => {
            let serving =
                snapshot.host.mounts.iter().filter(|mount| mount.health == Health::Serving);
            let holds = serving.filter_map(|mount| check_hold(consumer, mount));
            let lacking = missing_or_read_only(snapshot, facts).and_then(if_needed);
            holds.chain(stale_watch(consumer)).chain(lacking).collect()
        }
        VolumeSource::Removed => vec![Finding::fault(
            Cause::RemovedDirectory,
            "The directory that it bound has since been removed, so it sees no plugin.",
            Remedy::new("Restart it.").with_commands(consumer.restart_command.clone()),
        )],
        // A whole node may be a container, with plugins of its own.
        VolumeSource::ContainerOnly if consumer.configuration.is_some() => {
            let is_missing = matches!(scan, DirectoryScan::Failed { errno: libc::ENOENT });
            Vec::from_iter(is_missing.then(|| missing(&consumer.directory)))
        }
        VolumeSource::ContainerOnly => {
            let finding = no_host_path(snapshot, consumer).warning_if(scan.has_installed_plugin());
            Vec::from_iter(if_needed(finding))
        }
    };
    findings.extend(noexec(snapshot, consumer));
    findings.into_iter().map(|finding| finding.at(consumer.on_host(""))).collect()
}

/// A kubelet makes its directory and watches it when it starts. So if it has done neither for the
/// one that its newer configuration names, it runs with another.
fn needs_restart(facts: &ConsumerFacts) -> Option<Finding> {
    let ConsumerFacts { consumer, scan, newer_settings, .. } = facts;
    let is_missing = matches!(scan, DirectoryScan::Failed { errno: libc::ENOENT });
    let file =
        &newer_settings.as_ref().filter(|_| is_missing || consumer.watch == Watch::Lost)?.path;
    let detail = format!(
        "{} has changed since the kubelet started, and the kubelet does not watch {}, which it names.",
        word(file),
        word(&consumer.directory)
    );
    let remedy = Remedy::new("Restart it.").with_commands(consumer.restart_command.clone());
    Some(
        Finding::fault(Cause::NeedsRestart, detail, remedy)
            .warning_if(!scan.has_installed_plugin())
            .at(file),
    )
}

pub fn noexec(snapshot: &Snapshot, consumer: &Consumer) -> Option<Finding> {
    let own = consumer.mount.as_ref()?;
    let source =
        consumer.backing.host_directory().and_then(|dir| snapshot.host.table.mount_beneath(dir));
    let remedy = match source.filter(|mount| mount.noexec) {
        Some(mount) if own.noexec || own.is_execfs() => Remedy::without_grant(
            &consumer.label,
            "Remount it, in /etc/fstab too, and restart the consumer.",
        )
        .with_commands(remount_commands(snapshot, &mount.point)),
        _ if own.noexec => Remedy::new("Only the consumer's own mount is noexec. Make it again."),
        _ => return None,
    };
    let detail = "The plugin directory is on a filesystem that is mounted noexec.";
    let remedy = remedy.with_commands(consumer.restart_command.clone());
    Some(Finding::fault(Cause::Noexec, detail, remedy))
}

/// A remount reaches only the mount on top, so an execfs mount at the same place must go first.
fn remount_commands(snapshot: &Snapshot, point: &Path) -> Vec<String> {
    let remount = format!("mount -o remount,exec {}", word(point));
    let covers =
        |mount: &&MountStatus| mount.mountpoint == point && mount.health != Health::Unmounted;
    let Some(mount) = snapshot.host.mounts.iter().find(covers) else { return vec![remount] };
    let mut commands = match &mount.unit {
        Some(unit) => {
            ["stop", "start"].map(|verb| format!("systemctl {verb} {}", word(unit))).into()
        }
        None => mount.remount_commands(None),
    };
    commands.insert(1, remount);
    commands
}

fn no_host_path(snapshot: &Snapshot, consumer: &Consumer) -> Finding {
    let own = word(&consumer.directory);
    let host = match (snapshot.host.mounts.first(), &snapshot.known_directories[..]) {
        (Some(mount), _) => word(&mount.mountpoint),
        (None, [only]) => word(only),
        (None, _) => "the plugin directory".into(),
    };
    let place = match snapshot.platform.map(|platform| platform.name) {
        Some("RKE2") => "RKE2's setting for that is kube-controller-manager-extra-mount.",
        _ => "A static pod's manifest is in /etc/kubernetes/manifests.",
    };
    let remedy = Remedy::new(format!(
        "Give its pod a hostPath volume for {host}, mounted at {own}. {place}"
    ));
    let detail = format!("Its {own} is not a directory of the host, so it sees no driver there.");
    Finding::fault(Cause::NoHostPath, detail, remedy)
}

fn check_hold(consumer: &Consumer, mount: &MountStatus) -> Option<Finding> {
    consumer.hold(mount).filter(|&hold| hold != BindState::Attached)?;
    let detail = format!(
        "It does not have the mount at {}, so it gets no grant and its execs are not logged. A \
         container keeps whatever was there when it started.",
        word(&mount.mountpoint)
    );
    let finding = Finding::fault(Cause::BypassingMount, detail, remedies::attach(consumer, mount));
    // Root needs no grant, so all that it can miss is the log.
    Some(finding.warning_if(consumer.label.uid == Uid::ROOT))
}

fn stale_watch(consumer: &Consumer) -> Option<Finding> {
    let detail = match consumer.watch {
        Watch::Covered => {
            "It started before the mount, and its inotify watch is on the directory beneath. So it \
             does not probe a driver that the mount now lets it run."
        }
        Watch::Lost => {
            "Its inotify watch is on a mount or a directory that is no longer there. So it notices \
             no new driver, and their pods fail with \"no volume plugin matched\"."
        }
        Watch::None | Watch::Unknown | Watch::Directory | Watch::Source => return None,
    };
    let remedy = Remedy::new("Restart it.").with_commands(consumer.restart_command.clone());
    Some(Finding::fault(Cause::StaleWatch, detail, remedy))
}

fn missing_or_read_only(snapshot: &Snapshot, facts: &ConsumerFacts) -> Option<Finding> {
    let directory = facts.consumer.backing.host_directory()?;
    let is_missing = matches!(facts.scan, DirectoryScan::Failed { errno: libc::ENOENT });
    // Packages put plugins in a read-only /usr, and a configuration says which must be there.
    if !is_missing && !snapshot.kind.protocol().consumer_watches_directory {
        return None;
    }
    let Some(mount) = snapshot.host.table.mount_beneath(directory).filter(|mount| mount.read_only)
    else {
        return is_missing.then(|| missing(directory));
    };
    let state = if is_missing { "cannot be made" } else { "takes no new driver" };
    let detail = format!("The plugin directory {state}: {} is read-only.", word(&mount.point));
    let remedy = Remedy::new(format!(
        "Set {} to a writable directory such as {}, and point the installers at it.",
        snapshot.kind.protocol().directory_options,
        plugin::facts(snapshot.kind).writable_directory
    ));
    let finding = Finding::fault(Cause::ReadOnly, detail, remedy);
    Some(finding.warning_if(facts.scan.has_installed_plugin()))
}

fn missing(directory: &Path) -> Finding {
    let remedy = Remedy::new("Make it, and then install the plugins in it.")
        .with_commands([format!("mkdir -p {}", word(directory))]);
    Finding::fault(Cause::MissingDirectory, "The plugin directory does not exist.", remedy)
}
