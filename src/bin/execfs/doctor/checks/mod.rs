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
mod reported;
mod runtime;
mod source;
mod takeover;
#[cfg(test)]
mod tests;
mod units;
mod waiting;
mod writable;

use std::collections::{BTreeMap, BTreeSet};

use super::finding::{Checklist, Finding, Remedy, Severity, Subject};
use super::snapshot::{ConsumerFacts, DirectoryScan, Snapshot};
use crate::host::consumer::{Consumer, ConsumerId, Watch};
use crate::model::{Cause, RawName, word};
use crate::plugin::settings::Unreadable;
use crate::plugin::{self, Kind};

/// How many plugins a line of the report names.
const MAX_NAMES: usize = 12;

pub fn run(snapshots: &[Snapshot]) -> Checklist {
    let mut list = Checklist::default();
    let Some(first) = snapshots.first() else {
        list.did_not_look_at(Subject::Plugins, "the plugins", "their kind is not known");
        return Checklist { findings: vec![unknown_kind()], ..list };
    };
    list.notes.extend(platform_note(first));
    let has_consumer = |snapshot: &Snapshot| {
        !snapshot.checked.is_empty()
            || !snapshot.runtimes.is_empty()
            || snapshot.unreadable().next().is_some()
    };
    first.units.iter().for_each(|unit| units::check(snapshots, unit, &mut list));
    if !snapshots.iter().any(has_consumer) {
        list.findings.push(no_consumer());
        list.did_not_look_at(Subject::Consumers, "any plugin", "no consumer was found");
    }
    for snapshot in snapshots {
        let before = list.findings.len();
        check_kind(snapshot, &mut list);
        list.findings.iter_mut().skip(before).for_each(|new| new.kind = Some(snapshot.kind));
    }
    let checked = || snapshots.iter().flat_map(|snapshot| &snapshot.checked);
    let is_execfs_needed = snapshots.iter().any(|snapshot| !snapshot.host.mounts.is_empty())
        || checked().any(|facts| plugins::missing_grants(&facts.scan).next().is_some());
    kernel::check(&first.kernel, is_execfs_needed, &mut list);

    // What is a stray file to one kind may be a plugin of another.
    let by_name =
        checked().map(|facts| &facts.consumer).filter(|consumer| consumer.configuration.is_some());
    let by_name = Vec::from_iter(by_name.map(|consumer| consumer.on_host("")));
    let is_run_by_name =
        |path: &RawName| by_name.iter().any(|dir| path.as_path().parent() == Some(dir));
    list.findings.retain(|finding| {
        finding.cause != Cause::StrayFile || !finding.path.iter().any(is_run_by_name)
    });
    tidy(&mut list);
    list
}

/// Sorts the list, and takes out what two kinds in one directory or in one kubelet both found.
fn tidy(list: &mut Checklist) {
    let key = |finding: &Finding| (finding.cause.clone(), finding.path.clone());
    // A restart may cure any other fault, and any other fault may be why a consumer exits.
    let rank = |cause: &Cause| match cause {
        Cause::NeedsRestart => 0,
        Cause::StalledMount | Cause::DeadMount => 1,
        Cause::ConsumerFailing => 3,
        _ => 2,
    };
    list.findings.sort_by_key(|finding| {
        (finding.severity, rank(&finding.cause), key(finding), finding.consumer.is_some())
    });
    list.findings.dedup_by(|later, first| Finding { kind: first.kind, ..later.clone() } == *first);
    // A plugin that one kind needs is to the other a program that its configuration does not name.
    let faults = list.findings.iter().filter(|finding| finding.severity == Severity::Fault);
    let faults = BTreeMap::from_iter(faults.map(|fault| (key(fault), fault.kind)));
    list.findings.retain(|finding| {
        finding.severity == Severity::Fault
            || faults.get(&key(finding)).is_none_or(|&kind| kind == finding.kind)
    });
    list.checks.sort_by_key(|check| (!check.checked, check.clone()));
    list.checks.dedup();
    for lines in [&mut list.passed, &mut list.notes] {
        let mut seen = BTreeSet::new();
        lines.retain(|line| seen.insert(line.clone()));
    }
}

