//! Prints records as a table.

use std::io::{self, Write};

use super::words;
use crate::cli::output::{Style, paint};
use crate::log::failure::Failure;
use crate::log::fold::FoldReport;
use crate::log::record::{
    Change, ChangeKind, Denied, Event, Exec, Exit, FileFacts, Record, Start, printable,
};
use crate::log_reader::wording;
use crate::model::{Outcome, Workload};

pub fn heading(out: &mut dyn Write) -> io::Result<()> {
    let heading = format!("{:19}  {:>6}  {:23}  {:7}  WHAT", "TIME", "UID", "CALLER", "EVENT");
    writeln!(out, "{}", paint(Style::Heading, heading))
}

pub fn rows(out: &mut dyn Write, rows: Vec<FoldReport>) -> io::Result<()> {
    for FoldReport { record, repeats, is_first } in rows {
        let time = words::when(repeats.first);
        let user = record.uid().map_or("-".into(), |uid| uid.to_string());
        let program = record.exe().map_or("-".into(), words::program);
        let (event, what) = describe(&record);
        let padded = format!("{event:7}");
        let event = match event {
            "UNKNOWN" | "LOST" => paint(Style::Warning, padded),
            _ if event.starts_with(char::is_uppercase) => paint(Style::Bad, padded),
            _ => padded,
        };
        let until = words::when_after(repeats.last, repeats.first);
        let times = match (repeats.count, is_first) {
            (1, true) => String::new(),
            (1, false) => " [again]".into(),
            (count, true) => format!(" [{count} times, until {until}]"),
            (count, false) => format!(" [{count} more times, until {until}]"),
        };
        let place = record.workload().and_then(Workload::describe);
        let place = place.map(|place| format!("; in {place}")).unwrap_or_default();
        let for_pod = record.for_pod().map(|pod| format!("; for pod {pod}")).unwrap_or_default();
        let what = printable(&what);
        writeln!(out, "{time}  {user:>6}  {program:23}  {event}  {what}{times}{for_pod}{place}")?;
        // A program that starts may still have lost its setuid bit.
        let failure = record.event.failure().or(match &record.event {
            Event::Exec(exec) => Some(Failure::Exec(&exec.diagnosis)),
            _ => None,
        });
        if let Some(failure) = failure.filter(|_| is_first) {
            let remedy = wording::remedy(failure).map(|remedy| format!("remedy: {remedy}").into());
            let mut notes = wording::detail(failure).into_iter().chain(remedy);
            notes.try_for_each(|note| writeln!(out, "    {}", printable(&note)))?;
        } else if let (Event::Denied(Denied { detail, remedy, .. }), true) =
            (&record.event, is_first)
        {
            writeln!(out, "    {}\n    remedy: {}", printable(detail), printable(remedy))?;
        }
    }
    Ok(())
}

/// The last two columns. Failures are in capitals, to stand out without colour too.
fn describe(record: &Record) -> (&'static str, String) {
    let verb = record.verb().map(|verb| format!(" {verb}")).unwrap_or_default();
    match &record.event {
        Event::Exec(Exec { path, diagnosis, .. }) if record.event.failure().is_some() => {
            let event = match diagnosis.outcome {
                Outcome::Failed => "FAILED",
                Outcome::Started => "BROKEN",
                Outcome::Unknown => "UNKNOWN",
            };
            (event, format!("{path}{verb}: {}", words::cause(&diagnosis.cause, &diagnosis.errno)))
        }
        Event::Exec(Exec { path, diagnosis, .. }) => match &diagnosis.grant {
            Some(grant) => ("started", format!("{path}{verb}, by grant {grant}")),
            None => ("started", format!("{path}{verb}")),
        },
        Event::Exit(Exit { path, signal, status, duration_ms, explanation, .. }) => {
            let cause =
                explanation.as_ref().map(|why| format!(": {}", why.cause)).unwrap_or_default();
            match signal {
                Some(signal) => (
                    "KILLED",
                    format!("{path}{verb}: {signal} {}{cause}", words::after(*duration_ms)),
                ),
                None => (
                    "EXITED",
                    format!("{path}{verb}: status {}{cause}", status.unwrap_or_default()),
                ),
            }
        }
        Event::Denied(Denied { operation, path, errno, count, .. }) => {
            let times = if *count > 1 { format!(", {count} times") } else { String::new() };
            ("DENIED", format!("{operation} {path}: {}{times}", errno.as_str()))
        }
        Event::Change(change) => ("change", describe_change(change)),
        Event::Lost { count } => ("LOST", format!("records that did not reach the log: {count}")),
        Event::Start(Start { version, grants, takeover, crashed, .. }) => {
            let how = match (crashed, takeover) {
                (true, _) => "took over after a crash",
                (_, true) => "took over",
                _ => "mounted",
            };
            ("start", format!("execfs {version} {how} at {}; grants: {grants}", record.mount))
        }
        Event::Reload { error: Some(error), .. } => {
            ("RELOAD", format!("refused, so the old policy stays: {error}"))
        }
        Event::Reload { grants, .. } => {
            ("reload", format!("a new policy is in force; grants: {grants}"))
        }
        Event::Stop { reason } => {
            ("stop", format!("execfs stopped ({})", format!("{reason:?}").to_lowercase()))
        }
        Event::Unknown => ("other", "an event from a later release; --json shows it".into()),
    }
}

/// The facts of a new file, or else those that differ from before.
fn describe_change(Change { path, change, now, was, .. }: &Change) -> String {
    let shown = |FileFacts { mode, owner, group, size, sha256 }: &FileFacts| {
        [
            ("mode", mode.clone()),
            ("owner", owner.zip(*group).map(|(owner, group)| format!("{owner}:{group}"))),
            ("size", size.map(|size| size.to_string())),
            ("sha256", sha256.as_ref().map(|digest| format!("{digest:.12}"))),
        ]
    };
    let was = was.clone().unwrap_or_default();
    let is_same_contents = now.sha256.is_some() && now.sha256 == was.sha256;
    let facts =
        shown(now).into_iter().zip(shown(&was)).filter_map(|((name, now), (_, was))| {
            match (now?, was) {
                (now, None) => Some(format!("{name} {now}")),
                (now, Some(was)) => (now != was).then(|| format!("{name} {was} to {now}")),
            }
        });
    let reinstall =
        (is_same_contents && *change == ChangeKind::Replaced).then(|| "same contents".into());
    let facts = Vec::from_iter(reinstall.into_iter().chain(facts)).join(", ");
    let what = words::change(*change, &None);
    if facts.is_empty() { format!("{path} {what}") } else { format!("{path} {what} ({facts})") }
}
