//! What survives from one daemon to the next. `unit` has the tests under the real systemd.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use serde_json::json;

use crate::runner::kernel;
use crate::support::supervisor::Supervisor;
use crate::support::watcher::Watcher;
use crate::support::*;

suite! {
    [Root] what_is_open_survives, what_is_open_survives_without_passthrough,
        a_restart_fails_no_request_and_loses_no_record, a_crash_leaves_no_caller_hanging,
        changes_made_meanwhile_are_noticed, a_broken_policy_is_no_outage, a_changed_policy_is_applied,
        a_deleted_file_survives_a_takeover, state_of_another_version_means_a_new_mount,
        the_first_version_of_the_state_is_still_read, kills_amid_changes_leave_nothing_stuck,
        a_driver_that_is_replaced_while_no_daemon_runs_survives, a_listing_on_overlayfs_skips_nothing,
        a_takeover_that_fails_late_means_a_new_mount, a_request_that_a_dying_worker_takes_is_answered;
    [Root] a_takeover_that_fails_keeps_the_backlog;
    [Root, Linux(5, 12)] noexec_comes_back_after_a_takeover;
    [Root, Linux(6, 15)] a_running_driver_gets_its_exit_line;
    [Root, Tool("strace")] a_request_that_was_read_is_answered;
    [Root, Tool("strace"), Tool("setfattr"), Linux(6, 9)] a_change_that_was_made_is_not_repeated;
}

fn driver() -> std::path::PathBuf {
    scratch("mnt").join(DRIVER)
}

fn install() {
    put(scratch("source").join(DRIVER), 0o550, program());
}

fn survive(options: &[&str]) {
    install();
    put("source/a/cat", 0o550, fs::read("/bin/cat").unwrap());
    let mut supervisor = Supervisor::start(options);
    sh("mkdir bound; mount --bind mnt/nodeagent~uds bound");
    let mut writer = Command::new("tee").arg("mnt/a/file").stdin(Stdio::piped()).spawn().unwrap();
    wait_until("the file", || fs::exists("mnt/a/file").unwrap());
    let mut cat = Command::new(scratch("mnt/a/cat"))
        .args(["-", "file"])
        .current_dir("mnt/a")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (watcher, inode) = (Watcher::new(&scratch("mnt")), fs::metadata(driver()).unwrap().ino());
    let listing = fs::read_dir("mnt/a").unwrap();

    for (number, replace) in
        [Supervisor::crash, Supervisor::restart, Supervisor::crash].into_iter().enumerate()
    {
        replace(&mut supervisor);
        write!(writer.stdin.as_mut().unwrap(), "{number}").unwrap();
        wait_until("the write", || fs::read("mnt/a/file").unwrap() == b"012"[..=number]);
        assert_eq!(exec_as(NOBODY, "bound/uds"), Ok(true));
        assert_eq!(exec_as(STRANGER, "bound/uds"), Err(Errno::ACCESS));
        assert_eq!(fs::metadata(driver()).unwrap().ino(), inode);
        chmod(scratch("source").join(DRIVER), 0o500 + number as u32 * 0o010);
        watcher.wait_for("nodeagent~uds");
    }
    assert!(writer.wait().unwrap().success());
    assert_eq!(listing.count(), 2);
    cat.stdin.take().unwrap().write_all(b"alive").unwrap();
    assert_eq!(cat.wait_with_output().unwrap().stdout, b"alive012");
    let starts: Vec<_> = supervisor
        .wait_for(4, "start")
        .iter()
        .map(|line| json!([line["takeover"], line["crashed"]]))
        .collect();
    assert_eq!(json!(starts), json!([[false, false], [true, true], [true, false], [true, true]]));
    assert_eq!(daemon_status(&scratch("mnt"))["takeovers"], 3);
}

fn what_is_open_survives() {
    survive(&[]);
}

fn what_is_open_survives_without_passthrough() {
    survive(&["--no-passthrough"]);
}

