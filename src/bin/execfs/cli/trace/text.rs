//! Calls and the closing summary, for a person.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::line::Line;
use crate::cli::log::words;
use crate::cli::output::{Style, paint};
use crate::log::fold::{FoldReport, RepeatCounter};
use crate::log::record::printable;
use crate::model::RawName;
use crate::trace::{Call, Dropped};

/// How long the repeats of a call are gathered.
const PAUSE: Duration = Duration::from_secs(10);
const MAX_FOLDS: usize = 64;
/// In each list of the summary.
const MAX_LISTED: usize = 20;

pub struct Table {
    shows_directory: bool,
    folds: Vec<RepeatCounter<Line>>,
    calls: u64,
    /// By cause.
    failures: BTreeMap<String, u64>,
}

impl Table {
    pub fn new(shows_directory: bool) -> Self {
        Self { shows_directory, folds: Vec::new(), calls: 0, failures: BTreeMap::new() }
    }

    pub fn count(&mut self, line: &Line) {
        self.calls += 1;
        if !line.is_ok {
            *self.failures.entry(line.cause.clone()).or_default() += 1;
        }
    }

    /// A fold ends when the same call turns out differently, so the last row is always the latest.
    pub fn add(&mut self, out: &mut dyn Write, line: Line) -> io::Result<()> {
        let ended = match self.folds.iter().position(|it| subject(&it.record) == subject(&line)) {
            Some(index) if result(&self.folds[index].record) == result(&line) => {
                self.folds[index].add(line.time);
                return Ok(());
            }
            Some(index) => Some(self.folds.remove(index)),
            None => (self.folds.len() == MAX_FOLDS).then(|| self.folds.remove(0)),
        };
        let now = Instant::now();
        let mut fold = RepeatCounter::at(line.time, line, now);
        let reports = [ended.and_then(|mut it| it.report(now, PAUSE)), fold.report(now, PAUSE)];
        self.folds.push(fold);
        reports.into_iter().flatten().try_for_each(|it| self.write(out, it))
    }

    /// Those that have waited long enough, or `all`.
    pub fn write_repeats(&mut self, out: &mut dyn Write, all: bool) -> io::Result<()> {
        let now = Instant::now();
        let due = self.folds.iter_mut().filter(|fold| all || fold.due <= now);
        let reports: Vec<_> = due.filter_map(|fold| fold.report(now, PAUSE)).collect();
        reports.into_iter().try_for_each(|it| self.write(out, it))
    }

    fn write(&self, out: &mut dyn Write, report: FoldReport<Line>) -> io::Result<()> {
        let FoldReport { record: line, repeats, is_first } = report;
        let directory =
            if self.shows_directory { format!("{}/", line.directory) } else { "".into() };
        let verb = line.verb.map(|verb| format!(" {verb}")).unwrap_or_default();
        let end = match (&line.errno, &line.signal) {
            (Some(errno), _) => errno.to_string(),
            (_, Some(signal)) => format!("killed by {signal}"),
            _ => format!("exit {}", line.status.unwrap_or_default()),
        };
        let cause = paint(if line.is_ok { Style::Good } else { Style::Bad }, &line.cause);
        write!(
            out,
            "{}  {directory}{}{verb}: {cause} ({end}",
            words::when(repeats.first),
            line.path
        )?;
        if !is_first {
            let until = words::when_after(repeats.last, repeats.first);
            let times = counted(repeats.count, "more time");
            return writeln!(out, ") from {} [{times}, until {until}]", line.caller);
        }
        writeln!(
            out,
            "{})",
            line.duration_ms.map(|it| format!(", {it:.1} ms")).unwrap_or_default()
        )?;
        let workload = line.workload.describe().map(|it| format!(", {it}")).unwrap_or_default();
        let pid = line.pid.map(|pid| format!(", as pid {pid}")).unwrap_or_default();
        writeln!(out, "    caller: {}, uid {}{workload}{pid}", line.caller, line.uid)?;
        write_stream(out, "stdout", line.stdout.as_deref().unwrap_or_default(), line.stdout_bytes)?;
        write_stream(out, "stderr", &line.stderr, line.stderr_bytes)?;
        for (label, text) in [("detail", &line.detail), ("remedy", &line.remedy)] {
            text.iter().try_for_each(|text| writeln!(out, "    {label}: {}", printable(text)))?;
        }
        Ok(())
    }

    pub fn summary(&self, traced: Duration, running: &[Call], dropped: Dropped) -> String {
        let failed: u64 = self.failures.values().sum();
        let causes = self.failures.iter().map(|(cause, count)| format!("{count} {cause}"));
        let causes = match failed {
            0 => String::new(),
            _ => format!(": {}", Vec::from_iter(causes).join(", ")),
        };
        let calls = counted(self.calls, "call");
        let mut lines = vec![format!(
            "{calls} ended in {:.1} s, {failed} badly{causes}.",
            traced.as_secs_f64()
        )];
        lines.extend(running.iter().take(MAX_LISTED).map(still_running));
        if running.len() > MAX_LISTED {
            lines.push(format!("{} more are still running.", running.len() - MAX_LISTED));
        }
        if dropped != Dropped::default() {
            let Dropped { calls, output_bytes, children } = dropped;
            lines.push(format!(
                "Too much came at once, so it dropped {calls} calls, {output_bytes} bytes of \
                 output and {children} child processes."
            ));
        }
        lines.join("\n")
    }
}

fn subject(it: &Line) -> impl PartialEq {
    (&it.directory, &it.path, it.verb, &it.caller, it.uid, &it.workload)
}

/// Pids and durations may differ.
fn result(it: &Line) -> impl PartialEq {
    (&it.errno, it.status, &it.signal, &it.stdout, &it.stderr, &it.cause, &it.detail)
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn write_stream(out: &mut dyn Write, label: &str, text: &str, size: Option<u64>) -> io::Result<()> {
    text.lines().try_for_each(|line| writeln!(out, "    {label}| {}", printable(line)))?;
    match size {
        Some(size) if size > text.len() as u64 => writeln!(out, "    {label}: {size} bytes in all"),
        _ => Ok(()),
    }
}

fn still_running(call: &Call) -> String {
    let verb = call.verb.map(|verb| format!(" {verb}")).unwrap_or_default();
    let pid = call.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    let seconds = Timestamp::now().duration_since(call.time).as_secs_f64();
    let held =
        call.end.map(|_| " It has exited, but a child keeps its output open, so its caller waits.");
    let path = RawName::new(&call.path);
    format!("Still running: {path}{verb}{pid}, for {seconds:.1} s.{}", held.unwrap_or_default())
}
