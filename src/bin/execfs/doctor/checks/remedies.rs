//! The steps that give a consumer a mount, or a grant.

use std::path::Path;

use crate::config;
use crate::doctor::finding::Remedy;
use crate::doctor::snapshot::Snapshot;
use crate::host::consumer::{Consumer, VolumeSource};
use crate::host::mount_status::MountStatus;
use crate::host::mount_users::{BindState, SEPARATE_MOUNTPOINT};
use crate::model::{RawName, Workload, word};
use crate::plugin::Kind;
use crate::policy::{Grant, Workloads};
use crate::policy_file;
use crate::policy_file::like_pod;
use crate::sys::mount::health::Health;

/// How to let `consumer` run these files, or every plugin. The paths are the host's.
pub fn grant(snapshot: &Snapshot, consumer: &Consumer, wanted: Option<&[&Path]>) -> Remedy {
    let Some(directory) = consumer.backing.host_directory() else {
        return Remedy::new(
            "No grant applies in its image: correct the mode there, or give it a hostPath.",
        );
    };
    // Whoever does not hold an uninstalled mount needs a new install.
    let applies =
        |(mount, hold): &(&MountStatus, _)| *hold == BindState::Attached || !mount.is_uninstalled();
    let mut holds =
        snapshot.host.mounts.iter().filter_map(|mount| Some((mount, consumer.hold(mount)?)));
    match holds.find(applies) {
        _ if is_idmapped(consumer) => without_idmapping(),
        Some((mount, BindState::Attached)) => add_grant(snapshot, consumer, mount, wanted),
        Some((mount, _)) => attach(consumer, mount),
        None => install(snapshot, consumer, directory),
    }
}

/// A consumer in a pod gets a grant for that pod alone, and for its like on the other nodes.
fn workloads(consumer: &Consumer, host_name: &str) -> Workloads {
    let workload = &consumer.label.workload;
    let Some(pod) = &workload.pod else { return Workloads::default() };
    let name = pod.to_string();
    let glob = |stem| format!("{}-*", glob::Pattern::escape(stem)).try_into().ok();
    match without_node_name(&name, workload, host_name).and_then(glob) {
        Some(glob) => Workloads { pods: vec![glob], ..Workloads::default() },
        None => like_pod(pod),
    }
}

/// The kubelet adds its node's name to that of a static pod, and gives it a uid with no dashes.
fn without_node_name<'a>(pod: &'a str, workload: &Workload, host_name: &str) -> Option<&'a str> {
    workload.pod_uid.as_ref().filter(|uid| !uid.as_bytes().contains(&b'-'))?;
    // The node's name is usually the host's, with or without its domain.
    let host = host_name.split('.').next()?.to_ascii_lowercase();
    let by_host = pod.rsplit_once(&format!("-{host}"));
    let by_host = by_host.filter(|(_, domain)| domain.is_empty() || domain.starts_with('.'));
    // If it is not, the control plane's pods are named after their containers.
    let by_container = || {
        let stem = format!("{}/{}", pod.split_once('/')?.0, workload.container_name.as_ref()?);
        pod.split_at_checked(stem.len())
            .filter(|(start, rest)| *start == stem && rest.starts_with('-'))
    };
    by_host.or_else(by_container).map(|(stem, _)| stem)
}

fn is_idmapped(consumer: &Consumer) -> bool {
    consumer.mount.as_ref().is_some_and(|mount| mount.idmapped)
}

fn without_idmapping() -> Remedy {
    Remedy::new(
        "Its volume is idmapped, and an execfs mount cannot be. Take hostUsers: false out of its \
         pod, or use setfacl and no mount.",
    )
}

