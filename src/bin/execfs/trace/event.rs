//! The events of `bpf/trace.c`.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::errno::Errno;

use super::root::CallersRoot;
use crate::model::{Capabilities, Credentials, Gid, Pid, RawName, Uid};

const MAX_GROUPS: usize = 128;
const NAME_SIZE: usize = 256;
const LONGEST_PATH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub u64);

/// Times are on the monotonic clock.
pub enum BpfEvent {
    BpfExec(CallId, Box<BpfExec>),
    Output { call: CallId, is_stderr: bool, data: Vec<u8> },
    Exit { call: CallId, time: Duration, status: ExitStatus },
}

pub struct BpfExec {
    pub time: Duration,
    pub errno: Option<Errno>,
    /// Which of the prefixes matched.
    pub prefix: usize,
    /// Which of the protocol's verbs it has.
    pub verb: Option<usize>,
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
        let groups = groups.as_chunks().0.iter().take(count).map(|&it| Gid(u32::from_ne_bytes(it)));
        Some(Credentials { uid, gid, groups: groups.collect(), capabilities })
    }
}

impl BpfEvent {
    /// The fields are read in the order of the structs in C.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut it = EventBytes(bytes);
        let event_type = it.word()?;
        let call = CallId(it.word()?);
        match event_type {
            0 => {
                let exec = BpfExec {
                    time: Duration::from_nanos(it.word()?),
                    errno: Some(it.word()? as i32).filter(|&it| it != 0).map(Errno::from_raw),
                    prefix: it.word()? as usize,
                    verb: (it.word()? as usize).checked_sub(1),
                    parent: CallId(it.word()?),
                    replaces_parent: it.word()? != 0,
                    pipes: [it.word()?, it.word()?],
                    pid: it.pid()?,
                    root: CallersRoot { pid: it.pid()?, mount_id: it.word()? },
                    cgroup_pid: it.pid()?,
                    cgroup: it.word()?,
                    credentials: it.credentials()?,
                    caller: it.text::<NAME_SIZE>()?,
                    fs_path: it.text::<LONGEST_PATH>()?,
                    path: it.text::<LONGEST_PATH>()?,
                };
                Some(Self::BpfExec(call, Box::new(exec)))
            }
            1 => Some(Self::Output { call, is_stderr: it.word()? != 0, data: it.0.to_vec() }),
            _ => {
                let time = Duration::from_nanos(it.word()?);
                Some(Self::Exit { call, time, status: ExitStatus::from_raw(it.word()? as i32) })
            }
        }
    }
}
