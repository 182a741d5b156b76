//! The errors that a consumer has logged, unless they have since been cured.
//!
//! A consumer logs each failure and hardly any success. So an error counts as cured once the plugin
//! or its configuration has changed, or once something has worked that needed the plugin. An error
//! that the consumer would have repeated by now, and has not, is only a warning.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};

use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::{ConsumerFacts, Events, PluginFacts, RuntimeFacts, Snapshot};
use crate::model::{Cause, RawName, word};
use crate::plugin::Kind;
use crate::plugin::logs::Event;
use crate::plugin::settings::Change;

/// The kubelet tries a sandbox again within seconds, but an ADD may run for four minutes.
const SANDBOX_RETRY: SignedDuration = SignedDuration::from_mins(5);
/// The longest back-off of a pull, and the provider's own time limit.
const PULL_RETRY: SignedDuration = SignedDuration::from_mins(6);
/// A consumer calls `init` again at each look-up of a volume.
const INIT_RETRY: SignedDuration = SignedDuration::from_mins(2);
/// For the retry of a volume's operation, once its back-off has passed.
const VOLUME_CALL: SignedDuration = SignedDuration::from_secs(20);
/// A change this long before the first error is worth a mention.
const JUST_BEFORE: SignedDuration = SignedDuration::from_mins(10);
/// Words in the error of a sandbox that blame the pod's own spec, or an earlier attempt.
const OF_THE_POD: [&str; 7] = [
    "sysctl",
    "/proc/sys/",
    "seccomp",
    "apparmor",
    "memory limit",
    "is reserved for",
    "context canceled",
];

/// Words in the error of a sandbox that never reached a working runtime, which has its own finding.
const OF_THE_RUNTIME: [&str; 5] = [
    "connection error",
    "error reading from server",
    "not initialized yet",
    "unknown service",
    "cni plugin not initialized",
];

/// Like errors of one plugin, with no cure between them.
struct Failure<'a> {
    /// `None` if the consumer does not say which plugin it was.
    plugin: Option<&'a PluginFacts>,
    cause: Cause,
    /// Such as "Its `ADD`".
    call: &'static str,
    error: &'a str,
    first: Timestamp,
    last: Timestamp,
    /// Why it is only a warning.
    doubt: Option<&'static str>,
}

const NOT_REPEATED: &str = "That has not happened again, and nothing shows whether it is cured.";

/// Adds to the finding that a plugin already has, since that says more, or else makes one.
pub fn add(snapshot: &Snapshot, facts: &ConsumerFacts, findings: &mut Vec<Finding>) {
    let consumer = &facts.consumer;
    let failures = match snapshot.kind {
        Kind::FlexVolume => of_drivers(facts),
        Kind::Cni => of_networks(facts, snapshot.last_add),
        Kind::CredentialProvider => of_providers(facts),
    };
    for failure in failures {
        let path =
            consumer.on_host(failure.plugin.map_or("".as_ref(), |plugin| plugin.path.as_path()));
        let Failure { call, error, last, .. } = failure;
        let is_own = |finding: &&mut Finding| {
            failure.plugin.is_some() && finding.path == Some(RawName::new(&path))
        };
        if let Some(finding) = findings.iter_mut().find(is_own) {
            finding.detail += &format!(" {} logged: {error}", consumer.label.name);
            continue;
        }
        let mut detail = format!("{call} failed at {last:.0}.");
        if let Some(Change { time, path }) = last_change(facts, failure.plugin)
            && (SignedDuration::ZERO..JUST_BEFORE).contains(&failure.first.duration_since(time))
        {
            let seconds = failure.first.duration_since(time).as_secs();
            detail += &format!(" {} changed {seconds} s before the first such error.", word(path));
        }
        detail.extend(failure.doubt.map(|doubt| format!(" {doubt}")));
        detail += &format!(" {} logged: {error}", consumer.label.name);
        let remedy = remedy(snapshot.kind, &failure.cause, consumer.on_host(""));
        findings.push(
            Finding::fault(failure.cause, detail, remedy)
                .warning_if(failure.doubt.is_some())
                .at(path),
        );
    }
}

