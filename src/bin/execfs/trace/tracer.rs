//! From the kernel's events to calls that have ended.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::mem::take;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};

use super::call::{Call, End, Output};
use super::caller::Cgroups;
use super::directories::{self, Directory, Prefix};
use super::event::{BpfEvent, BpfExec, CallId, Stream};
use super::judge::{self, CallVerdict};
use super::kernel::{Dropped, Kernel};
use super::kind::{self, Providers};
use crate::model::{Pid, Result, Uid};
use crate::plugin::{Kind, Secrets};
use crate::proc::syscall::pod_in_cni_args;

/// More than the ring holds of execs. It keeps a flood from holding up everything else.
const MAX_EVENTS: usize = 100_000;
const RESCAN: Duration = Duration::from_millis(100);

pub struct Tracer {
    kernel: Kernel,
    directories: Vec<Directory>,
    providers: Providers,
    /// Every one so far, since events name them by position, and whether the kernel has it.
    prefixes: Vec<(Prefix, bool)>,
    scanned: Instant,
    cgroups: Cgroups,
    open: HashMap<CallId, OpenCall>,
}

struct OpenCall {
    call: Call,
    exec: Box<BpfExec>,
    /// The kind of the call that this one is a part of.
    outer_kind: Option<Kind>,
    /// The secrets of that call, which it may pass on under any name.
    outer_secrets: Secrets,
    /// The arguments and the environment, until they have all come.
    strings: Vec<u8>,
}

impl Tracer {
    pub fn start(directories: Vec<Directory>, providers: Providers) -> Result<Self> {
        let mut tracer = Self {
            kernel: Kernel::attach()?,
            directories,
            providers,
            prefixes: Vec::new(),
            scanned: Instant::now(),
            cgroups: Cgroups::default(),
            open: HashMap::new(),
        };
        tracer.follow_mounts()?;
        Ok(tracer)
    }

