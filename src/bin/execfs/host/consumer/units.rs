//! The systemd services that start consumers: their state, and the arguments that they would give.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;
use std::{fs, io};

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::invocation::Invocation;
use super::stat::ProcessStat;
use crate::host::systemd::{InstallRoot, systemctl};
use crate::host::timeout::{SCAN_TIMEOUT, in_child};
use crate::model::Pid;
use crate::plugin::{self, Kind};
use crate::proc::Process;
use crate::sys::child;

/// A consumer that rejects its settings exits within about a second of its start.
const TRIAL: Duration = Duration::from_secs(3);
/// The same, once it is known to have exited before.
const TRIAL_AFTER_EXIT: Duration = Duration::from_secs(6);

#[derive(Clone, Serialize, Deserialize)]
pub struct Unit {
    pub name: String,
    pub state: UnitState,
    /// By systemd itself, since the unit was last started by hand.
    pub restarts: u32,
    /// Of the main process: so far, or until it ended.
    pub ran_for: Duration,
    /// Its `ExecStart=`, with the variables filled in. `systemctl show` drops the quotes, so an
    /// argument with a space comes out as two.
    pub arguments: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum UnitState {
    Running(Pid),
    /// It has ended, and systemd is starting it again.
    Restarting,
    /// It has ended, and systemd does not start it again.
    Failed,
    /// It is enabled, and somebody has stopped it.
    Stopped,
    /// Somebody is starting or stopping it.
    Changing,
}

/// Those that are meant to run. There are none on a host without systemd.
pub fn wanted() -> io::Result<Vec<Unit>> {
    if !InstallRoot::HOST.has_systemd() {
        return Ok(Vec::new());
    }
    let services: BTreeSet<_> =
        Kind::all().flat_map(|kind| plugin::facts(kind).all_services()).collect();
    let mut arguments = vec![
        "show",
        "--property=Id,ActiveState,SubState,UnitFileState,NRestarts,MainPID,ExecStart",
        "--property=ExecMainStartTimestampMonotonic,ExecMainExitTimestampMonotonic",
        "--property=Environment,EnvironmentFiles",
    ];
    arguments.extend(services);
    let show =
        || systemctl::run(&arguments).map(|shown| shown.split("\n\n").filter_map(parse).collect());
    in_child(SCAN_TIMEOUT, show)?.map_err(|error| io::Error::other(error.message))
}

/// The same, once each consumer that has only just started has shown whether it stays up.
pub fn wanted_after_trial() -> io::Result<Vec<Unit>> {
    let units = wanted()?;
    let trial = |unit: &Unit| {
        let UnitState::Running(pid) = unit.state else { return None };
        let time = if unit.restarts > 0 { TRIAL_AFTER_EXIT } else { TRIAL };
        Some((Process::open(pid).ok()?, time.checked_sub(unit.ran_for)?))
    };
    let on_trial = Vec::from_iter(units.iter().filter_map(trial));
    let Some(longest) = on_trial.iter().map(|&(_, left)| left).max() else { return Ok(units) };
    // systemd has noted the exit by the time that it reaps the process.
    child::wait_until(longest, || {
        on_trial
            .iter()
            .any(|(process, _)| ProcessStat::of(process).is_none() && process.read("stat").is_err())
    });
    wanted()
}

/// What systemd starts `service` with. This may hang.
pub fn invocation_of(service: &str) -> Option<Invocation> {
    let show = ["show", "--property=ExecStart,Environment,EnvironmentFiles", "--", service];
    invocation(&Properties(&systemctl::run(&show).ok()?))
}

/// The lines of `systemctl show` for one unit.
struct Properties<'a>(&'a str);

impl<'a> Properties<'a> {
    fn all(&self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='))
    }

    fn one(&self, key: &'a str) -> &'a str {
        self.all(key).next().unwrap_or_default()
    }
}

fn parse(shown: &str) -> Option<Unit> {
    let unit = Properties(shown);
    let restarts = unit.one("NRestarts").parse().unwrap_or_default();
    let time =
        |key| unit.one(key).parse().ok().filter(|&micros| micros > 0).map(Duration::from_micros);
    let state = match (unit.one("ActiveState"), unit.one("MainPID").parse().ok()) {
        ("inactive", _) if unit.one("UnitFileState") != "enabled" => return None,
        ("inactive", _) => UnitState::Stopped,
        ("failed", _) => UnitState::Failed,
        (_, Some(pid @ Pid(1..))) => UnitState::Running(pid),
        _ if restarts > 0 || unit.one("SubState").starts_with("auto-restart") => {
            UnitState::Restarting
        }
        _ => UnitState::Changing,
    };
    let now = || clock_gettime(ClockId::CLOCK_MONOTONIC).ok().map(Duration::from);
    let start = time("ExecMainStartTimestampMonotonic");
    let end = time("ExecMainExitTimestampMonotonic").filter(|&end| Some(end) >= start).or_else(now);
    Some(Unit {
        name: unit.one("Id").to_owned(),
        state,
        restarts,
        ran_for: end.zip(start).map(|(end, start)| end.saturating_sub(start)).unwrap_or_default(),
        arguments: invocation(&unit)?.arguments,
    })
}

fn invocation(unit: &Properties) -> Option<Invocation> {
    let mut assignments = shlex::split(unit.one("Environment")).unwrap_or_default();
    for (path, _) in unit.all("EnvironmentFiles").filter_map(|line| line.rsplit_once(" (")) {
        // A file that is missing sets nothing, or else the unit has failed and says why.
        let text = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).replace("\\\n", "");
        assignments.extend(text.lines().map(String::from));
    }
    let pairs = assignments.iter().filter_map(|line| line.split_once('='));
    let variables: HashMap<_, _> = pairs.map(|(name, value)| (name.trim(), value)).collect();
    let value = |name: &str| variables.get(name).unwrap_or(&"").replace(['"', '\''], "");

    let (_, line) = unit.one("ExecStart").split_once("argv[]=")?;
    let expand = |word: &str| match word.strip_prefix('$').filter(|name| !name.starts_with('{')) {
        Some(name) => value(name).split_whitespace().map(String::from).collect(),
        None => {
            let fill = |word: String, name| word.replace(&format!("${{{name}}}"), &value(name));
            vec![variables.keys().copied().fold(word.to_owned(), fill)]
        }
    };
    let words = line.split_whitespace().take_while(|&word| word != ";");
    let environment = variables.keys().map(|&name| (name.into(), value(name).trim().into()));
    Some(Invocation {
        arguments: words.flat_map(expand).collect(),
        environment: environment.collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_may_hold_quotes() {
        let shown = r#"Environment=A=1 "EXTRA=--a=\"b\" --volume-plugin-dir=/x"
ExecStart={ path=/k ; argv[]=/k $EXTRA --n=${A} ; ignore_errors=no }"#;
        let expected = ["/k", "--a=b", "--volume-plugin-dir=/x", "--n=1"];
        assert_eq!(invocation(&Properties(shown)).unwrap().arguments, expected);
    }
}
