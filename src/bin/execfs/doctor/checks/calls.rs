//! Whether the calls that a consumer has really made went well.

use jiff::{SignedDuration, Timestamp};

use crate::doctor::calls::{FailingCall, LoggedCalls, RetryStorm};
use crate::doctor::finding::{Checklist, Finding, Remedy, Subject};
use crate::doctor::snapshot::{ConsumerFacts, Snapshot};
use crate::log::record::printable;
use crate::model::{Cause, word};
use crate::plugin::{self, Kind};

pub fn check(snapshot: &Snapshot, facts: &ConsumerFacts) -> Vec<Finding> {
    let kind = snapshot.kind;
    let mut findings = Vec::new();
    // If it cannot start now, that comes first, and most likely explains the log.
    for plugin in facts.scan.runnable() {
        let Some(calls) = facts.calls.of(plugin) else { continue };
        let failing = calls.failing.iter().map(|failing| failing_calls(kind, facts, failing));
        let storm = calls.storm.as_ref().and_then(|storm| retry_storm(kind, facts, storm));
        let path = facts.consumer.on_host(plugin.as_path());
        findings.extend(failing.chain(storm).map(|finding| finding.at(&path)));
    }
    findings
}

pub fn record_check(ConsumerFacts { consumer, calls, .. }: &ConsumerFacts, list: &mut Checklist) {
    let what = format!("the calls of {} in the exec log", consumer.label.name);
    match calls {
        LoggedCalls::NoLog => {}
        LoggedCalls::Unreadable { reason } => list.did_not_look_at(Subject::ExecLog, &what, reason),
        LoggedCalls::Read(_) => list.looked_at(Subject::ExecLog, what),
    }
}

fn failing_calls(kind: Kind, facts: &ConsumerFacts, call: &FailingCall) -> Finding {
    let what = call.verb.as_deref().map_or("call".into(), |verb| format!("`{}`", printable(verb)));
    let repeats = match call.count {
        1 => String::new(),
        count => format!(" That has happened {count} times."),
    };
    let detail = format!(
        "Its last {what} failed at {}. {}{repeats}",
        time(call.last),
        printable(&call.detail)
    );
    match &call.cause {
        Some(Cause::RefusedRead) if call.is_before_reload => {
            let detail = detail + " The policy has been reloaded since, which may have cured it.";
            let advice = "Wait for the consumer's next call, and run doctor again.";
            Finding::warning(Cause::RefusedRead, detail, Remedy::new(advice))
        }
        Some(cause) => {
            let remedy = Remedy::new(printable(&call.remedy));
            Finding::fault(cause.clone(), detail, remedy)
        }
        None => {
            let remedy = see_the_reply(kind, facts, call.verb.as_deref());
            let may_have_declined = kind == Kind::FlexVolume && may_have_declined(call);
            let doubt = " The log shows no recent retry, so the driver may only have said \"Not supported\".";
            let detail = detail + if may_have_declined { doubt } else { "" };
            Finding::fault(Cause::FailingCalls, detail, remedy).warning_if(may_have_declined)
        }
    }
}

/// A FlexVolume driver may leave any verb but `init` to Kubernetes, and then exits with 1. Such a
/// call is made once, while one that has failed is repeated at least every 2 minutes and 2 seconds.
fn may_have_declined(call: &FailingCall) -> bool {
    const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
    let is_repeated = call.count > 1 && Timestamp::now().duration_since(call.last) < LONGEST_PAUSE;
    call.status == Some(1)
        && call.verb.as_deref().is_some_and(|verb| verb != "init")
        && !is_repeated
}

fn retry_storm(
    kind: Kind,
    facts: &ConsumerFacts,
    RetryStorm { count, last }: &RetryStorm,
) -> Option<Finding> {
    let verb = plugin::facts(kind).retried_verb?;
    let detail = format!(
        "Its `{verb}` was called {count} times in a row, last at {}, though it exits with 0. A \
         consumer does that when it rejects the reply, as for a warning beside the JSON.",
        time(*last)
    );
    Some(Finding::fault(Cause::RetryStorm, detail, see_the_reply(kind, facts, Some(verb))))
}

/// A probe answers at once, but makes only one kind of call.
fn see_the_reply(kind: Kind, facts: &ConsumerFacts, verb: Option<&str>) -> Remedy {
    let directory = word(facts.consumer.on_host(""));
    if verb.is_some() && verb == kind.protocol().probe_verb && facts.probe.is_none() {
        let pid = facts.consumer.label.pid.map(|pid| format!(" --pid {pid}")).unwrap_or_default();
        return Remedy::new("Call it, to see what it prints.")
            .with_commands([format!("execfs doctor {directory}{pid} --probe")]);
    }
    Remedy::new("Watch the next call, to see what it prints.")
        .with_commands([format!("execfs trace {directory}")])
}

fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}
