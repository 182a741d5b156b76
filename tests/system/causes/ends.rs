//! What the log says of an exec's start and of its end, against what the caller saw.

use std::ffi::CString;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::io::Errno;
use serde_json::{Value, json};

use super::cases::source;
use crate::support::*;

fn columns(lines: &[Value], keys: &[&str]) -> Value {
    lines.iter().map(|line| keys.iter().map(|&key| line[key].clone()).collect::<Value>()).collect()
}

pub fn an_exec_that_fails_after_the_open_did_not_start() {
    put(source("a/script"), 0o755, SCRIPT);
    // A program that its caller may not read starts with no core dumps, and no perf events.
    put(source("a/unreadable"), 0o711, program());
    let mount = Mount::beside(&["--allow", "0"]);
    let long = "x".repeat(1 << 18);
    let end = Command::new("mnt/a/script").arg(&long).status();
    assert_eq!(end.map_err(errno), Err(Errno::TOOBIG));
    // This caller goes on after the failure.
    let script = "shopt -s execfail; exec mnt/a/script $(printf %0200000d 0); read -r line";
    let mut bash = Command::new("bash");
    let mut bash = bash.args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap();
    mount.wait_for(2, "exec");
    assert_eq!(bash.wait().unwrap().code(), Some(1));
    assert_eq!(exec_as(STRANGER, "mnt/a/unreadable"), Ok(true));
    assert_eq!(columns(&mount.wait_for(1, "exit"), &["path"]), json!([["a/unreadable"]]));
    let failed = json!(["failed", "not-started", null]);
    let lines = columns(&mount.stop(), &["outcome", "cause", "errno"]);
    assert_eq!(lines, json!([failed, failed, ["started", "ok", null]]));
}

pub fn a_check_is_no_exec() {
    put(source("a/text"), 0o755, "text");
    let mount = Mount::beside(&[]);
    let check = |path: &str| {
        let (path, none) = (CString::new(path).unwrap(), [c""; 0]);
        let flags = nix::fcntl::AtFlags::from_bits_retain(libc::AT_EXECVE_CHECK);
        // It returns 0, which nix takes for an error.
        _ = nix::unistd::execveat(nix::fcntl::AT_FDCWD, &path, &[c"x"], &none, flags);
    };
    check("mnt/a/text");
    check("mnt/a/absent");
    assert_eq!(exec("mnt/a/text"), Err(Errno::NOEXEC));
    assert_eq!(columns(&mount.stop(), &["cause"]), json!([["bad-format"]]));
}

