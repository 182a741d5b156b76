//! A caller that is stuck, or that holds a lock, keeps neither the daemon nor the others waiting.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::io::Errno;
use rustix::process::Signal;
use serde_json::json;

use crate::support::supervisor::Supervisor;
use crate::support::*;

suite! {
    // Earlier kernels read the arguments before they open the file, and so stall first.
    [Root, Tool("cc"), Linux(6, 8)] memory_on_this_mount_is_read;
    [Root, Tool("cc"), Linux(6, 8)] stalled_memory_holds_up_nobody_else,
        a_full_queue_holds_up_nobody_else;
    [Root, Tool("cc")] a_root_on_this_mount_is_understood, a_lease_holds_up_no_worker,
        a_kill_in_an_invalidation_releases_every_caller;
    [Root, Tool("cc"), Tool("strace")] a_stuck_invalidation_does_not_cost_the_successor_its_mount;
    [Root] a_stalled_root_holds_up_nobody_else;
    [Root, Tool("strace"), Linux(6, 15)] a_driver_that_is_slow_to_read_gets_its_exit_line;
}

/// A second mount, to be frozen.
fn other_mount() -> Mount {
    put("other/verb", 0o644, "init\0");
    Mount::start("other", "stalled", &["--no-passthrough"])
}

/// Starts a fixture, and waits until it says that it is ready.
fn prepare(program: &Path, uid: u32, arguments: &[&str]) -> Child {
    let start = || {
        Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    };
    let mut caller = as_user(uid, start).unwrap();
    caller.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    caller
}

fn let_go(caller: &mut Child) {
    caller.stdin.take().unwrap().write_all(b"\n").unwrap();
}

fn stalled_memory_holds_up_nobody_else() {
    put("source/a/driver", 0o755, program());
    let (program, other) = (compile("mapped-argument", &[]), other_mount());
    let mount = Mount::beside(&[]);
    // More than there are workers.
    let mut callers: Vec<_> =
        (0..12).map(|_| prepare(&program, STRANGER, &["stalled/verb", "mnt/a/driver"])).collect();
    other.freeze();
    callers.iter_mut().for_each(let_go);
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
    let lines = mount.wait_for(13, "exec");
    for line in &lines {
        assert_eq!(
            line["outcome"],
            if line["uid"] == NOBODY { "started" } else { "unknown" },
            "{line}"
        );
    }
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));

    other.signal(Signal::CONT);
    assert!(callers.iter_mut().all(|caller| caller.wait().unwrap().success()));
    assert_eq!(mount.stop().len(), 14);
}

/// Each of these execs would also wait for a writer that has closed one of its two descriptors.
fn a_full_queue_holds_up_nobody_else() {
    const CALLERS: usize = 400;
    put("source/a/driver", 0o755, program());
    put("source/a/busy", 0o755, program());
    let (program, other) = (compile("mapped-argument", &[]), other_mount());
    let mount = Mount::beside(&[]);
    let start = |_| prepare(&program, STRANGER, &["stalled/verb", "mnt/a/busy"]);
    let mut callers: Vec<_> = (0..CALLERS).map(start).collect();
    let writer = File::options().write(true).open("mnt/a/busy").unwrap();
    drop(writer.try_clone());
    other.freeze();
    mount.freeze();
    callers.iter_mut().for_each(let_go);
    wait_until("the callers", || callers.iter().all(|it| is_in_syscall(it.id(), libc::SYS_execve)));
    mount.signal(Signal::CONT);
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));

    let lines = mount.wait_for(CALLERS + 1, "exec");
    assert!(lines.iter().any(|line| line["uid"] == NOBODY && line["cause"] == "ok"));
    assert!(lines.iter().any(|line| line["detail"].to_string().contains("in time")));
    other.signal(Signal::CONT);
    callers.iter_mut().for_each(|caller| _ = caller.wait());
}

fn a_lease_holds_up_no_worker() {
    put("source/own", 0o644, "contents");
    sh("chown 1234 source/own");
    let (program, _mount) = (compile("lease", &[]), Mount::beside(&[]));
    let mut holder = prepare(&program, STRANGER, &["source/own"]);
    let truncate = || as_user(STRANGER, || nix::unistd::truncate("mnt/own", 0));
    assert_eq!(truncate(), Err(nix::Error::EAGAIN));
    assert!(holder.wait().unwrap().success());
    assert_eq!(truncate(), Ok(()));
}

/// Returns a caller that holds the lock on `mnt/a`, once the courier has been told to report a
/// removal there, for which it needs that lock.
fn block_invalidation(other: &Mount) -> Child {
    let wait_for_change = |change: &str| {
        let is_it = |line: &serde_json::Value| line["path"] == "a/a" && line["change"] == change;
        wait_until(change, || log_lines("exec.jsonl").iter().any(is_it));
    };
    put("source/a/a", 0o755, program());
    wait_for_change("installed");
    fs::metadata("mnt/a/a").unwrap();
    let mut caller = prepare(&compile("mapped-listing", &[]), STRANGER, &["stalled/verb", "mnt/a"]);
    other.freeze();
    let_go(&mut caller);
    wait_until("the caller to stall", || is_in_syscall(caller.id(), libc::SYS_getdents64));
    fs::remove_file("source/a/a").unwrap();
    wait_for_change("removed");
    caller
}

