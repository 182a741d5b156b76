//! Plugins that are installed in a directory which a consumer does not read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::Snapshot;
use crate::host::consumer::{Consumer, Program};
use crate::model::{Cause, RawName, word};
use crate::plugin::{ConsumerRole, Kind};

pub fn check(snapshot: &Snapshot) -> Vec<Finding> {
    let Snapshot { kind, running, installed, named_source, .. } = snapshot;
    let mut findings = unused_providers(snapshot);
    // A consumer whose directory is not known may read any of them.
    if snapshot.has_no_plugin() || snapshot.unreadable().next().is_some() {
        return findings;
    }
    for consumer in running {
        let Some(own) = &consumer.source else { continue };
        let Some(has) = installed.get(own) else { continue };
        let is_checked =
            snapshot.checked.iter().any(|facts| facts.consumer.label == consumer.label);
        for (other, plugins) in installed {
            if other == own || !is_checked && named_source.as_ref() != Some(other) {
                continue;
            }
            let mut readers = running.iter().filter(|reader| reader.source.as_ref() == Some(other));
            let finding = match readers.find(|reader| reader.role != consumer.role) {
                Some(kubelet) if consumer.role == ConsumerRole::ControllerManager => {
                    Some(split(kubelet, other, own).warning_if(has == plugins))
                }
                Some(_) => None,
                // Beside plugins that are in use, they may be left over from a move.
                None => {
                    plugins.difference(has).find(|plugin| consumer.needs(plugin)).map(|plugin| {
                        wrong_directory(*kind, plugin, other, own).warning_if(!has.is_empty())
                    })
                }
            };
            findings.extend(finding.map(|finding| finding.at(other).of(&consumer.label)));
        }
    }
    findings
}

/// Providers in a well-known directory, on a node whose kubelet has none.
fn unused_providers(snapshot: &Snapshot) -> Vec<Finding> {
    let has_none = |program: &&Program| {
        program.settings.as_ref().is_ok_and(|own| own.directories.is_empty() && !own.is_supervisor)
    };
    let kubelet = snapshot
        .programs
        .iter()
        .find(has_none)
        .filter(|_| snapshot.kind == Kind::CredentialProvider && snapshot.running.is_empty());
    let finding = |(dir, providers): (&PathBuf, &BTreeSet<RawName>)| {
        let [provider, shown] = [providers.first()?.as_path(), dir].map(word);
        let detail = format!(
            "{provider} is installed in {shown}, but the kubelet has no provider directory, so it pulls without it."
        );
        let remedy = Remedy::new(format!(
            "If it should be used, start the kubelet with --image-credential-provider-bin-dir={shown} \
             and with --image-credential-provider-config."
        ));
        Some(Finding::warning(Cause::WrongDirectory, detail, remedy).at(dir).of(&kubelet?.label))
    };
    snapshot.installed.iter().filter_map(finding).collect()
}

fn split(kubelet: &Consumer, other: &Path, own: &Path) -> Finding {
    let [other, own] = [other, own].map(word);
    let detail = format!(
        "It reads {own}, while {} reads {other}. A driver that attaches volumes is needed by both.",
        kubelet.label
    );
    let advice = format!(
        "Change the controller manager's hostPath, or its --flex-volume-plugin-dir, to {other}."
    );
    Finding::fault(Cause::SplitDirectories, detail, Remedy::new(advice))
}

fn wrong_directory(kind: Kind, plugin: &RawName, other: &Path, own: &Path) -> Finding {
    let [plugin, other, own] = [plugin.as_path(), other, own].map(word);
    let detail = format!("{plugin} is installed in {other}, but it reads {own}.");
    let options = kind.protocol().directory_options;
    let advice =
        format!("Change the hostPath of its installer to {own}, or set {options} to {other}.");
    Finding::fault(Cause::WrongDirectory, detail, Remedy::new(advice))
}