fn check_kind(snapshot: &Snapshot, list: &mut Checklist) {
    list.findings.extend(snapshot.unverified.iter().filter_map(unverified));
    list.findings.extend(snapshot.checked_mounts().flat_map(|mount| hung::check(snapshot, mount)));
    for facts in &snapshot.checked {
        check_consumer(snapshot, facts, list);
    }
    list.findings.extend(snapshot.failing_manager.iter().map(units::manager));
    list.checks.extend(snapshot.checks.iter().cloned());
    for (label, unreadable) in snapshot.unreadable() {
        list.findings.push(unreadable_configuration(unreadable).of(label));
        let what = format!(
            "whatever {} says of the {}s of {label}",
            word(&unreadable.path),
            plugin::facts(snapshot.kind).plugin_noun
        );
        list.did_not_look_at(Subject::Configuration, &what, &unreadable.reason);
    }
    list.findings.extend(misplaced::check(snapshot));
    snapshot.runtimes.iter().for_each(|facts| runtime::check(facts, snapshot.last_add, list));
    for mount in snapshot.checked_mounts() {
        mounts::check(snapshot, mount, list);
        list.findings.extend(source::check(snapshot, mount));
    }
    let is_named =
        |source| snapshot.named_source.as_ref().is_none_or(|named| named.starts_with(source));
    let dead_binds = snapshot.dead_binds.iter().filter(|bind| is_named(&bind.mount.source));
    list.findings.extend(dead_binds.map(|bind| mounts::dead_bind(snapshot, bind)));
}

fn check_consumer(snapshot: &Snapshot, facts: &ConsumerFacts, list: &mut Checklist) {
    let ConsumerFacts { consumer, scan, probe, .. } = facts;
    let label = &consumer.label;
    list.notes.push(consumer_note(consumer));
    if let Some(finding) = mounts::unhealthy_for_consumer(snapshot, consumer) {
        // For an assumed consumer, the finding on the mount itself is enough.
        return list.findings.extend(label.pid.map(|_| finding));
    }
    let mut findings = [
        directory::check(snapshot, facts),
        plugins::configuration(consumer),
        plugins::check(snapshot, facts),
        calls::check(snapshot, facts),
    ]
    .concat();
    reported::add(snapshot, facts, &mut findings);
    findings.extend(waiting::check(snapshot, facts));
    record_unknowns(snapshot.kind, facts, list);
    list.findings.extend(
        findings
            .into_iter()
            .map(|finding| node_only::reconsider(snapshot, facts, finding).of(label)),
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
    let faulty: BTreeSet<_> =
        list.findings.iter().filter_map(|finding| finding.path.as_ref()).collect();
    let has_no_finding =
        |plugin: &&RawName| !faulty.contains(&RawName::new(consumer.on_host(plugin.as_path())));
    let needed = scan.runnable().filter(|plugin| consumer.needs(plugin));
    let good: Vec<_> = needed.filter(has_no_finding).map(RawName::to_string).collect();
    if !good.is_empty() {
        let (named, others) = good.split_at(good.len().min(MAX_NAMES));
        let others =
            if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        list.passed.push(format!("{label} {can} {}{others}", named.join(", ")));
    } else if consumer.configuration.as_ref().is_some_and(|own| own.is_empty()) {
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
        facts.consumer.label.name,
        plugin::facts(kind).plugin_noun
    );
    match facts.scan {
        DirectoryScan::Listed { .. } => list.looked_at(Subject::Plugins, what),
        _ => list.did_not_look_at(Subject::Plugins, &what, "the directory cannot be read"),
    }
}

fn record_unknowns(
    kind: Kind,
    ConsumerFacts { consumer, started, .. }: &ConsumerFacts,
    list: &mut Checklist,
) {
    let label = &consumer.label;
    if consumer.watch == Watch::Unknown {
        let what = format!("whether {label} watches its directory");
        list.did_not_look_at(Subject::Consumers, &what, "the directory does not answer");
    }
    // The kubelet reads its providers once, and does not say what it has read.
    let changed = consumer.configuration.as_ref().and_then(|own| own.changed.as_ref());
    if let Some((change, started)) =
        changed.zip(*started).filter(|_| kind == Kind::CredentialProvider)
        && change.time > started
    {
        let what = format!("whether {label} runs with what is now in {}", word(&change.path));
        let why = "that has changed since it started, and a change takes effect only at a restart";
        list.did_not_look_at(Subject::Configuration, &what, why);
    }
}

fn unreadable_configuration(Unreadable { path, reason }: &Unreadable) -> Finding {
    let detail = format!(
        "execfs cannot read {}: {reason}. Nothing that depends on it was checked.",
        word(path)
    );
    let remedy = Remedy::new(
        "If the consumer cannot read it either, correct it before the consumer's next start. To \
         check the plugins meanwhile, give doctor the path of their directory.",
    );
    Finding::warning(Cause::UnreadableConfiguration, detail, remedy).at(path)
}

fn platform_note(snapshot: &Snapshot) -> Option<String> {
    let name = snapshot.platform?.name;
    let known = plugin::facts(snapshot.kind).known_directories;
    Some(match known.iter().find(|directory| directory.platforms.contains(&name)) {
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