fn a_restart_fails_no_request_and_loses_no_record() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    let (mut attempts, mut files) = (0, 0);
    let run = || {
        assert_eq!(
            [exec_as(NOBODY, driver()), exec_as(STRANGER, driver())],
            [Ok(true), Err(Errno::ACCESS)]
        );
        attempts += 2;
    };
    // None of these could be done twice without an error.
    let write = || {
        keep_descriptors_private();
        files += 1;
        fs::create_dir("mnt/.dir").unwrap();
        File::create_new("mnt/.dir/new").unwrap().write_all(b"data").unwrap();
        fs::rename("mnt/.dir/new", "mnt/.dir/old").unwrap();
        fs::remove_file("mnt/.dir/old").unwrap();
        fs::remove_dir("mnt/.dir").unwrap();
    };
    meanwhile(run, || meanwhile(write, || (0..rounds(40)).for_each(|_| supervisor.restart())));
    supervisor.end(Signal::TERM);
    assert!(attempts > 0 && files > 0);
    assert_eq!(supervisor.events("exec").len(), attempts);
    assert_eq!(supervisor.events("exit").len(), if kernel() >= (6, 15) { attempts / 2 } else { 0 });
    assert!(supervisor.events("start").iter().all(|line| line["crashed"] == false));
}

fn a_crash_leaves_no_caller_hanging() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    let (mut failures, mut wrong) = (Vec::new(), Vec::new());
    let run = || failures.extend(Some(exec_as(NOBODY, driver())).filter(|end| *end != Ok(true)));
    let trespass = || wrong.extend(exec_as(STRANGER, driver()).ok());
    meanwhile(run, || meanwhile(trespass, || (0..rounds(100)).for_each(|_| supervisor.crash())));
    assert_eq!(wrong, [false; 0]);
    assert!(failures.is_empty() || kernel() < (6, 9), "{failures:?}");
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
}

fn a_request_that_was_read_is_answered() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    let mut tracer = delay(supervisor.pid(), "openat2", 200_000_000);
    let caller = std::thread::spawn(|| exec_as(NOBODY, driver()));
    wait_until("the lookup to be under way", || is_in_syscall(supervisor.pid(), libc::SYS_openat2));
    // It ends as a panic does, and only once its tracer has let go.
    sh(&format!("kill -STOP {0}; kill -ABRT {0}", supervisor.pid()));
    tracer.kill().unwrap();
    tracer.wait().unwrap();
    supervisor.crash();
    assert_eq!(caller.join().unwrap(), Ok(true));
}

/// The daemon is killed just after the system call that makes each change, before it can reply.
fn a_change_that_was_made_is_not_repeated() {
    use rustix::fs::{CWD, RenameFlags, XattrFlags};
    type Change = fn() -> std::io::Result<()>;
    let changes: [(&str, Change, &str); 9] = [
        ("mkdirat", || fs::create_dir("mnt/a"), "test -d a"),
        ("renameat2,renameat", || fs::rename("mnt/a", "mnt/b"), "test -d b"),
        ("symlinkat", || std::os::unix::fs::symlink("b", "mnt/link"), "test -L link"),
        ("linkat", || fs::hard_link("mnt/file", "mnt/twin"), "test -f twin"),
        ("unlinkat", || fs::remove_file("mnt/twin"), "! test -f twin"),
        (
            "pwrite64",
            || File::options().append(true).open("mnt/file")?.write_all(b"x"),
            "test $(cat file) = ax",
        ),
        (
            "setxattr",
            || Ok(rustix::fs::setxattr("mnt/file", "user.a", b"", XattrFlags::CREATE)?),
            "getfattr -n user.a file",
        ),
        (
            "renameat2",
            || Ok(rustix::fs::renameat_with(CWD, "mnt/b", CWD, "mnt/file", RenameFlags::EXCHANGE)?),
            "test -d file",
        ),
        ("openat", || File::create_new("mnt/new").map(drop), "test -f new"),
    ];
    put("source/file", 0o644, "a");
    let mut supervisor = Supervisor::start(&["--no-passthrough"]);
    for (call, change, is_made) in changes {
        let is_made = || {
            finish(Command::new("sh").args(["-c", is_made]).current_dir("source")).code == Some(0)
        };
        // By their directory or file, so that the daemon's own files are not held up.
        let paths = ["/", "/file"].map(|path| format!("-P{path}"));
        let mut options =
            vec![format!("--trace={call}"), format!("--inject={call}:delay_exit=70000000")];
        options.extend(paths.into_iter().filter(|_| ["pwrite64", "openat"].contains(&call)));
        let mut tracer =
            trace_with(supervisor.pid(), &Vec::from_iter(options.iter().map(String::as_str)));
        // Its copy of the descriptors must not hold a pipe of `is_made` open.
        let (tell_ready, ready) = std::sync::mpsc::channel();
        let caller = std::thread::spawn(move || {
            keep_descriptors_private();
            tell_ready.send(()).unwrap();
            change()
        });
        ready.recv().unwrap();
        wait_until(call, || is_made() || caller.is_finished());
        assert!(!caller.is_finished(), "{call} was not held up: {:?}", caller.join());
        sh(&format!("kill -STOP {0}; kill -KILL {0}", supervisor.pid()));
        tracer.kill().unwrap();
        tracer.wait().unwrap();
        supervisor.crash();
        caller.join().unwrap().expect(call);
        assert!(is_made(), "{call}");
    }
}

