//! Whatever one caller or the source does, the others are served and the log stays true.

use std::collections::HashMap;
use std::fs::{self, File};
use std::process::{Command, Stdio};

use rustix::io::Errno;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

suite! {
    [Root] a_full_source_gives_enospc, a_removed_source_gives_enoent, dying_callers_keep_their_identity,
        a_flood_does_not_crowd_out_the_granted_caller, a_panic_releases_every_caller,
        a_killed_courier_is_replaced, open_files_do_not_use_up_a_low_descriptor_limit,
        a_maze_costs_the_daemon_little;
    [Root, Tool("strace")] killing_both_processes_in_a_nudge_releases_every_caller;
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
    for line in lines {
        let uid = line["uid"].as_u64().unwrap();
        if line["pid"].is_null() {
            assert_eq!(json!([line["groups"], line["exe"]]), json!([null, null]), "{line}");
            continue;
        }
        let path = ["a/driver", "a/absent"][uid as usize % 2];
        assert_eq!(
            json!([line["pid"], line["groups"], line["path"]]),
            json!([pids[&uid], [uid], path]),
            "{line}"
        );
    }
}

fn open_files_do_not_use_up_a_low_descriptor_limit() {
    install();
    (0..300).for_each(|number| put(format!("source/many/{number}"), 0o644, "x"));
    let mut daemon = Command::new("prlimit");
    daemon.arg("--nofile=128").arg(binary());
    let mount = Mount::start_with(daemon, "source", "mnt", &[]);
    let hoard = |uid| {
        let open = |number| File::open(format!("mnt/many/{number}")).unwrap();
        as_user(uid, || (0..300).map(open).collect::<Vec<_>>())
    };
    let _hoards = [STRANGER, STRANGER + 1].map(hoard);
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    assert_eq!(mount.wait_for(1, "exec")[0]["cause"], "ok");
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
    let courier = courier_of(daemon);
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
    let courier = courier_of(mount.daemon.id());
    sh(&format!("kill -KILL {courier}"));
    wait_until("it to die", || sh(&format!("cat /proc/{courier}/stat")).contains(") Z"));
    chmod(scratch("source").join(DRIVER), 0o500);
    watcher.wait_for("nodeagent~uds");
}

/// Ten symlinks lead through 10,000 directories.
fn a_maze_costs_the_daemon_little() {
    sh("mkdir maze; mount -t tmpfs tmpfs maze");
    let way = "d/".repeat(1000);
    let mut directory = File::open("maze").unwrap();
    for _ in 0..10 {
        rustix::fs::symlinkat(format!("{way}on"), &directory, "on").unwrap();
        for _ in 0..1000 {
            rustix::fs::mkdirat(&directory, "d", 0o755.into()).unwrap();
            let flags = rustix::fs::OFlags::CLOEXEC;
            directory = rustix::fs::openat(&directory, "d", flags, 0.into()).unwrap().into();
        }
    }
    rustix::fs::symlinkat("/bin/true", &directory, "on").unwrap();
    put("source/a/far", 0o755, format!("#!{}", scratch("maze/on").display()));
    put("source/a/deep", 0o755, format!("#!maze/{}on", "d/".repeat(100)));
    let mount = Mount::beside(&[]);
    let before = mount.peak_memory();
    assert_eq!(
        [exec_as(STRANGER, "mnt/a/far"), exec_as(STRANGER, "mnt/a/deep")],
        [Ok(true), Err(Errno::NOENT)]
    );
    let lines = mount.wait_for(2, "exec");
    assert_eq!([&lines[0]["cause"], &lines[1]["outcome"]], ["ok", "failed"]);
    assert!(lines[1]["detail"].as_str().unwrap().contains("than execfs follows"), "{lines:?}");
    assert!(mount.peak_memory() - before < 16 << 20);
}
