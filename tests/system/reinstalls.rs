//! An exec runs the old driver or the new one, whole, however an installer goes about it.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::io::Errno;

use crate::support::*;

suite! {
    [Root] through_the_mount, in_the_source, through_the_mount_without_passthrough,
        in_the_source_without_passthrough, a_running_driver_keeps_its_file,
        a_driver_that_is_being_written_is_busy, a_driver_runs_as_soon_as_it_is_closed;
    [Root, Tool("strace")] with_slow_lookups_through_the_mount, with_slow_lookups_in_the_source,
        beside_an_onlooker_through_the_mount, beside_an_onlooker_in_the_source;
}

/// Runs the driver 3,000 times while Calico's installer swaps two of different sizes in `side`.
fn race(side: &str, options: &[&str], daemon: Command) {
    // A file that is cut short, or mixed with the other, crashes or does not load.
    let drivers = [program(), fs::read("/bin/echo").unwrap()];
    assert_ne!(drivers[0].len(), drivers[1].len());
    put(scratch("source").join(DRIVER), 0o550, &drivers[0]);
    let mount = Mount::start_with(daemon, "source", "mnt", options);
    let (draft, driver) = (scratch(side).join("nodeagent~uds/.uds"), scratch(side).join(DRIVER));
    let mut installs = 0;
    let reinstall = || {
        keep_descriptors_private();
        installs += 1;
        put(&draft, 0o550, &drivers[installs % 2]);
        fs::rename(&draft, &driver).unwrap();
        std::thread::sleep(Duration::from_millis(2));
    };
    let run = || {
        (0..rounds(3000))
            .map(|_| exec(mount.path(DRIVER)))
            .filter(|end| !end.is_ok_and(|status| status.success()))
            .collect::<Vec<_>>()
    };
    assert_eq!(meanwhile(reinstall, || as_user(NOBODY, run)), []);
    assert!(installs > 2);
    assert_eq!(mount.stop().len(), rounds(3000));
}

fn through_the_mount() {
    race("mnt", &[], Command::new(binary()));
}

fn in_the_source() {
    race("source", &[], Command::new(binary()));
}

fn through_the_mount_without_passthrough() {
    race("mnt", &["--no-passthrough"], Command::new(binary()));
}

fn in_the_source_without_passthrough() {
    race("source", &["--no-passthrough"], Command::new(binary()));
}

/// A lookup has found its file by then, and so may answer with one that has been replaced.
fn slow_lookups() -> Command {
    tampered("openat2", "delay_exit=3000")
}

fn with_slow_lookups_through_the_mount() {
    race("mnt", &[], slow_lookups());
}

fn with_slow_lookups_in_the_source() {
    race("source", &[], slow_lookups());
}

/// Its lookups of either name are overtaken by the installer and by the exec.
fn race_beside_an_onlooker(side: &str) {
    let look = || {
        for name in ["nodeagent~uds/.uds", DRIVER] {
            _ = fs::metadata(scratch("mnt").join(name));
        }
    };
    meanwhile(look, || race(side, &[], tampered("openat2", "delay_exit=9000:when=1+3")));
}

fn beside_an_onlooker_through_the_mount() {
    race_beside_an_onlooker("mnt");
}

fn beside_an_onlooker_in_the_source() {
    race_beside_an_onlooker("source");
}

fn a_running_driver_keeps_its_file() {
    for (side, options) in [
        ("mnt", &[][..]),
        ("source", &[]),
        ("mnt", &["--no-passthrough"]),
        ("source", &["--no-passthrough"]),
    ] {
        put("source/a/cat", 0o550, fs::read("/bin/cat").unwrap());
        let mount = Mount::beside(options);
        let mut cat =
            Command::new("mnt/a/cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(File::create("mnt/a/cat").map_err(errno).err(), Some(Errno::TXTBSY));
        sh(&format!("rm {side}/a/cat"));
        wait_until("the name to go", || fs::metadata("mnt/a/cat").is_err());
        (0..300).for_each(|number| put(format!("mnt/b/{number}"), 0o644, ""));
        assert!(
            fs::read(format!("/proc/{}/exe", cat.id())).unwrap() == fs::read("/bin/cat").unwrap()
        );
        cat.stdin.take().unwrap().write_all(b"alive").unwrap();
        assert_eq!(cat.wait_with_output().unwrap().stdout, b"alive");
        mount.stop();
    }
}

fn a_driver_that_is_being_written_is_busy() {
    put(scratch("source").join(DRIVER), 0o550, program());
    let mount = Mount::beside(&[]);
    for side in ["mnt", "source"] {
        let writer = File::options().append(true).open(scratch(side).join(DRIVER)).unwrap();
        assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Err(Errno::TXTBSY));
        drop(writer.try_clone());
        assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Err(Errno::TXTBSY));
        drop(writer);
        assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    }
    let mut causes: Vec<_> =
        mount.stop().iter().map(|line| line["cause"].as_str().unwrap().to_owned()).collect();
    causes.sort();
    assert_eq!(causes, ["busy", "busy", "busy", "busy", "ok", "ok"]);
}

fn a_driver_runs_as_soon_as_it_is_closed() {
    for (side, options) in [
        ("mnt", &[][..]),
        ("source", &[]),
        ("mnt", &["--no-passthrough"]),
        ("source", &["--no-passthrough"]),
    ] {
        put(scratch("source").join(DRIVER), 0o550, "");
        let mount = Mount::beside(options);
        for status in 0..rounds(100) {
            fs::write(
                scratch(side).join(DRIVER),
                format!("#!/bin/sh\n{}exit {status}", " ".repeat(status * 37 % 100)),
            )
            .unwrap();
            let end = as_user(NOBODY, || exec(mount.path(DRIVER)));
            assert_eq!(end.map(|end| end.code()), Ok(Some(status as i32)), "{side} {options:?}");
        }
        mount.stop();
    }
}
