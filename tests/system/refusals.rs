//! The `denied` line, and the cause `refused-read`. `random::refusals` compares them with the kernel.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cgroup::Cgroups;
use crate::support::*;

suite! {
    [Root] a_driver_that_cannot_read_its_settings_gets_a_grant_that_works,
        an_installer_that_cannot_write_is_named, a_flood_costs_few_lines_and_is_counted,
        another_pod_is_told_whose_grant_it_is, without_caller_memory_only_what_is_certain_is_logged,
        an_owner_behind_a_closed_directory_gets_no_false_line;
}

fn facts(lines: &[Value]) -> Value {
    lines.iter().map(|line| json!([line["operation"], line["path"], line["errno"]])).collect()
}

fn a_driver_that_cannot_read_its_settings_gets_a_grant_that_works() {
    let script =
        "#!/bin/sh\nif [ -e ${0%/*}/../broken ]; then exit 3; fi; (cat ${0%/*}/conf) || exit 1";
    put("source/a~own/own", 0o550, script);
    put("source/a~own/conf", 0o600, "");
    put("source/a~closed/closed", 0o550, script);
    put("source/a~closed/conf", 0o644, "");
    chmod("source/a~closed", 0o700);
    let mount = Mount::granting(&["*/*"]);
    let run = || ["a~own/own", "a~closed/closed"].map(|path| exec_as(NOBODY, mount.path(path)));
    // The second time, the refusal is folded. The cause is still known.
    assert_eq!([run(), run()], [[Ok(false); 2]; 2]);
    assert!(mount.wait_for(4, "exit").iter().all(|line| line["cause"] == "refused-read"));
    let denied = mount.events("denied");
    assert_eq!(
        facts(&denied),
        json!([["read", "a~own/conf", "EACCES"], ["read", "a~closed/conf", "EACCES"]])
    );
    assert!(denied[0]["exe"].as_str().unwrap().ends_with("/cat") && denied[0]["uid"] == NOBODY);

    execfs(&["log", "--summary"])
        .says("refused-read")
        .says("paths = [\"a~own/conf\"] and access = \"read\", limit it with `pods`");
    execfs(&["log"]).exits(0).says("DENIED").says("read a~closed/conf").says("closed to that user");
    let suggested = execfs(&["suggest"]).exits(0).says("access = \"read\"").stdout;
    put("policy.toml", 0o644, fs::read_to_string("policy.toml").unwrap() + &suggested);
    execfs(&["reload"]).exits(0);
    assert_eq!(run(), [Ok(true); 2]);

    // Another failure is not blamed on permissions, and not cleared of them either.
    put("source/broken", 0o644, "");
    assert_eq!(run(), [Ok(false); 2]);
    assert!(mount.wait_for(8, "exit")[7]["cause"].is_null());
    assert!(!execfs(&["log", "--summary"]).stdout.contains("permissions"));
}

fn an_installer_that_cannot_write_is_named() {
    put("source/a/old", 0o644, "");
    sh("chown -R 1234 source/a");
    let mount = Mount::beside(&[]);
    // Root in a hardened pod.
    sh("cd mnt/a; for step in 'cp /bin/true .new' 'mv old new' 'rm -f old' 'truncate -s0 old'; do
            ! setpriv --bounding-set -all $step
        done");
    let expected =
        [("create", "a/.new"), ("rename", "a/old"), ("delete", "a/old"), ("write", "a/old")];
    let lines = mount.wait_for(4, "denied");
    assert_eq!(facts(&lines), json!(expected.map(|(operation, path)| [operation, path, "EACCES"])));
    assert_eq!(
        lines[0]["detail"],
        "Uid 0 may not create a/.new because of a (mode 0755, owner 1234:0)."
    );
    mount.stop();

    let mount = Mount::beside(&["--read-only"]);
    sh("mount -i -o remount,bind,rw mnt; ! mkdir mnt/b");
    assert_eq!(facts(&mount.wait_for(5, "denied")[4..]), json!([["create", "b", "EROFS"]]));
}

fn a_flood_costs_few_lines_and_is_counted() {
    sh(
        "mkdir source; cd source; seq 300 | xargs mkdir -m 700; echo >open; install -m 600 open secret",
    );
    let mut mount = Mount::beside(&[]);
    as_user(NOBODY, || sh("for n in 1 2 3; do cat mnt/open; ls -l mnt; stat mnt/secret; done"));
    as_user(77, || (0..200).for_each(|_| assert!(File::open("mnt/secret").is_err())));
    as_user(STRANGER, || sh("! find mnt 2>/dev/null"));
    assert!(mount.end(Signal::TERM).success());
    let counts = |uid: u32| -> Vec<_> {
        let lines = mount.events("denied").into_iter().filter(|line| line["uid"] == uid);
        lines.map(|line| line["count"].as_u64().unwrap()).collect()
    };
    assert_eq!((counts(NOBODY), counts(77)), (vec![], vec![1, 199]));
    assert!(counts(STRANGER).len() <= 2 * 33 && counts(STRANGER).iter().sum::<u64>() >= 300);
}

fn another_pod_is_told_whose_grant_it_is() {
    let cgroups = Cgroups::new();
    put("source/a/conf", 0o600, "");
    put(
        "policy.toml",
        0o644,
        "[[grant]]\nusers = 65534\npaths = '*/*'\naccess = 'read'\npods = 'a/manager'",
    );
    let mount = Mount::beside(&["--config", "policy.toml"]);
    finish(&mut cgroups.shell(&cgroups.pod("a/other", "main"), NOBODY, "cat mnt/a/conf")).exits(1);
    let line = mount.wait_for(1, "denied").remove(0);
    assert!(
        line["pod"] == "a/other" && line["detail"].as_str().unwrap().contains("a/manager"),
        "{line}"
    );
}

fn without_caller_memory_only_what_is_certain_is_logged() {
    put("source/secret", 0o600, "");
    sh("mkdir -m 700 source/closed; mkdir -m 777 source/open");
    let mut mount = Mount::beside(&["--no-caller-memory"]);
    as_user(STRANGER, || {
        sh("cd mnt; mkdir open/new; cat secret || cat closed/file || mkdir new || :")
    });
    assert!(mount.end(Signal::TERM).success());
    assert_eq!(
        facts(&mount.events("denied")),
        json!([["read", "secret", "EACCES"], ["read", "closed", "EACCES"]])
    );
}

/// The kernel lets an owner past the permission check, so this call fails for another reason.
fn an_owner_behind_a_closed_directory_gets_no_false_line() {
    put("source/closed/own/driver", 0o755, SCRIPT);
    sh("chown 65534 source/closed/own; chmod 700 source/closed");
    let mut mount = Mount::granting(&["*/*/*"]);
    let remove = || as_user(NOBODY, || fs::remove_dir("mnt/closed/own/driver").map_err(errno));
    assert_eq!(remove(), Err(rustix::io::Errno::NOTDIR));
    // After a reload the kernel asks about each directory on the way again.
    mount.reload_granting(&["*/*/*", "other"]);
    assert_eq!(remove(), Err(rustix::io::Errno::NOTDIR));
    assert!(mount.end(Signal::TERM).success());
    assert_eq!(facts(&mount.events("denied")), json!([]));
}
