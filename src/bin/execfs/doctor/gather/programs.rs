//! The consumers' own word: which runtime the kubelet uses, how their units fare, and their logs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use jiff::Timestamp;

use super::plugins;
use crate::doctor::finding::{Check, Subject};
use crate::doctor::snapshot::{Events, FailingManager, RuntimeFacts, UnitFacts};
use crate::host::consumer::discover::Discovered;
use crate::host::consumer::invocation;
use crate::host::consumer::log::{ConsumerLog, LogSource};
use crate::host::consumer::stat::ProcessStat;
use crate::host::consumer::units::{Unit, UnitState};
use crate::host::consumer::{ConsumerId, Program};
use crate::host::timeout::{FILE_TIMEOUT, in_child};
use crate::model::{Pid, word};
use crate::plugin::logs::Event;
use crate::plugin::settings::runtime::{Contact, Runtime, Socket};
use crate::plugin::{self, ConsumerRole, Kind, settings};
use crate::proc::Process;

/// libcni keeps the result of each ADD here, until its DEL.
const CNI_RESULTS: &str = "/var/lib/cni/results";

/// Whether a runtime makes the pods of a kubelet. Docker's containerd does not.
#[derive(Clone, Copy, PartialEq)]
pub enum RuntimeUse {
    Required,
    Unknown,
    Unused,
}

/// The socket that each kubelet uses, where that is known.
#[derive(Default)]
pub struct Endpoints(Vec<Option<Socket>>);

impl Endpoints {
    pub fn of(flexvolume: &Discovered) -> Self {
        let kubelets = flexvolume.programs.iter().filter(|program| may_be_kubelet(program));
        Self(
            kubelets
                .map(|kubelet| kubelet.settings.as_ref().ok()?.runtime_endpoint.clone())
                .collect(),
        )
    }

    pub fn use_of(&self, runtime: &Runtime) -> RuntimeUse {
        let is_used = |endpoint: &Option<Socket>| match endpoint {
            Some(socket) => socket.is(&runtime.socket),
            None => runtime.contact == Contact::Answered && !runtime.looks_idle,
        };
        let has_other = self.0.iter().flatten().any(|socket| socket.id.is_some());
        if self.0.iter().any(is_used) {
            RuntimeUse::Required
        } else if has_other || runtime.looks_idle || runtime.disabled_in.is_some() {
            RuntimeUse::Unused
        } else {
            RuntimeUse::Unknown
        }
    }

    /// One for each kubelet whose runtime is none of `runtimes`, such as cri-dockerd.
    pub fn unknown_runtimes(&self, runtimes: &[Program]) -> Vec<Check> {
        let known = Vec::from_iter(runtimes.iter().filter_map(runtime_of));
        let unknown = self
            .0
            .iter()
            .flatten()
            .filter(|socket| !known.iter().any(|runtime| socket.is(&runtime.socket)));
        let check = |socket: &Socket| {
            let why = format!(
                "the kubelet uses {}, where no containerd or CRI-O was found",
                word(&socket.path)
            );
            Check::not_made(Subject::Runtime, "the pods' network", why)
        };
        unknown.map(check).collect()
    }
}

pub fn runtime_of(program: &Program) -> Option<&Runtime> {
    program.settings.as_ref().ok()?.runtime.as_ref()
}

fn may_be_kubelet(program: &Program) -> bool {
    match &program.settings {
        Ok(settings) => {
            settings.runtime_endpoint.is_some()
                || settings.directories.iter().any(|dir| dir.role == ConsumerRole::Kubelet)
        }
        Err(_) => true,
    }
}

/// The consumers' logs, each of which is read once.
#[derive(Default)]
pub struct Logs {
    read: BTreeMap<LogSource, Option<ConsumerLog>>,
    pub checks: Vec<Check>,
}