/// A killed worker still takes a request that has arrived by the time it runs. It can take no page
/// fault, so the kernel fails the request with EIO unless the worker's buffer is ready for it.
fn a_request_that_a_dying_worker_takes_is_answered() {
    install();
    for _ in 0..rounds(100) {
        sh("rm -f /run/notify");
        let mut supervisor = Supervisor::start(&[]);
        let pid = supervisor.pid();
        let caller = std::thread::spawn(move || {
            // On the caller's core, and unable to preempt it, the workers run once it has asked.
            let (core, mut cores) = (sched_getcpu(), CpuSet::new());
            cores.set(core);
            sched_setaffinity(None, &cores).unwrap();
            sh(&format!(
                "for worker in $(grep -ls ^fuser- /proc/{pid}/task/*/comm | cut -d/ -f5); do
                     taskset -pc {core} $worker; chrt --batch -p 0 $worker
                 done"
            ));
            kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
            fs::metadata("mnt/absent").map_err(errno).err()
        });
        wait_until("the kill", || thread_files(pid, "status").any(|it| it.contains("State:\tZ")));
        supervisor.crash();
        assert_eq!(caller.join().unwrap(), Some(Errno::NOENT));
        supervisor.end(Signal::TERM);
    }
}

fn changes_made_meanwhile_are_noticed() {
    for (number, signal) in [Signal::KILL, Signal::USR2].into_iter().enumerate() {
        sh("rm -rf source exec.jsonl /run/notify");
        install();
        put("source/a/gone", 0o644, "");
        put("source/a/closed", 0o644, "");
        let mut supervisor = Supervisor::start(&[]);
        let watcher = Watcher::new(&scratch("mnt"));
        sh("cat mnt/a/* mnt/nodeagent~uds/uds");
        supervisor.end(signal);
        sh(
            "cd source; rm a/gone; chmod 600 a/closed; cp /bin/false .uds; chmod 550 .uds; mv .uds nodeagent~uds/uds",
        );
        supervisor.revive();
        assert_eq!(watcher.wait_for("nodeagent~uds"), [""; 0], "round {number}");
        assert_eq!(exec_as(NOBODY, driver()), Ok(false));
        assert!(
            fs::metadata("mnt/a/gone").is_err()
                && as_user(STRANGER, || File::open("mnt/a/closed")).is_err()
        );
        assert_eq!(supervisor.wait_for(1, "change")[0]["change"], "replaced");
        supervisor.end(Signal::TERM);
    }
}

fn a_broken_policy_is_no_outage() {
    install();
    grant(&[]);
    let mut supervisor = Supervisor::start(&["--config", "policy.toml"]);
    grant(&[DRIVER]);
    execfs(&["reload"]).exits(0);
    put("policy.toml", 0o644, "[[grant");
    supervisor.crash();
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
    assert!(
        daemon_status(&scratch("mnt"))["config_error"].as_str().unwrap().contains("policy.toml")
    );
}