    /// Readable when [`Self::ended_calls`] has news. Call that a few times a second anyway.
    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.kernel.ring()
    }

    /// A call ends as its consumer sees it end: the plugin has exited, and its output is closed.
    pub fn ended_calls(&mut self) -> Result<Vec<(Call, CallVerdict)>> {
        if self.scanned.elapsed() >= RESCAN {
            self.follow_mounts()?;
        }
        self.read_events();
        let held = self.held_open();
        let ended = self.exited().filter(|id| !held.contains(id)).collect();
        // What a child wrote just before it closed the pipe.
        self.read_events();
        Ok(judge::all(self.close(ended)))
    }

    /// Detaches. Gives the last calls that have ended, and those that are still running.
    /// One whose output a child keeps open is in both.
    pub fn finish(mut self) -> (Vec<(Call, CallVerdict)>, Vec<Call>, Dropped) {
        self.kernel.detach();
        self.read_events();
        let held = self.held_open();
        let ended = self.exited().filter(|id| !held.contains(id)).collect();
        let mut ended = self.close(ended);
        let running = self.close(self.open.keys().copied().collect());
        for mut call in running.iter().filter(|call| call.end.is_some()).cloned() {
            // A child may yet write the reply.
            (call.stdout.size, call.stderr.size) = (None, None);
            ended.push(call);
        }
        (judge::all(ended), running, self.kernel.dropped())
    }

    fn follow_mounts(&mut self) -> Result<()> {
        self.scanned = Instant::now();
        let current = directories::prefixes(&self.directories)?;
        // The kernel gives the device number of a mount that has ended to the next one.
        for (prefix, is_active) in &mut self.prefixes {
            if *is_active && !current.contains(prefix) {
                self.kernel.remove(prefix);
                *is_active = false;
            }
        }
        for prefix in current {
            if !self.prefixes.iter().any(|(known, is_active)| *is_active && *known == prefix) {
                self.kernel.add(&prefix, self.prefixes.len())?;
                self.prefixes.push((prefix, true));
            }
        }
        Ok(())
    }

    fn read_events(&mut self) {
        for _ in 0..MAX_EVENTS {
            match self.kernel.next_event() {
                None => break,
                Some(BpfEvent::Exec(id, exec)) => {
                    let open = self.describe(exec);
                    self.open.extend(open.map(|open| (id, open)));
                }
                Some(BpfEvent::Output { call, stream, data }) => {
                    if let Some(open) = self.open.get_mut(&call) {
                        open.add(stream, data);
                    }
                }
                Some(BpfEvent::Exit { mut call, time, status }) => {
                    while let Some(open) = self.open.get_mut(&call) {
                        let duration = time.saturating_sub(open.exec.time);
                        open.call.end = Some(End::Exited(status, duration));
                        if !open.exec.replaces_parent {
                            break;
                        }
                        call = open.exec.parent;
                    }
                }
            }
        }
    }

    fn describe(&mut self, exec: Box<BpfExec>) -> Option<OpenCall> {
        let (Prefix { fs_path, directory, below }, _) = self.prefixes.get(exec.prefix)?;
        let rest = exec.fs_path.as_path().strip_prefix(&fs_path.path).ok()?;
        let path: PathBuf = below.components().chain(rest.components()).collect();
        let file = directory.path.join(&path);
        // A failed exec has no call of its own in the kernel, and so no outer one.
        let outer = self.open.get(&exec.parent).filter(|_| exec.errno.is_none());
        let outer_kind = outer.and_then(|outer| outer.call.kind);
        let outer_secrets = outer.map(|outer| outer.call.secrets.clone()).unwrap_or_default();
        let kind = kind::at_exec(&exec, &file, outer_kind, &self.providers);
        let names_pod = kind == Some(Kind::Cni) && exec.credentials.uid == Uid::ROOT;
        let has_strings = exec.errno.is_none() && exec.strings_size > 0;
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(exec.time, Duration::from);
        let call = Call {
            time: Timestamp::now().checked_sub(now.saturating_sub(exec.time)).ok()?,
            directory: directory.path.clone(),
            path,
            callers_path: exec.path.clone(),
            kind,
            verb: kind.and_then(|kind| exec.verb(kind)),
            for_pod: pod_in_cni_args(exec.pod_variable.as_bytes()).filter(|_| names_pod),
            api_version: self.providers.api_version(&file).flatten().map(String::from),
            pid: exec.pid,
            root: exec.root,
            caller: exec.caller.clone(),
            credentials: exec.credentials.clone(),
            workload: self.cgroups.workload(&exec),
            end: exec.errno.map(End::Failed),
            stdout: Output::default(),
            stderr: Output::default(),
            combined: Vec::new(),
            secrets: if has_strings { Secrets::unknown() } else { Secrets::default() },
        };
        Some(OpenCall { call, exec, outer_kind, outer_secrets, strings: Vec::new() })
    }

    fn exited(&self) -> impl Iterator<Item = CallId> {
        self.open.iter().filter(|(_, open)| open.call.end.is_some()).map(|(&id, _)| id)
    }

    /// The calls that have exited, and have left a child with their output open.
    fn held_open(&self) -> HashSet<CallId> {
        let mut held = HashSet::new();
        if self.exited().next().is_none() {
            return held;
        }
        for (mut id, pid) in self.kernel.processes().collect::<HashSet<_>>() {
            while let Some(OpenCall { call, exec, .. }) = self.open.get(&id) {
                if call.end.is_some() && has_open(pid, exec.pipes) {
                    held.insert(id);
                }
                id = exec.parent;
            }
        }
        held
    }

    /// Oldest first.
    fn close(&mut self, ids: Vec<CallId>) -> Vec<Call> {
        let mut calls = Vec::new();
        for id in ids {
            let Some(OpenCall { mut call, outer_kind, .. }) = self.open.remove(&id) else {
                continue;
            };
            let kind = kind::at_end(call.kind, outer_kind, &call.stdout.seen);
            call.verb.take_if(|_| kind != call.kind);
            call.kind = kind;
            call.secrets =
                call.secrets.with_output(&call.stdout.seen).with_output(&call.stderr.seen);
            let totals = self.kernel.forget(id);
            [call.stdout.size, call.stderr.size] =
                totals.written.map(|size| totals.is_complete.then_some(size));
            calls.push(call);
        }
        calls.sort_by_key(|call| call.time);
        calls
    }
}

impl OpenCall {
    fn add(&mut self, stream: Stream, data: Vec<u8>) {
        let output = match stream {
            Stream::Stdout => &mut self.call.stdout,
            Stream::Stderr => &mut self.call.stderr,
            Stream::Strings => {
                self.strings.extend(data);
                if self.strings.len() == self.exec.strings_size {
                    self.call.secrets =
                        take(&mut self.outer_secrets).with_strings(&take(&mut self.strings));
                }
                return;
            }
        };
        output.seen.extend(&data);
        self.call.combined.extend(data);
    }
}

fn has_open(pid: Pid, pipes: [u64; 2]) -> bool {
    let pipes = pipes.map(|inode| PathBuf::from(format!("pipe:[{inode}]")));
    let descriptors = fs::read_dir(Path::new("/proc").join(pid.to_string()).join("fd"));
    let mut descriptors = descriptors.into_iter().flatten().flatten();
    descriptors.any(|fd| fs::read_link(fd.path()).is_ok_and(|link| pipes.contains(&link)))
}
