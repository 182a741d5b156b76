//! `execfs demo`, and `execfs generate`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::*;

suite! {
    [Root, Tool("ldd")] it_runs_in_a_chroot_with_no_shell_and_no_run;
    [Root]
        it_shows_the_whole_job_and_leaves_nothing,
        it_runs_from_a_binary_in_run,
        it_cleans_up_after_ctrl_c_at_any_step,
        it_goes_through_sudo_when_it_is_not_root;
    [] there_is_a_man_page_for_each_command;
}

/// Gives the test a /tmp of its own, as awkward as a host's can be, and returns the mounts.
/// The binary is copied first, since the checkout may be in /tmp.
fn set_the_scene() -> String {
    fs::copy(binary(), "execfs").unwrap();
    sh("mount -t tmpfs -o noexec tmpfs /tmp; mount --make-rshared /; cat /proc/self/mounts")
}

#[track_caller]
fn assert_nothing_is_left(mounts: &str) {
    assert_eq!(sh("find /tmp /run -mindepth 1 -path /run/mount -prune -o -print"), "");
    assert_eq!(fs::read_to_string("/proc/self/mounts").unwrap(), mounts);
    let is_ours = |process: fs::DirEntry| {
        fs::read_link(process.path().join("exe")).ok() == Some(scratch("execfs"))
    };
    wait_until("the daemon to end", || !fs::read_dir("/proc").unwrap().flatten().any(is_ours));
}

fn it_shows_the_whole_job_and_leaves_nothing() {
    let mounts = set_the_scene();
    let demo = finish(Command::new("./execfs").arg("demo")).exits(0);
    assert_eq!(demo.stderr, "");
    let mut rest = demo.stdout.as_str();
    for words in [
        "mode 0550",
        "Permission denied",
        r#""status":"Success""#,
        "Permission denied",
        "No such file or directory",
        "no-permission",
        "crlf-shebang",
        "mode 0550",
    ] {
        rest = rest.split_once(words).unwrap_or_else(|| panic!("{words}: {}", demo.stdout)).1;
    }
    assert_nothing_is_left(&mounts);
}

fn it_runs_from_a_binary_in_run() {
    fs::copy(binary(), "/run/downloaded").unwrap();
    finish(Command::new("/run/downloaded").arg("demo")).exits(0).says("crlf-shebang");
}

fn it_runs_in_a_chroot_with_no_shell_and_no_run() {
    put(scratch("root/execfs"), 0o755, fs::read(binary()).unwrap());
    sh("mkdir root/proc root/dev root/tmp; mount -t proc proc root/proc; mount --rbind /dev root/dev
        for library in $(ldd root/execfs | grep -o '/[^ ]*'); do cp --parents $library root; done");
    let state = || sh("find root -xdev; cat /proc/self/mounts");
    let before = state();
    finish(Command::new("chroot").args(["root", "/execfs", "demo"])).exits(0).says("crlf-shebang");
    assert_eq!(state(), before);
}

fn it_cleans_up_after_ctrl_c_at_any_step() {
    let mounts = set_the_scene();
    for step in ["1. ", "3. ", "4. "] {
        let mut command = Command::new("./execfs");
        let mut demo = command.arg("demo").stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().starts_with(step)).unwrap().unwrap();
        kill_process_group(Pid::from_child(&demo), Signal::INT).unwrap();
        // On a busy machine it may be over before the signal comes.
        assert!(matches!(demo.wait().unwrap().code(), Some(130 | 0)));
        assert_nothing_is_left(&mounts);
    }
}

fn it_goes_through_sudo_when_it_is_not_root() {
    let copy = scratch("execfs");
    fs::copy(binary(), &copy).unwrap();
    let demo = || {
        as_user(STRANGER, || finish(Command::new(&copy).arg("demo").env("PATH", scratch("bin"))))
    };
    demo().exits(1).says("cannot run sudo");
    put(scratch("bin/sudo"), 0o755, "#!/bin/sh\necho \"$@\"\n");
    demo().exits(0).says("needs root").says(&format!("-- {} demo", copy.display()));
}

fn there_is_a_man_page_for_each_command() {
    execfs(&["generate", "share"]).exits(0);
    let help = execfs(&["--help"]).exits(0).stdout;
    let commands = help.lines().take_while(|line| *line != "Options:");
    let names = commands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !["", "help"].contains(name)).collect();
    assert!(names.contains(&"install") && !names.contains(&"generate"), "{names:?}");
    let completions = fs::read_to_string("share/bash-completion/completions/execfs").unwrap();
    for name in names {
        let page = fs::read_to_string(format!("share/man/man1/execfs-{name}.1")).unwrap();
        assert!(page.contains("EXAMPLES"), "execfs {name} --help has no example");
        assert!(completions.contains(name));
    }
}
