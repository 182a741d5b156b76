//! The pod or unit of a caller that may have ended already.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use super::event::BpfExec;
use crate::model::{Pid, Workload};
use crate::proc::{Process, workload};
use crate::sys::mountinfo::{self, Mount};

/// The line of `/proc/PID/cgroup` for each cgroup v2 id, which is the inode of its directory.
#[derive(Default)]
pub struct Cgroups(HashMap<u64, Vec<u8>>);

impl Cgroups {
    pub fn workload(&mut self, exec: &BpfExec) -> Workload {
        // A zombie shows the top of each cgroup v1 hierarchy.
        let of = |pid: Option<Pid>| {
            Some(Process::open(pid?).ok()?.workload()).filter(|it| *it != Workload::default())
        };
        of(exec.cgroup_pid).unwrap_or_else(|| workload::of(self.line(exec.cgroup)))
    }

    fn line(&mut self, id: u64) -> &[u8] {
        if !self.0.contains_key(&id) {
            let mounts = mountinfo::own().unwrap_or_default();
            let is_v2 =
                |it: &&Mount| it.fs_type == "cgroup2" && it.point.starts_with("/sys/fs/cgroup");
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
        for entry in entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())) {
            let cgroup: PathBuf = cgroup.join(entry.file_name());
            self.0.insert(entry.ino(), [start.as_bytes(), cgroup.as_os_str().as_bytes()].concat());
            self.index(start, &entry.path(), &cgroup);
        }
    }
}
