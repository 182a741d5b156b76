//! A plugin that the controller manager cannot run, and does not need.

use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::{ConsumerFacts, Snapshot};
use crate::model::{Cause, RawName};
use crate::plugin::{self, ConsumerRole, reply};

/// Makes a finding for `facts` a warning, if the kubelet shows that it costs only noise.
pub fn reconsider(snapshot: &Snapshot, facts: &ConsumerFacts, mut finding: Finding) -> Finding {
    if facts.consumer.role != ConsumerRole::ControllerManager || !may_be_its_image(&finding.cause) {
        return finding;
    }
    let on_host = |plugin: &RawName| RawName::new(facts.consumer.on_host(plugin.as_path()));
    let mut plugins = facts.scan.plugins().iter().map(|plugin| &plugin.path);
    let Some(plugin) = plugins.find(|path| finding.path == Some(on_host(path))) else {
        return finding;
    };
    let kubelets = snapshot.checked.iter().filter(|other| {
        other.consumer.role == ConsumerRole::Kubelet
            && other.consumer.source == facts.consumer.source
            && other.scan.runnable().any(|path| path == plugin)
    });
    match kubelets.map(|kubelet| needs_manager(snapshot, kubelet, plugin)).max() {
        None | Some(Some(true)) => finding,
        Some(None) => {
            finding.remedy.advice += " The controller manager needs only the drivers that attach \
                                      volumes. To check this one, run `execfs doctor --probe`.";
            finding
        }
        Some(Some(false)) => {
            finding.detail += " The kubelet can run it and it attaches no volume, so the controller \
                               manager does not need it. The cost is noise: errors in that log, \
                               at worst for each volume lookup.";
            let remedy = Remedy::new(
                "Nothing needs doing. To end the noise, install a statically linked driver, or add \
                 what it needs to the controller manager's image.",
            );
            Finding { remedy, ..finding }.warning_if(true)
        }
    }
}

/// Whether it can come from an image with no shell or C library. A hang is never only noise.
fn may_be_its_image(cause: &Cause) -> bool {
    matches!(
        cause,
        Cause::FailingCalls
            | Cause::InitFailed
            | Cause::MissingInterpreter
            | Cause::BadInterpreter
            | Cause::MissingLoader
            | Cause::MissingLibrary
            | Cause::LibraryVersion
            | Cause::MissingCommand
    )
}

/// `Some(true)` also if the plugin does not load for the kubelet, since then it is no mere noise.
fn needs_manager(snapshot: &Snapshot, kubelet: &ConsumerFacts, plugin: &RawName) -> Option<bool> {
    if let Some(probe) = &kubelet.probe
        && let Some((_, run)) = probe.runs.iter().find(|(path, _)| path == plugin)
    {
        return Some(
            probe.defect(snapshot.kind, run).is_some()
                || reply::flexvolume::attaches(&String::from_utf8_lossy(&run.output)),
        );
    }
    let calls = kubelet.calls.of(plugin)?;
    let fails_to_load = calls
        .failing
        .iter()
        .any(|call| call.verb.as_deref() == plugin::facts(snapshot.kind).retried_verb);
    if fails_to_load || calls.storm.is_some() { Some(true) } else { calls.needs_manager }
}
