//! doctor's whole report, as text and as JSON.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};

use jiff::Timestamp;
use nix::sys::utsname::{UtsName, uname};
use serde_json::{Value, json};

use crate::cli::output::{Style, paint};
use crate::daemon::registry;
use crate::daemon_client;
use crate::doctor::{Check, Checklist, Finding, Severity};
use crate::model::RawName;

/// The text shows this many findings with one severity and cause, and counts the rest.
const MAX_ALIKE: usize = 10;

/// All that a bug report needs.
pub fn json(list: &Checklist) -> Value {
    let system = uname().ok();
    let name = |field: fn(&UtsName) -> &OsStr| system.as_ref().map(field).map(RawName::new);
    let daemon = |record: registry::MountRecord| {
        let version = daemon_client::status(record.device).ok().map(|status| status.version);
        json!({ "mountpoint": RawName::new(&record.mountpoint), "version": version })
    };
    json!({
        "host": name(UtsName::nodename),
        "time": Timestamp::now(),
        "version": env!("CARGO_PKG_VERSION"),
        "kernel": name(UtsName::release),
        "architecture": name(UtsName::machine),
        "os": operating_system(),
        "daemons": Vec::from_iter(registry::all().into_iter().map(daemon)),
        "checks": list.checks,
        "passed": list.passed,
        "notes": list.notes,
        "findings": Vec::from_iter(list.findings.iter().map(to_json)),
    })
}

fn operating_system() -> Option<RawName> {
    let file = fs::read_to_string("/etc/os-release").ok()?;
    let name = file.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="))?;
    Some(RawName::new(name.trim_matches(['"', '\''])))
}

/// The findings, in groups that differ only in their consumer. Each group counts as one.
pub fn distinct_findings(list: &Checklist) -> impl Iterator<Item = &[Finding]> {
    let without_consumer = |finding: &Finding| Finding { consumer: None, ..finding.clone() };
    list.findings.chunk_by(move |a, b| without_consumer(a) == without_consumer(b))
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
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

pub fn write(out: &mut dyn Write, list: &Checklist) -> io::Result<()> {
    let groups: Vec<_> = distinct_findings(list).collect();
    let mut remedy_above = None;
    let mut seen = BTreeMap::new();
    for group in &groups {
        let Some(Finding { severity, cause, path, detail, remedy, .. }) = group.first() else {
            continue;
        };
        let alike = seen.entry((severity, cause)).or_insert(0);
        *alike += 1;
        if *alike > MAX_ALIKE {
            continue;
        }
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
            remedy.commands.iter().try_for_each(|command| writeln!(out, "           {command}"))?;
        }
        writeln!(out)?;
    }
    for ((_, cause), count) in seen.into_iter().filter(|&(_, count)| count > MAX_ALIKE) {
        writeln!(out, "{} more with the cause {cause}; --json has them all\n", count - MAX_ALIKE)?;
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

    let count = |severity, noun| {
        let firsts = groups.iter().filter_map(|group| group.first());
        counted(firsts.filter(|finding| finding.severity == severity).count(), noun)
    };
    let (faults, warnings) = (count(Severity::Fault, "fault"), count(Severity::Warning, "warning"));
    match list.checks.iter().filter(|check| !check.checked).count() {
        0 => writeln!(out, "\n{faults}, {warnings} in what was checked"),
        skipped => {
            writeln!(out, "\n{faults}, {warnings} in what was checked; {skipped} not checked")
        }
    }
}
