//! What `docs/causes.md` says that the log misses or mistakes.

use std::process::Command;

use rustix::io::Errno;
use serde_json::{Value, json};

use super::cases::source;
use crate::support::*;

pub fn the_cache_settles_some_refusals() {
    put(source(DRIVER), 0o755, SCRIPT);
    let mount = Mount::beside(&[]);
    mount.path(DRIVER).metadata().unwrap();
    assert_eq!(exec(mount.path(DRIVER).join("below")), Err(Errno::NOTDIR));
    assert_eq!(exec(mount.path("nodeagent~uds")), Err(Errno::ACCESS));
    sh("mkdir bind; mount --bind -o noexec mnt bind");
    assert_eq!(exec(scratch("bind").join(DRIVER)), Err(Errno::ACCESS));
    sh("umount bind");
    assert_eq!(mount.stop(), [Value::Null; 0]);
}

pub fn a_script_given_to_a_shell_is_only_read() {
    put(source(DRIVER), 0o755, SCRIPT);
    let mount = Mount::beside(&[]);
    assert!(sh(&format!("sh mnt/{DRIVER}")).contains("Success"));
    assert_eq!(mount.stop(), [Value::Null; 0]);
}

pub fn a_caller_outside_the_pid_namespace_is_unknown() {
    put(source(DRIVER), 0o550, SCRIPT);
    let mut daemon = Command::new("unshare");
    daemon.args(["--pid", "--fork"]).arg(binary());
    let mount = Mount::start_with(daemon, "source", "mnt", &[]);
    assert_eq!(exec_as(STRANGER, mount.path(DRIVER)), Err(Errno::ACCESS));
    assert_eq!(exec_as(STRANGER, mount.path("absent")), Err(Errno::NOENT));
    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    let line = &mount.wait_for(1, "exec")[0];
    assert_eq!(json!([line["uid"], line["pid"], line["cause"]]), json!([NOBODY, null, "unknown"]));
}
