//! A running `execfs mount`.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{binary, execfs, freeze, is_mounted, log_lines, put, scratch, wait_for, wait_until};

pub struct Mount {
    pub point: PathBuf,
    pub log: PathBuf,
    pub daemon: Child,
}

impl Mount {
    /// Serves `source/` at `mnt/`.
    pub fn beside(options: &[&str]) -> Self {
        Self::start("source", "mnt", options)
    }

    /// Serves `source/` over itself.
    pub fn in_place(options: &[&str]) -> Self {
        Self::start("source", "source", options)
    }

    /// Makes both directories if they are missing. The log is `exec.jsonl`.
    pub fn start(source: &str, point: &str, options: &[&str]) -> Self {
        Self::start_with(Command::new(binary()), source, point, options)
    }

    /// The same, where `command` is execfs behind a wrapper or with an environment.
    pub fn start_with(command: Command, source: &str, point: &str, options: &[&str]) -> Self {
        Self::start_logging(command, source, point, "exec.jsonl", options)
    }

    /// The same, with the log somewhere else.
    pub fn start_logging(
        mut command: Command,
        source: &str,
        point: &str,
        log: &str,
        options: &[&str],
    ) -> Self {
        let (source, point, log) = (scratch(source), scratch(point), scratch(log));
        _ = fs::create_dir_all(&source);
        _ = fs::create_dir_all(&point);
        let starts = || log_lines(&log).iter().filter(|line| line["event"] == "start").count();
        let before = starts();
        let mut daemon = command
            .arg("mount")
            .args([&source, &point])
            .arg("--log")
            .arg(&log)
            .args(options)
            .spawn()
            .unwrap();
        wait_until("the mount", || {
            assert_eq!(daemon.try_wait().unwrap(), None, "execfs mount ended");
            starts() > before && is_mounted(&point)
        });
        Self { point, log, daemon }
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.point.join(relative)
    }

    /// The lines for `event` that have been written so far.
    pub fn events(&self, event: &str) -> Vec<Value> {
        log_lines(&self.log).into_iter().filter(|line| line["event"] == event).collect()
    }

    /// The same, once there are at least `count`.
    #[track_caller]
    pub fn wait_for(&self, count: usize, event: &str) -> Vec<Value> {
        wait_for(&format!("{count} {event} lines"), || {
            Some(self.events(event)).filter(|lines| lines.len() >= count)
        })
    }

    /// What the daemon says on its control socket.
    pub fn status(&self) -> Value {
        daemon_status(&self.point)
    }

    /// Starts with `policy.toml`, which gives nobody `execute` on `paths`.
    pub fn granting(paths: &[&str]) -> Self {
        grant(paths);
        Self::beside(&["--config", scratch("policy.toml").to_str().unwrap()])
    }

    pub fn reload_granting(&self, paths: &[&str]) {
        grant(paths);
        execfs(&["reload", self.point.to_str().unwrap()]).exits(0);
    }

    /// How many descriptors the daemon has open.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.daemon.id())).unwrap().count()
    }

    /// Returns once every thread of the daemon has stopped.
    /// The daemon's largest resident set so far, in bytes.
    pub fn peak_memory(&self) -> u64 {
        let kibibytes =
            super::sh(&format!("awk '/^VmHWM/ {{ print $2 }}' /proc/{}/status", self.daemon.id()));
        kibibytes.trim().parse::<u64>().unwrap() << 10
    }

    pub fn freeze(&self) {
        freeze(self.daemon.id());
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.daemon), signal).unwrap();
    }

    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        wait_for("the daemon to exit", || self.daemon.try_wait().unwrap())
    }

    /// Stops the daemon, which flushes the log, and returns every `exec` line.
    pub fn stop(mut self) -> Vec<Value> {
        assert!(self.end(Signal::TERM).success());
        self.events("exec")
    }
}

/// Writes a `policy.toml` that gives nobody `execute` on `paths`.
pub fn grant(paths: &[&str]) {
    let grant = format!(
        "[[grant]]\nname = 'test'\nusers = [65534]\npaths = {paths:?}\naccess = 'execute'\n"
    );
    put(scratch("policy.toml"), 0o644, if paths.is_empty() { "" } else { &grant });
}

/// The run directory of the mount at `point`, found without a request to it.
pub fn run_directory(point: &Path) -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let line =
        mounts.lines().rfind(|line| line.contains(&format!(" /execfs {} ", point.display())));
    Path::new("/run/execfs").join(line.unwrap().split(' ').nth(2).unwrap())
}

pub fn daemon_status(point: &Path) -> Value {
    let mut control = UnixStream::connect(run_directory(point).join("control")).unwrap();
    control.write_all(b"\"status\"\n").unwrap();
    serde_json::from_reader::<_, Value>(control).unwrap()["Ok"].take()
}
