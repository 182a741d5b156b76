//! Whether the kubelet, its runtime and the controller manager stay up.

use std::time::Duration;

use jiff::Timestamp;

use crate::doctor::finding::{Checklist, Finding, Remedy, Subject};
use crate::doctor::snapshot::{FailingManager, Snapshot, UnitFacts};
use crate::host::consumer::ConsumerId;
use crate::host::consumer::log::Run;
use crate::host::consumer::units::{Unit, UnitState};
use crate::model::{Cause, RawName, Uid, Workload, word};
use crate::plugin;

/// A consumer that ran for longer did not exit at its start.
const SHORT_RUN: Duration = Duration::from_secs(120);

pub fn check(snapshots: &[Snapshot], facts: &UnitFacts, list: &mut Checklist) {
    let Unit { name, state, .. } = &facts.unit;
    list.looked_at(Subject::Consumers, format!("whether {} stays up", word(name)));
    let label = ConsumerId {
        name: RawName::new(name.trim_end_matches(".service")),
        pid: if let UnitState::Running(pid) = state { Some(*pid) } else { None },
        uid: Uid::ROOT,
        workload: Workload { unit: Some(RawName::new(name)), ..Workload::default() },
    };
    let restart = format!("systemctl restart {}", word(name));
    let changed = facts.changed_flags.iter().map(|&kind| {
        let noun = plugin::facts(kind).plugin_noun;
        let detail = format!("Its unit now gives it another {noun} directory than it runs with.");
        let remedy = Remedy::new("Restart it.").with_commands([restart.clone()]);
        Finding { kind: Some(kind), ..Finding::warning(Cause::NeedsRestart, detail, remedy) }
    });
    let findings = failing(snapshots, facts, &restart).into_iter().chain(changed);
    list.findings.extend(findings.map(|finding| finding.of(&label)));
}

pub fn manager(FailingManager { last_error }: &FailingManager) -> Finding {
    let error = last_error
        .as_ref()
        .map(|error| format!(" The last error in its log: {error}"))
        .unwrap_or_default();
    let detail = format!(
        "The controller manager exits again and again: its pod is in CrashLoopBackOff.{error}"
    );
    let remedy = Remedy::new(
        "If you have just restarted it several times, wait. Otherwise correct what its log in \
         /var/log/pods reports. The kubelet starts it again within five minutes.",
    );
    Finding::fault(Cause::ConsumerFailing, detail, remedy)
}

fn failing(snapshots: &[Snapshot], facts: &UnitFacts, restart: &str) -> Option<Finding> {
    let UnitFacts { unit, runs, is_needed, .. } = facts;
    let name = word(&unit.name);
    let (what, is_harmless, ended) = match unit.state {
        UnitState::Running(_) => {
            let earlier = exits_at_each_start(unit, runs)?;
            ("exits soon after each start", false, earlier)
        }
        UnitState::Restarting if unit.ran_for < SHORT_RUN => {
            ("exits at its start", false, &runs[..])
        }
        UnitState::Restarting => ("has exited, and systemd is starting it again", true, &runs[..]),
        UnitState::Failed => ("has failed, and systemd does not start it again", false, &runs[..]),
        UnitState::Stopped if *is_needed => {
            let detail = format!("{name} is enabled and has been stopped, so no pod starts here.");
            let remedy =
                Remedy::new("Start it.").with_commands([format!("systemctl start {name}")]);
            return Some(Finding::fault(Cause::ConsumerFailing, detail, remedy));
        }
        UnitState::Stopped | UnitState::Changing => return None,
    };
    // The journal may not have the last lines of the last run yet.
    let error = ended.iter().rev().take(2).find_map(|run| run.last_error.as_deref());
    let (detail, advice) = match error {
        Some(error) => (
            format!("{name} {what}. Its last error: {error}"),
            "Correct what it reports, and start it again.".into(),
        ),
        None => (
            format!("{name} {what}."),
            format!("`journalctl -u {name}` says why. Correct that, and start it again."),
        ),
    };
    let remedy = Remedy::new(advice)
        .with_commands([format!("systemctl reset-failed {name}"), restart.into()]);
    let finding = Finding::fault(Cause::ConsumerFailing, detail, remedy)
        .warning_if(is_harmless || !is_needed);

    let consumers =
        snapshots.iter().flat_map(|snapshot| &snapshot.checked).map(|facts| &facts.consumer);
    let plugins =
        consumers.flat_map(|consumer| &consumer.configuration).flat_map(|own| &own.plugins);
    let mut files = plugins.filter_map(|plugin| plugin.named_in.as_ref());
    Some(
        match files.find(|file| error.is_some_and(|error| error.contains(&*file.to_string_lossy())))
        {
            Some(file) => finding.at(file),
            None => finding,
        },
    )
}

/// The runs before this one, if the last two were short and this one has not yet outlived them.
fn exits_at_each_start<'a>(unit: &Unit, runs: &'a [Run]) -> Option<&'a [Run]> {
    let start = Timestamp::now().checked_sub(unit.ran_for).ok()?;
    let earlier = runs.split_at(runs.partition_point(|run| run.last_line < start)).0;
    let length = |run: &Run| run.last_line.duration_since(run.first_line).unsigned_abs();
    let [one, other] = earlier.last_chunk()?.each_ref().map(length);
    let longest = one.max(other);
    (unit.restarts >= 2 && longest < SHORT_RUN && unit.ran_for < longest * 5 / 4).then_some(earlier)
}
