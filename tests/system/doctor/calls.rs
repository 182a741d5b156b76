//! What doctor makes of the calls in the exec log.

use std::fs;
use std::io::Write;
use std::process::Command;

use rustix::process::Signal;

use super::{findings, findings_with, finds, mentions};
use crate::support::cgroup::Cgroups;
use crate::support::consumer::*;
use crate::support::*;

suite! {
    [Root, Linux(6, 15)]
    failing_calls_last_until_a_cure,
    a_cure_that_the_scan_sees_needs_no_call,
    only_the_consumers_own_calls_count,
    a_hung_call_is_a_fault_until_it_ends,
    many_inits_are_a_retry_storm,
    a_driver_that_the_manager_does_not_need_is_a_warning,
    a_huge_or_stalled_log_does_not_hold_it_up;
    [Root] a_probe_needs_no_pid;
}

const PLUGIN: &str = "source/a~b/b";

/// It runs `commands`, and then replies that it does not attach.
fn install(commands: &str) {
    put("source/a~b/.new", 0o555, SCRIPT.replace("\necho", &format!("\n{commands}\necho")));
    fs::rename("source/a~b/.new", PLUGIN).unwrap();
}

/// Calls the driver with each verb, and waits until the log has their ends.
fn call(mount: &Mount, uid: u32, verbs: &[&str]) {
    let before = mount.events("exit").len();
    for verb in verbs {
        as_user(uid, || finish(Command::new(scratch(PLUGIN)).arg(verb)));
    }
    mount.wait_for(before + verbs.len(), "exit");
}

fn failing_calls_last_until_a_cure() {
    let failing = "[ $1 = init ] || [ -e cured ] || exit 3";
    install(failing);
    let mount = Mount::in_place(&[]);
    let _kubelet = StandIn::kubelet("source");
    call(&mount, 0, &["init", "mount", "mount", "init"]);
    let [finding] = finds(&[], ["failing-calls"]);
    for words in ["`mount`", "status 3", "2 times"] {
        mentions(&finding, "detail", words);
    }
    mentions(&finding, "remedy", "execfs trace");

    put("./cured", 0o644, "");
    call(&mount, 0, &["unmount"]);
    finds(&[], ["failing-calls"]);
    call(&mount, 0, &["mount"]);
    finds(&[], []);

    fs::remove_file("cured").unwrap();
    call(&mount, 0, &["mount"]);
    finds(&[], ["failing-calls"]);
    install(failing);
    call(&mount, 0, &["init"]);
    finds(&[], []);

    call(&mount, 0, &["mount"]);
    fs::remove_dir_all("source/a~b").unwrap();
    finds(&[], []);
}

fn a_cure_that_the_scan_sees_needs_no_call() {
    put(PLUGIN, 0o555, format!("#!/usr/bin/env {}\n", absolute("shell")));
    let mount = Mount::in_place(&[]);
    let _kubelet = StandIn::kubelet("source");
    call(&mount, 0, &["init"]);
    finds(&[], ["missing-command"]);
    fs::copy("/bin/sh", "shell").unwrap();
    finds(&[], []);
}

fn only_the_consumers_own_calls_count() {
    let cgroups = Cgroups::new();
    cgroups.join("system.slice/sshd.service");
    install("[ $1 = init ] && exec sleep 1000; exit 3");
    let mount = Mount::in_place(&[]);
    cgroups.join("system.slice/kubelet.service");
    let _kubelet = StandIn::kubelet("source");
    call(&mount, STRANGER, &["mount"]);
    cgroups.join("system.slice/sshd.service");
    call(&mount, 0, &["mount"]);
    finds(&["--probe", "--timeout=1"], ["init-timeout"]);
    assert_eq!(mount.wait_for(3, "exit")[2]["signal"], "SIGKILL");
    finds(&[], []);

    cgroups.join("system.slice/kubelet.service");
    call(&mount, 0, &["mount"]);
    assert_eq!(finds(&[], ["failing-calls"])[0]["consumer"]["unit"], "kubelet.service");
    execfs(&["status"]).says("unit kubelet.service, uid 0): attached");
}

