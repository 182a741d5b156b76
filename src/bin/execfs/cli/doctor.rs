//! `execfs doctor`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::{Value, json};

use super::output::{self, Style, paint};
use crate::doctor::{self, Check, Checklist, DoctorOptions, Finding, Severity};
use crate::host::timeout;
use crate::model::{Pid, Result};
use crate::plugin::Kind;

/// Find out why a plugin does not run
///
/// Finds the kubelet, the controller manager and the container runtime, judges every FlexVolume
/// driver, CNI plugin and credential provider as they see it, and checks the host and any mount. It
/// needs no mount, changes nothing, and runs no plugin unless --probe is given.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs doctor
  execfs doctor /var/lib/kubelet/volumeplugins --json
  execfs doctor --probe

Exit status: 0 no fault was found, though there may be warnings, 1 a fault was found, 2 bad usage.")]
pub struct Args {
    /// The plugin directory, as the host names it [default: those that the consumers read]
    dir: Option<PathBuf>,

    /// Check only this kind of plugin [default: that of the consumer which reads DIR, or else all]
    #[arg(long)]
    kind: Option<Kind>,

    /// Take this process for the consumer, whatever it is called
    #[arg(long)]
    pid: Option<Pid>,

    /// Run each driver's `init` and each CNI plugin's VERSION as its consumers, and check the reply
    #[arg(long)]
    probe: bool,

    /// How long --probe waits for each plugin
    #[arg(long, value_name = "SECONDS", default_value_t = 10, requires = "probe")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,

    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if !nix::unistd::geteuid().is_root() {
        output::warn("only root sees other users' processes and every file; run this through sudo");
    }
    let list = doctor::run(&DoctorOptions {
        kind: args.kind,
        directory: args.dir.as_deref().map(timeout::resolve),
        pid: args.pid,
        probe: args.probe.then_some(Duration::from_secs(args.timeout)),
    })?;
    if args.json {
        output::json(
            &json!({ "findings": list.findings.iter().map(to_json).collect::<Vec<_>>(), "checks": list.checks }),
        )?;
    } else {
        output::print(|out| write(out, &list))?;
    }
    Ok(output::exit_status(list.findings.iter().all(|it| it.severity == Severity::Warning)))
}

fn to_json(finding: &Finding) -> Value {
    json!({
        "severity": finding.severity,
        "cause": finding.cause,
        "kind": finding.kind,
        "path": finding.path,
        "consumer": finding.consumer,
        "detail": finding.detail,
        "remedy": finding.remedy.to_string(),
        "commands": finding.remedy.commands,
    })
}

fn write(out: &mut dyn Write, list: &Checklist) -> io::Result<()> {
    let without_consumer = |finding: &Finding| Finding { consumer: None, ..finding.clone() };
    let groups: Vec<_> =
        list.findings.chunk_by(|a, b| without_consumer(a) == without_consumer(b)).collect();
    let mut remedy_above = None;
    for group in &groups {
        let Some(Finding { severity, cause, path, detail, remedy, .. }) = group.first() else {
            continue;
        };
        let mark = match severity {
            Severity::Fault => paint(Style::Bad, "FAULT  "),
            Severity::Warning => paint(Style::Warning, "warning"),
        };
        let path = path.as_ref().map(|path| format!("  {path}")).unwrap_or_default();
        writeln!(out, "{mark}  {}{path}", paint(Style::Heading, cause))?;
        for consumer in group.iter().filter_map(|finding| finding.consumer.as_ref()) {
            writeln!(out, "         for {consumer}")?;
        }
        writeln!(out, "         {detail}")?;
        if remedy_above.replace(remedy) == Some(remedy) {
            writeln!(out, "         The remedy above fixes this too.")?;
        } else {
            writeln!(out, "         {}", remedy.advice)?;
            remedy.commands.iter().try_for_each(|it| writeln!(out, "           {it}"))?;
        }
        writeln!(out)?;
    }
    for passed in &list.passed {
        writeln!(out, "{}  {passed}", paint(Style::Good, "ok     "))?;
    }
    list.notes.iter().try_for_each(|note| writeln!(out, "note     {note}"))?;
    writeln!(out)?;
    for Check { checked, detail, .. } in &list.checks {
        match checked {
            true => writeln!(out, "checked      {detail}")?,
            false => writeln!(out, "{}  {detail}", paint(Style::Warning, "not checked"))?,
        }
    }

    let count = |severity, noun: &str| match groups
        .iter()
        .filter(|it| it.iter().all(|it| it.severity == severity))
        .count()
    {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    };
    let (faults, warnings) = (count(Severity::Fault, "fault"), count(Severity::Warning, "warning"));
    match list.checks.iter().filter(|check| !check.checked).count() {
        0 => writeln!(out, "\n{faults}, {warnings} in what was checked"),
        skipped => {
            writeln!(out, "\n{faults}, {warnings} in what was checked; {skipped} not checked")
        }
    }
}
