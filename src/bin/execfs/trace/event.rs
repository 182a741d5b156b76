//! The events of `bpf/trace.c`.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::errno::Errno;

use super::caller::CallersRoot;
use crate::model::{Capabilities, Credentials, Gid, Pid, RawName, Uid};
use crate::plugin::Kind;

const MAX_GROUPS: usize = 128;
const MAX_KINDS: usize = 4;
const POD_VARIABLE_SIZE: usize = 2048;
const NAME_SIZE: usize = 256;
const LONGEST_PATH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub u64);

/// Times are on the monotonic clock.
pub enum BpfEvent {
    Exec(CallId, Box<BpfExec>),
    Output { call: CallId, stream: Stream, data: Vec<u8> },
    Exit { call: CallId, time: Duration, status: ExitStatus },
}

pub enum Stream {
    Stdout,
    Stderr,
    /// The arguments and the environment, each ending in a NUL.
    Strings,
}

pub struct BpfExec {
    pub time: Duration,
    pub errno: Option<Errno>,
    /// Which of the prefixes matched.
    pub prefix: usize,
    /// For each kind, one more than the index of its verb that the call has, or 0.
    verbs: [u64; MAX_KINDS],
    pub has_arguments: bool,
    /// The whole size of [`Stream::Strings`].
    pub strings_size: usize,
    /// The call that this one is a part of.
    pub parent: CallId,
    /// The parent's own process made this exec, so both end together.
    pub replaces_parent: bool,
    /// The inode numbers of standard output and standard error, or 0 for what is no pipe.
    pub pipes: [u64; 2],
    pub pid: Option<Pid>,
    pub root: CallersRoot,
    /// A process that has the same cgroups, and may live longer.
    pub cgroup_pid: Option<Pid>,
    /// Its id in the cgroup v2 hierarchy.
    pub cgroup: u64,
    pub credentials: Credentials,
    /// The file name of the calling program.
    pub caller: RawName,
    /// From the top of the filesystem.
    pub fs_path: RawName,
    /// In the caller's root.
    pub path: RawName,
    /// The value of the variable that names the pod which the call is for. It may hold a secret.
    pub pod_variable: RawName,
}

impl BpfExec {
    /// The verb that the call has, if it is one of this kind.
    pub fn verb(&self, kind: Kind) -> Option<&'static str> {
        let index = self.verbs.get(kind as usize)?.checked_sub(1)?;
        kind.protocol().verbs.get(index as usize).copied()
    }
}

struct EventBytes<'a>(&'a [u8]);

impl EventBytes<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn word(&mut self) -> Option<u64> {
        self.array().map(u64::from_ne_bytes)
    }

    fn pid(&mut self) -> Option<Option<Pid>> {
        self.word().map(|pid| (pid != 0).then_some(Pid(pid as u32)))
    }

    fn text<const N: usize>(&mut self) -> Option<RawName> {
        self.array::<N>()?.split(|&byte| byte == 0).next().map(RawName::from_bytes)
    }

    fn credentials(&mut self) -> Option<Credentials> {
        let uid = Uid(self.word()? as u32);
        let gid = Gid(self.word()? as u32);
        let capabilities = Capabilities(self.word()?);
        let count = self.word()? as usize;
        let groups = self.array::<{ 4 * MAX_GROUPS }>()?;
        let groups =
            groups.as_chunks().0.iter().take(count).map(|&gid| Gid(u32::from_ne_bytes(gid)));
        Some(Credentials { uid, gid, groups: groups.collect(), capabilities, user_namespace: None })
    }
}

impl BpfEvent {
    /// The fields are read in the order of the structs in C.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut fields = EventBytes(bytes);
        let event_type = fields.word()?;
        let call = CallId(fields.word()?);
        match event_type {
            0 => {
                let exec = BpfExec {
                    time: Duration::from_nanos(fields.word()?),
                    errno: Some(fields.word()? as i32)
                        .filter(|&errno| errno != 0)
                        .map(Errno::from_raw),
                    prefix: fields.word()? as usize,
                    verbs: [fields.word()?, fields.word()?, fields.word()?, fields.word()?],
                    has_arguments: fields.word()? != 0,
                    strings_size: fields.word()? as usize,
                    parent: CallId(fields.word()?),
                    replaces_parent: fields.word()? != 0,
                    pipes: [fields.word()?, fields.word()?],
                    pid: fields.pid()?,
                    root: CallersRoot { pid: fields.pid()?, mount_id: fields.word()? },
                    cgroup_pid: fields.pid()?,
                    cgroup: fields.word()?,
                    credentials: fields.credentials()?,
                    caller: fields.text::<NAME_SIZE>()?,
                    fs_path: fields.text::<LONGEST_PATH>()?,
                    path: fields.text::<LONGEST_PATH>()?,
                    pod_variable: fields.text::<POD_VARIABLE_SIZE>()?,
                };
                Some(Self::Exec(call, Box::new(exec)))
            }
            1 => {
                let stream = match fields.word()? {
                    0 => Stream::Stdout,
                    1 => Stream::Stderr,
                    _ => Stream::Strings,
                };
                Some(Self::Output { call, stream, data: fields.0.to_vec() })
            }
            _ => {
                let time = Duration::from_nanos(fields.word()?);
                Some(Self::Exit { call, time, status: ExitStatus::from_raw(fields.word()? as i32) })
            }
        }
    }
}
