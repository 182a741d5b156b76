//! `execfs doctor`. Each test plants a fault, and most then follow the remedy to a clean report.

mod calls;
mod consumers;
mod directories;
mod drivers;
mod host;
mod kinds;
mod kubernetes;
mod monitors;
mod mounts;
mod restarts;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::runner::Test;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let suites = [
        calls::tests,
        consumers::tests,
        directories::tests,
        drivers::tests,
        host::tests,
        kinds::tests,
        kubernetes::tests,
        monitors::tests,
        mounts::tests,
        restarts::tests,
    ];
    suites.into_iter().flat_map(|suite| suite()).collect()
}

/// The findings of `doctor --json`, once their form and the exit status have been checked.
#[track_caller]
pub fn findings(arguments: &[&str]) -> Vec<Value> {
    let ran = execfs(&[&["doctor", "--json"], arguments].concat());
    let findings = ran.json()["findings"].as_array().unwrap().clone();
    for finding in &findings {
        let keys = ["severity", "cause", "path", "consumer", "detail", "remedy"];
        assert!(keys.iter().all(|key| finding.get(key).is_some()), "{finding}");
        assert!(finding["detail"] != "" && finding["remedy"] != "", "{finding}");
    }
    assert!(findings.is_sorted_by_key(|finding| finding["severity"] != "fault"));
    ran.exits(findings.iter().any(|finding| finding["severity"] == "fault").into());
    findings
}

/// Checks that there are just these findings, apart from warnings about the machine that runs the
/// tests. A warning is written with a `?` after its cause.
#[track_caller]
pub fn finds<const N: usize>(arguments: &[&str], expected: [&str; N]) -> [Value; N] {
    let name = |finding: &Value| {
        let mark = if finding["severity"] == "warning" { "?" } else { "" };
        format!("{}{mark}", finding["cause"].as_str().unwrap())
    };
    let mut findings = findings(arguments);
    findings.retain(|finding| !["old-kernel?", "selinux?"].contains(&&*name(finding)));
    assert_eq!(findings.iter().map(name).collect::<Vec<_>>(), expected, "{findings:#?}");
    findings.try_into().unwrap()
}

#[track_caller]
pub fn is_healthy() {
    finds(&[], []);
}

#[track_caller]
pub fn mentions(finding: &Value, key: &str, words: &str) {
    assert!(finding[key].as_str().unwrap().contains(words), "no {words:?} in {finding:#}");
}

/// Pastes the first `count` commands of a remedy into a shell. One that restarts a consumer is
/// left to the test, since it is meant for whatever service or container the tests run in.
#[track_caller]
fn follow(finding: &Value, count: usize) {
    let path = format!("{}:{}", home().display(), env::var("PATH").unwrap());
    for command in &finding["commands"].as_array().unwrap()[..count] {
        let command = command.as_str().unwrap();
        mentions(finding, "remedy", command);
        let mut shell = Command::new("bash");
        let status = shell.args(["-c", command]).env("PATH", &path).current_dir("/").status();
        assert!(status.unwrap().success(), "{command}");
        if command.ends_with('&') {
            wait_until("the mount", || execfs(&["status"]).stdout.contains(": serving"));
        }
    }
}

/// Pastes them all. Each consumer must be in a service or a container of its own.
#[track_caller]
pub fn follow_all(finding: &Value) {
    follow(finding, finding["commands"].as_array().unwrap().len());
}

/// The binary's directory. Under systemd it is a copy, since `install` wants a place of root's.
fn home() -> PathBuf {
    if !Path::new("/run/systemd/system").exists() {
        return binary().parent().unwrap().to_owned();
    }
    sh(&format!("install -CD {} /opt/bin/execfs", binary().display()));
    "/opt/bin".into()
}

/// Puts a driver with this mode in `source/`.
fn install(mode: u32) {
    put(scratch("source").join(DRIVER), mode, SCRIPT);
}

/// Waits for an `execfs mount` that a remedy has put in the background.
fn wait_for_mount(directory: &str) {
    wait_until("the mount", || execfs(&["status", directory]).code == Some(0));
}

/// Gives the test an empty directory in place of one of the machine's.
fn hide(directory: &str) {
    sh(&format!("mkdir -p {directory}; mount -t tmpfs -o mode=755 tmpfs {directory}"));
}
