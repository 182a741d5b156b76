//! Pure functions from a [`Snapshot`] to findings.

mod calls;
mod directory;
mod hung;
mod kernel;
mod misplaced;
mod mounts;
mod node_only;
mod plugins;
mod remedies;
mod source;
mod takeover;
#[cfg(test)]
mod tests;
mod writable;

use std::collections::BTreeSet;

use super::finding::{Checklist, Finding, Remedy, Subject};
use super::snapshot::{ConsumerFacts, DirectoryScan, Snapshot};
use crate::host::consumer::{Consumer, ConsumerId};
use crate::model::{Cause, RawName};
use crate::plugin::{self, Kind};

pub fn run(snapshots: &[Snapshot]) -> Checklist {
    let mut list = Checklist::default();
    let Some(first) = snapshots.first() else {
        list.did_not_look_at(Subject::Plugins, "the plugins", "their kind is not known");
        return Checklist { findings: vec![unknown_kind()], ..list };
    };
    list.notes.extend(platform_note(first));
    if snapshots.iter().all(|snapshot| snapshot.checked.is_empty()) {
        list.findings.push(no_consumer());
        list.did_not_look_at(Subject::Consumers, "any plugin", "no consumer was found");
    }
    for snapshot in snapshots {
        let before = list.findings.len();
        check_kind(snapshot, &mut list);
        list.findings.iter_mut().skip(before).for_each(|new| new.kind = Some(snapshot.kind));
    }
    let checked = || snapshots.iter().flat_map(|it| &it.checked);
    let is_execfs_needed = snapshots.iter().any(|it| !it.host.mounts.is_empty())
        || checked().any(|it| plugins::missing_grants(&it.scan).next().is_some());
    kernel::check(&first.kernel, is_execfs_needed, &mut list);

    // What is a stray file to one kind may be a plugin of another.
    let is_run_by_name = |path: &RawName| {
        let mut consumers =
            checked().map(|it| &it.consumer).filter(|it| it.configuration.is_some());
        consumers.any(|it| path.as_path().parent() == Some(&it.on_host("")))
    };
    list.findings.retain(|it| it.cause != Cause::StrayFile || !it.path.iter().any(is_run_by_name));
    list.findings
        .sort_by_key(|it| (it.severity, it.cause.clone(), it.path.clone(), it.consumer.is_some()));
    // A kubelet is a consumer of two kinds.
    list.findings.dedup_by(|later, first| Finding { kind: first.kind, ..later.clone() } == *first);
    list.checks.sort_by_key(|check| (!check.checked, check.clone()));
    list.checks.dedup();
    list.passed.dedup();
    list.notes.dedup();
    list
}

fn check_kind(snapshot: &Snapshot, list: &mut Checklist) {
    list.findings.extend(snapshot.unverified.iter().filter_map(unverified));
    list.findings.extend(snapshot.checked_mounts().flat_map(|it| hung::check(snapshot, it)));
    for facts in &snapshot.checked {
        check_consumer(snapshot, facts, list);
    }
    list.findings.extend(misplaced::check(snapshot));
    for mount in snapshot.checked_mounts() {
        mounts::check(snapshot, mount, list);
        list.findings.extend(source::check(snapshot, mount));
    }
    let is_named = |source| snapshot.named_source.as_ref().is_none_or(|it| it.starts_with(source));
    let dead_binds = snapshot.dead_binds.iter().filter(|it| is_named(&it.mount.source));
    list.findings.extend(dead_binds.map(|it| mounts::dead_bind(snapshot, it)));
}

