//! Why a daemon cannot read `/proc/PID/syscall` of its callers. It needs that file to tell a failed
//! exec from a stat, so such an exec then leaves no line in the log.

use std::{fmt, fs};

use rustix::thread::CapabilitySet;

use crate::model::{Capabilities, Pid};
use crate::proc::Process;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blindness {
    PidNamespace,
    Yama,
    NoCapability,
}

impl Blindness {
    pub fn of(daemon: Pid) -> Option<Self> {
        let daemon = Process::open(daemon).ok()?;
        let capabilities = daemon.identity().ok()?.credentials.capabilities;
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        if scope.is_ok_and(|scope| scope.trim() == "3") {
            Some(Self::Yama)
        } else if daemon.read_link("ns/pid").is_ok() && !daemon.shares_our_namespace("pid") {
            Some(Self::PidNamespace)
        } else {
            (!capabilities.contains(Capabilities(CapabilitySet::SYS_PTRACE.bits())))
                .then_some(Self::NoCapability)
        }
    }
}

impl fmt::Display for Blindness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PidNamespace => "the daemon is in a PID namespace of its own",
            Self::Yama => "kernel.yama.ptrace_scope is 3",
            Self::NoCapability => "the daemon lacks CAP_SYS_PTRACE",
        })
    }
}
