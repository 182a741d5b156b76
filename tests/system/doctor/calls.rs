//! What doctor makes of the calls in the exec log.

use std::fs;
use std::io::Write;
use std::process::Command;

use rustix::process::Signal;

use super::{findings, finds, follow_all, mentions};
use crate::support::cgroup::Cgroups;
use crate::support::consumer::*;
use crate::support::*;

suite! {
    [Root, Linux(6, 15)]
    failing_calls_last_until_a_cure,
    a_verb_that_is_not_supported_is_no_fault,
    a_refused_read_is_a_warning_after_a_reload,
    a_later_init_cures_an_error_in_the_consumers_log,
    a_cure_that_the_scan_sees_needs_no_call,
    only_the_consumers_own_calls_count,
    a_hung_call_is_a_fault_until_it_ends,
    many_inits_are_a_retry_storm,
    a_driver_that_the_manager_does_not_need_is_a_warning,
    a_huge_or_stalled_log_does_not_hold_it_up;
    [Root] a_probe_needs_no_pid, a_hung_call_is_found_with_no_mount, a_log_in_a_file_is_read_too;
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

fn a_verb_that_is_not_supported_is_no_fault() {
    install("[ $1 = init ] || exit 1");
    let mount = Mount::in_place(&[]);
    let _kubelet = StandIn::kubelet("source");
    call(&mount, 0, &["init", "mount"]);
    mentions(&finds(&[], ["failing-calls?"])[0], "detail", "Not supported");
    // Kubernetes repeats only a call that has failed.
    call(&mount, 0, &["mount"]);
    finds(&[], ["failing-calls"]);
}

fn a_refused_read_is_a_warning_after_a_reload() {
    install(r#"cat "${0%/*}/settings" >/dev/null || exit 2"#);
    put("source/a~b/settings", 0o600, "");
    let grant =
        |access| format!("[[grant]]\nusers = [65534]\npaths = ['*/*']\naccess = '{access}'");
    put("policy.toml", 0o644, grant("execute"));
    let mount = Mount::in_place(&["--config", "policy.toml"]);
    let _manager = StandIn::manager("source");
    call(&mount, NOBODY, &["init"]);
    finds(&[], ["refused-read"]);

    put("policy.toml", 0o644, grant("read"));
    execfs(&["reload"]).exits(0);
    mount.wait_for(1, "reload");
    finds(&[], ["refused-read?"]);
    call(&mount, NOBODY, &["init"]);
    finds(&[], []);
}

fn a_later_init_cures_an_error_in_the_consumers_log() {
    install("[ -e cured ] || exit 2");
    let mount = Mount::in_place(&[]);
    let flag = format!("--volume-plugin-dir={}", absolute("source"));
    let _kubelet = StandIn::launch(r#"exec "$@" 2>>kubelet.log"#, "kubelet", &[&flag]);
    call(&mount, 0, &["init"]);
    let error = r#"args: [init], error: exit status 2, output: """#;
    let path = absolute(PLUGIN);
    append_to_klog(
        "kubelet.log",
        &format!("FlexVolume: driver call failed: executable: {path}, {error}"),
    );
    mentions(&finds(&[], ["failing-calls"])[0], "detail", "logged: exit status 2");

    put("./cured", 0o644, "");
    call(&mount, 0, &["init"]);
    finds(&[], []);
}

fn append_to_klog(file: &str, error: &str) {
    let time = jiff::Zoned::now().strftime("%m%d %H:%M:%S%.6f");
    let mut file = fs::File::options().append(true).open(file).unwrap();
    writeln!(file, "E{time}       1 file.go:1] {error}").unwrap();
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
    // With no known verb, it may be a daemon. A `mount` may take two minutes.
    let mut calls = [(0, "init"), (0, "init"), (0, "serve"), (0, "mount"), (STRANGER, "init")].map(
        |(uid, verb)| as_user(uid, || Command::new(scratch(PLUGIN)).arg(verb).spawn().unwrap()),
    );
    wait_until("the calls", || mount.status()["running"].as_array().unwrap().len() == 5);

    fs::remove_dir_all("source/a~b").unwrap();
    let hung =
        || Vec::from_iter(findings(&[]).into_iter().filter(|finding| finding["cause"] == "hung"));
    wait_until("ten seconds", || {
        let status = mount.status();
        status["running"].as_array().unwrap().iter().all(|call| call["seconds"].as_u64() > Some(10))
    });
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

/// One driver still runs, and another has left a process behind with the kubelet's pipe.
fn a_hung_call_is_found_with_no_mount() {
    install("sleep 1000");
    put("other/c~d/d", 0o555, "#!/bin/sh\nsleep 1000 &");
    put("source/e~f/f", 0o555, "#!/bin/sh\nsleep 1000 >/dev/null 2>&1 &");
    put(
        "programs/kubelet",
        0o755,
        "#!/bin/sh\necho ready\nreply=$(source/e~f/f init 2>&1)\nreply=$(exec $2 init 2>&1)",
    );
    let kubelet = |dir: &str, driver: &str| {
        let flag = format!("--volume-plugin-dir={}", absolute(dir));
        Command::new("programs/kubelet").args([flag, absolute(driver)]).spawn().unwrap()
    };
    let mut kubelets = [kubelet("source", PLUGIN), kubelet("other", "other/c~d/d")];
    let hung =
        || Vec::from_iter(findings(&[]).into_iter().filter(|finding| finding["cause"] == "hung"));
    wait_until("ten seconds", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        hung().len() == 2
    });
    let [left, running] = hung().try_into().unwrap();
    assert_eq!([&left["path"], &running["path"]], [&absolute("other/c~d/d"), &absolute(PLUGIN)]);
    assert_eq!([&left["severity"], &running["severity"]], ["fault", "fault"]);
    mentions(&running, "detail", "Its `init` has run for");
    mentions(&left, "detail", "has exited, but left sleep");
    follow_all(&left);
    kubelets[1].wait().unwrap();
    kubelets[0].kill().unwrap();
    kubelets[0].wait().unwrap();
}

/// As on a host with no systemd.
fn a_log_in_a_file_is_read_too() {
    install("");
    let flag = format!("--volume-plugin-dir={}", absolute("source"));
    let _kubelet = StandIn::launch(r#"exec "$@" 2>>kubelet.log"#, "kubelet", &[&flag]);
    let log = |line: &str| append_to_klog("kubelet.log", line);
    let fail = || {
        log(
            r#"Operation for "{volumeName:a/b/1-v podName:1}" failed. No retries permitted until then (durationBeforeRetry 2m2s). Error: MountVolume.SetUp failed for volume "v" : mount command failed, status: Failure, reason: no such share"#,
        );
    };
    finds(&[], []);
    fail();
    mentions(&finds(&[], ["failing-calls"])[0], "detail", "no such share");
    log(
        r#""operationExecutor.VerifyControllerAttachedVolume started for volume \"v\" (UniqueName: \"a/b/2-v\")" pod="n/p""#,
    );
    finds(&[], ["failing-calls"]);
    log(r#""Observed pod startup duration" pod="n/p""#);
    finds(&[], []);
    fail();
    finds(&[], ["failing-calls"]);
    install("");
    finds(&[], []);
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