fn remedy(kind: Kind, cause: &Cause, directory: PathBuf) -> Remedy {
    match (cause, kind) {
        (Cause::TimeLimit, _) => Remedy::new(
            "The consumer killed it at its time limit. Find out what the plugin waits for.",
        ),
        (Cause::BadReply | Cause::EmptyReply, Kind::FlexVolume) => {
            Remedy::new("Call it, to see what it prints.")
                .with_commands([format!("execfs doctor {} --probe", word(directory))])
        }
        (Cause::BadReply | Cause::EmptyReply, _) => Remedy::new(
            "Have it print one CredentialProviderResponse on stdout, with the apiVersion of its \
             configuration and a cacheKeyType of Image, Registry or Global. Until then the kubelet \
             pulls without its credentials.",
        ),
        (Cause::UnsupportedVersion, _) => Remedy::new(
            "Upgrade the plugin, or set the network's cniVersion to one that it supports.",
        ),
        _ => Remedy::new("Correct what the plugin reports. The consumer tries again by itself."),
    }
}

/// Of the plugin and its configuration. One CNI plugin may run any other.
fn last_change(facts: &ConsumerFacts, plugin: Option<&PluginFacts>) -> Option<Change> {
    let consumer = &facts.consumer;
    let is_involved = |other: &&PluginFacts| match plugin {
        Some(plugin) if consumer.role != crate::plugin::ConsumerRole::ContainerRuntime => {
            other.path == plugin.path
        }
        _ => consumer.needs(&other.path),
    };
    let change = |plugin: &PluginFacts| {
        Some(Change { time: plugin.changed?, path: consumer.on_host(plugin.path.as_path()) })
    };
    let of_plugins = facts.scan.plugins().iter().filter(is_involved).filter_map(change).max();
    of_plugins.max(consumer.configuration.as_ref().and_then(|own| own.changed.clone()))
}

/// A change in the future is from before the clock was set back.
fn is_after(time: Timestamp, change: Option<Timestamp>) -> bool {
    change.is_none_or(|changed| time > changed || changed > Timestamp::now())
}

fn is_after_change(time: Timestamp, facts: &ConsumerFacts, plugin: Option<&PluginFacts>) -> bool {
    is_after(time, last_change(facts, plugin).map(|change| change.time))
}

fn is_within(span: SignedDuration, time: Timestamp) -> bool {
    Timestamp::now().duration_since(time) <= span
}

fn needed<'a>(facts: &'a ConsumerFacts, name: &str) -> Option<&'a PluginFacts> {
    let is_named =
        |plugin: &&PluginFacts| plugin.path.as_path().iter().next() == Some(name.as_ref());
    facts.scan.plugins().iter().find(is_named).filter(|plugin| facts.consumer.needs(&plugin.path))
}

/// The attempts to make one pod's sandbox, none of which has worked.
struct Attempts<'a> {
    plugin: Option<&'a str>,
    error: &'a str,
    first: Timestamp,
    last: Timestamp,
    /// The kubelet gave up waiting for one of them.
    is_late: bool,
}

/// The pods that still fail, the latest last, and when a pod last got a network.
fn failing_pods(
    events: &Events,
    changed: Option<Timestamp>,
    mut last_add: Option<Timestamp>,
) -> (Vec<Attempts<'_>>, Option<Timestamp>) {
    let mut pods = BTreeMap::<_, Attempts>::new();
    let mut starts = BTreeMap::new();
    for (time, event) in events {
        match event {
            Event::SandboxFailed { pod, plugin, error } if is_after(*time, changed) => {
                if plugin.is_none()
                    && OF_THE_POD.iter().chain(&OF_THE_RUNTIME).any(|words| error.contains(words))
                {
                    continue;
                }
                let new = Attempts {
                    plugin: plugin.as_deref(),
                    error,
                    first: *time,
                    last: *time,
                    is_late: false,
                };
                let attempts = pods.entry(pod).or_insert(Attempts { ..new });
                attempts.last = *time;
                if plugin.is_none() && error.contains("context deadline exceeded") {
                    attempts.is_late = true;
                } else {
                    (attempts.plugin, attempts.error) = (new.plugin, new.error);
                }
            }
            // A pod on the host's network starts with no plugin, and the log does not tell it from
            // another. A pod that had failed needed one. One that has gone left no result to check.
            Event::SandboxStarted { pod, id } => {
                starts.insert(id, *time);
                last_add = last_add.max(pods.remove(pod).map(|_| *time));
            }
            Event::SandboxStopped { id } => last_add = last_add.max(starts.get(id).copied()),
            Event::PodStarted { pod } => _ = pods.remove(pod),
            _ => {}
        }
    }
    let mut pods = Vec::from_iter(pods.into_values());
    pods.sort_by_key(|attempts| attempts.last);
    (pods, last_add)
}

