//! Making a call of a plugin, and judging how it ended as its consumer would.

pub mod cni;
pub mod credential_provider;
pub mod flexvolume;

use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::{Defect, Kind, Secrets};
use crate::model::{Cause, RawName};
use crate::run_as::{Limits, RunStatus};

const LONGEST_QUOTE: usize = 200;

/// What a consumer reads as the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyStream {
    /// Standard output and standard error, through one pipe.
    Combined,
    Stdout,
}

#[derive(Clone, Copy)]
pub struct Reply<'a> {
    /// One of the protocol's.
    pub verb: Option<&'a str>,
    /// The one that a provider was asked for, if that is known.
    pub api_version: Option<&'a str>,
    pub status: &'a RunStatus,
    /// The [`ReplyStream`]. `None` if it was not seen whole.
    pub output: Option<&'a [u8]>,
    /// Whatever else was seen, such as a separate standard error.
    pub other_output: &'a [u8],
    /// They are masked wherever the output is quoted.
    pub secrets: &'a Secrets,
    pub limits: Limits,
}

pub fn stream(kind: Kind) -> ReplyStream {
    match kind {
        Kind::FlexVolume => ReplyStream::Combined,
        Kind::Cni | Kind::CredentialProvider => ReplyStream::Stdout,
    }
}

/// Makes `command`, which runs a plugin, a call of `verb`. Returns its standard input.
pub fn prepare_call(kind: Kind, command: &mut Command, verb: &str) -> &'static [u8] {
    match kind {
        Kind::FlexVolume => {
            command.arg(verb);
            &[]
        }
        // As `libcni` asks for the version: old plugins insist on the other variables.
        Kind::Cni => {
            command.envs(["CNI_NETNS", "CNI_IFNAME", "CNI_PATH"].map(|name| (name, "dummy")));
            command.env("CNI_COMMAND", verb);
            br#"{"cniVersion":"1.1.0"}"#
        }
        Kind::CredentialProvider => &[],
    }
}

/// What the consumer would reject in how a call ended.
pub fn judge(kind: Kind, reply: &Reply) -> Option<Defect> {
    match kind {
        Kind::FlexVolume => flexvolume::judge(reply),
        Kind::Cni => cni::judge(reply),
        Kind::CredentialProvider => credential_provider::judge(reply),
    }
}

/// For a call that its consumer killed at a deadline, after it had run for `duration`.
pub fn killed_at_time_limit(kind: Kind, reply: &Reply, duration: Duration) -> Option<Defect> {
    let &RunStatus::Killed(signal) = reply.status else { return None };
    let seconds = kind.protocol().time_limit_reached(signal, duration)?.as_secs();
    let what = format!("was killed after {seconds} s, which is its consumer's time limit");
    let advice = "Find out what it waits for, such as a server that does not answer, and have it \
                  give up sooner with an error.";
    // It has given no reply, and the part of one that it has written may be secret.
    Some(Reply { output: None, ..*reply }.defect(Cause::TimeLimit, &what, advice))
}