fn a_kill_in_an_invalidation_releases_every_caller() {
    let (other, mut mount) = (other_mount(), Mount::beside(&[]));
    let mut caller = block_invalidation(&other);
    mount.end(Signal::KILL);
    assert!(rustix::fs::statfs("mnt").is_err());
    other.signal(Signal::CONT);
    caller.wait().unwrap();
    assert_eq!(rustix::fs::statfs("mnt").err(), Some(Errno::NOTCONN));
}

fn a_stuck_invalidation_does_not_cost_the_successor_its_mount() {
    put(scratch("source").join(DRIVER), 0o550, program());
    let (other, mut supervisor) = (other_mount(), Supervisor::start(&[]));
    let courier = courier_of(supervisor.pid());
    let mut caller = block_invalidation(&other);
    supervisor.restart();
    other.signal(Signal::CONT);
    assert!(caller.wait().unwrap().success());
    // Nothing in this namespace reaps it.
    wait_until("the old courier to end", || {
        thread_files(courier, "status").all(|status| status.contains("State:\tZ"))
    });
    assert_eq!(exec_as(NOBODY, scratch("mnt").join(DRIVER)), Ok(true));
}

fn memory_on_this_mount_is_read() {
    put("source/a/driver", 0o755, program());
    put("source/a/verb", 0o644, "init\0");
    let (program, mount) = (compile("mapped-argument", &[]), Mount::beside(&["--no-passthrough"]));
    let mut caller = prepare(&program, STRANGER, &["mnt/a/verb", "mnt/a/driver"]);
    let_go(&mut caller);
    assert!(caller.wait().unwrap().success());
    let line = mount.stop().remove(0);
    assert_eq!(json!([line["verb"], line["cause"]]), json!(["init", "ok"]));
}

fn a_root_on_this_mount_is_understood() {
    put("source/bin/static", 0o755, fs::read(compile("retry", &[])).unwrap());
    put("source/a/found", 0o755, "#!/bin/static a\n");
    put("source/a/lost", 0o755, "#!/bin/sh\n");
    let mount = Mount::beside(&[]);
    sh("chroot mnt /a/found; ! chroot mnt /a/lost");
    let mut lines: Vec<_> =
        mount.stop().iter().map(|line| json!([line["path"], line["cause"]]).to_string()).collect();
    lines.sort();
    lines.dedup();
    assert_eq!(lines, [r#"["a/found","ok"]"#, r#"["a/lost","missing-interpreter"]"#]);
}

fn a_stalled_root_holds_up_nobody_else() {
    put(scratch("source").join(DRIVER), 0o550, program());
    put("source/a/script", 0o755, SCRIPT);
    let (other, mount) = (other_mount(), Mount::beside(&[]));
    let (jailed, is_jailed) = std::sync::mpsc::channel();
    let (frozen, is_frozen) = std::sync::mpsc::channel();
    let caller = std::thread::spawn(move || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).unwrap();
        let root = scratch("stalled");
        rustix::process::chdir("mnt/a").unwrap();
        rustix::process::chroot(root).unwrap();
        jailed.send(()).unwrap();
        is_frozen.recv().unwrap();
        as_user(STRANGER, || Command::new("./script").status().map_err(errno))
    });
    is_jailed.recv().unwrap();
    other.freeze();
    frozen.send(()).unwrap();
    assert_eq!(mount.wait_for(1, "exec")[0]["outcome"], "unknown");
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    assert_eq!(mount.wait_for(2, "exec")[1]["cause"], "ok");
    other.signal(Signal::CONT);
    assert_eq!(caller.join().unwrap(), Err(Errno::NOENT));
}

fn a_driver_that_is_slow_to_read_gets_its_exit_line() {
    put("source/a/driver", 0o550, program());
    let mount = Mount::beside(&[]);
    // The daemon has the source as a detached mount, so this is the file's whole path.
    let delay = ["--trace-path=/a/driver", "--inject=pread64:delay_enter=100s"];
    let mut tracer = trace_with(mount.daemon.id(), &delay);
    assert_eq!(exec_as(NOBODY, "mnt/a/driver"), Ok(true));
    let (exec, exit) = (mount.wait_for(1, "exec").remove(0), mount.wait_for(1, "exit").remove(0));
    assert_eq!(
        json!([exec["outcome"], exit["id"], exit["status"]]),
        json!(["unknown", exec["id"], 0])
    );
    tracer.kill().unwrap();
    tracer.wait().unwrap();
}
