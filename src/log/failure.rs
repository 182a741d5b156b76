//! Which events are failures. The table, the summary, journald and the counters all ask here.

use std::fmt;

use serde::Serialize;

use super::record::{Event, Exit};
use crate::model::{Cause, Diagnosis, Explanation, Outcome};
use crate::plugin;

#[derive(Clone, Copy)]
pub enum Failure<'a> {
    /// An exec that is not known to have gone well.
    Exec(&'a Diagnosis),
    Signal(&'a str),
    ExitStatus(i32),
    /// Either of those two, with a known cause.
    Explained(&'a Explanation),
}

/// The cause of an `exec` record, or its like for an `exit` record.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LoggedCause {
    ExitStatus,
    Signal,
    #[serde(untagged)]
    Exec(Cause),
}

impl Event {
    pub fn failure(&self) -> Option<Failure<'_>> {
        match self {
            Self::Exec(exec) => {
                let Diagnosis { outcome, cause, .. } = &exec.diagnosis;
                let is_ok = *outcome == Outcome::Started && *cause == Cause::Ok;
                (!is_ok).then_some(Failure::Exec(&exec.diagnosis))
            }
            Self::Exit(Exit { explanation: Some(known), .. }) => Some(Failure::Explained(known)),
            Self::Exit(Exit { status: Some(status), verb: Some(verb), .. })
                if plugin::protocol_with_verb(verb)
                    .is_some_and(|protocol| protocol.declines(verb, *status)) =>
            {
                None
            }
            Self::Exit(Exit { signal: Some(signal), .. }) => Some(Failure::Signal(signal)),
            Self::Exit(exit) => exit.status.filter(|&status| status != 0).map(Failure::ExitStatus),
            _ => None,
        }
    }

    /// `None` for an event that is neither an exec nor an exit.
    pub fn cause(&self) -> Option<LoggedCause> {
        Some(match self {
            Self::Exec(exec) => LoggedCause::Exec(exec.diagnosis.cause.clone()),
            Self::Exit(exit) => match self.failure() {
                Some(Failure::Explained(known)) => LoggedCause::Exec(known.cause.clone()),
                Some(Failure::Signal(_)) => LoggedCause::Signal,
                Some(_) => LoggedCause::ExitStatus,
                None => LoggedCause::Exec(exit.status.map_or(Cause::Unknown, |_| Cause::Ok)),
            },
            _ => return None,
        })
    }
}

impl<'a> Failure<'a> {
    pub fn diagnosis(self) -> Option<&'a Diagnosis> {
        if let Self::Exec(diagnosis) = self { Some(diagnosis) } else { None }
    }

    /// False for an exec that could not be inspected, and so may have gone well.
    pub fn is_certain(self) -> bool {
        self.diagnosis().is_none_or(|exec| {
            exec.outcome == Outcome::Failed || !matches!(exec.cause, Cause::Ok | Cause::Unknown)
        })
    }
}

impl LoggedCause {
    pub fn parse(code: String) -> Self {
        let mut of_exits = [Self::ExitStatus, Self::Signal].into_iter();
        of_exits.find(|cause| cause.to_string() == code).unwrap_or(Self::Exec(code.into()))
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Exec(cause) if cause.is_refusal())
    }
}

impl fmt::Display for LoggedCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ExitStatus => f.pad("exit-status"),
            Self::Signal => f.pad("signal"),
            Self::Exec(cause) => cause.fmt(f),
        }
    }
}
