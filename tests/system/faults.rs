//! Whatever one caller or the source does, the others are served and the log stays true.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use rustix::io::Errno;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

suite! {
    [Root] a_full_source_gives_enospc, a_removed_source_gives_enoent, dying_callers_keep_their_identity,
        a_flood_does_not_crowd_out_the_granted_caller, a_panic_releases_every_caller,
        a_caller_outside_the_pid_namespace_is_unknown, a_killed_courier_is_replaced;
    // Earlier kernels read the arguments before they open the file, and so stall first.
    [Root, Tool("cc"), Linux(6, 8)] stalled_memory_holds_up_nobody_else, memory_on_this_mount_is_read;
    [Root, Tool("cc")] a_root_on_this_mount_is_understood;
    [Root, Tool("strace")] killing_both_processes_in_a_nudge_releases_every_caller;
    [Root] a_stalled_root_holds_up_nobody_else;
}

fn install() {
    put(scratch("source").join(DRIVER), 0o550, program());
}

fn a_full_source_gives_enospc() {
    sh("mkdir source; mount -t tmpfs -o size=1M,nr_inodes=5,mode=755 tmpfs source");
    install();
    for options in [&[][..], &["--no-passthrough"]] {
        let mount = Mount::beside(options);
        assert_eq!(fs::write("mnt/big", vec![1; 2 << 20]).map_err(errno), Err(Errno::NOSPC));
        assert_eq!(fs::create_dir_all("mnt/a/b").map_err(errno), Err(Errno::NOSPC));
        assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
        mount.stop();
    }
}

fn a_removed_source_gives_enoent() {
    install();
    let mount = Mount::beside(&[]);
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    fs::remove_dir_all("source").unwrap();
    wait_until("the driver to go", || exec_as(NOBODY, mount.path(DRIVER)) == Err(Errno::NOENT));
    assert_eq!(fs::write("mnt/new", "").map_err(errno), Err(Errno::NOENT));
    assert_eq!(fs::read_dir("mnt").map_or(0, Iterator::count), 0);
    assert_eq!(mount.stop().last().unwrap()["errno"], "ENOENT");
}

/// Each caller is killed somewhere in its exec, and the next gets its pid and another identity.
fn dying_callers_keep_their_identity() {
    put("source/a/driver", 0o755, program());
    let mount = Mount::beside(&[]);
    let mut pids = HashMap::new();
    for uid in (2000..).take(rounds(500)) {
        fs::write("/proc/sys/kernel/ns_last_pid", "9999").unwrap();
        let start = || {
            Command::new("env")
                .arg(["mnt/a/driver", "mnt/a/absent"][uid as usize % 2])
                .stderr(Stdio::null())
                .spawn()
        };
        let mut caller = as_ids(uid, uid, &[uid], start).unwrap();
        std::thread::sleep(std::time::Duration::from_micros(u64::from(uid) * 37 % 2000));
        caller.kill().unwrap();
        caller.wait().unwrap();
        pids.insert(u64::from(uid), caller.id());
    }
    assert!(pids.values().collect::<std::collections::HashSet<_>>().len() < pids.len());
    assert_eq!(exec_as(2000, "mnt/a/driver"), Ok(true));
    let mut lines = mount.stop();
    assert_eq!(lines.pop().unwrap()["cause"], "ok");
    for line in lines.iter().filter(|line| !line["pid"].is_null()) {
        let uid = line["uid"].as_u64().unwrap();
        let path = ["a/driver", "a/absent"][uid as usize % 2];
        assert_eq!(
            json!([line["pid"], line["groups"], line["path"]]),
            json!([pids[&uid], [uid], path]),
            "{line}"
        );
    }
}

fn a_flood_does_not_crowd_out_the_granted_caller() {
    install();
    (0..1000).for_each(|number| put(format!("source/many/{number}"), 0o644, ""));
    sh(&format!("prlimit --pid {} --nofile=4096", std::process::id()));
    let mount = Mount::beside(&[]);
    let hoard = as_user(STRANGER, || {
        (0..3000)
            .map(|number| File::open(format!("mnt/many/{}", number % 1000)).unwrap())
            .collect::<Vec<_>>()
    });
    let fail = || {
        as_user(STRANGER, || {
            (0..50).for_each(|_| _ = exec(mount.path(format!("{}/x", fastrand::u64(..)))))
        })
    };
    let look = || {
        as_user(STRANGER, || {
            (0..500).for_each(|_| _ = fs::metadata(mount.path(fastrand::u64(..).to_string())))
        })
    };
    let granted = || {
        as_user(NOBODY, || {
            (0..rounds(200)).for_each(|_| assert!(exec(mount.path(DRIVER)).unwrap().success()))
        })
    };
    meanwhile(fail, || meanwhile(fail, || meanwhile(look, || meanwhile(look, granted))));
    assert!(mount.descriptors() < 1024);
    drop(hoard);
    assert_eq!(
        mount.stop().iter().filter(|line| line["uid"] == NOBODY && line["cause"] == "ok").count(),
        rounds(200)
    );
}

