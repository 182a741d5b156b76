//! The execfs mounts: their health, their daemons and their units.

use std::collections::BTreeSet;

use super::{remedies, takeover, writable};
use crate::coverage::PrivilegedPlugin;
use crate::doctor::finding::{Checklist, Finding, Remedy, Subject};
use crate::doctor::snapshot::{DeadBind, Looked, MountFacts, Snapshot};
use crate::host::blindness::Blindness;
use crate::host::consumer::Consumer;
use crate::host::mount_status::MountStatus;
use crate::host::mount_users::{MountUser, SEPARATE_MOUNTPOINT, unbind_command};
use crate::host::systemd::mount_name_of;
use crate::model::{Cause, RawName, word};
use crate::sys::mount::health::Health;

pub fn check(snapshot: &Snapshot, mount: &MountStatus, list: &mut Checklist) {
    let point = RawName::new(&mount.mountpoint);
    if mount.is_uninstalled() {
        return list.notes.push(format!("The mount at {point} is gone: {}", mount.impact()));
    }
    list.looked_at(Subject::Mounts, format!("the execfs mount at {point}"));
    list.check(unhealthy_mount(mount), format!("The mount at {point} is serving"));
    let Some(facts) = snapshot.serving.get(&mount.mountpoint) else { return };
    let has_verbs = !snapshot.kind.protocol().verbs.is_empty();
    if let Some(record) =
        mount.record.as_ref().filter(|record| has_verbs && record.kind != snapshot.kind)
    {
        list.notes.push(format!(
            "The mount at {point} has the kind {}, so its log misses verbs. Give it --kind {}",
            record.kind, snapshot.kind
        ));
    }
    let idmapped = snapshot.idmapped.get(&mount.mountpoint).into_iter().flatten();
    list.findings.extend(idmapped.map(|volume| idmapped_volume(volume).at(&mount.mountpoint)));
    if let Some(status) = mount.status() {
        list.findings
            .extend(facts.blindness.map(|blindness| blind_log(blindness).at(&status.config.log)));
        let file = mount.config_file();
        list.findings.extend(status.config_error.as_ref().zip(file).map(|(error, file)| {
            let error = error.lines().next().unwrap_or_default();
            let detail =
                format!("An older policy is in force, and a reboot would lose it: {error}");
            let remedy = Remedy::new("Correct the file, and load it.").with_commands([
                format!("execfs check {}", word(file)),
                format!("execfs reload {}", point.shell()),
            ]);
            Finding::warning(Cause::StalePolicy, detail, remedy).at(file)
        }));
        list.findings.extend(status.counters.write_error.as_ref().map(|error| {
            let remedy = Remedy::new("Make room on its filesystem. Plugins run meanwhile.");
            let detail = format!("The exec log cannot be written: {error}.");
            Finding::warning(Cause::LogUnwritable, detail, remedy).at(&status.config.log)
        }));
    }
    record_unknowns(mount, facts, list);
    let privileged = facts.privileged.iter().flatten().flatten();
    list.findings.extend(privileged.map(|plugin| setuid_ignored(mount, plugin)));
    list.findings.extend(facts.has_replaced_binary.then(|| replaced_binary(mount)));
    list.findings.extend(takeover::check(mount, facts.daemon_service.as_deref()));
    if !matches!(mount.daemon, Some(Err(_))) && !matches!(facts.granted_files, Some(Err(_))) {
        list.check(
            writable::check(mount, facts),
            format!("Only root can change what {point} grants"),
        );
    }
    match &mount.unit {
        Some(_) if matches!(facts.starts_before, Some(Err(_))) => {}
        Some(unit) => {
            let passed = format!("{unit} is enabled, and starts before the consumers");
            list.check(
                unit_order(snapshot, unit, facts).map(|finding| finding.at(&mount.mountpoint)),
                passed,
            );
        }
        None if snapshot.has_systemd => list.findings.push(no_unit(mount, facts)),
        None => {}
    }
}

fn record_unknowns(mount: &MountStatus, facts: &MountFacts, list: &mut Checklist) {
    fn why_unknown<T>(fact: &Option<Looked<T>>) -> Option<&String> {
        fact.as_ref()?.as_ref().err()
    }
    for (what, why) in [
        ("who can change the granted files", why_unknown(&facts.granted_files)),
        ("whether the unit starts before the consumers", why_unknown(&facts.starts_before)),
        ("whether the source has been replaced", why_unknown(&facts.stale_source)),
        ("whether a plugin is setuid", why_unknown(&facts.privileged)),
    ] {
        if let Some(why) = why {
            let what = format!("{what}, for the mount at {}", RawName::new(&mount.mountpoint));
            list.did_not_look_at(Subject::Mounts, &what, why);
        }
    }
}

fn unhealthy_mount(mount: &MountStatus) -> Option<Finding> {
    let code = match mount.health {
        Health::Serving => return None,
        Health::Stalled => Cause::StalledMount,
        Health::Dead => Cause::DeadMount,
        Health::Unmounted => Cause::NotMounted,
    };
    let advice = match &mount.unit {
        Some(unit) => format!("Restart the daemon. `journalctl -u {}` says why.", word(unit)),
        None => "Mount it again.".into(),
    };
    let detail = format!("The mount is {}: {}.", mount.health, mount.impact());
    let remedy = Remedy::new(advice).with_commands(mount.restart_commands());
    Some(Finding::fault(code, detail, remedy).at(&mount.mountpoint))
}