fn a_changed_policy_is_applied() {
    install();
    grant(&[DRIVER]);
    let mut supervisor = Supervisor::start(&["--config", "policy.toml"]);
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
    grant(&[]);
    supervisor.restart();
    assert_eq!(exec_as(NOBODY, driver()), Err(Errno::ACCESS));
}

fn a_deleted_file_survives_a_takeover() {
    put("source/file", 0o644, "kept");
    let mut supervisor = Supervisor::start(&["--no-passthrough"]);
    // Not in this process. Before Linux 5.16, the next daemon's exec would close its copy of the
    // descriptor, and wait for the FLUSH.
    let mut reader = Command::new("sh");
    reader.args(["-c", "exec 3<mnt/file; rm mnt/file; read -r line; cat <&3"]);
    let reader = reader.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the removal", || !fs::exists("source/file").unwrap());
    for replace in [Supervisor::restart, Supervisor::crash, Supervisor::restart] {
        replace(&mut supervisor);
    }
    assert_eq!(reader.wait_with_output().unwrap().stdout, b"kept");
    wait_until("systemd to let go of it", || !stores_a_file(&supervisor));
}

fn stores_a_file(supervisor: &Supervisor) -> bool {
    supervisor.stored_names().iter().any(|name| name.starts_with("node."))
}

fn a_driver_that_is_replaced_while_no_daemon_runs_survives() {
    put("source/a/cat", 0o550, fs::read("/bin/cat").unwrap());
    let mut supervisor = Supervisor::start(&["--no-passthrough"]);
    let cat = Command::new("mnt/a/cat").stdin(Stdio::piped()).spawn().unwrap();
    wait_until("systemd to hold the driver", || stores_a_file(&supervisor));
    supervisor.end(Signal::KILL);
    sh("rm source/a/cat; cp /bin/false source/a/cat");
    supervisor.revive();
    supervisor.crash();
    assert_eq!(fs::read(format!("/proc/{}/exe", cat.id())).unwrap(), fs::read("/bin/cat").unwrap());
    assert!(cat.wait_with_output().unwrap().status.success());
}

/// Each entry is deleted once it has been listed, which changes overlayfs's own positions.
fn a_listing_on_overlayfs_skips_nothing() {
    sh("mkdir source layers; mount -t tmpfs tmpfs layers; cd layers; mkdir -p lower/d upper/d work
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay ../source
        cd ../source/d; seq 3000 | xargs touch");
    let mut supervisor = Supervisor::start(&[]);
    for (number, entry) in fs::read_dir("mnt/d").unwrap().enumerate() {
        fs::remove_file(scratch("source/d").join(entry.unwrap().file_name())).unwrap();
        match number {
            10 => supervisor.crash(),
            1500 => supervisor.restart(),
            _ => {}
        }
    }
    assert_eq!(fs::read_dir("source/d").unwrap().count(), 0);
}

fn a_running_driver_gets_its_exit_line() {
    put("source/a/driver", 0o755, "#!/bin/sh\nread -r line; exit 7");
    let mut supervisor = Supervisor::start(&[]);
    let mut driver = Command::new("mnt/a/driver").stdin(Stdio::piped()).spawn().unwrap();
    supervisor.restart();
    supervisor.restart();
    driver.wait().unwrap();
    let exit = supervisor.wait_for(1, "exit").remove(0);
    assert_eq!(json!([exit["id"], exit["status"]]), json!([supervisor.events("exec")[0]["id"], 7]));
}

fn state_of_another_version_means_a_new_mount() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    sh("mkdir bound; mount --bind mnt bound");
    supervisor.end(Signal::USR2);
    fs::write(run_directory(&scratch("mnt")).join("state.json"), r#"{"version":99}"#).unwrap();
    supervisor.revive();
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
    assert_eq!(supervisor.wait_for(2, "start")[1]["takeover"], false);
    assert_eq!(File::open("bound/absent").map_err(errno).err(), Some(Errno::NOTCONN));
    supervisor.restart();
    assert_eq!(supervisor.wait_for(3, "start")[2]["takeover"], true);
}

/// The control socket is made only after the successor has begun to serve.
fn a_takeover_that_fails_late_means_a_new_mount() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    supervisor.end(Signal::USR2);
    let control = run_directory(&scratch("mnt")).join("control");
    fs::remove_file(&control).unwrap();
    fs::create_dir(&control).unwrap();
    supervisor.revive();
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
    assert_eq!(daemon_status(&scratch("mnt"))["takeovers"], 0);
    supervisor.restart();
    assert_eq!(daemon_status(&scratch("mnt"))["takeovers"], 1);
}