fn a_hung_call_is_a_fault_until_it_ends() {
    install("exec sleep 1000");
    let mount = Mount::in_place(&[]);
    let _kubelet = StandIn::kubelet("source");
    // With no known verb, it may be a daemon.
    let mut calls =
        [(0, "mount"), (0, "mount"), (0, "serve"), (STRANGER, "mount")].map(|(uid, verb)| {
            as_user(uid, || Command::new(scratch(PLUGIN)).arg(verb).spawn().unwrap())
        });
    wait_until("the calls", || mount.status()["running"].as_array().unwrap().len() == 4);
    finds(&[], []);

    fs::remove_dir_all("source/a~b").unwrap();
    let hung = || {
        let findings = findings_with(&[("EXECFS_HUNG_AFTER", "0")], &[]);
        Vec::from_iter(findings.into_iter().filter(|it| it["cause"] == "hung"))
    };
    let [of_kubelet, of_stranger] = hung().try_into().unwrap();
    assert_eq!([&of_kubelet["severity"], &of_stranger["severity"]], ["fault", "warning"]);
    assert_eq!(of_kubelet["consumer"]["name"], "kubelet");
    mentions(&of_kubelet, "detail", "hang too: 1.");
    assert!(sh(of_kubelet["commands"][0].as_str().unwrap()).contains("PID"));

    for call in &mut calls {
        call.kill().unwrap();
        call.wait().unwrap();
    }
    assert!(hung().is_empty());
}

fn many_inits_are_a_retry_storm() {
    install("echo 'warning: no config'");
    let mount = Mount::in_place(&[]);
    let _kubelet = StandIn::kubelet("source");
    call(&mount, 0, &["init"; 8]);
    finds(&[], []);
    call(&mount, 0, &["init"; 20]);
    let [finding] = finds(&[], ["retry-storm"]);
    mentions(&finding, "detail", "28 times");
    let command: Vec<_> = finding["commands"][0].as_str().unwrap().split(' ').skip(2).collect();
    mentions(&findings(&command)[0], "detail", "warning: no config");

    // A consumer makes no other call until it has accepted the reply.
    call(&mount, 0, &["mount"]);
    finds(&[], []);
}

fn a_driver_that_the_manager_does_not_need_is_a_warning() {
    put(PLUGIN, 0o555, SCRIPT.replace("/bin/sh", scratch("sh").to_str().unwrap()));
    fs::copy("/bin/sh", "sh").unwrap();
    let mount = Mount::in_place(&[]);
    let _consumers = [StandIn::kubelet("source"), StandIn::manager("source")];
    call(&mount, 0, &["init"]);
    mentions(&finds(&[], ["missing-interpreter"])[0], "remedy", "--probe");
    finds(&["--probe"], ["missing-interpreter?"]);
    call(&mount, 0, &["mount"]);
    mentions(&finds(&[], ["missing-interpreter?"])[0], "detail", "noise");

    sh(&format!("sed -i s/false/true/ {PLUGIN}"));
    finds(&["--probe"], ["missing-interpreter"]);
    call(&mount, 0, &["init", "waitforattach", "mountdevice", "mount"]);
    finds(&[], ["missing-interpreter"]);
}

fn a_huge_or_stalled_log_does_not_hold_it_up() {
    install("exit 3");
    let disk = Mount::start_logging(Command::new(binary()), "disk", "logs", "disk.jsonl", &[]);
    let mount = Mount::start_logging(Command::new(binary()), "source", "source", "logs/exec", &[]);
    let arguments = [&absolute("source"), "--pid", &std::process::id().to_string()];
    call(&mount, 0, &["init"]);
    finds(&arguments, ["failing-calls"]);

    // The same records, after a terabyte of others.
    mount.freeze();
    let records = fs::read("logs/exec").unwrap();
    let mut log = fs::File::options().append(true).open("logs/exec").unwrap();
    log.set_len(1 << 40).unwrap();
    log.write_all(&[b"\n", &records[..]].concat()).unwrap();
    drop(log);
    mount.signal(Signal::CONT);
    finds(&arguments, ["failing-calls"]);

    disk.freeze();
    let report = execfs(&[&["doctor"], &arguments[..]].concat());
    disk.signal(Signal::CONT);
    report.says("not checked  the calls of").says("does not answer");
}

fn a_probe_needs_no_pid() {
    install("echo \"$(id -u) $(id -G) $(grep CapEff /proc/self/status) [$HOME]\"");
    let [finding] = finds(&[&absolute("source"), "--probe"], ["bad-reply"]);
    mentions(&finding, "detail", "65534 65534 CapEff");
    mentions(&finding, "detail", "0000000000000000 []");

    for (commands, advice) in [
        ("kill -SEGV $$", "crash"),
        ("exit 9", "own log"),
        ("echo no key; exit 1", "complains"),
        ("trap 'exit 1' EXIT", "exit with 0 as well"),
    ] {
        install(commands);
        let _kubelet = StandIn::kubelet("source");
        mentions(&finds(&["--probe"], ["init-failed"])[0], "remedy", advice);
    }
}
