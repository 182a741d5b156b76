//! Whether the container runtime answers, has a network, and can run each of its handlers.

use jiff::{SignedDuration, Timestamp};

use super::{reported, unreadable_configuration};
use crate::doctor::finding::{Checklist, Finding, Remedy, Severity, Subject};
use crate::doctor::snapshot::{ProgramFacts, RuntimeFacts};
use crate::model::{Cause, word};
use crate::plugin::logs::Event;
use crate::plugin::settings::runtime::{
    Contact, Difference, HandlerProgram, Location, ProgramRole,
};

/// containerd refuses every call until it has recovered the state of all its containers.
const LONGEST_START: SignedDuration = SignedDuration::from_mins(2);

/// Call this after the checks of the runtime's plugins, whose findings it may explain.
pub fn check(facts: &RuntimeFacts, last_add: Option<Timestamp>, list: &mut Checklist) {
    let RuntimeFacts { label, runtime, .. } = facts;
    let mut findings = Vec::from_iter(contact(facts, list));
    findings.extend(runtime.unreadable.iter().map(unreadable_configuration));
    if facts.is_required && findings.iter().all(|finding| finding.cause != Cause::ConsumerFailing) {
        let errors = runtime.network_errors.iter();
        findings.extend(errors.map(|(path, defect)| Finding::from(defect.clone()).at(path)));
    }
    let of_handlers = handlers(facts, list);
    if of_handlers.iter().all(|finding| finding.severity == Severity::Warning) {
        findings.extend(reported::of_sandboxes(facts, last_add));
    }
    findings.extend(of_handlers);
    list.findings.extend(findings.into_iter().map(|finding| finding.of(label)));
    needs_restart(facts, list);
}

fn contact(facts: &RuntimeFacts, list: &mut Checklist) -> Option<Finding> {
    let RuntimeFacts { label, runtime, .. } = facts;
    let what = format!("what {} says through CRI of its networks and settings", label.name);
    let mut from_files = |why: &str| {
        list.did_not_look_at(
            Subject::Runtime,
            &what,
            format!("{why}, so its files were read instead"),
        );
    };
    let with_restart =
        |advice: &str| Remedy::new(advice).with_commands(facts.restart_command.clone());
    let finding = match (&runtime.contact, &runtime.disabled_in) {
        (Contact::Answered, _) => {
            list.looked_at(Subject::Runtime, what);
            return None;
        }
        (Contact::TimedOut, _) => {
            from_files("it does not answer");
            let (detail, remedy) = match label.pid.filter(|_| facts.is_frozen) {
                Some(pid) => (
                    "The runtime has been stopped by a signal or frozen, so no pod starts or stops.",
                    Remedy::new("Let it go on. If its cgroup is frozen, thaw that.")
                        .with_commands([format!("kill -CONT {pid}")]),
                ),
                None => (
                    "The runtime did not answer in time.",
                    with_restart("If the node is not overloaded, restart it."),
                ),
            };
            Finding::fault(Cause::Hung, detail, remedy).warning_if(!facts.is_frozen)
        }
        (_, Some(file)) => {
            let detail = format!(
                "The kubelet needs containerd's CRI plugin, and {} turns that off.",
                word(file)
            );
            let remedy =
                with_restart("Take the plugin out of disabled_plugins, and restart containerd.");
            Finding::fault(Cause::ConsumerFailing, detail, remedy).at(file)
        }
        (Contact::Refused, None) => {
            from_files("it refuses the call");
            refused(facts)?
        }
        (Contact::NotAsked(why), None) => {
            from_files(why);
            return None;
        }
        (Contact::NotRunning, None) => {
            from_files("it is not running");
            return None;
        }
    };
    facts.is_required.then_some(finding)
}

fn refused(facts: &RuntimeFacts) -> Option<Finding> {
    // The later errors are of the plugins that depend on the first.
    let error = facts.events.iter().find_map(|(_, event)| match event {
        Event::CriNotLoaded { error } => Some(error),
        _ => None,
    });
    let is_starting = facts
        .started
        .is_some_and(|started| Timestamp::now().duration_since(started) < LONGEST_START);
    let (why, advice) = match error {
        Some(error) => (
            format!(" It could not load its CRI plugin: {error}"),
            "Correct what it reports, and restart it.",
        ),
        None if is_starting => return None,
        None => {
            (String::new(), "Its log says why, just after its start. Correct that, and restart it.")
        }
    };
    let detail = format!("The runtime is running but serves no CRI, so no pod starts.{why}");
    let remedy = Remedy::new(advice).with_commands(facts.restart_command.clone());
    Some(Finding::fault(Cause::ConsumerFailing, detail, remedy))
}

