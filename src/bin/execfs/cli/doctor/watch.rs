//! `doctor --watch`.
//!
//! It runs for months, so each round is a new process. No round sees what an earlier one cached or
//! left running, and one that hangs or crashes is reported like any other change.
//!
//! In a pod, only the rounds enter the host. A readiness probe and `kubectl exec` join the namespaces
//! of the container's first process, so that process has to stay in the container.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Args;
use crate::cli::output;
use crate::doctor::Checklist;
use crate::model::{Error, Result};
use crate::sys::child;

/// Set for a round, which has the same arguments as the process that watches.
pub const ROUND_VARIABLE: &str = "EXECFS_WATCH_ROUND";
/// Each of doctor's own timeouts is a few seconds.
const ROUND_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
struct Round {
    stdout: String,
    error: Option<Error>,
    /// Two rounds with the same state have the same report, apart from ages and counts.
    state: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut last_state = None;
    while !output::is_closed() {
        let Round { stdout, error, state } = look_in_new_process(args)?;
        if last_state.as_ref() != Some(&state) {
            if args.is_for_a_person() {
                let gap = if last_state.is_some() { "\n" } else { "" };
                output::line(format_args!("{gap}== {:.0}", Timestamp::now()))?;
            }
            output::text(stdout)?;
            match error {
                Some(error) if error.is_usage && last_state.is_none() => return Err(error),
                Some(error) => output::error(&error),
                None => {}
            }
        }
        last_state = Some(state);
        std::thread::sleep(Duration::from_secs(args.interval));
    }
    Ok(ExitCode::SUCCESS)
}

fn look_in_new_process(args: &Args) -> Result<Round> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("execfs").args(env::args_os().skip(1)).env(ROUND_VARIABLE, "1");
    let reply = child::stdout_with_timeout(&mut command, ROUND_TIMEOUT).unwrap_or_default();
    if let Ok(round) = serde_json::from_slice(&reply) {
        return Ok(round);
    }
    let error = Error::failed("doctor crashed, or did not finish in two minutes")
        .next("run `execfs doctor` on this host to see why");
    round(args, Err(&error), None)
}

/// Sends the watching process what this round has found. `unwritten` is the error of `--textfile`.
pub fn finish_round(
    args: &Args,
    result: Result<&Checklist, &Error>,
    unwritten: Option<Error>,
) -> Result<()> {
    output::json(&round(args, result, unwritten)?)
}

fn round(
    args: &Args,
    result: Result<&Checklist, &Error>,
    unwritten: Option<Error>,
) -> Result<Round> {
    let (stdout, error) = (args.render(result)?, result.err().cloned().or(unwritten));
    let mut state = match result {
        Ok(list) if !args.brief && !args.prometheus => state_of(list),
        _ => vec![stdout.clone()],
    };
    state.extend(error.as_ref().map(Error::to_string));
    Ok(Round { stdout, error, state })
}

/// A `detail` may say for how long or how often something has failed, so its digits are left out.
fn state_of(list: &Checklist) -> Vec<String> {
    let words = |detail: &str| detail.replace(|c: char| c.is_ascii_digit(), "");
    let findings = list.findings.iter().map(|finding| {
        let identity = (finding.severity, &finding.cause, &finding.path, &finding.remedy.commands);
        format!("{identity:?} {}", words(&finding.detail))
    });
    findings.chain(list.checks.iter().map(|check| words(&check.detail))).collect()
}