fn a_takeover_that_fails_keeps_the_backlog() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    sh("rm exec.jsonl; mkdir exec.jsonl");
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
    supervisor.end(Signal::USR2);
    let path = run_directory(&scratch("mnt")).join("state.json");
    let mut state: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    state["greeting"]["reply"] = json!([]);
    fs::write(path, state.to_string()).unwrap();
    fs::remove_dir("exec.jsonl").unwrap();
    supervisor.revive();
    assert_eq!(supervisor.wait_for(1, "start")[0]["takeover"], false);
    assert_eq!(supervisor.wait_for(1, "exec").len(), 1);
}

fn noexec_comes_back_after_a_takeover() {
    sh("mkdir source; mount -t tmpfs -o noexec,mode=755 tmpfs source");
    install();
    let mut supervisor = Supervisor::start(&[]);
    sh("mount -o remount,exec source");
    wait_until("the driver to run", || exec_as(NOBODY, driver()) == Ok(true));
    supervisor.restart();
    assert_eq!(exec_as(NOBODY, driver()), Ok(true));
    sh("mount -o remount,noexec source");
    wait_until("a refusal", || exec_as(NOBODY, driver()) == Err(Errno::ACCESS));
}

/// An upgrade must not drop the mount, so the terms agreed with the kernel are pinned too.
fn the_first_version_of_the_state_is_still_read() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    supervisor.end(Signal::USR2);
    let path = run_directory(&scratch("mnt")).join("state.json");
    let greeting = serde_json::from_slice::<serde_json::Value>(&fs::read(&path).unwrap()).unwrap()
        ["greeting"]
        .take();
    let grant = json!({"name": "default", "users": [65534], "groups": [], "paths": ["*/*"], "access": "execute"});
    let config = json!({
        "name": "plugins", "source": scratch("source"), "mountpoint": scratch("mnt"), "log": scratch("exec.jsonl"),
        "passthrough": true, "caller_memory": true, "context": null, "grants": [grant],
    });
    let running = json!({"id": "1-1", "path": "a/b", "uid": 0, "started": {"secs": 1, "nanos": 0}});
    let state = json!({
        "version": 1, "mounted": "2026-01-01T00:00:00Z", "takeovers": 4, "greeting": greeting,
        "config": config, "is_clean": true, "running": [running],
    });
    fs::write(path, state.to_string()).unwrap();
    supervisor.revive();
    assert_eq!(daemon_status(&scratch("mnt"))["takeovers"], 5);
}

fn kills_amid_changes_leave_nothing_stuck() {
    install();
    let mut supervisor = Supervisor::start(&[]);
    let reinstall =
        || drop(sh("cd source/nodeagent~uds; cp /bin/true .uds; chmod 550 .uds; mv .uds uds"));
    let look = || _ = (fs::metadata(driver()), fs::metadata("mnt/nodeagent~uds/absent"));
    meanwhile(reinstall, || {
        meanwhile(look, || {
            for round in 0..rounds(30) {
                // A nudge follows each line at once.
                supervisor.wait_for(supervisor.events("change").len() + round % 2, "change");
                supervisor.crash();
            }
            // Nobody takes over, and whoever waits is released all the same.
            supervisor.end(Signal::KILL);
            supervisor.empty_store();
            wait_until("the mount to die", || {
                rustix::fs::statfs("mnt").err() == Some(Errno::NOTCONN)
            });
        });
    });
    wait_until("every courier to end", || {
        !sh("ps -eo stat,args")
            .lines()
            .any(|line| line.contains("execfs courier") && !line.starts_with('Z'))
    });
}