fn sandbox_doubt(pods: &[&Attempts], last_add: Option<Timestamp>) -> Option<&'static str> {
    if !pods.iter().any(|pod| is_within(SANDBOX_RETRY, pod.last)) {
        return Some(NOT_REPEATED);
    }
    let are_alone = pods.iter().all(|pod| Some(pod.first) < last_add);
    are_alone.then_some("Another pod has started meanwhile, so the cause may be in this pod.")
}

fn of_networks(facts: &ConsumerFacts, last_add: Option<Timestamp>) -> Vec<Failure<'_>> {
    let changed = last_change(facts, None).map(|change| change.time);
    let (pods, last_add) = failing_pods(&facts.events, changed, last_add);
    let mut failures = Vec::new();
    for name in BTreeSet::from_iter(pods.iter().filter_map(|pod| pod.plugin)) {
        let own = Vec::from_iter(
            pods.iter().filter(|pod| pod.plugin == Some(name) && Some(pod.last) > last_add),
        );
        let (Some(plugin), Some(latest)) = (needed(facts, name), own.last()) else { continue };
        let cause = match latest.error {
            error if latest.is_late && error.contains("signal: killed") => Cause::TimeLimit,
            error if error.contains("incompatible CNI versions") => Cause::UnsupportedVersion,
            _ => Cause::FailingCalls,
        };
        failures.push(Failure {
            plugin: Some(plugin),
            cause,
            call: "Its `ADD`",
            error: latest.error,
            first: own.iter().map(|pod| pod.first).min().unwrap_or(latest.first),
            last: latest.last,
            doubt: sandbox_doubt(&own, last_add),
        });
    }

    let mut removals = BTreeMap::new();
    for (time, event) in &facts.events {
        match event {
            Event::NetworkRemovalFailed { id, plugin, error }
                if is_after(*time, changed.max(last_add)) =>
            {
                removals.insert(id, (*time, plugin, error));
            }
            Event::SandboxStopped { id } => _ = removals.remove(id),
            _ => {}
        }
    }
    if let Some((last, name, error)) = removals.into_values().max().filter(|_| failures.is_empty())
    {
        let doubt = (!is_within(SANDBOX_RETRY, last)).then_some(NOT_REPEATED);
        let failure = |plugin| Failure {
            plugin: Some(plugin),
            cause: Cause::FailingCalls,
            call: "Its `DEL`",
            error,
            first: last,
            last,
            doubt,
        };
        failures.extend(needed(facts, name).map(failure));
    }
    failures
}

/// A sandbox that failed in no CNI plugin, as when a shim starts and does not work.
pub fn of_sandboxes(facts: &RuntimeFacts, last_add: Option<Timestamp>) -> Option<Finding> {
    let programs = facts.programs.iter().flatten().flatten();
    let changed = programs.filter_map(|program| program.changed).max();
    let (pods, last_add) = failing_pods(&facts.events, changed, last_add);
    // That a pod of another handler has started says nothing about this one.
    let is_of_handler = |pod: &Attempts| {
        ["failed to start shim", "retrieve OCI runtime error"]
            .iter()
            .any(|words| pod.error.contains(words))
    };
    let own = Vec::from_iter(
        pods.iter()
            .filter(|pod| pod.plugin.is_none())
            .filter(|pod| is_of_handler(pod) || Some(pod.last) > last_add),
    );
    let latest = own.last()?;
    let doubt =
        match latest.error.contains("no runtime for") && facts.runtime.differences.is_empty() {
            true => Some("The pod asks for a runtime handler that this node does not have."),
            false => sandbox_doubt(&own, last_add.filter(|_| !is_of_handler(latest))),
        };
    let detail = format!(
        "A pod's sandbox could not be started at {:.0}.{} The error: {}",
        latest.last,
        doubt.map(|doubt| format!(" {doubt}")).unwrap_or_default(),
        latest.error
    );
    let remedy =
        Remedy::new("Correct what the runtime reports. The kubelet tries again by itself.");
    Some(Finding::fault(Cause::FailingCalls, detail, remedy).warning_if(doubt.is_some()))
}

