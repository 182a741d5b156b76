//! The detail and the remedy of a failure. An `exit` line with no known cause stores neither.

use std::borrow::Cow;

use crate::log::failure::Failure;

pub fn detail(failure: Failure<'_>) -> Option<Cow<'_, str>> {
    Some(match failure {
        Failure::Exec(exec) => exec.detail.as_deref()?.into(),
        Failure::Explained(known) => known.detail.as_str().into(),
        Failure::Signal(signal) => format!("It started, and then was killed by {signal}.").into(),
        Failure::ExitStatus(n) => format!("It started, and then exited with status {n}.").into(),
    })
}

pub fn remedy(failure: Failure<'_>) -> Option<&str> {
    Some(match failure {
        Failure::Exec(exec) => exec.remedy.as_deref()?,
        Failure::Explained(known) => &known.remedy,
        Failure::Signal("SIGKILL" | "SIGTERM") => {
            "Find out who ended it. If it always runs equally long, that is its caller's time limit."
        }
        Failure::Signal(_) => {
            "Check that the file is whole and built for this host, or report the crash."
        }
        Failure::ExitStatus(_) => "Run `execfs trace` to see the plugin's reply.",
    })
}
