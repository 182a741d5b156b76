//! The status, for a terminal.

use std::fmt::Display;
use std::io::{self, Write};

use jiff::Timestamp;

use super::MountReport;
use crate::cli::log::words;
use crate::cli::output::{Style, paint};
use crate::daemon::control::Status;
use crate::host::blindness::Blindness;
use crate::host::features::Feature;
use crate::host::mount_users::BindState;
use crate::log::record::{Event, Record};
use crate::log::write::Counters;
use crate::model::{Outcome, RawName};
use crate::policy_file;
use crate::sys::mount::health::Health;

/// Lines with a heading, which is not repeated.
#[derive(Default)]
struct Rows(Vec<(&'static str, String)>);

pub(super) fn write(out: &mut dyn Write, reports: &[MountReport]) -> io::Result<()> {
    for (number, report) in reports.iter().enumerate() {
        if number > 0 {
            writeln!(out)?;
        }
        let point = paint(Style::Heading, RawName::new(&report.mount.mountpoint));
        let health = report.mount.health;
        let style = if health == Health::Serving { Style::Good } else { Style::Bad };
        writeln!(out, "{point}: {}", paint(style, health))?;
        let mut last = "";
        for (heading, value) in Rows::of(report).0 {
            writeln!(out, "  {:14}{value}", if heading == last { "" } else { heading })?;
            last = heading;
        }
    }
    Ok(())
}

impl Rows {
    fn add(&mut self, heading: &'static str, value: impl Display) {
        self.0.push((heading, value.to_string()));
    }

    fn of(report: &MountReport) -> Self {
        let mut rows = Self::default();
        let mount = &report.mount;
        if mount.health != Health::Serving {
            rows.add("problem", mount.impact());
            mount.restart_commands().iter().for_each(|command| rows.add("next", command));
        }
        if let Some(stale) = &report.stale_source {
            rows.add("problem", paint(Style::Bad, format_args!("stale-source: {stale}")));
            stale.commands(mount).iter().for_each(|command| rows.add("next", command));
            rows.add("next", "restart what holds the old mount; see `execfs doctor`");
        }
        let layout = if mount.source == mount.mountpoint { " (in place)" } else { "" };
        rows.add("source", format_args!("{}{layout}", RawName::new(&mount.source)));
        rows.add("kind", mount.kind);
        mount.unit.iter().for_each(|unit| rows.add("unit", RawName::new(unit)));
        mount.record.iter().for_each(|record| rows.add("log", RawName::new(&record.log)));
        match &mount.daemon {
            Some(Ok(status)) => rows.add_daemon(report, status),
            Some(Err(error)) => rows.add("daemon", error),
            None => {}
        }
        for (consumer, hold) in &report.consumers {
            let (style, words) = match hold {
                BindState::Attached => (Style::Good, "attached"),
                BindState::Bypassing => (Style::Bad, "bypassing the mount; see `execfs doctor`"),
                BindState::Dead => (Style::Bad, "holding a dead mount; see `execfs doctor`"),
            };
            rows.add("consumers", format_args!("{}: {}", consumer.label, paint(style, words)));
            for restart in consumer.restart_command.iter().filter(|_| consumer.watch.is_stale()) {
                let words = paint(Style::Bad, "its inotify watch is stale");
                rows.add("consumers", format_args!("  {words}; run `{restart}`"));
            }
        }
        if report.consumers.is_empty() && mount.status().is_some() {
            rows.add("consumers", "none that is running reads it");
        }
        rows
    }

    fn add_daemon(&mut self, report: &MountReport, status: &Status) {
        let Status { version, pid, takeovers, counters, .. } = status;
        if let Some(error) = &counters.write_error {
            self.add("log", paint(Style::Bad, format_args!("cannot be written: {error}")));
        }
        if let Some(blindness) = Blindness::of(status.pid) {
            self.add("log", paint(Style::Bad, format_args!("misses failed execs: {blindness}")));
        }
        self.add("uptime", age(status.mounted));
        self.add("daemon", format!("pid {pid}, version {version}, up {}", age(status.started)));
        if report.mount.has_replaced_binary() {
            self.add(
                "daemon",
                paint(Style::Warning, "its binary has been replaced since it started"),
            );
            for command in report.mount.upgrade_commands() {
                self.add("daemon", format_args!("  to run the new one: {command}"));
            }
        }
        self.add("takeovers", takeovers);
        if let Some(why) = &status.no_takeover {
            let words = format!("no-takeover: {why}; see `execfs doctor`");
            self.add("takeovers", paint(Style::Warning, words));
        }

        let file = report.mount.config_file();
        let origin = file.map_or(RawName::new("the command line"), RawName::new);
        let none = if status.config.grants.is_empty() { "no grant, " } else { "" };
        self.add("policy", format_args!("{none}from {origin}"));
        for grant in &status.config.grants {
            self.add("policy", policy_file::describe(grant));
        }
        if let Some(error) = status.config_error.as_ref().and_then(|error| error.lines().next()) {
            self.add("policy", paint(Style::Warning, format!("the file is not in force: {error}")));
        }

        if status.config.read_only {
            self.add("policy", "read-only");
        }

        self.add("passthrough", if status.features.passthrough { "on" } else { "off" });
        for feature in report.missing_features() {
            self.add("missing", format_args!("{}: {}", feature.name, feature.cost));
            self.add("missing", format_args!("  (needs {})", needs(feature)));
        }
        self.add("execs", execs(counters));
        for line in words::running_calls(&status.running) {
            self.add("running", line);
        }
        self.add("last failure", counters.last_failure.as_ref().map_or("none".into(), failure));
        self.add("lost records", counters.lost);
    }
}

fn needs(feature: &Feature) -> String {
    let kernel = feature.since.map(|(major, minor)| format!("Linux {major}.{minor}"));
    kernel.as_deref().into_iter().chain(feature.needs).collect::<Vec<_>>().join(", ")
}

fn execs(counters: &Counters) -> String {
    if counters.outcomes.is_empty() {
        return "none since the daemon started, which is no fault: an idle or standby consumer \
                runs no plugin"
            .into();
    }
    let count = |outcome| counters.outcomes.get(&outcome).copied().unwrap_or_default();
    let [started, failed, unknown] =
        [Outcome::Started, Outcome::Failed, Outcome::Unknown].map(count);
    let badly = match counters.failed_exits {
        0 => String::new(),
        count => format!(" ({count} ended badly)"),
    };
    format!("{started} started{badly}, {failed} failed, {unknown} unknown")
}

fn failure(line: &Record) -> String {
    let what = match &line.event {
        Event::Exec(exec) => {
            let workload = exec
                .caller
                .workload
                .describe()
                .map(|names| format!(" in {names}"))
                .unwrap_or_default();
            format!("{} as uid {}{workload}: {}", exec.path, exec.caller.uid, exec.diagnosis.cause)
        }
        Event::Exit(exit) => match (&exit.signal, exit.status) {
            (Some(signal), _) => {
                format!("{} was killed by {signal} {}", exit.path, words::after(exit.duration_ms))
            }
            (None, status) => format!("{} exited with {}", exit.path, status.unwrap_or_default()),
        },
        _ => "see `execfs log --failed`".into(),
    };
    format!("{} ago: {what}", age(line.time))
}

fn age(since: Timestamp) -> String {
    words::duration(Timestamp::now().duration_since(since).as_secs().max(0).unsigned_abs())
}
