//! Whether one consumer can find and run each plugin.

use std::io;
use std::path::PathBuf;

use super::{directory, remedies};
use crate::doctor::finding::{Checklist, Finding, Remedy, Subject};
use crate::doctor::snapshot::{
    ConsumerFacts, DirectoryScan, FailureClass, PredictedFailure, ProbeFacts, Snapshot,
};
use crate::host::consumer::{Consumer, ConsumerId};
use crate::model::{Cause, Mode, RawName, reason};
use crate::plugin::{Defect, layout, reply};

pub fn check(snapshot: &Snapshot, facts: &ConsumerFacts) -> Vec<Finding> {
    let ConsumerFacts { consumer, scan, probe, .. } = facts;
    let kind = snapshot.kind;
    let configuration = consumer.configuration.as_ref();
    let top = consumer.on_host("");
    let (listing, unlistable) = match scan {
        DirectoryScan::Listed { listing, unlistable, .. } => (listing, unlistable),
        DirectoryScan::Skipped | DirectoryScan::Failed { errno: libc::ENOENT } => {
            return Vec::new();
        }
        DirectoryScan::Failed { errno } => return vec![unreadable(*errno).at(top)],
        DirectoryScan::TimedOut => return vec![timed_out().at(top)],
    };
    let strays = layout::stray_files(kind, &top, listing).into_iter();
    let mut findings: Vec<_> =
        strays.map(|(path, defect)| Finding::from(defect).at(path)).collect();

    let wanted: Option<Vec<_>> =
        missing_grants(scan).map(|path| path.map(RawName::as_path)).collect();
    // One grant fixes all the refusals.
    let grant = remedies::grant(snapshot, consumer, wanted.as_deref());
    let is_directory_noexec = directory::noexec(snapshot, consumer).is_some();
    for plugin in scan.plugins() {
        let path = plugin.path.as_path();
        for failure in &plugin.failures {
            let finding = match failure.class {
                FailureClass::MissingPlugin => {
                    layout::missing_plugin(kind, &top, listing, configuration, path).into()
                }
                // That is reported once, for the directory.
                FailureClass::Noexec if failure.is_in_plugin_directory && is_directory_noexec => {
                    continue;
                }
                _ => {
                    let cause = failure.cause.clone();
                    // Neither says that the next exec will fail.
                    let is_transient = matches!(failure.cause, Cause::Busy | Cause::Unknown);
                    Finding::fault(cause, &failure.detail, remedy(facts, failure, &grant))
                        .warning_if(is_transient)
                }
            };
            findings.push(if_needed(consumer, &plugin.path, finding).at(consumer.on_host(path)));
        }
    }
    if let Some(permissions) = unlistable {
        let detail = format!(
            "Uid {} may not list the plugin directory ({permissions}), so it finds no plugin.",
            consumer.label.uid
        );
        findings.push(Finding::fault(Cause::UnlistableDirectory, detail, grant).at(top));
    }
    if let Some(probe) = probe {
        findings.extend(probe.runs.iter().filter_map(|(plugin, run)| {
            let configured = || configuration?.plugin(plugin.as_path());
            let lack = || reply::cni::judge_version(&run.output, configured()?);
            let defect = probe.defect(kind, run).or_else(lack)?;
            Some(Finding::from(defect).at(consumer.on_host(plugin.as_path())))
        }));
    }
    findings
}

/// What the consumer rejects in its files, or takes though it is probably not meant.
pub fn configuration(consumer: &Consumer) -> Vec<Finding> {
    let Some(own) = &consumer.configuration else { return Vec::new() };
    let finding = |(path, defect): &(PathBuf, Defect)| Finding::from(defect.clone()).at(path);
    let warnings = own.warnings.iter().map(|warning| finding(warning).warning_if(true));
    own.defects.iter().map(finding).chain(warnings).collect()
}

fn if_needed(consumer: &Consumer, plugin: &RawName, mut finding: Finding) -> Finding {
    if consumer.needs(plugin) {
        return finding;
    }
    finding.detail +=
        " The configuration does not name it, so this matters only if a plugin runs it.";
    finding.warning_if(true)
}

pub fn record_probe(consumer: &ConsumerId, probe: &ProbeFacts, list: &mut Checklist) {
    let skipped = probe.skipped_confinement.join(" and ");
    let what = format!("the replies to `{}` for {consumer}", probe.verb);
    match consumer.pid.filter(|_| !skipped.is_empty()) {
        Some(pid) if probe.is_withheld => {
            let why = format!(
                "it was not probed, since its plugins would run without its {skipped}. If you \
                 trust it, add --pid {pid}"
            );
            return list.did_not_look_at(Subject::Replies, &what, why);
        }
        Some(_) => list.notes.push(format!("The probe ran without the consumer's {skipped}")),
        None => {}
    }
    list.looked_at(Subject::Replies, what);
}

/// For each refusal that a grant would fix, the path to grant. `None` is every plugin.
pub fn missing_grants(scan: &DirectoryScan) -> impl Iterator<Item = Option<&RawName>> {
    let failures = scan.plugins().iter().flat_map(|plugin| &plugin.failures);
    let paths = failures.filter(|failure| failure.is_in_plugin_directory).filter_map(|failure| {
        match &failure.class {
            FailureClass::Refused { can_be_granted: true, wanted } => Some(wanted.as_ref()),
            _ => None,
        }
    });
    paths.chain(matches!(scan, DirectoryScan::Listed { unlistable: Some(_), .. }).then_some(None))
}

fn remedy(facts: &ConsumerFacts, failure: &PredictedFailure, grant: &Remedy) -> Remedy {
    let (consumer, path) = (&facts.consumer.label, failure.path.shell());
    match (&failure.class, failure.is_in_plugin_directory) {
        (&FailureClass::NotExecutable { mode }, true) => {
            Remedy::without_grant(consumer, "Give it an execute bit, and correct its installer.")
                .with_commands([format!("{} {path}", Mode::new(mode).chmod_to_execute())])
        }
        (FailureClass::Refused { .. }, false) => Remedy::new(format!(
            "That is outside the plugin directory, where no grant applies. Allow it in the \
             consumer's root: `setfacl -m u:{}:rx {path}`.",
            consumer.uid
        )),
        (FailureClass::Refused { can_be_granted: true, .. }, true) => grant.clone(),
        (FailureClass::Other, _)
            if !matches!(failure.cause, Cause::Unknown | Cause::WrongWorkload) =>
        {
            Remedy::without_grant(consumer, &failure.remedy)
        }
        // Each other remedy says by itself what a grant can do.
        _ => Remedy::new(&failure.remedy),
    }
}

fn timed_out() -> Finding {
    let detail = "A mount on the way to its plugins does not answer, so it would wait too.";
    let advice = "Find the network or FUSE mount that is stalled, and restart its server.";
    Finding::fault(Cause::StalledMount, detail, Remedy::new(advice))
}

fn unreadable(errno: i32) -> Finding {
    let (cause, advice) = match errno {
        libc::ENOTDIR => (Cause::NotADirectory, "Put a directory in its place."),
        libc::ENOTCONN => (Cause::DeadMount, "Unmount it, or start its daemon again."),
        _ => (Cause::Unknown, "Run this as root."),
    };
    let reason = reason(io::Error::from_raw_os_error(errno));
    let detail = format!("The plugin directory cannot be read: {reason}.");
    Finding::fault(cause, detail, Remedy::new(advice))
}
