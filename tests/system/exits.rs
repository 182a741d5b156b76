//! Every call that starts gets its `exit` line, whatever other calls do meanwhile.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::supervisor::Supervisor;
use crate::support::*;

suite! {
    [Root, Linux(6, 15)] fifty_callers_lose_no_exit, hung_calls_hide_no_other_exit;
    [Root] an_idle_daemon_sleeps;
}

fn states(mount: &Mount) -> Value {
    let summary = execfs(&["log", "--summary", "--json", "--file", mount.log.to_str().unwrap()]);
    let drivers = summary.exits(0).json()["drivers"].take();
    drivers.as_array().unwrap().iter().map(|entry| json!([entry["path"], entry["state"]])).collect()
}

fn fifty_callers_lose_no_exit() {
    put(scratch("source").join(DRIVER), 0o550, program());
    let (mount, each) = (Mount::beside(&[]), rounds(20));
    let call = || (0..each).for_each(|_| assert!(exec(mount.path(DRIVER)).unwrap().success()));
    std::thread::scope(|scope| (0..50).for_each(|_| drop(scope.spawn(|| as_user(NOBODY, call)))));
    mount.wait_for(50 * each, "exit");
    assert_eq!(mount.status()["counters"]["lost"], 0);
}

fn hung_calls_hide_no_other_exit() {
    const HUNG: usize = 60;
    put("source/a/hangs", 0o755, "#!/bin/sh\nread -r line\n");
    put("source/a/fails", 0o755, "#!/bin/sh\nexit 3\n");
    // With so few descriptors, the daemon follows 128 processes, and 54 of one plugin.
    let mut daemon = Command::new("prlimit");
    daemon.arg("--nofile=1024").arg(binary());
    let mount = Mount::start_with(daemon, "source", "mnt", &[]);
    let start = |_| Command::new("mnt/a/hangs").stdin(Stdio::piped()).spawn().unwrap();
    let mut hung: Vec<Child> = (0..HUNG).map(start).collect();
    assert_eq!(exec("mnt/a/fails").unwrap().code(), Some(3));
    assert_eq!(mount.wait_for(1, "exit")[0]["path"], "a/fails");

    for call in &mut hung {
        writeln!(call.stdin.as_mut().unwrap()).unwrap();
        assert!(call.wait().unwrap().success());
    }
    let lost = mount.status()["counters"]["lost"].as_u64().unwrap() as usize;
    assert!(lost > 0);
    mount.wait_for(1 + HUNG - lost, "exit");
    // The last call of the plugin that hung was not followed, so nobody saw how it ended.
    assert_eq!(states(&mount), json!([["a/fails", "failing"], ["a/hangs", "unknown"]]));
    assert!(Command::new("sh").args(["-c", "echo | mnt/a/hangs"]).status().unwrap().success());
    mount.wait_for(2 + HUNG - lost, "exit");
    assert_eq!(states(&mount), json!([["a/fails", "failing"], ["a/hangs", "ok"]]));
}

fn an_idle_daemon_sleeps() {
    put(scratch("source").join(DRIVER), 0o550, program());
    let supervisor = Supervisor::start(&[]);
    assert_eq!(exec_as(NOBODY, scratch("mnt").join(DRIVER)), Ok(true));
    let wakeups = || {
        let status = thread_files(supervisor.pid(), "status").collect::<String>();
        status.lines().filter(|line| line.contains("ctxt_switches")).collect::<String>()
    };
    wait_until("a second in which no thread wakes", || {
        let before = wakeups();
        std::thread::sleep(std::time::Duration::from_secs(1));
        wakeups() == before
    });
}