/// A panic aborts the process.
fn a_panic_releases_every_caller() {
    install();
    for _ in 0..rounds(10) {
        let mut mount = Mount::beside(&[]);
        let reinstall =
            || drop(sh("cd source/nodeagent~uds; cp /bin/true .uds; chmod 550 .uds; mv .uds uds"));
        let run = || _ = exec_as(NOBODY, scratch("mnt").join(DRIVER));
        meanwhile(reinstall, || {
            meanwhile(run, || {
                mount.wait_for(mount.events("change").len() + 1, "change");
                mount.end(Signal::ABORT);
            });
        });
        wait_until("the mount to die", || rustix::fs::statfs("mnt").err() == Some(Errno::NOTCONN));
    }
}

fn killing_both_processes_in_a_nudge_releases_every_caller() {
    install();
    let mut mount = Mount::beside(&[]);
    let daemon = mount.daemon.id();
    let courier =
        wait_for("the courier", || thread_files(daemon, "children").find(|pids| !pids.is_empty()));
    // Only a reply is written this way, so the nudge's request has been read and not answered.
    let (trace, inject) = ("--trace=writev", "--inject=writev:delay_enter=200000000");
    let mut tracer = trace_with(daemon, &[trace, inject]);
    chmod(scratch("source").join(DRIVER), 0o500);
    wait_until("the nudge", || is_in_syscall(daemon, libc::SYS_writev));
    sh(&format!("kill -KILL {courier}"));
    mount.signal(Signal::KILL);
    tracer.kill().unwrap();
    tracer.wait().unwrap();
    mount.daemon.wait().unwrap();
    wait_until("the mount to die", || rustix::fs::statfs("mnt").err() == Some(Errno::NOTCONN));
}

fn a_killed_courier_is_replaced() {
    install();
    let mount = Mount::beside(&[]);
    let watcher = watcher::Watcher::new(&mount.point);
    let courier = wait_for("the courier", || {
        thread_files(mount.daemon.id(), "children").find(|pids| !pids.is_empty())
    });
    sh(&format!("kill -KILL {courier}"));
    wait_until("it to die", || sh(&format!("cat /proc/{}/stat", courier.trim())).contains(") Z"));
    chmod(scratch("source").join(DRIVER), 0o500);
    watcher.wait_for("nodeagent~uds");
}

fn a_caller_outside_the_pid_namespace_is_unknown() {
    install();
    let mut daemon = Command::new("unshare");
    daemon.args(["--pid", "--fork", "--kill-child"]).arg(binary());
    let mount = Mount::start_with(daemon, "source", "mnt", &[]);
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    let line = mount.wait_for(1, "exec").remove(0);
    assert_eq!(
        json!([line["uid"], line["pid"], line["outcome"]]),
        json!([NOBODY, null, "unknown"])
    );
}

/// A second mount, to be frozen.
fn other_mount() -> Mount {
    put("other/verb", 0o644, "init\0");
    Mount::start("other", "stalled", &["--no-passthrough"])
}

/// A caller that has mapped `file`, and runs the driver once it is sent a byte.
fn mapped_caller(program: &std::path::Path, uid: u32, file: &str) -> Child {
    let start = || {
        Command::new(program)
            .args([file, "mnt/a/driver"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
    };
    let mut caller = as_user(uid, start).unwrap();
    caller.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    caller
}

fn stalled_memory_holds_up_nobody_else() {
    put("source/a/driver", 0o755, program());
    let (program, other) = (compile("mapped-argument", &[]), other_mount());
    let mount = Mount::beside(&[]);
    // More than there are workers.
    let mut callers: Vec<_> =
        (0..12).map(|_| mapped_caller(&program, STRANGER, "stalled/verb")).collect();
    other.freeze();
    callers.iter_mut().for_each(|caller| caller.stdin.as_mut().unwrap().write_all(b"\n").unwrap());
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

fn memory_on_this_mount_is_read() {
    put("source/a/driver", 0o755, program());
    put("source/a/verb", 0o644, "init\0");
    let (program, mount) = (compile("mapped-argument", &[]), Mount::beside(&["--no-passthrough"]));
    let mut caller = mapped_caller(&program, STRANGER, "mnt/a/verb");
    caller.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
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
    install();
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
