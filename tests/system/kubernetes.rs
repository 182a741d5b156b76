//! The real kube-controller-manager, as uid 65534, and a driver that only root may run.

use std::fs;
use std::os::unix::fs::DirBuilderExt;

use serde_json::Value;

use crate::support::kubernetes::{ControlPlane, DISK, DISK_SCRIPT};
use crate::support::*;

suite! {
    [Root, Kubernetes] the_attach_needs_execfs, a_driver_installed_through_the_mount_is_found,
        a_driver_installed_in_the_source_is_found, a_reload_cures_a_refusal, the_incident_reads_right,
        a_driver_in_a_closed_directory_is_run_and_a_new_one_is_found;
}

fn install(side: &str, path: &str, mode: u32, contents: &str) {
    let driver = scratch(side).join(path);
    put(driver.with_file_name(".new"), mode, contents);
    fs::rename(driver.with_file_name(".new"), driver).unwrap();
}

fn has_logged(mount: &Mount, path: &str, cause: &str) -> bool {
    mount
        .events("exec")
        .iter()
        .any(|line| line["path"] == path && line["cause"] == cause && line["uid"] == NOBODY)
}

fn summary() -> String {
    execfs(&["log", "--summary", "--file", "exec.jsonl"]).stdout
}

fn the_attach_needs_execfs() {
    install("source", DISK, 0o550, DISK_SCRIPT);
    let describe = || sh("find source -printf '%p %m %U %G %C@\\n'");
    let before = describe();

    let plane = ControlPlane::start("source");
    plane.request_volume();
    plane.poke_until("the attach to fail", || {
        plane.log().to_lowercase().contains("error creating flexvolume plugin")
            || plane.log().contains("error creating Flexvolume")
    });
    assert!(!plane.is_attached());
    drop(plane);

    let mount = Mount::in_place(&[]);
    let plane = ControlPlane::start("source");
    plane.request_volume();
    plane.wait_until_attached();
    drop(plane);
    let lines = mount.stop();
    let is_the_managers = |line: &Value| {
        line["uid"] == NOBODY
            && line["grant"] == "default"
            && line["exe"].as_str().unwrap().ends_with("/kube-controller-manager")
    };
    assert!(lines.iter().all(is_the_managers), "{lines:?}");
    assert!(
        ["init", "attach"].iter().all(|verb| lines.iter().any(|line| line["verb"] == *verb)),
        "{lines:?}"
    );
    assert_eq!(describe(), before);
}

fn find_a_late_driver(side: &str) {
    fs::create_dir_all(scratch("source").join(DISK).parent().unwrap()).unwrap();
    let mount = Mount::beside(&[]);
    let plane = ControlPlane::start("mnt");
    plane.request_volume();
    plane.poke_until("the first probe", || has_logged(&mount, DISK, "missing-file"));
    install(side, DISK, 0o550, DISK_SCRIPT);
    plane.wait_until_attached();
    assert!(plane.is_running());
}

fn a_driver_installed_through_the_mount_is_found() {
    find_a_late_driver("mnt");
}

fn a_driver_installed_in_the_source_is_found() {
    find_a_late_driver("source");
}

fn a_driver_in_a_closed_directory_is_run_and_a_new_one_is_found() {
    install("source", DRIVER, 0o700, "#!/bin/sh\necho '{\"status\": \"Success\"}'\n");
    sh("chmod -R 0700 source");
    let mount = Mount::beside(&[]);
    let plane = ControlPlane::start("mnt");
    plane.request_volume();
    plane.poke_until("the first driver's init", || has_logged(&mount, DRIVER, "ok"));

    let directory = scratch("source").join(DISK).with_file_name("");
    fs::DirBuilder::new().mode(0o700).create(directory).unwrap();
    install("source", DISK, 0o700, DISK_SCRIPT);
    plane.wait_until_attached();
    assert!(plane.is_running() && has_logged(&mount, DISK, "ok"));
}

fn a_reload_cures_a_refusal() {
    install("source", DISK, 0o550, DISK_SCRIPT);
    let mount = Mount::granting(&[]);
    let plane = ControlPlane::start("mnt");
    plane.request_volume();
    plane.poke_until("the refusal", || has_logged(&mount, DISK, "no-permission"));
    assert!(!plane.is_attached() && !summary().contains("cured"));
    mount.reload_granting(&[DISK]);
    plane.wait_until_attached();
    wait_until("the summary to show the cure", || summary().contains("cured"));
}

fn the_incident_reads_right() {
    fs::create_dir_all("source/nodeagent~uds").unwrap();
    let mount = Mount::granting(&[]);
    let plane = ControlPlane::start("mnt");
    plane.request_volume();
    let expect = |cause: &str, remedy: &str| {
        plane.poke_until(cause, || has_logged(&mount, DRIVER, cause));
        let summary = summary();
        println!("{summary}");
        let words = summary.split_whitespace().collect::<Vec<_>>().join(" ");
        for part in [DRIVER, "65534", cause, remedy] {
            assert!(words.contains(part), "no {part:?} in\n{summary}");
        }
    };
    expect("missing-file", "Install");
    install("source", DRIVER, 0o550, SCRIPT);
    expect("no-permission", "Add a grant with users = [65534]");
    install("source", DRIVER, 0o644, SCRIPT);
    expect("not-executable", "chmod");
    install("source", DRIVER, 0o755, "#!/no/such/bash\n");
    expect("missing-interpreter", "/no/such/bash");
    install("source", DRIVER, 0o755, SCRIPT);
    plane.poke_until("the cure", || has_logged(&mount, DRIVER, "ok"));
    assert!(summary().starts_with("Nothing is failing now"), "{}", summary());
}
