//! A running `execfs mount`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{binary, is_mounted, log_lines, scratch, wait_for, wait_until};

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
