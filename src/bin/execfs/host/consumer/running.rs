//! The calls that a consumer still waits for, found in `/proc`.
//!
//! Go waits for a plugin until the plugin has exited and its output is closed. So a call lasts as
//! long as the consumer's child does, or as any process has the other end of the consumer's pipe.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::stat::{self, ProcessStat};
use super::{ConsumerProcess, invocation};
use crate::host::timeout::{SCAN_TIMEOUT, in_child};
use crate::model::{Pid, RawName};
use crate::plugin::{Kind, VerbLocation};
use crate::proc::Process;
use crate::sys::child;

/// No call counts as hung before this.
const SHORTEST: Duration = Duration::from_secs(10);
/// How the names begin of the programs that a kubelet, or k3s, runs for itself.
const NO_PLUGINS: [&str; 16] = [
    "blkid",
    "containerd",
    "du",
    "e2fsck",
    "find",
    "fsck",
    "ip6tables",
    "iptables",
    "iscsiadm",
    "journalctl",
    "mke2fs",
    "mkfs",
    "mount",
    "resize2fs",
    "systemd-run",
    "umount",
];

#[derive(Serialize, Deserialize)]
pub struct WaitedFor {
    pub pid: Pid,
    pub name: RawName,
    pub age: Duration,
    /// Relative to the plugin directory. `None` if the process no longer shows which it was.
    pub plugin: Option<RawName>,
    /// One of the protocol's.
    pub verb: Option<String>,
    /// The plugin itself has exited, and has left this process behind with its output.
    pub is_left_behind: bool,
}

/// The oldest first.
pub fn calls(kind: Kind, consumer: &ConsumerProcess) -> io::Result<Vec<WaitedFor>> {
    in_child(SCAN_TIMEOUT, || {
        let pipes = pipes_read_by(&consumer.process);
        let mut found = Vec::new();
        for process in Process::all() {
            child::report_progress();
            let Some(stat) = ProcessStat::of(&process) else { continue };
            // A shell keeps what it inherits below 10.
            let held = |fd| {
                process.read_link(&format!("fd/{fd}")).ok().filter(|link| pipes.contains(link))
            };
            let may_hold = !pipes.is_empty() && process.id != consumer.process.id;
            let pipe = may_hold.then(|| (1..10).find_map(held)).flatten();
            if pipe.is_some() || stat.parent == consumer.process.id {
                found.push((process, stat, pipe));
            }
        }
        // Of the processes of one call, the consumer's child stands for all, or else the oldest.
        let is_child = |stat: &ProcessStat| stat.parent == consumer.process.id;
        found.sort_by_key(|(_, stat, _)| (!is_child(stat), std::cmp::Reverse(stat.age)));
        let pids: BTreeSet<_> = found.iter().map(|(process, ..)| process.id).collect();
        let mut seen = BTreeSet::new();
        found.retain(|(_, stat, pipe)| {
            !pids.contains(&stat.parent) && pipe.clone().is_none_or(|pipe| seen.insert(pipe))
        });
        let old = found.iter().filter(|(_, stat, _)| stat.age >= SHORTEST);
        let mut calls = Vec::from_iter(old.filter_map(|(process, stat, pipe)| {
            identify(kind, consumer, process, stat, pipe.is_some())
        }));
        calls.sort_by_key(|call| std::cmp::Reverse(call.age));
        calls
    })
}

/// Those of which it has only the end to read from.
fn pipes_read_by(process: &Process) -> BTreeSet<RawName> {
    let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
    for (fd, link) in stat::descriptors(process) {
        if fd > 2 && link.as_bytes().starts_with(b"pipe:") {
            // The link's mode shows how the descriptor was opened.
            let link_itself = fs::symlink_metadata(format!("/proc/{}/fd/{fd}", process.id));
            let is_written = link_itself.is_ok_and(|own| own.permissions().mode() & 0o200 != 0);
            if is_written { &mut written } else { &mut read }.insert(link);
        }
    }
    &read - &written
}

/// `None` if the process is no call of this kind. Of its arguments and environment, only a known
/// verb and the plugin's path are kept.
fn identify(
    kind: Kind,
    consumer: &ConsumerProcess,
    process: &Process,
    stat: &ProcessStat,
    has_pipe: bool,
) -> Option<WaitedFor> {
    let protocol = kind.protocol();
    let arguments = invocation::arguments(process);
    // A script comes after its interpreter, and that interpreter's one argument.
    let named = arguments.iter().take(3).enumerate().find_map(|(index, argument)| {
        let path = Path::new(argument).strip_prefix(&consumer.consumer.directory).ok()?;
        protocol.is_plugin_path(path).then(|| (index, RawName::new(path)))
    });
    let verb = match protocol.verb_location {
        VerbLocation::FirstArgument => {
            named.as_ref().and_then(|(index, _)| arguments.get(index + 1).cloned())
        }
        VerbLocation::Variable(name) => {
            let environment = process.read("environ").unwrap_or_default();
            let value =
                |variable: &str| Some(variable.strip_prefix(name)?.strip_prefix('=')?.to_owned());
            String::from_utf8_lossy(&environment).split('\0').find_map(value)
        }
        VerbLocation::None => None,
    };
    let verb = verb.filter(|verb| protocol.verbs.contains(&&**verb));
    // A script that ends in `exec` no longer has its name. The kubelet gives a driver one pipe for
    // both its outputs, and a provider two.
    let has_one_pipe = || process.read_link("fd/1").ok() == process.read_link("fd/2").ok();
    let may_be_unnamed = || {
        let is_named_elsewhere = arguments.iter().take(2).any(|argument| argument.contains('~'));
        has_pipe
            && !is_named_elsewhere
            && !NO_PLUGINS.iter().any(|name| stat.name.as_bytes().starts_with(name.as_bytes()))
    };
    let plugin = named.map(|(_, plugin)| plugin);
    let is_call = match (kind, &plugin) {
        (Kind::Cni, _) | (Kind::FlexVolume, Some(_)) => verb.is_some(),
        (Kind::CredentialProvider, Some(plugin)) => consumer.consumer.needs(plugin),
        (Kind::FlexVolume, None) => may_be_unnamed() && has_one_pipe(),
        (Kind::CredentialProvider, None) => may_be_unnamed() && !has_one_pipe(),
    };
    is_call.then(|| WaitedFor {
        pid: process.id,
        name: stat.name.clone(),
        age: stat.age,
        plugin,
        verb,
        is_left_behind: stat.parent != consumer.process.id,
    })
}
