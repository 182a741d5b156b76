//! What would make a restart drop the mount is reported, and is repaired as soon as it can be.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::container::Container;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Root, Systemd]
        dropped_descriptors_are_reported_and_the_remedy_keeps_the_mount,
        a_frozen_daemon_without_takeover_ends_in_a_new_mount,
        state_is_saved_when_run_has_room_again;
}

/// doctor's finding, after a check that `status` and the metrics agree with it.
#[track_caller]
fn reported() -> Option<Value> {
    let report = installed(&["doctor", "source", "--json"]).json();
    let finding =
        report["findings"].as_array().unwrap().iter().find(|it| it["cause"] == "no-takeover");
    assert_eq!(installed(&["status"]).exits(0).stdout.contains("no-takeover"), finding.is_some());
    let metric = format!(
        "execfs_no_takeover{{mount={:?}}} {}",
        scratch("source"),
        u8::from(finding.is_some())
    );
    installed(&["status", "--prometheus"]).says(&metric);
    finding.cloned()
}

fn dropped_descriptors_are_reported_and_the_remedy_keeps_the_mount() {
    let source = prepare();
    override_service("FileDescriptorStoreMax=0");
    installed(&["install", "source"]).exits(0).says("no-takeover");
    let container = Container::binding(source);
    for command in reported().unwrap()["commands"].as_array().unwrap() {
        sh(command.as_str().unwrap());
    }
    assert_eq!(reported(), None);
    crash();
    assert_eq!(container.exec(DRIVER), Ok(true));
}

fn a_frozen_daemon_without_takeover_ends_in_a_new_mount() {
    override_service("FileDescriptorStoreMax=0");
    let driver = serve().join(DRIVER);
    let frozen = property("MainPID");
    freeze(frozen.parse().unwrap());
    // The courier keeps the connection for as long as this request of its own has no reply.
    let courier = courier_of(frozen.parse().unwrap());
    wait_until("the watchdog's request", || {
        [libc::SYS_openat2, libc::SYS_fstatfs].into_iter().any(|call| is_in_syscall(courier, call))
    });
    // As the watchdog would, some seconds later.
    signal_daemon(Signal::KILL);
    wait_for_successor(&frozen);
    assert_eq!(exec_as(NOBODY, driver), Ok(true));
}

fn state_is_saved_when_run_has_room_again() {
    sh("mkdir -p /run/execfs; mount -t tmpfs -o size=8m,mode=755 tmpfs /run/execfs");
    let source = serve();
    let container = Container::binding(&source);
    let fill = || sh("! cat /dev/zero >>/run/execfs/filler");
    assert_eq!(reported(), None);

    // More names than fit in the pages that the table has.
    fill();
    for number in 0..200 {
        fs::create_dir(source.join(format!(".{number:0100}"))).unwrap();
    }
    assert_eq!(container.exec(DRIVER), Ok(true));
    assert!(reported().is_some());

    // With no command and no request to prompt the daemon.
    fs::remove_file("/run/execfs/filler").unwrap();
    let run = run_directory(&source);
    wait_until("the tables", || run.join("nodes").exists() && run.join("handles").exists());
    crash();
    assert_eq!(container.exec(DRIVER), Ok(true));
    assert_eq!(reported(), None);

    // What was saved before /run became full is enough.
    fill();
    crash();
    assert_eq!(container.exec(DRIVER), Ok(true));
}
