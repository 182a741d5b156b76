//! The root directory of a caller that may have ended already.

use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};

use crate::host::process_context::ProcessContext;
use crate::model::Pid;
use crate::proc::Process;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallersRoot {
    /// Its oldest ancestor with the same root.
    pub pid: Option<Pid>,
    /// The mount whose top it is, or 0 after a chroot(2) to any other directory.
    pub mount_id: u64,
}

impl CallersRoot {
    /// That of some process with this root. After `kubectl exec`, no ancestor has it.
    pub fn context(self) -> Option<ProcessContext> {
        let ancestor = self.pid.and_then(|pid| Process::open(pid).ok());
        let others = Process::all().filter(|process| self.is_root_of(process));
        ancestor.into_iter().chain(others).find_map(|process| ProcessContext::of(&process).ok())
    }

    fn is_root_of(self, process: &Process) -> bool {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let root = process.follow("root").ok();
        root.and_then(|root| statx(root, "", flags, StatxFlags::MNT_ID).ok()).is_some_and(|it| {
            it.stx_mnt_id == self.mount_id
                && it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        })
    }
}