pub fn dead_bind(snapshot: &Snapshot, DeadBind { mount, users }: &DeadBind) -> Finding {
    let detail = "This bind of an execfs mount has ended with that mount. If it is a subPath, its \
                  container gets errors, and may not start again.";
    // Or the container would bind the bare directory.
    let is_to_start = |other: &&MountStatus| {
        other.source == mount.source && other.health != Health::Serving && other.unit.is_some()
    };
    let remedy = Remedy::new("Unmount it, and restart whatever uses it.")
        .with_commands(
            snapshot.host.mounts.iter().filter(is_to_start).flat_map(MountStatus::restart_commands),
        )
        .with_commands(users.is_empty().then(|| unbind_command(mount)))
        .with_commands(users.iter().map(|user| user.restart.clone()));
    Finding::fault(Cause::DeadMount, detail, remedy).at(&mount.point)
}

fn idmapped_volume(holder: &MountUser) -> Finding {
    let detail = format!(
        "{holder} has an idmapped mount of the directory (hostUsers: false). An execfs mount cannot \
         be idmapped, so this container will not start again."
    );
    let remedy = Remedy::new(format!(
        "Do not restart it yet. Install execfs at a mount point that it does not bind, such as \
         {SEPARATE_MOUNTPOINT}, or take hostUsers: false out of its pod."
    ));
    Finding::fault(Cause::IdmappedVolume, detail, remedy)
}

fn setuid_ignored(mount: &MountStatus, plugin: &PrivilegedPlugin) -> Finding {
    let detail = format!("On the mount, this plugin runs without its {}.", plugin.privileges);
    let remedy = Remedy::new(format!(
        "If it needs that, install execfs at a mount point of its own, such as \
         {SEPARATE_MOUNTPOINT}, and let its caller use the directory itself."
    ));
    Finding::warning(Cause::SetuidIgnored, detail, remedy)
        .at(mount.mountpoint.join(plugin.path.as_path()))
}

fn replaced_binary(mount: &MountStatus) -> Finding {
    let detail =
        "The daemon's binary has been replaced since it started, so the old one still serves.";
    let advice = match mount.unit {
        Some(_) => "Have the new binary take the mount over. The policy stays as it is.",
        None => "Mount it again, and restart what binds it.",
    };
    let remedy = Remedy::new(advice).with_commands(mount.upgrade_commands());
    Finding::warning(Cause::ReplacedBinary, detail, remedy).at(&mount.mountpoint)
}

fn blind_log(blindness: Blindness) -> Finding {
    let detail = format!("Failed execs leave no line in the log, since {blindness}.");
    let advice = match blindness {
        Blindness::PidNamespace => "Run it in the host's PID namespace (hostPID: true in a pod).",
        Blindness::Yama => "Set it to 2 in /etc/sysctl.d, and reboot: it cannot be lowered.",
        Blindness::NoCapability => "Add that to its unit's CapabilityBoundingSet=, and restart it.",
    };
    Finding::warning(Cause::BlindLog, detail, Remedy::new(format!("{advice} Grants still work.")))
}

/// The finding for a consumer whose mount is stalled or dead, so that nothing more can be learnt.
pub fn unhealthy_for_consumer(snapshot: &Snapshot, consumer: &Consumer) -> Option<Finding> {
    let (code, detail) = match consumer.health? {
        Health::Stalled => (Cause::StalledMount, "Its mount does not answer, so it may be frozen."),
        Health::Dead => (
            Cause::DeadMount,
            "It holds a mount that has ended, and gets \"Transport endpoint is not connected\" \
             until it restarts.",
        ),
        Health::Serving | Health::Unmounted => return None,
    };
    let remedy = match snapshot.host.mounts.iter().find(|mount| consumer.hold(mount).is_some()) {
        // systemd keeps the connection, so it needs no restart.
        Some(mount) if mount.health == Health::Stalled && mount.unit.is_some() => {
            Remedy::new("Restart the daemon.").with_commands(mount.restart_commands())
        }
        Some(mount) => remedies::attach(consumer, mount),
        None => Remedy::new("Restart it.").with_commands(consumer.restart_command.clone()),
    };
    Some(Finding::fault(code, detail, remedy).at(consumer.on_host("")).of(&consumer.label))
}

fn no_unit(mount: &MountStatus, facts: &MountFacts) -> Finding {
    let detail = "No enabled unit makes this mount, so it will be gone after a reboot.";
    let remedy = match &facts.daemon_service {
        Some(unit) if mount_name_of(unit).is_some() => Remedy::new("Enable its unit.")
            .with_commands([format!("systemctl enable {}", word(unit))]),
        _ => Remedy::new("Stop it, and run `execfs install` with the same options."),
    };
    Finding::warning(Cause::NoUnit, detail, remedy).at(&mount.mountpoint)
}

/// Whether a service that starts a consumer could start before `unit`.
fn unit_order(snapshot: &Snapshot, unit: &str, facts: &MountFacts) -> Option<Finding> {
    let before = facts.starts_before.as_ref()?.as_ref().ok()?;
    let mut services: BTreeSet<_> =
        snapshot.running.iter().filter_map(|consumer| consumer.service.clone()).collect();
    services.extend(
        snapshot
            .platform
            .iter()
            .flat_map(|platform| platform.services)
            .map(|&name| name.to_owned()),
    );
    services.retain(|service| !before.contains(service));
    let services = RawName::new(services.into_iter().reduce(|all, next| all + " " + &next)?);

    let detail = format!(
        "{unit} is not ordered before {services}, so at boot a consumer may start without the mount."
    );
    let drop_ins = word(format!("/etc/systemd/system/{unit}.d"));
    let line = RawName::new(format!("Before={services}")).shell();
    let remedy = Remedy::new("Add the ordering.").with_commands([
        format!("mkdir -p {drop_ins}"),
        format!(r"printf '%s\n' '[Unit]' {line} >>{drop_ins}/order.conf"),
        "systemctl daemon-reload".into(),
    ]);
    Some(Finding::warning(Cause::UnitOrder, detail, remedy))
}