fn of_drivers(facts: &ConsumerFacts) -> Vec<Failure<'_>> {
    // By the driver, and whether it is of `init`.
    let mut failures = BTreeMap::<(&str, bool), Failure>::new();
    let mut wanted = Vec::new();
    for (time, event) in &facts.events {
        let (driver, cause, error, retry) = match event {
            Event::InitFailed { driver, cause, error: Some(error) } => {
                (driver, cause.clone(), error, INIT_RETRY)
            }
            Event::VolumeFailed { driver, error, backoff } => {
                (driver, Cause::FailingCalls, error, backoff.saturating_add(VOLUME_CALL))
            }
            // The scan knows why it did not start, and whether that is over. And a volume is wanted
            // only of a driver that has been loaded.
            Event::InitFailed { driver, error: None, .. } | Event::VolumeWanted { driver, .. } => {
                failures.remove(&(driver, true));
                wanted.extend(if let Event::VolumeWanted { pod, .. } = event {
                    Some((pod, driver))
                } else {
                    None
                });
                continue;
            }
            Event::PodStarted { pod } => {
                failures.retain(|(failing, _), _| {
                    !wanted.iter().any(|&(own, driver)| own == pod && driver == failing)
                });
                continue;
            }
            _ => continue,
        };
        let Some(plugin) =
            needed(facts, driver).filter(|&plugin| is_after_change(*time, facts, Some(plugin)))
        else {
            continue;
        };
        let is_init = matches!(event, Event::InitFailed { .. });
        let first = failures.get(&(driver, is_init)).map_or(*time, |earlier| earlier.first);
        let call = if is_init { "Its `init`" } else { "A call for a volume" };
        let doubt = (!is_within(retry, *time)).then_some(NOT_REPEATED);
        failures.insert(
            (driver, is_init),
            Failure { plugin: Some(plugin), cause, call, error, first, last: *time, doubt },
        );
    }
    // A probe has just called `init`, and the consumer retries a volume for as long as it is wanted.
    let is_probed = facts.probe.as_ref().is_some_and(|probe| !probe.is_withheld);
    // If the consumer had rejected the reply to a later `init`, it would have logged that too.
    let has_loaded_since = |failure: &Failure| {
        let calls = failure.plugin.and_then(|plugin| facts.calls.of(&plugin.path));
        calls.is_some_and(|calls| calls.last_load > Some(failure.last))
    };
    failures.retain(|&(_, is_init), failure| match is_init {
        true => !is_probed && !has_loaded_since(failure),
        false => failure.doubt.is_none(),
    });
    failures.into_values().collect()
}

fn of_providers(facts: &ConsumerFacts) -> Vec<Failure<'_>> {
    let configured = Vec::from_iter(
        facts.scan.plugins().iter().filter(|plugin| facts.consumer.needs(&plugin.path)),
    );
    let mut failures = BTreeMap::<_, Failure>::new();
    for (time, event) in &facts.events {
        let Event::ProviderFailed { provider, image, cause, error } = event else { continue };
        let plugin = match (provider, &configured[..]) {
            (Some(name), _) => needed(facts, name),
            (None, [only]) => Some(*only),
            (None, _) => None,
        };
        if (provider.is_some() && plugin.is_none()) || !is_after_change(*time, facts, plugin) {
            continue;
        }
        let key = plugin.map(|plugin| &plugin.path);
        failures.insert(
            key,
            Failure {
                plugin,
                cause: cause.clone(),
                call: if plugin.is_some() {
                    "Its last call"
                } else {
                    "A call of one of these providers"
                },
                error,
                first: failures.get(&key).map_or(*time, |earlier| earlier.first),
                last: *time,
                doubt: provider_doubt(&facts.events, *time, image.as_deref()),
            },
        );
    }
    failures.into_values().collect()
}

/// A pod may start though its provider failed, and the kubelet does not log a call that works.
fn provider_doubt(events: &Events, failed: Timestamp, image: Option<&str>) -> Option<&'static str> {
    if !is_within(PULL_RETRY, failed) {
        return Some(NOT_REPEATED);
    }
    let (mut begun, mut has_other_started) = (BTreeSet::new(), false);
    // The two logs are not in step, so the sandbox of the pod that failed may seem a little later.
    for (_, event) in events.iter().filter(|(time, _)| time.duration_since(failed).as_secs() >= 1) {
        match event {
            Event::PullBackingOff { image: waiting }
                if image.is_none_or(|own| waiting.starts_with(own)) =>
            {
                has_other_started = false
            }
            Event::SandboxStarted { pod, .. } => _ = begun.insert(pod),
            Event::PodStarted { pod } => has_other_started |= begun.contains(pod),
            _ => {}
        }
    }
    has_other_started
        .then_some("Another pod has started since with no such error, so it may be cured.")
}
