//! The root directory, and the pod or unit, of a caller that may have ended already.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};

use super::event::BpfExec;
use crate::host::process_context::ProcessContext;
use crate::model::{Pid, Workload};
use crate::proc::{Process, workload};
use crate::sys::mountinfo::{self, Mount};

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
        root.and_then(|root| statx(root, "", flags, StatxFlags::MNT_ID).ok()).is_some_and(|stat| {
            stat.stx_mnt_id == self.mount_id
                && stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        })
    }
}

/// The line of `/proc/PID/cgroup` for each cgroup v2 id, which is the inode of its directory.
#[derive(Default)]
pub struct Cgroups(HashMap<u64, Vec<u8>>);

impl Cgroups {
    pub fn workload(&mut self, exec: &BpfExec) -> Workload {
        // A zombie shows the top of each cgroup v1 hierarchy.
        let of = |pid: Option<Pid>| {
            Some(Process::open(pid?).ok()?.workload()).filter(|found| *found != Workload::default())
        };
        of(exec.cgroup_pid).unwrap_or_else(|| workload::of(self.line(exec.cgroup)))
    }

    fn line(&mut self, id: u64) -> &[u8] {
        if !self.0.contains_key(&id) {
            let mounts = mountinfo::own().unwrap_or_default();
            let is_v2 = |mount: &&Mount| {
                mount.fs_type == "cgroup2" && mount.point.starts_with("/sys/fs/cgroup")
            };
            if let Some(mount) = mounts.iter().rfind(is_v2) {
                // Beside cgroup v1, the line for v2 is not the first.
                let start = if mount.point.ends_with("unified") { "\n0::" } else { "0::" };
                self.index(start, &mount.point, &mount.root);
            }
        }
        self.0.entry(id).or_default()
    }

    fn index(&mut self, start: &str, directory: &Path, cgroup: &Path) {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            let cgroup: PathBuf = cgroup.join(entry.file_name());
            self.0.insert(entry.ino(), [start.as_bytes(), cgroup.as_os_str().as_bytes()].concat());
            self.index(start, &entry.path(), &cgroup);
        }
    }
}
