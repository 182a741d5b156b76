//! Prints the summary, worst first and on one screen.

use std::collections::HashMap;
use std::io::{self, Write};

use super::words::{self, occurrences, when, when_after};
use crate::audit::RunningCall;
use crate::cli::output::{Style, paint};
use crate::log::failure::LoggedCause;
use crate::log::record::{ChangeKind, printable};
use crate::log_reader::driver::{Changed, DriverState, DriverSummary, FailureSummary, LastChange};
use crate::log_reader::summary::Summary;

/// One user's flood of paths must not push the other users off the screen.
const ROWS_PER_USER: usize = 8;
const MAX_ROWS: usize = 24;

pub fn write(out: &mut dyn Write, summary: &Summary, running: &[RunningCall]) -> io::Result<()> {
    write_drivers(out, summary)?;
    if !running.is_empty() {
        writeln!(out, "\nStill running:\n  {}", words::running_calls(running).join("\n  "))?;
    }
    caveats(out, summary)
}

fn write_drivers(out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    let Summary { execs, failed, drivers, removed, .. } = summary;
    let Some((first, last)) = summary.first.zip(summary.last).filter(|_| !drivers.is_empty())
    else {
        return writeln!(out, "No exec in the log matches.");
    };
    let failing = drivers.iter().filter(|driver| driver.state <= DriverState::Failing).count();
    let verdict = match failing {
        0 if removed.is_empty() => paint(Style::Good, "Nothing is failing now."),
        0 => paint(Style::Warning, "No call is failing, but a plugin was removed."),
        _ => paint(
            Style::Bad,
            format_args!("Still failing: {failing} of {} entries.", drivers.len()),
        ),
    };
    let from = when(first);
    let to = when_after(last, first);
    writeln!(out, "{verdict} From {from} to {to}, {failed} of {execs} execs did not start.")?;

    let mut per_user = HashMap::new();
    let has_room = |driver: &&DriverSummary| {
        *per_user.entry(driver.uid).and_modify(|n| *n += 1).or_insert(1) <= ROWS_PER_USER
    };
    let shown: Vec<_> = drivers.iter().filter(has_room).take(MAX_ROWS).collect();
    let mut previous = None;
    for driver in &shown {
        if previous.replace(driver.state) != Some(DriverState::Ok) {
            writeln!(out)?;
        }
        write_driver(out, driver)?;
    }
    if let more @ 1.. = drivers.len() - shown.len() {
        writeln!(out, "\n{more} more are not shown: narrow with --user or --path, or use --json.")?;
    }
    Ok(())
}

fn caveats(out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    let &Summary { lost, not_understood, omitted, from_history, .. } = summary;
    let removed = summary.removed.iter().take(ROWS_PER_USER).map(ToString::to_string);
    let removed = removed.reduce(|all, path| format!("{all}, {path}"));
    let caveats = [
        removed.map(|paths| {
            format!("Removed: {paths}. Run `execfs doctor` to see if a consumer needs it.")
        }),
        (lost > 0).then(|| format!("Records lost before they reached the log: {lost}.")),
        (not_understood > 0).then(|| format!("Records of unknown events: {not_understood}.")),
        (omitted > 0).then(|| format!("Execs of rarely tried paths that are left out: {omitted}.")),
        from_history
            .then(|| "Old repeats have been rotated away, so counts are lower bounds.".into()),
    ];
    let text = caveats.into_iter().flatten().collect::<Vec<_>>().join("\n");
    if text.is_empty() { Ok(()) } else { writeln!(out, "\n{}", paint(Style::Warning, text)) }
}

fn write_driver(out: &mut dyn Write, driver: &DriverSummary) -> io::Result<()> {
    let state = match driver.state {
        DriverState::Hung => paint(Style::Bad, "HUNG   "),
        DriverState::Removed => paint(Style::Warning, "removed"),
        DriverState::Failing => paint(Style::Bad, "FAILING"),
        DriverState::Unknown | DriverState::Superseded => paint(Style::Warning, "UNKNOWN"),
        DriverState::Resolved => paint(Style::Good, "cured  "),
        DriverState::Ok => paint(Style::Good, "ok     "),
    };
    let uid = driver.uid.map_or("an unknown caller".into(), |uid| format!("uid {uid}"));
    let program = driver.exe.as_ref().map(|exe| format!(" ({})", words::program(exe)));
    let counts = [
        (driver.started, "started"),
        (driver.failed, "failed"),
        (driver.unknown, "unknown"),
        (driver.failed_exits, "ended badly"),
    ];
    let counts = counts.iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = counts.map(|(count, what)| format!("{count} {what}")).collect();
    writeln!(
        out,
        "{state}  {}, by {uid}{}{}",
        paint(Style::Heading, &driver.path),
        program.unwrap_or_default(),
        driver.workload.describe().map(|place| format!(" in {place}")).unwrap_or_default()
    )?;
    let first = when(driver.first);
    let last = when_after(driver.last, driver.first);
    writeln!(out, "         {}; first seen {first}, last {last}", counts.join(", "))?;

    driver.failures.iter().try_for_each(|failure| write_failure(out, failure))?;
    if driver.unfinished.is_some() && driver.state == DriverState::Unknown {
        writeln!(
            out,
            "         The log does not show how its last call ended. It may still be running."
        )?;
    }
    driver.changed_since.iter().try_for_each(|change| {
        writeln!(
            out,
            "         Since then {}, and it has not been tried again.",
            describe_change(change)
        )
    })
}

fn write_failure(out: &mut dyn Write, failure: &FailureSummary) -> io::Result<()> {
    let cause = words::cause(&failure.cause, &failure.errno);
    let verb =
        failure.verb.as_ref().map(|verb| format!(" from {}", printable(verb))).unwrap_or_default();
    let times = occurrences(failure.repeats);
    let end = match (failure.state, failure.resolved) {
        (_, Some(cured)) => format!("cured at {}", when_after(cured, failure.repeats.last)),
        (DriverState::Failing, _) => "still failing".into(),
        (DriverState::Unknown, _) => "not seen to work since".into(),
        (DriverState::Removed, _) => "then it was removed".into(),
        _ => "then the cause changed".into(),
    };
    writeln!(out, "         {cause}{verb} {times}: {end}")?;
    let notes = [
        failure.detail.clone(),
        failure
            .duration_ms
            .filter(|_| failure.cause != LoggedCause::ExitStatus)
            .map(|ms| format!("The last such call ended {}.", words::after(ms))),
        failure
            .began_after
            .as_ref()
            .map(|change| format!("It began after {}.", describe_change(change))),
        failure.remedy.as_ref().map(|remedy| format!("remedy: {remedy}")),
    ];
    let mut notes = notes.into_iter().flatten().filter(|_| failure.is_unresolved());
    notes.try_for_each(|note| writeln!(out, "           {}", printable(&note)))
}

fn describe_change(LastChange { time, change, mode, .. }: &LastChange) -> String {
    let what = match change {
        Changed::PolicyReloaded => "the policy was reloaded".into(),
        Changed::DaemonStarted => "execfs was started".into(),
        Changed::DirectoryPermissions => {
            format!("its directory {}", printable(&words::change(ChangeKind::Permissions, mode)))
        }
        Changed::Driver(kind) => format!("the plugin {}", printable(&words::change(*kind, mode))),
    };
    format!("{what} at {}", when(*time))
}
