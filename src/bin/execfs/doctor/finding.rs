//! One thing that is wrong, and what to do about it.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::host::consumer::ConsumerId;
use crate::model::{Cause, RawName, Uid};
use crate::plugin::{Defect, Kind};

/// The worst sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Fault,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remedy {
    pub advice: String,
    /// For a root shell on the host, in order.
    pub commands: Vec<String>,
}

impl Remedy {
    pub fn new(advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), commands: Vec::new() }
    }

    pub fn with_commands(mut self, commands: impl IntoIterator<Item = String>) -> Self {
        self.commands.extend(commands);
        self
    }

    /// Says first that a grant will not help, if that is what an operator would try. Root needs none.
    pub fn without_grant(consumer: &ConsumerId, advice: &str) -> Self {
        match consumer.uid {
            Uid::ROOT => Self::new(advice),
            _ => Self::new(format!("No grant fixes this. {advice}")),
        }
    }
}

/// All on one line.
impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.advice)?;
        match self.commands.as_slice() {
            [] => Ok(()),
            commands => write!(f, " Run `{}`.", commands.join("`, then `")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub severity: Severity,
    pub cause: Cause,
    /// `None` for a finding about the host.
    pub kind: Option<Kind>,
    /// The file at fault, by the host's name for it. Never taken from a log or a plugin's output.
    pub path: Option<RawName>,
    pub consumer: Option<ConsumerId>,
    /// The only field that may quote a log or a plugin.
    pub detail: String,
    pub remedy: Remedy,
}

impl Finding {
    pub fn fault(cause: Cause, detail: impl Into<String>, remedy: Remedy) -> Self {
        let detail = detail.into();
        Self {
            severity: Severity::Fault,
            cause,
            kind: None,
            path: None,
            consumer: None,
            detail,
            remedy,
        }
    }

    pub fn warning(cause: Cause, detail: impl Into<String>, remedy: Remedy) -> Self {
        Self::fault(cause, detail, remedy).warning_if(true)
    }

    /// Makes it a warning, if it keeps no plugin from working at present.
    pub fn warning_if(self, is_harmless: bool) -> Self {
        Self { severity: if is_harmless { Severity::Warning } else { self.severity }, ..self }
    }

    pub fn at(self, path: impl AsRef<Path>) -> Self {
        Self { path: Some(RawName::new(path.as_ref())), ..self }
    }

    pub fn of(self, consumer: &ConsumerId) -> Self {
        Self { consumer: Some(consumer.clone()), ..self }
    }
}

impl From<Defect> for Finding {
    fn from(defect: Defect) -> Self {
        Self::fault(
            defect.cause,
            defect.detail,
            Remedy::new(defect.advice).with_commands(defect.command),
        )
    }
}

/// Something that doctor looked at, or could not. It quotes no log and no plugin.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Check {
    pub subject: Subject,
    pub checked: bool,
    /// What was looked at and, if it was not, why.
    pub detail: String,
}

impl Check {
    pub(super) fn made(subject: Subject, what: impl Into<String>) -> Self {
        Self { subject, checked: true, detail: what.into() }
    }

    pub(super) fn not_made(subject: Subject, what: &str, why: impl fmt::Display) -> Self {
        Self { subject, checked: false, detail: format!("{what}: {why}") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    /// Which processes run plugins.
    Consumers,
    /// The files that say which plugins they run.
    Configuration,
    /// The container runtime's status and handlers.
    Runtime,
    /// What the consumers have logged.
    ConsumerLog,
    Plugins,
    /// The calls that have not ended.
    RunningCalls,
    /// The plugins' replies to a probe.
    Replies,
    ExecLog,
    Mounts,
}

#[derive(Default)]
pub struct Checklist {
    /// Worst first.
    pub findings: Vec<Finding>,
    /// The checks that found nothing wrong.
    pub passed: Vec<String>,
    pub notes: Vec<String>,
    /// Those that were made come first.
    pub checks: Vec<Check>,
}

impl Checklist {
    pub(super) fn looked_at(&mut self, subject: Subject, what: impl Into<String>) {
        self.checks.push(Check::made(subject, what));
    }

    pub(super) fn did_not_look_at(&mut self, subject: Subject, what: &str, why: impl fmt::Display) {
        self.checks.push(Check::not_made(subject, what, why));
    }

    /// Adds `findings`, or `passed` if there are none.
    pub(super) fn check(&mut self, findings: impl IntoIterator<Item = Finding>, passed: String) {
        let before = self.findings.len();
        self.findings.extend(findings);
        if self.findings.len() == before {
            self.passed.push(passed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_has_one_row_for_each_cause() {
        let codes = BTreeSet::from_iter(Cause::ALL.iter().map(Cause::to_string));
        let lines = include_str!("../../../../docs/causes.md").lines();
        let mut rows =
            Vec::from_iter(lines.filter_map(|line| line.strip_prefix("| `")?.split('`').next()));
        rows.sort();
        assert_eq!(rows, Vec::from_iter(codes));
    }
}
