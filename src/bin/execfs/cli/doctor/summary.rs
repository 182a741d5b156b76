//! The findings as one line and as metrics, for a fleet's monitors.
//!
//! Kubernetes Events and metrics have many readers. So neither form has a finding's `detail`, which
//! may quote a log or a plugin, and every label is a value of an enum, so no caller can add a series.

use std::collections::BTreeMap;

use super::report::{counted, distinct_findings};
use crate::doctor::{Checklist, Finding, Severity};
use crate::model::Error;

/// node-problem-detector cuts a message at 80 bytes. This leaves room for the newline.
const MAX_LINE_BYTES: usize = 79;
const ELLIPSIS: &str = "...";

pub fn brief(result: Result<&Checklist, &Error>) -> String {
    let Ok(list) = result else {
        return "doctor could not examine the host; `execfs doctor` says why".into();
    };
    let (faults, warnings): (Vec<_>, Vec<_>) = distinct_findings(list)
        .filter_map(<[Finding]>::first)
        .partition(|finding| finding.severity == Severity::Fault);
    let Some((worst, others)) = faults.split_first() else {
        let mut line = String::from("no fault found");
        if !warnings.is_empty() {
            line += &format!(", {}", counted(warnings.len(), "warning"));
        }
        return match unchecked(list) {
            0 => line,
            count => format!("{line}; {count} not checked"),
        };
    };
    let more = match others.len() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    let cause = worst.cause.to_string();
    let room = MAX_LINE_BYTES.saturating_sub(cause.len() + " ".len() + more.len());
    let path = worst.path.as_ref().map(|path| format!(" {}", end_of(&path.to_string(), room)));
    format!("{cause}{}{more}", path.unwrap_or_default())
}

/// As much of `path` as fits in `room` bytes. Its end names the plugin.
fn end_of(path: &str, room: usize) -> String {
    if path.len() <= room {
        return path.into();
    }
    let mut ends = path.char_indices().filter_map(|(start, _)| path.get(start..));
    let end = ends.find(|end| ELLIPSIS.len() + end.len() <= room);
    format!("{ELLIPSIS}{}", end.unwrap_or_default())
}

/// `list` is `None` if doctor could not run.
pub fn metrics(list: Option<&Checklist>) -> String {
    let could_look = list.is_some() && nix::unistd::geteuid().is_root();
    let mut page = header("success", "1 if doctor could examine the host, as root.");
    page += &format!("execfs_doctor_success {}\n", u8::from(could_look));
    let Some(list) = list else { return page };

    page += &header("unchecked", "Things that doctor could not check.");
    page += &format!("execfs_doctor_unchecked {}\n", unchecked(list));

    let mut counts = BTreeMap::new();
    for finding in distinct_findings(list).filter_map(<[Finding]>::first) {
        *counts.entry((finding.severity, &finding.cause, finding.kind)).or_insert(0) += 1;
    }
    page += &header("findings", "What doctor finds at present. A cause with none has no series.");
    for ((severity, cause, kind), count) in counts {
        let severity = match severity {
            Severity::Fault => "fault",
            Severity::Warning => "warning",
        };
        let kind = kind.map_or("host".into(), |kind| kind.to_string());
        let labels = format!(r#"severity="{severity}",cause="{cause}",kind="{kind}""#);
        page += &format!("execfs_doctor_findings{{{labels}}} {count}\n");
    }
    page
}

fn header(name: &str, help: &str) -> String {
    format!("# HELP execfs_doctor_{name} {help}\n# TYPE execfs_doctor_{name} gauge\n")
}

fn unchecked(list: &Checklist) -> usize {
    list.checks.iter().filter(|check| !check.checked).count()
}