/// How to give `consumer` a mount that it does not have.
pub fn attach(consumer: &Consumer, mount: &MountStatus) -> Remedy {
    if is_idmapped(consumer) {
        return without_idmapping();
    }
    let reads_source =
        matches!(&consumer.backing, VolumeSource::HostDir(dir) if dir.starts_with(&mount.source));
    if reads_source && mount.mountpoint != mount.source {
        let point = word(&mount.mountpoint);
        return Remedy::new(format!("Change its hostPath, or its flag, to {point}."));
    }
    if mount.health == Health::Serving {
        Remedy::new("Restart it, so that it binds the live mount.")
            .with_commands(consumer.restart_command.clone())
    } else {
        let advice = "Bring the mount back, and then restart the consumer so that it binds it.";
        Remedy::new(advice)
            .with_commands(mount.restart_commands())
            .with_commands(consumer.restart_command.clone())
    }
}

fn install(snapshot: &Snapshot, consumer: &Consumer, directory: &Path) -> Remedy {
    let others = snapshot.host.mounts.iter().filter(|mount| !mount.is_uninstalled()).count();
    let idmapped = snapshot.idmapped.get(directory).and_then(|holders| holders.first());
    let mut options = word(directory);
    if idmapped.is_some() {
        options += &format!(
            " {SEPARATE_MOUNTPOINT}{}",
            if snapshot.has_systemd { "" } else { " --create" }
        );
    }
    options += &format!(" --allow {}", consumer.label.uid);
    for pod in workloads(consumer, &snapshot.host_name).pods {
        options += &format!(" --pod {}", word(pod.to_string()));
    }
    if snapshot.kind != Kind::default() {
        options += &format!(" --kind {}", snapshot.kind);
    }
    if others > 0 {
        options += &format!(" --name {}{}", snapshot.kind.protocol().mount_name, others + 1);
    }
    let serve = match snapshot.has_systemd {
        true => format!("execfs install {options}"),
        false => format!("execfs mount {options} &"),
    };
    if let Some(holder) = idmapped {
        let advice = format!(
            "Mount execfs so that this user may run it, and change the pod's hostPath to {SEPARATE_MOUNTPOINT}. A \
             mount in place would keep {holder} from starting, as it has hostUsers: false."
        );
        return Remedy::new(advice).with_commands([serve]);
    }
    let advice = match consumer.label.pid {
        Some(_) => {
            "Mount execfs here, so that this user may run it. Then restart the process once."
        }
        None => "Mount execfs here, so that this user may run it.",
    };
    Remedy::new(advice).with_commands([serve]).with_commands(consumer.restart_command.clone())
}

fn add_grant(
    snapshot: &Snapshot,
    consumer: &Consumer,
    mount: &MountStatus,
    wanted: Option<&[&Path]>,
) -> Remedy {
    let uid = consumer.label.uid;
    let Some(file) = mount.config_file() else {
        let advice = "The mount has no policy file, so mount it again and restart what binds it.";
        return Remedy::new(advice)
            .with_commands(mount.remount_commands(Some(uid)))
            .with_commands(consumer.restart_command.clone());
    };
    let exactly =
        |path: &&Path| config::exact_path(path.strip_prefix(&mount.source).ok()?.to_str()?).ok();
    let exact = wanted.and_then(|paths| paths.iter().map(exactly).collect());
    let in_force = mount.status().map_or(&[][..], |status| &status.config.grants);
    let mut names = (1..).map(|number| format!("uid-{uid}-{number}"));
    let mut grant = Grant::execute(
        names.find(|name| in_force.iter().all(|grant| grant.name != *name)).unwrap_or_default(),
        vec![uid],
        exact.unwrap_or_else(|| snapshot.kind.protocol().default_paths()),
    );
    grant.workloads = workloads(consumer, &snapshot.host_name);
    let lines: Vec<_> =
        policy_file::grant_to_toml(&grant).lines().map(|line| RawName::new(line).shell()).collect();
    Remedy::new("Add a grant to the policy. The consumer needs no restart.").with_commands([
        format!(r"printf '%s\n' '' {} >>{}", lines.join(" "), word(file)),
        format!("execfs reload {}", word(&mount.mountpoint)),
    ])
}