fn check_consumer(snapshot: &Snapshot, facts: &ConsumerFacts, list: &mut Checklist) {
    let ConsumerFacts { consumer, scan, probe, .. } = facts;
    let label = &consumer.label;
    list.notes.push(consumer_note(consumer));
    if let Some(finding) = mounts::unhealthy_for_consumer(snapshot, consumer) {
        // For an assumed consumer, the finding on the mount itself is enough.
        return list.findings.extend(label.pid.map(|_| finding));
    }
    let findings = [
        directory::check(snapshot, facts),
        plugins::configuration(consumer),
        plugins::check(snapshot, facts),
        calls::check(snapshot, facts),
    ]
    .concat();
    list.findings.extend(
        findings.into_iter().map(|it| node_only::reconsider(snapshot, facts, it).of(label)),
    );
    calls::record_check(facts, list);
    record_scan(snapshot.kind, facts, list);

    let mut can = "can run".to_owned();
    if let Some(probe) = probe {
        plugins::record_probe(label, probe, list);
        if !probe.is_withheld {
            can = format!("gets a good reply to `{}` from", probe.verb);
        }
    }
    let faulty: BTreeSet<_> = list.findings.iter().filter_map(|it| it.path.as_ref()).collect();
    let has_no_finding =
        |plugin: &&RawName| !faulty.contains(&RawName::new(consumer.on_host(plugin.as_path())));
    let needed = scan.runnable().filter(|it| consumer.needs(it));
    let good: Vec<_> = needed.filter(has_no_finding).map(RawName::to_string).collect();
    if !good.is_empty() {
        list.passed.push(format!("{label} {can} {}", good.join(", ")));
    } else if consumer.configuration.as_ref().is_some_and(|it| it.is_empty()) {
        let directory = RawName::new(&consumer.directory);
        list.notes.push(format!("The configuration of {label} needs nothing in {directory}"));
    } else if !scan.has_installed_plugin() && !matches!(scan, DirectoryScan::TimedOut) {
        list.notes.push(format!(
            "No {} is installed for {label}",
            plugin::facts(snapshot.kind).plugin_noun
        ));
    }
}

fn record_scan(kind: Kind, facts: &ConsumerFacts, list: &mut Checklist) {
    let what = format!(
        "whether {} can start each {}",
        facts.consumer.label,
        plugin::facts(kind).plugin_noun
    );
    match facts.scan {
        DirectoryScan::Listed { .. } => list.looked_at(Subject::Plugins, what),
        _ => list.did_not_look_at(Subject::Plugins, &what, "the directory cannot be read"),
    }
}

fn platform_note(snapshot: &Snapshot) -> Option<String> {
    let name = snapshot.platform?.name;
    let known = plugin::facts(snapshot.kind).known_directories;
    Some(match known.iter().find(|it| it.platforms.contains(&name)) {
        Some(usual) => format!("The platform is {name}, whose usual directory is {}", usual.path),
        None => format!("The platform is {name}"),
    })
}

fn consumer_note(Consumer { label, directory, backing, .. }: &Consumer) -> String {
    let own = RawName::new(directory);
    match backing.host_directory() {
        _ if label.pid.is_none() && label.workload.unit.is_some() => {
            format!("{label} is not running with these settings; its unit would have it read {own}")
        }
        _ if label.pid.is_none() => {
            format!("No running consumer reads {own}, so it was judged for uid {}", label.uid)
        }
        Some(dir) if dir != directory => {
            format!("{label} reads {}, which it has at {own}", RawName::new(dir))
        }
        _ => format!("{label} reads {own}"),
    }
}

fn unverified(label: &ConsumerId) -> Option<Finding> {
    let detail = "An ordinary user's process has a consumer's name, so it was not judged.";
    let remedy = Remedy::new("If this process is part of Kubernetes, give its pid.")
        .with_commands([format!("execfs doctor --pid {}", label.pid?)]);
    Some(Finding::warning(Cause::UnverifiedConsumer, detail, remedy).of(label))
}

fn no_consumer() -> Finding {
    Finding::warning(
        Cause::NoConsumer,
        "No consumer of plugins is running, and no well-known directory is in use, so no plugin \
         was checked.",
        Remedy::new("Run this on the node itself, or give doctor the path of a plugin directory."),
    )
}

fn unknown_kind() -> Finding {
    let kinds = Vec::from_iter(Kind::all().map(|kind| format!("--kind {kind}"))).join(", ");
    Finding::warning(
        Cause::UnknownKind,
        "No known consumer reads this directory, and its contents do not show which kind of \
         plugin it holds, so nothing was checked.",
        Remedy::new(format!("Run this again with one of {kinds}.")),
    )
}
