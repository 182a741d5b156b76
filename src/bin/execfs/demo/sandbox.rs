//! The demo's temporary directory and its daemon. Dropping the sandbox removes both.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::daemon::registry::RUN_DIR;
use crate::model::{Context, Error, Result};
use crate::sys::child::{self, wait_until};
use crate::sys::file::{self, Stat};

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Sandbox {
    dir: TempDir,
    /// Those that had to be made for the daemon's state, innermost first.
    run_dirs: Vec<&'static Path>,
    daemon: Option<Child>,
    signals: SignalFd,
    interruption: Option<Signal>,
}

/// A file as the disk has it.
pub struct DiskStat(Stat);

impl Sandbox {
    pub fn new() -> Result<Self> {
        // Blocked, and checked between steps, so that there is always a chance to clean up.
        let stop_signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
        let stop_signals = SigSet::from_iter(stop_signals);
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let signals =
            stop_signals.thread_block().and_then(|()| SignalFd::with_flags(&stop_signals, flags));
        let signals = signals.cannot("catch Ctrl-C")?;
        nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));

        hide_from_host().cannot("make a mount namespace").map_err(|error| {
            error.next("run the demo on the host, or in a container that is --privileged")
        })?;
        let run_dirs = Path::new(RUN_DIR).ancestors().take_while(|dir| !dir.exists()).collect();
        // Not in TMPDIR, which other users may be unable to enter.
        let dir = tempfile::Builder::new().prefix("execfs-demo.").tempdir_in("/tmp");
        let dir = dir.cannot("make a directory in /tmp")?;
        let sandbox = Self { dir, run_dirs, daemon: None, signals, interruption: None };
        sandbox.tmpfs_dirs().try_for_each(|dir| {
            let mounted = fs::create_dir_all(dir).and_then(|()| Ok(tmpfs(dir)?));
            mounted.cannot(format_args!("mount a tmpfs at {}", dir.display()))
        })?;
        Ok(sandbox)
    }

    /// Each gets a tmpfs, which is never noexec as /tmp may be, and leaves no file behind.
    fn tmpfs_dirs(&self) -> impl Iterator<Item = &Path> {
        self.run_dirs.first().copied().into_iter().chain([self.dir.path()])
    }

    pub fn plugins(&self) -> PathBuf {
        self.dir.path().join("plugins")
    }

    fn log(&self) -> PathBuf {
        self.dir.path().join("exec.jsonl")
    }

    /// Where the daemon's own messages go. They are shown only if it fails.
    fn daemon_stderr(&self) -> PathBuf {
        self.dir.path().join("daemon.txt")
    }

    pub fn interruption(&mut self) -> Option<Signal> {
        let pending = self.signals.read_signal().unwrap_or(None);
        let pending = pending.and_then(|info| Signal::try_from(info.ssi_signo as i32).ok());
        self.interruption = self.interruption.or(pending);
        self.interruption
    }

    pub fn install(&self, driver: &str, contents: &[u8]) -> Result<()> {
        let path = self.plugins().join(driver);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all);
        written
            .and_then(|()| fs::write(&path, contents))
            .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o550)))
            .cannot(format_args!("install {driver}"))
    }

    pub fn stat(&self, driver: &str) -> Result<DiskStat> {
        let stat = file::open_path(&self.plugins().join(driver)).and_then(file::stat);
        stat.map(DiskStat).cannot(format_args!("examine {driver}"))
    }

    pub fn mount(&mut self) -> Result<()> {
        let daemon_stderr = File::create(self.daemon_stderr()).cannot("make a file")?;
        let mut command = execfs();
        command.arg("mount").arg(self.plugins()).arg("--log").arg(self.log());
        // In a group of its own, since Ctrl-C is for us to act on.
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(daemon_stderr).process_group(0);
        command.env_remove("NOTIFY_SOCKET").env_remove("JOURNAL_STREAM");
        let daemon = child::spawn_dependent(&mut command).cannot("start the daemon")?;
        let log = self.log();
        let daemon = self.daemon.insert(daemon);
        // The log's first line is written once the mount answers.
        let is_up = || fs::metadata(&log).is_ok_and(|log| log.len() > 0);
        wait_until(TIMEOUT, || is_up() || has_ended(daemon));
        if is_up() && !has_ended(daemon) {
            return Ok(());
        }
        let stderr = fs::read_to_string(self.daemon_stderr()).unwrap_or_default();
        Err(Error::failed(format!("the daemon did not start\n{}", stderr.trim_end())))
    }

    /// The daemon flushes its log as it ends.
    pub fn unmount(&mut self) -> Result<()> {
        let Some(mut daemon) = self.daemon.take() else { return Ok(()) };
        if !has_ended(&mut daemon) {
            _ = kill(Pid::from_raw(daemon.id() as i32), Signal::SIGTERM);
        }
        if wait_until(TIMEOUT, || has_ended(&mut daemon)) {
            return Ok(());
        }
        _ = daemon.kill();
        Err(Error::failed("the daemon did not stop"))
    }

    pub fn show_log(&self) -> Result<()> {
        let shown = execfs().args(["log", "--file"]).arg(self.log()).status();
        let is_shown = shown.cannot("run `execfs log`")?.success();
        is_shown.then_some(()).ok_or_else(|| Error::failed("`execfs log` failed"))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        _ = self.unmount();
        self.tmpfs_dirs().for_each(|dir| _ = umount2(dir, MntFlags::MNT_DETACH));
        self.run_dirs.iter().for_each(|dir| _ = fs::remove_dir(dir));
    }
}

/// This very program. Its path may be one that the sandbox has covered.
fn execfs() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("execfs");
    command
}

/// Keeps our mounts from the host, and our daemon from its `execfs status` and its journal.
fn hide_from_host() -> nix::Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS)?;
    match mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE) {
        Ok(()) if Path::new("/run").is_dir() => tmpfs("/run".as_ref()),
        // The root of a chroot is not a mount. A mount on /run might then reach the host.
        Ok(()) | Err(Errno::EINVAL) => Ok(()),
        Err(errno) => Err(errno),
    }
}

fn tmpfs(dir: &Path) -> nix::Result<()> {
    mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))
}

fn has_ended(daemon: &mut Child) -> bool {
    !matches!(daemon.try_wait(), Ok(None))
}

impl PartialEq for DiskStat {
    fn eq(&self, other: &Self) -> bool {
        let facts = |Self(stat): &Self| (stat.mode, stat.owner, stat.group, stat.changed);
        facts(self) == facts(other)
    }
}

impl fmt::Display for DiskStat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mode {}  owner {}:{}", self.0.mode, self.0.owner, self.0.group)
    }
}