fn handlers(facts: &RuntimeFacts, list: &mut Checklist) -> Vec<Finding> {
    let programs = &facts.runtime.programs;
    let what =
        format!("whether {} can start the programs of each runtime handler", facts.label.name);
    let examined = match &facts.programs {
        Some(Ok(examined)) if !programs.is_empty() => examined,
        Some(Err(why)) => {
            list.did_not_look_at(Subject::Runtime, &what, why);
            return Vec::new();
        }
        _ => return Vec::new(),
    };
    match programs.iter().find(|program| program.location == Location::Unknown) {
        Some(_) => list.did_not_look_at(Subject::Runtime, &what, "its PATH is not known"),
        None => list.looked_at(Subject::Runtime, what),
    }
    // Several handlers may share one shim.
    let users = |program: &HandlerProgram| {
        let same = programs.iter().filter(|other| other.name == program.name);
        Vec::from_iter(same.map(|other| word(&other.handler))).join(" or ")
    };
    programs
        .iter()
        .zip(examined)
        .filter_map(|(program, examined)| handler(program, &users(program), examined))
        .collect()
}

fn handler(program: &HandlerProgram, handlers: &str, examined: &ProgramFacts) -> Option<Finding> {
    let (role, setting) = match program.role {
        ProgramRole::Shim => ("shim", "runtime_path"),
        ProgramRole::OciRuntime => ("OCI runtime", "BinaryName option"),
    };
    let name = word(&program.name);
    let mut effect = format!("No pod with the runtime handler {handlers} can start");
    if program.may_be_unused {
        effect += ", if this containerd is recent enough to use runtime_path";
    }
    let finding = match (&program.location, &examined.failure) {
        (Location::Missing(directories), _) => {
            let list = Vec::from_iter(directories.iter().map(word)).join(", ");
            let detail = format!("{effect}. Its {role}, {name}, is in none of {list}.");
            let advice = format!(
                "Install it in one of those directories, or give its path as the handler's {setting}. \
                 If no pod needs the handler, take it out of containerd's configuration."
            );
            Some(
                Finding::fault(Cause::MissingPlugin, detail, Remedy::new(advice)).at(&program.name),
            )
        }
        (Location::Found(path), Some(failure)) => {
            let detail = format!("{effect}, since its {role} cannot run. {}", failure.detail);
            let remedy = match failure.cause {
                Cause::NotExecutable => {
                    Remedy::new("Give it an execute bit, and correct its installer.")
                        .with_commands([format!("chmod u+x {}", word(path))])
                }
                Cause::MissingFile | Cause::MissingDirectory => Remedy::new(
                    "Install it there, or correct the handler's settings and restart the runtime.",
                ),
                _ => Remedy::new(&failure.remedy),
            };
            let is_transient = matches!(failure.cause, Cause::Busy | Cause::Unknown);
            Some(
                Finding::fault(failure.cause.clone(), detail, remedy)
                    .warning_if(is_transient)
                    .at(path),
            )
        }
        _ => None,
    };
    // If it is used, the runtime's own error for a pod is a fault.
    finding.map(|finding| finding.warning_if(program.may_be_unused))
}

/// A fault if the runtime has another, which the restart may cure.
fn needs_restart(facts: &RuntimeFacts, list: &mut Checklist) {
    // If no file has changed since its start, then it is execfs that reads them differently.
    let is_new = |difference: &&Difference| {
        difference.changed.as_ref().map(|change| change.time) > facts.started
    };
    let differences = Vec::from_iter(facts.runtime.differences.iter().filter(is_new));
    let Some(first) = differences.first() else { return };
    let is_own = |finding: &Finding| finding.consumer.as_ref() == Some(&facts.label);
    let is_broken =
        list.findings.iter().any(|finding| is_own(finding) && finding.severity == Severity::Fault);
    if differences.iter().any(|difference| difference.is_of_plugin_directories) {
        // Their remedies would fill a directory that is about to be given up.
        let is_obsolete = |cause: &Cause| {
            matches!(cause, Cause::MissingDirectory | Cause::MissingPlugin | Cause::WrongDirectory)
        };
        list.findings.retain(|finding| !is_own(finding) || !is_obsolete(&finding.cause));
    }
    let sentences =
        differences.iter().map(|difference| format!(" It runs with {}.", difference.what));
    let detail = format!(
        "The runtime's files have changed since it read them.{}",
        String::from_iter(sentences)
    );
    let remedy = Remedy::new("Restart it. Pods that are running go on.")
        .with_commands(facts.restart_command.clone());
    let finding = Finding::fault(Cause::NeedsRestart, detail, remedy).warning_if(!is_broken);
    list.findings.push(finding.at(&first.file).of(&facts.label));
}
