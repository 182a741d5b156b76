//! A stand-in for a container with a hostPath volume.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::io::Errno;

use super::{NOBODY, exec_as, scratch, wait_until};

/// A process in a private mount namespace. It ends when this is dropped.
pub struct Container {
    /// Where it has the directory.
    pub volume: PathBuf,
    process: Child,
}

impl Container {
    pub fn binding(dir: impl AsRef<Path>) -> Self {
        let volume = scratch("volume");
        fs::create_dir_all(&volume).unwrap();
        let process = Command::new("unshare")
            .args(["--mount", "sh", "-ec", r#"mount --bind "$0" "$1"; exec sleep infinity"#])
            .args([&scratch(dir), &volume])
            .spawn()
            .unwrap();
        let comm = format!("/proc/{}/comm", process.id());
        wait_until("the container", || fs::read_to_string(&comm).unwrap() == "sleep\n");
        Self { volume, process }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Runs `work`, and whatever it spawns, among the container's mounts.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let in_thread = || {
            let mounts = File::open(format!("/proc/{}/ns/mnt", self.pid())).unwrap();
            unshare(CloneFlags::CLONE_FS).unwrap();
            setns(mounts, CloneFlags::CLONE_NEWNS).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(in_thread).join().unwrap())
    }

    /// Runs a driver of the volume as nobody.
    pub fn exec(&self, driver: &str) -> Result<bool, Errno> {
        self.inside(|| exec_as(NOBODY, self.volume.join(driver)))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