impl Logs {
    fn get(&mut self, source: LogSource) -> Option<&ConsumerLog> {
        let checks = &mut self.checks;
        let read = |source: &LogSource| {
            let log = source.read();
            checks.push(match &log {
                Ok(log) if log.is_cut => Check::made(
                    Subject::ConsumerLog,
                    format!("the errors in the latest lines of {source}"),
                ),
                Ok(_) => Check::made(
                    Subject::ConsumerLog,
                    format!("the errors of the last hour in {source}"),
                ),
                Err(why) => unread_log(&format!("the errors in {source}"), why),
            });
            log.ok()
        };
        self.read.entry(source).or_insert_with_key(read).as_ref()
    }

    /// What `program` has logged since it started.
    pub fn events_of(&mut self, program: &Program) -> Events {
        let Some(started) = program.started else { return Events::new() };
        let Some(source) = LogSource::of(program) else {
            let what = format!("the errors of {}", program.label);
            self.checks.push(unread_log(&what, "its log was not found"));
            return Events::new();
        };
        let events = self.get(source).into_iter().flat_map(|log| &log.events);
        events.filter(|(time, _)| *time >= started).cloned().collect()
    }

    /// What the kubelets and their runtimes have logged. Each tells a part of a pod's start.
    pub fn events_of_pods(
        &mut self,
        found: &BTreeMap<Kind, Discovered>,
        endpoints: &Endpoints,
    ) -> Events {
        let mut events = Events::new();
        for (kind, program) in found
            .iter()
            .flat_map(|(kind, found)| found.programs.iter().map(move |program| (kind, program)))
        {
            let makes_pods = match kind {
                Kind::FlexVolume => may_be_kubelet(program),
                Kind::Cni => runtime_of(program)
                    .is_some_and(|runtime| endpoints.use_of(runtime) != RuntimeUse::Unused),
                Kind::CredentialProvider => !found.contains_key(&Kind::FlexVolume),
            };
            if makes_pods {
                events.extend(self.events_of(program));
            }
        }
        events.sort_by_key(|(time, _)| *time);
        events
    }
}

/// `None` unless the controller manager has no process, and the kubelet says that it keeps exiting.
pub fn failing_manager(
    flexvolume: &Discovered,
    events: &Events,
    logs: &mut Logs,
) -> Option<FailingManager> {
    // The kubelet says so about every twelve seconds.
    let is_recent = |time: &Timestamp| Timestamp::now().duration_since(*time).as_secs() < 60;
    events.iter().find(|(time, event)| *event == Event::ManagerBackingOff && is_recent(time))?;
    if flexvolume
        .consumers
        .iter()
        .any(|process| process.consumer.role == ConsumerRole::ControllerManager)
    {
        return None;
    }
    let log = LogSource::of_stopped_manager().and_then(|source| logs.get(source));
    Some(FailingManager { last_error: log.and_then(|log| log.runs.last()?.last_error.clone()) })
}

fn unread_log(what: &str, why: &str) -> Check {
    Check::not_made(
        Subject::ConsumerLog,
        what,
        format!("{why}. `execfs trace` shows the calls as they are made"),
    )
}

/// When a pod that still exists last got its network.
pub fn last_successful_add() -> Option<Timestamp> {
    let newest = || {
        let results = fs::read_dir(CNI_RESULTS).ok()?.flatten();
        let own = results.filter(|entry| !entry.file_name().to_string_lossy().ends_with("-lo"));
        own.filter_map(|entry| Timestamp::try_from(entry.metadata().ok()?.modified().ok()?).ok())
            .max()
    };
    // Without it, an error only counts for longer.
    in_child(FILE_TIMEOUT, newest).ok().flatten()
}