pub fn a_bad_end_has_its_cause() {
    put(source("a/env"), 0o755, "#!/usr/bin/env no-such-command\n");
    put(source("a/own"), 0o755, "#!/bin/sh\nexit 127\n");
    sh("echo 'void f(void) {}' | cc -shared -o libgone.so -xc -
        echo 'void f(void); int main(void) { f(); }' | cc -o source/a/library -xc - -L. -lgone");
    let mount = Mount::beside(&[]);
    for name in ["a/library", "a/env", "a/own"] {
        assert_eq!(exec(mount.path(name)).unwrap().code(), Some(127));
    }
    let exits = mount.wait_for(3, "exit");
    let of = |path: &str| exits.iter().find(|line| line["path"] == path).unwrap();
    assert_eq!(of("a/library")["cause"], "missing-library");
    assert!(of("a/library")["detail"].as_str().unwrap().contains("libgone.so"));
    assert_eq!(of("a/env")["cause"], "missing-command");
    assert_eq!(of("a/own")["cause"], Value::Null);
    execfs(&["log", "--summary"]).exits(0).says("libgone.so");
}

/// The same fault, in a library that anyone may read and then in one that only root may.
pub fn libraries_are_read_without_roots_privileges() {
    sh("echo 'void g(void) {}' | cc -shared -o libgone.so -xc -
        echo 'void g(void); void f(void) { g(); }' | cc -shared -o libf.so -xc - -L. -lgone
        mkdir -p -m 700 source/a
        echo 'void f(void); int main(void) { f(); }' |
            cc -o source/a/driver -xc - -L. -lf -Wl,-rpath,$PWD
        chmod 700 source/a/driver; rm libgone.so");
    let mount = Mount::beside(&[]);
    for (count, mode) in [(1, 0o644), (2, 0o600)] {
        chmod("libf.so", mode);
        assert_eq!(exec("mnt/a/driver").unwrap().code(), Some(127));
        mount.wait_for(count, "exit");
    }
    assert_eq!(columns(&mount.events("exit"), &["cause"]), json!([["missing-library"], [null]]));
}

/// A memory cgroup of 16 MiB below our own. Under cgroup v2 it has to be beside it.
struct SmallCgroup(String);

impl SmallCgroup {
    fn new() -> Self {
        let name = format!("execfs-test.{}", fastrand::u64(..));
        let directory = sh(&format!(
            "v1=$(sed -n 's/^[0-9]*:memory://p' /proc/self/cgroup)
             v2=$(sed -n 's/^0:://p' /proc/self/cgroup)
             if [ -n \"$v1\" ]; then
                 cd /sys/fs/cgroup/memory$v1; mkdir {name}; cd {name}
                 echo 16M >memory.limit_in_bytes; echo 0 >memory.swappiness
             else
                 cd /sys/fs/cgroup${{v2%/*}}; mkdir {name}; cd {name}
                 echo 16M >memory.max; echo 0 >memory.swap.max || true
             fi
             pwd"
        ));
        Self(directory.trim().into())
    }
}

impl Drop for SmallCgroup {
    fn drop(&mut self) {
        _ = fs::remove_dir(&self.0);
    }
}

pub fn the_oom_killer_is_told_from_a_time_limit() {
    put(source("a/greedy"), 0o755, "#!/bin/sh\nexec dd if=/dev/zero of=/dev/null bs=64M count=1\n");
    put(source("a/killed"), 0o755, "#!/bin/sh\nkill -KILL $$\n");
    let mount = Mount::beside(&[]);
    let cgroup = SmallCgroup::new();
    for (count, name) in [(1, "greedy"), (2, "killed")] {
        let script = format!("echo $$ >{}/cgroup.procs; exec mnt/a/{name}", cgroup.0);
        let end = Command::new("sh").args(["-ec", &script]).status().unwrap();
        assert_eq!(end.signal(), Some(libc::SIGKILL));
        mount.wait_for(count, "exit");
    }
    let ends = columns(&mount.events("exit"), &["signal", "cause"]);
    assert_eq!(ends, json!([["SIGKILL", "oom-killed"], ["SIGKILL", null]]));
    execfs(&["log"]).exits(0).says("a/killed: SIGKILL after ");
}

pub fn a_call_that_runs_on_is_listed_and_then_hung() {
    put(source("a/waits"), 0o755, "#!/bin/sh\nread -r line\n");
    let mount = Mount::beside(&[]);
    let start = |(count, verb)| {
        let call = Command::new("mnt/a/waits").arg(verb).stdin(Stdio::piped()).spawn().unwrap();
        mount.wait_for(count, "exec");
        call
    };
    let mut calls = [(1, "serve"), (2, "mount"), (3, "init")].map(start);
    let running = || {
        let status = execfs(&["status", "--json"]).exits(0).json();
        status["mounts"][0]["daemon"]["running"].as_array().unwrap().clone()
    };
    wait_until("three calls", || running().len() == 3);
    let pids = calls.each_ref().map(|call| call.id());
    let expected = json!([[null, pids[0]], ["mount", pids[1]], ["init", pids[2]]]);
    assert_eq!(columns(&running(), &["verb", "pid"]), expected);
    wait_until("ten seconds", || mount.status()["running"][2]["seconds"].as_u64() >= Some(10));
    execfs(&["status"]).says("hung: a/waits init");
    execfs(&["log", "--summary"]).says("HUNG").says("hung: a/waits init").says("a/waits mount");
    let metrics = execfs(&["status", "--prometheus"]).stdout;
    assert!(metrics.lines().any(|it| it.starts_with("execfs_hung_calls") && it.ends_with(" 1")));
    // A zombie is not running.
    calls.iter_mut().for_each(|call| drop(call.stdin.take()));
    wait_until("their end", || running().is_empty());
}

pub fn every_mount_is_shown() {
    let mounts = ["one", "two"].map(|name| {
        let (point, log) = (format!("{name}-mnt"), format!("{name}.jsonl"));
        let mount = Mount::start_logging(Command::new(binary()), name, &point, &log, &[]);
        assert_eq!(exec(mount.path(format!("{name}/absent"))), Err(Errno::NOENT));
        wait_until("its line", || log_lines(&log).iter().any(|line| line["event"] == "exec"));
        mount
    });
    execfs(&["log"]).exits(0).says("one/absent").says("two/absent");
    let summary = execfs(&["log", "--summary", "--json"]).exits(0).json();
    let shown = columns(summary["drivers"].as_array().unwrap(), &["mount"]);
    assert_eq!(shown, json!([[scratch("one-mnt")], [scratch("two-mnt")]]));
    drop(mounts);
}
