//! The status, in Prometheus's text format.
//!
//! No label holds a caller's text, so callers cannot add series. Each counter is there from zero,
//! since `increase` misses the step by which a series appears.

use std::fmt::Display;
use std::io::{self, Write};

use super::MountReport;
use crate::daemon::control::Status;
use crate::host::features::FEATURES;
use crate::host::mount_users::BindState;
use crate::model::{Cause, Outcome, RawName};
use crate::sys::mount::health::Health;

const OUTCOMES: [(Outcome, &str); 3] =
    [(Outcome::Started, "started"), (Outcome::Failed, "failed"), (Outcome::Unknown, "unknown")];

/// A value, and its labels other than `mount`.
struct Sample(String, u64);

struct Page<'a> {
    out: &'a mut dyn Write,
    reports: &'a [MountReport],
}

pub(super) fn write(out: &mut dyn Write, is_up: bool, reports: &[MountReport]) -> io::Result<()> {
    let mut page = Page { out, reports };
    page.header("up", "Whether there is a mount, and every mount is serving.")?;
    writeln!(page.out, "execfs_up {}", u8::from(is_up))?;

    page.family("mount_state", "1 for the state that the mount is in.", |report| {
        Health::ALL.map(|state| labelled("state", state, state == report.mount.health)).into()
    })?;
    page.family("consumers", "Processes that run the plugins, by what they hold.", |report| {
        let count = |hold| report.consumers.iter().filter(|(_, held)| *held == hold).count();
        BindState::ALL.map(|hold| labelled("hold", hold, count(hold) as u64)).into()
    })?;
    page.family("stale_watches", "Consumers that can miss a new driver.", |report| {
        plain(report.consumers.iter().filter(|(consumer, _)| consumer.watch.is_stale()).count()
            as u64)
        .into()
    })?;
    page.family(
        "binary_replaced",
        "1 if the daemon runs a binary that has been replaced.",
        |report| plain(report.mount.has_replaced_binary()).into(),
    )?;
    page.of_daemon("info", "The mount's source and the daemon's version.", |status| {
        let source = label("source", RawName::new(&status.config.source));
        [Sample(source + &label("version", &status.version), 1)]
    })?;
    page.of_daemon("mount_time_seconds", "When the mount was made.", |status| {
        plain(status.mounted.as_second().unsigned_abs())
    })?;
    page.of_daemon("start_time_seconds", "When the present daemon started.", |status| {
        plain(status.started.as_second().unsigned_abs())
    })?;
    page.of_daemon("takeovers_total", "Times that a new daemon took the mount over.", |status| {
        plain(status.takeovers)
    })?;
    page.of_daemon("no_takeover", "1 on no-takeover: a restart would drop the mount.", |status| {
        plain(status.no_takeover.is_some())
    })?;
    page.of_daemon("grants", "Grants in the policy in force.", |status| {
        plain(status.config.grants.len() as u64)
    })?;
    page.of_daemon("config_valid", "0 if the last attempt to load the policy failed.", |status| {
        plain(status.config_error.is_none())
    })?;
    page.of_daemon("feature", "Whether an optional feature works here.", |status| {
        FEATURES
            .each_ref()
            .map(|feature| labelled("feature", feature.name, (feature.is_in)(&status.features)))
    })?;
    page.of_daemon("execs_total", "Exec attempts, by outcome.", |status| {
        let count = |outcome| status.counters.outcomes.get(&outcome).copied().unwrap_or_default();
        OUTCOMES.map(|(outcome, name)| labelled("outcome", name, count(outcome)))
    })?;
    page.of_daemon("exec_causes_total", "Exec attempts, by cause.", |status| {
        let count = |cause| status.counters.causes.get(cause).copied().unwrap_or_default();
        Cause::logged().map(|cause| labelled("cause", cause, count(cause))).collect::<Vec<_>>()
    })?;
    page.of_daemon("failed_exits_total", "Plugins that started and then failed.", |status| {
        plain(status.counters.failed_exits)
    })?;
    page.of_daemon("running_calls", "Calls that have started and not ended.", |status| {
        plain(status.running.len() as u64)
    })?;
    page.of_daemon(
        "hung_calls",
        "Calls that have run for longer than their verb may.",
        |status| plain(status.running.iter().filter(|call| call.is_hung()).count() as u64),
    )?;
    page.of_daemon("oldest_call_seconds", "How long the oldest call has run, or 0.", |status| {
        plain(status.running.first().map_or(0, |call| call.seconds))
    })?;
    page.of_daemon("last_failure_time_seconds", "When the last failure was, or 0.", |status| {
        let last = status.counters.last_failure.as_ref();
        plain(last.map_or(0, |line| line.time.as_second().unsigned_abs()))
    })?;
    page.of_daemon("lost_records_total", "Records that did not reach the log.", |status| {
        plain(status.counters.lost)
    })?;
    page.of_daemon("log_writable", "Whether the log can be written.", |status| {
        plain(status.counters.write_error.is_none())
    })
}

impl Page<'_> {
    fn header(&mut self, name: &str, help: &str) -> io::Result<()> {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(self.out, "# HELP execfs_{name} {help}\n# TYPE execfs_{name} {kind}")
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl Fn(&MountReport) -> Vec<Sample>,
    ) -> io::Result<()> {
        let mut lines = String::new();
        for report in self.reports {
            let mount = quoted(RawName::new(&report.mount.mountpoint));
            for Sample(labels, value) in samples(report) {
                lines += &format!("execfs_{name}{{mount={mount}{labels}}} {value}\n");
            }
        }
        if !lines.is_empty() {
            self.header(name, help)?;
        }
        self.out.write_all(lines.as_bytes())
    }

    /// A family that only a daemon which answers has.
    fn of_daemon<I: IntoIterator<Item = Sample>>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl Fn(&Status) -> I,
    ) -> io::Result<()> {
        let of =
            |report: &MountReport| report.mount.status().into_iter().flat_map(&samples).collect();
        self.family(name, help, of)
    }
}

fn plain(value: impl Into<u64>) -> [Sample; 1] {
    [Sample(String::new(), value.into())]
}

fn labelled(name: &str, text: impl Display, value: impl Into<u64>) -> Sample {
    Sample(label(name, text), value.into())
}

fn label(name: &str, text: impl Display) -> String {
    format!(",{name}={}", quoted(text))
}

/// [`RawName`] has already turned any newline into an escape.
fn quoted(text: impl Display) -> String {
    format!("\"{}\"", text.to_string().replace('\\', r"\\").replace('"', "\\\""))
}