/// The units of `kinds`' consumers, but not those of a runtime that no kubelet uses.
pub fn units(
    units: &[Unit],
    kinds: &[Kind],
    found: &BTreeMap<Kind, Discovered>,
    endpoints: &Endpoints,
    logs: &mut Logs,
) -> Vec<UnitFacts> {
    let starts = |kind: Kind, unit: &Unit| plugin::facts(kind).is_service(&unit.name);
    let use_of = |program: &Program| runtime_of(program).map(|runtime| endpoints.use_of(runtime));
    let mut facts = Vec::new();
    for unit in units.iter().filter(|unit| kinds.iter().any(|&kind| starts(kind, unit))) {
        let is_runtime = starts(Kind::Cni, unit);
        let programs = found
            .get(if is_runtime { &Kind::Cni } else { &Kind::FlexVolume })
            .into_iter()
            .flat_map(|found| &found.programs);
        let (own, others): (Vec<_>, Vec<_>) =
            programs.partition(|program| program.service.as_ref() == Some(&unit.name));
        if own.iter().any(|program| use_of(program) == Some(RuntimeUse::Unused)) {
            continue;
        }
        let does_its_work = |other: &&Program| match is_runtime {
            true => use_of(other) == Some(RuntimeUse::Required),
            false => may_be_kubelet(other),
        };
        let has_substitute = others
            .into_iter()
            .filter(|other| other.started.is_some())
            .any(|other| does_its_work(&other));
        let has_exited =
            unit.restarts > 0 || matches!(unit.state, UnitState::Failed | UnitState::Restarting);
        let log = has_exited.then(|| logs.get(LogSource::Journal(unit.name.clone()))).flatten();
        facts.push(UnitFacts {
            unit: unit.clone(),
            is_needed: !has_substitute && (!is_runtime || !endpoints.0.is_empty()),
            runs: log.map(|log| log.runs.clone()).unwrap_or_default(),
            changed_flags: changed_flags(unit),
        });
    }
    facts
}

/// The kinds for which a kubelet's unit would now give it another plugin directory than it has.
fn changed_flags(unit: &Unit) -> Vec<Kind> {
    let UnitState::Running(pid) = unit.state else { return Vec::new() };
    if !unit.arguments.first().is_some_and(|program| Path::new(program).ends_with("kubelet")) {
        return Vec::new();
    }
    let compare = || {
        let running = invocation::arguments(&Process::open(pid).ok()?);
        // The unit's arguments have lost their quotes, so only plain ones can be compared.
        (running.first() == unit.arguments.first()
            && !running.iter().any(|word| word.contains(' ')))
        .then_some(())?;
        let differs = |&kind: &Kind| {
            settings::directory_flag(kind, &running)
                != settings::directory_flag(kind, &unit.arguments)
        };
        Some(Vec::from_iter(Kind::all().filter(differs)))
    };
    // If its memory does not answer, its settings are already reported as unreadable.
    in_child(FILE_TIMEOUT, compare).ok().flatten().unwrap_or_default()
}

pub fn runtime(
    program: &Program,
    runtime: Runtime,
    is_required: bool,
    events: &Events,
) -> RuntimeFacts {
    let ConsumerId { pid, .. } = program.label;
    RuntimeFacts {
        label: program.label.clone(),
        started: program.started,
        restart_command: program.restart_command.clone(),
        is_required,
        is_frozen: runtime.contact == Contact::TimedOut && pid.is_some_and(is_frozen),
        programs: pid.map(|pid| plugins::examine_programs(pid, &runtime.programs)),
        events: since(program.started, events),
        runtime,
    }
}

/// Nothing for a consumer that is not running.
pub fn since(started: Option<Timestamp>, events: &Events) -> Events {
    events
        .iter()
        .filter(|(time, _)| started.is_some_and(|started| *time >= started))
        .cloned()
        .collect()
}

/// By a signal, or by its cgroup of either version.
fn is_frozen(pid: Pid) -> bool {
    let Ok(process) = Process::open(pid) else { return false };
    let wait = String::from_utf8_lossy(&process.read("wchan").unwrap_or_default()).into_owned();
    ProcessStat::of(&process).is_some_and(|stat| stat.is_stopped)
        || wait.contains("freezer")
        || wait.contains("refrigerator")
}
