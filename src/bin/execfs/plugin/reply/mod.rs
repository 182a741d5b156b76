//! Making a call of a plugin, and judging how it ended as its consumer would.

pub mod cni;
pub mod flexvolume;

use std::process::Command;

use nix::sys::signal::Signal;

use super::{Defect, Kind};
use crate::model::{Cause, RawName};
use crate::sys::child::{Limits, RunStatus};

const LONGEST_QUOTE: usize = 200;

/// What a consumer reads as the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyStream {
    /// Standard output and standard error, through one pipe.
    Combined,
    Stdout,
    /// Standard output, of which execfs may learn only the size.
    SecretStdout,
}

pub struct Reply<'a> {
    /// One of the protocol's.
    pub verb: Option<&'a str>,
    pub status: &'a RunStatus,
    /// The [`ReplyStream`]. `None` if it is secret, or was not seen whole.
    pub output: Option<&'a [u8]>,
    /// Whatever else was seen and is not secret, such as a separate standard error.
    pub other_output: &'a [u8],
    pub limits: Limits,
}

pub fn stream(kind: Kind) -> ReplyStream {
    match kind {
        Kind::FlexVolume => ReplyStream::Combined,
        Kind::Cni => ReplyStream::Stdout,
        Kind::CredentialProvider => ReplyStream::SecretStdout,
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
        Kind::CredentialProvider => {
            reply.failure("Correct what it reports. Until then the kubelet pulls without it.")
        }
    }
}

impl Reply<'_> {
    /// `what` follows "Its `mount`".
    fn defect(&self, cause: Cause, what: &str, advice: &str) -> Defect {
        let subject = self.verb.map_or("It".into(), |verb| format!("Its `{verb}`"));
        let printed = quote(&[self.output.unwrap_or_default(), self.other_output].concat());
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
                        "Find out who ended it: `execfs log --failed` names the OOM killer."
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
        let command = RawName::new(text.lines().find_map(missing_command)?).shell();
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
            || speaker.rsplit(' ').next().is_some_and(|it| it.parse::<u32>().is_ok())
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

fn quote(output: &[u8]) -> String {
    let output = output.trim_ascii();
    let (start, more) = output.split_at(output.len().min(LONGEST_QUOTE));
    let lines =
        start.split(|&byte| byte == b'\n').map(|line| RawName::from_bytes(line).to_string());
    let (lines, more) =
        (lines.collect::<Vec<_>>().join(r"\n"), if more.is_empty() { "" } else { "…" });
    if output.is_empty() { String::new() } else { format!(" It printed: {lines}{more}") }
}
