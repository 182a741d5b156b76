//! `--read-only`.

use std::fs;

use crate::runner::kernel;
use crate::support::supervisor::Supervisor;
use crate::support::watcher::Watcher;
use crate::support::*;

suite! {
    [Root, Tool("setfattr")] nothing_can_be_changed_even_after_a_takeover;
    [Root, Linux(5, 12)] it_shows_as_ro_and_still_announces_drivers;
}

fn nothing_can_be_changed_even_after_a_takeover() {
    put(scratch("source").join(DRIVER), 0o550, program());
    sh("mkdir source/empty; echo text >source/file; setfattr -n user.old -v 1 source/file");
    put(scratch("policy.toml"), 0o644, "read_only = true\nallow = 65534\n");
    let mut supervisor = Supervisor::start(&["--config", "policy.toml"]);
    // Every change to an inode changes its ctime.
    let listing = || sh("find source -printf '%p %C@\\n' | sort");
    let before = listing();
    let refuses_all = || {
        for change in [
            "echo >>file",
            "true <>file",
            "truncate -s0 file",
            "touch new",
            "touch file",
            "chmod 600 file",
            "chown 1 file",
            "mkdir new",
            "mkfifo new",
            "ln file new",
            "ln -s file new",
            "mv file new",
            "rm file",
            "rmdir empty",
            "setfattr -n user.new -v 1 file",
            "setfattr -x user.old file",
        ] {
            let output = sh(&format!("cd mnt; ! ({change}) 2>&1"));
            assert!(output.contains("Read-only file system"), "{change}: {output}");
        }
        assert_eq!(exec_as(NOBODY, scratch("mnt").join(DRIVER)), Ok(true));
        assert_eq!(sh("cat mnt/file"), "text\n");
    };
    refuses_all();
    if kernel() >= (5, 12) {
        // A container's runtime does this to its own bind.
        sh("mount -i -o remount,bind,rw mnt");
        refuses_all();
    }
    fs::remove_file("policy.toml").unwrap();
    supervisor.crash();
    refuses_all();
    assert_eq!(listing(), before);
}

fn it_shows_as_ro_and_still_announces_drivers() {
    put(scratch("policy.toml"), 0o644, "read_only = true");
    let mut supervisor = Supervisor::start(&["--config", "policy.toml"]);
    sh("findmnt --options ro mnt; ! test -w mnt");
    let watcher = Watcher::new(&scratch("mnt"));
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    watcher.wait_for("nodeagent~uds");

    put(scratch("policy.toml"), 0o644, "");
    supervisor.restart();
    sh("touch mnt/new");
}