impl Reply<'_> {
    /// `what` follows "Its `mount`".
    fn defect(&self, cause: Cause, what: &str, advice: &str) -> Defect {
        let subject = self.verb.map_or("It".into(), |verb| format!("Its `{verb}`"));
        let printed = self.quote();
        Defect::new(cause, format!("{subject} {what}.{printed}"), advice)
    }

    /// Any end but an exit with 0.
    fn failure(&self, advice: &str) -> Option<Defect> {
        let (cause, what, advice) = match self.status {
            RunStatus::Exited(0) => return None,
            RunStatus::Exited(status) => {
                (Cause::CallFailed, format!("exited with {status}"), advice)
            }
            RunStatus::Killed(signal) => {
                let name = Signal::try_from(*signal).map_or("a signal", Signal::as_str);
                let advice = match *signal {
                    libc::SIGKILL | libc::SIGTERM => {
                        "Find out who ended it. If it always runs equally long, that is its caller's \
                         time limit. If not, look for the OOM killer with `journalctl -k`."
                    }
                    _ => {
                        "Check that the file is whole and built for this host, or report the crash."
                    }
                };
                (Cause::CallFailed, format!("was killed by {name}"), advice)
            }
            RunStatus::NotStarted(reason) => (
                Cause::CallFailed,
                format!("could not be started: {reason}"),
                "Run `execfs trace` to see the errno and the cause when the consumer calls it.",
            ),
            RunStatus::TooSlow => {
                let seconds = self.limits.time.as_secs();
                let what = format!("did not end, or left its output open, for {seconds} s");
                (Cause::Hung, what, "Have it answer this call at once.")
            }
            RunStatus::TooMuchOutput => {
                let what = format!("printed more than {} bytes", self.limits.output);
                (Cause::EndlessReply, what, advice)
            }
        };
        let has_ended = matches!(self.status, RunStatus::Exited(_) | RunStatus::Killed(_));
        let missing = self.missing_dependency().filter(|_| has_ended);
        Some(missing.unwrap_or_else(|| self.defect(cause, &what, advice)))
    }

    fn quote(&self) -> String {
        let output = [self.output.unwrap_or_default(), self.other_output].concat();
        let output = output.trim_ascii();
        // A probe can run a provider that shares its directory with other plugins.
        if output.is_empty() || credential_provider::is_reply(self.output.unwrap_or_default()) {
            return String::new();
        }
        let start = self.secrets.mask(output, LONGEST_QUOTE);
        let lines = start.split(|&byte| byte == b'\n');
        let lines = Vec::from_iter(lines.map(|line| RawName::from_bytes(line).to_string()));
        let more = if output.len() > LONGEST_QUOTE { "…" } else { "" };
        format!(" It printed: {}{more}", lines.join(r"\n"))
    }

    /// A library or a command that a failed call says it could not find.
    fn missing_dependency(&self) -> Option<Defect> {
        let text = [self.output.unwrap_or_default(), self.other_output].join(&b'\n');
        let text = String::from_utf8_lossy(&text);
        if lacks_library(&text) {
            return Some(self.defect(
                Cause::MissingLibrary,
                "needs a shared library that is not in the consumer's root",
                "Link the plugin statically, or add the library to the consumer's image or host.",
            ));
        }
        let command = text.lines().find_map(missing_command)?;
        let command =
            RawName::from_bytes(&self.secrets.mask(command.as_bytes(), LONGEST_QUOTE)).shell();
        Some(self.defect(
            Cause::MissingCommand,
            &format!("needs the command {command}, which is not on the consumer's PATH"),
            "Add the command to the consumer's image or host, or ship it beside the plugin.",
        ))
    }
}

/// In the words of glibc's loader, or musl's.
fn lacks_library(output: &str) -> bool {
    output.contains("error while loading shared libraries")
        || output.contains("Error loading shared library")
}

/// In the words of bash, of dash and BusyBox, or of env.
fn missing_command(line: &str) -> Option<&str> {
    let (start, complaint) = line.rsplit_once(": ")?;
    let (speaker, command) = start.rsplit_once(": ")?;
    let is_shell = || {
        // `sh`, `./driver: 3` or `./driver: line 3`.
        speaker.ends_with("sh")
            || speaker.ends_with(": exec")
            || speaker.ends_with(": eval")
            || speaker.rsplit(' ').next().is_some_and(|line| line.parse::<u32>().is_ok())
    };
    let is_missing = match complaint {
        "command not found" => true,
        "not found" => is_shell(),
        "No such file or directory" => speaker == "env" || speaker.ends_with("/env"),
        _ => false,
    };
    let command = command.trim_start_matches("can't execute ");
    is_missing.then(|| command.trim_matches(['\'', '‘', '’']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kill_at_the_deadline_is_the_time_limit() {
        let cause = |kind, signal, seconds| {
            let reply = Reply {
                verb: None,
                api_version: None,
                status: &RunStatus::Killed(signal),
                output: Some(b"half a reply"),
                other_output: b"connecting",
                secrets: &Secrets::default(),
                limits: Limits { time: Duration::MAX, output: usize::MAX },
            };
            let defect = killed_at_time_limit(kind, &reply, Duration::from_secs_f64(seconds))?;
            assert!(defect.detail.ends_with("It printed: connecting"), "{}", defect.detail);
            Some(defect.cause)
        };
        assert_eq!(cause(Kind::CredentialProvider, libc::SIGKILL, 59.99), Some(Cause::TimeLimit));
        assert_eq!(cause(Kind::Cni, libc::SIGKILL, 239.5), Some(Cause::TimeLimit));
        assert_eq!(cause(Kind::FlexVolume, libc::SIGTERM, 600.0), Some(Cause::TimeLimit));
        assert_eq!(cause(Kind::FlexVolume, libc::SIGKILL, 600.0), None);
        assert_eq!(cause(Kind::CredentialProvider, libc::SIGKILL, 20.0), None);
        assert_eq!(cause(Kind::CredentialProvider, libc::SIGSEGV, 60.0), None);
    }
}
