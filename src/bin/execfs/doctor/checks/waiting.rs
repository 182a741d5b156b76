//! Calls that a consumer has waited for too long, as `/proc` shows them without a mount.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::{ConsumerFacts, PluginFacts, Snapshot};
use crate::host::consumer::running::WaitedFor;
use crate::model::{Cause, RawName};
use crate::plugin::{self, Kind};

/// Half of the time after which the kubelet kills a provider.
const SLOW_PROVIDER: Duration = Duration::from_secs(30);
/// A consumer calls a new driver's `init` within this time.
const JUST_INSTALLED: SignedDuration = SignedDuration::from_mins(1);

/// One finding for each plugin and verb.
pub fn check(snapshot: &Snapshot, facts: &ConsumerFacts) -> Vec<Finding> {
    // A daemon knows the plugin and the verb of each call through its mount, even after an exec.
    let statuses = snapshot.host.mounts.iter().filter_map(|mount| mount.status());
    let known = Vec::from_iter(
        statuses.flat_map(|status| &status.running).filter(|call| call.verb.is_some()),
    );
    let mut findings = Vec::<Finding>::new();
    let mut reported = Vec::new();
    for call in
        facts.waiting.iter().filter(|call| known.iter().all(|other| other.pid != Some(call.pid)))
    {
        let key = (&call.plugin, &call.verb);
        if !reported.contains(&key)
            && let Some(finding) = hung(snapshot.kind, facts, call)
        {
            reported.push(key);
            findings.push(finding);
        }
    }
    findings
}

fn hung(kind: Kind, facts: &ConsumerFacts, call: &WaitedFor) -> Option<Finding> {
    let WaitedFor { pid, name, age, verb, .. } = call;
    let is_hung = call.is_left_behind
        || match kind {
            Kind::CredentialProvider => *age >= SLOW_PROVIDER,
            _ => *age >= kind.protocol().hung_after(verb.as_deref().unwrap_or_default()),
        };
    // With no verb, it may be an `init`, which blocks the consumer from its first second.
    let may_be_init = kind == Kind::FlexVolume && verb.is_none();
    let candidates = Vec::from_iter(facts.scan.plugins().iter().filter(|plugin| {
        plugin.is_installed
            && facts.consumer.needs(&plugin.path)
            && plugin.path.as_bytes() != b"loopback"
    }));
    if !is_hung && !may_be_init || call.plugin.is_none() && candidates.is_empty() {
        return None;
    }
    let noun = plugin::facts(kind).plugin_noun;
    let subject = match (&call.plugin, verb) {
        (Some(_), Some(verb)) => format!("Its `{verb}`"),
        (Some(_), None) => "A call of it".into(),
        (None, Some(verb)) => format!("The `{verb}` of a {noun}"),
        (None, None) => format!("A call, probably of a {noun},"),
    };
    let seconds = age.as_secs();
    let (mut detail, advice) = match call.is_left_behind {
        true => (
            format!(
                "{subject} has exited, but left {name} (pid {pid}) running with its output open. \
                 The consumer has waited for that output for {seconds} s."
            ),
            "Kill that process, and have the plugin redirect the output of whatever it leaves running.",
        ),
        false => (
            format!("{subject} has run for {seconds} s, as {name} (pid {pid})."),
            "Find out what it waits for, correct that, and kill it and its children.",
        ),
    };
    if verb.is_some() && verb.as_deref() == plugin::facts(kind).retried_verb {
        detail += " Until it ends, the consumer can use no other plugin either.";
    }
    let likely = call.plugin.as_ref().or_else(|| likely_plugin(kind, &candidates, *age));
    if call.plugin.is_none() {
        detail += " The process no longer shows which plugin started it.";
    }
    let command = match call.is_left_behind {
        true => format!("kill {pid}"),
        false => format!("ps -o pid,stat,wchan:24,comm --pid {pid} --ppid {pid}"),
    };
    let finding = Finding::fault(Cause::Hung, detail, Remedy::new(advice).with_commands([command]));
    Some(
        finding
            .warning_if(!is_hung)
            .at(facts.consumer.on_host(likely.map_or("".as_ref(), RawName::as_path))),
    )
}

/// The only one, or else the only driver that was installed just before the call.
fn likely_plugin<'a>(
    kind: Kind,
    candidates: &[&'a PluginFacts],
    age: Duration,
) -> Option<&'a RawName> {
    let began = Timestamp::now().checked_sub(age).ok()?;
    let is_new = |plugin: &&&PluginFacts| {
        kind == Kind::FlexVolume
            && plugin.changed.is_some_and(|time| began.duration_since(time).abs() < JUST_INSTALLED)
    };
    match (candidates, &Vec::from_iter(candidates.iter().filter(is_new))[..]) {
        ([only], _) | (_, &[only]) => Some(&only.path),
        _ => None,
    }
}
