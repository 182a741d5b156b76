//! Finding a log's files and reading them, as they are found in the wild.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::records::*;
use crate::support::*;

fn started(second: u32) -> Value {
    attempt(second, NOBODY, DRIVER, "ok")
}

fn append(name: &str, text: &str) {
    let mut file = File::options().append(true).create(true).open(name).unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

pub fn torn_and_foreign_lines_are_skipped_by_number() {
    let (first, last, long) = (started(1), started(2), "x".repeat(3 << 20));
    let lines = format!("{first}\n{{\"v\":1,\"ti\n[1]\n\n{long}\n{{\"level\":3}}\n{last}\n{{\"v");
    put(scratch(LOG), 0o644, [b"\xff\xfe\n", lines.as_bytes()].concat());
    let read = log(&["--json"]).exits(0);
    assert_eq!(seconds_in(&read.stdout), [1, 2]);
    let number = |warning: &str| warning.split(' ').nth(4).unwrap().parse::<u32>().unwrap();
    assert_eq!(read.stderr.lines().map(number).collect::<Vec<_>>(), [1, 3, 4, 6, 7, 9]);
    read.says("line 3 is skipped: it is cut short").says("missing field `time`");
}

pub fn a_later_release_is_tolerated() {
    let exec = with(attempt(1, NOBODY, DRIVER, "new-cause"), json!({"v": 2, "new": {"a": [1]}}));
    write(LOG, [exec, event(2, "new-event", json!({"path": 5, "count": "many"}))]);
    assert_eq!(seconds(&[]), [1, 2]);
    for options in [&[][..], &["--summary"]] {
        assert_eq!(log(options).exits(0).says("Mend new-cause").stderr, "");
    }
    log(&["--summary"]).says("Records of unknown events: 1");
}

pub fn a_copy_with_a_bom_and_crlf_reads_the_same() {
    put(scratch(LOG), 0o644, format!("\u{feff}{}\r\n\r\n  {}", started(1), started(2)));
    let read = log(&["--json"]).exits(0);
    assert_eq!((read.stdout, read.stderr), (text([started(1), started(2)]), String::new()));
    let piped = sh(&format!("cat {LOG} | '{}' log --file - --json", binary().display()));
    assert_eq!(seconds_in(&piped), [1, 2]);
}

pub fn a_file_that_is_no_log_is_an_error() {
    log(&[]).exits(1).says("exec.jsonl: No such file");
    execfs(&["log", "--file", "."]).exits(1).says("it is a directory");
    put(scratch(LOG), 0o644, "Mar 10 12:00:00 host kernel: hello\n".repeat(1000));
    let read = log(&["--summary"]).exits(1).says("1000 lines were skipped").says("no line of");
    assert!(read.stdout.is_empty() && read.stderr.lines().count() < 30);
    write(LOG, []);
    log(&["--summary"]).exits(0).says("No exec");
}

pub fn rotated_files_are_read_oldest_first() {
    let suffixes = [".history", "-20260310", ".10", ".2", ".1", "", ".history.new", ".bak"];
    for (second, suffix) in (0..).zip(suffixes) {
        write(&format!("{LOG}{suffix}"), [started(second)]);
    }
    sh("gzip exec.jsonl.2 && touch exec.jsonl.11.xz");
    assert_eq!(seconds(&[]), [0, 1, 2, 3, 4, 5]);
    log(&["--summary"]).says("lower bounds").says("exec.jsonl.11.xz is left out");
    fs::remove_file(LOG).unwrap();
    assert_eq!(seconds(&[]), [0, 1, 2, 3, 4]);
}

pub fn a_clock_that_was_set_back_changes_no_order() {
    let refused = |second, path| attempt(second, NOBODY, path, "no-permission");
    write("exec.jsonl.2", [refused(30, DRIVER), refused(31, "nodeagent~uds")]);
    write("exec.jsonl.1", [started(20)]);
    write(LOG, [started(10)]);
    assert_eq!(seconds(&[]), [30, 31, 20, 10]);
    let summary = log(&["--summary", "--json"]).json();
    assert_eq!([0, 1].map(|row| &summary["drivers"][row]["state"]), ["cured"; 2]);
}

pub fn the_last_n_records_need_little_memory() {
    let padding = "x".repeat(60_000);
    let line = |second| format!("{{\"pad\":\"{padding}\",{}\n", &started(second).to_string()[1..]);
    put(scratch(LOG), 0o644, (0..700).map(line).collect::<String>());
    for (count, first, memory) in [(100_000_000, 0, "unlimited"), (50, 650, "30000")] {
        let read = format!("'{}' log --file - --json -n {count}", binary().display());
        let ids = sh(&format!("ulimit -d {memory}; cat {LOG} | {read} | grep -o 'id-[0-9]*'"));
        assert_eq!(ids, (first..700).map(|second| format!("id-{second}\n")).collect::<String>());
    }
}

pub fn a_damaged_archive_costs_only_itself() {
    write("exec.jsonl.1", (0..100).map(started));
    write(LOG, [started(100)]);
    sh("gzip exec.jsonl.1 && truncate -s 20 exec.jsonl.1.gz");
    assert_eq!(seconds_in(&log(&["--json"]).exits(1).says("exec.jsonl.1.gz").stdout), [100]);
}

pub fn follow_goes_on_across_every_kind_of_rotation() {
    write(LOG, (0..15).map(started));
    let mut command = Command::new(binary());
    command.args(["log", "--file", LOG, "--follow", "--json"]);
    let (out, warnings) = (File::create("out").unwrap(), File::create("warnings").unwrap());
    let mut follower = command.stdout(out).stderr(warnings).spawn().unwrap();
    let add = |name, second| append(name, &text([started(second)]));
    let sees_up_to = |last| {
        let seen = || seconds_in(&fs::read_to_string("out").unwrap());
        wait_until("the follower", || seen().last() == Some(&last));
        assert_eq!(seen(), Vec::from_iter(5..=last));
    };
    let unseen = |work: &dyn Fn()| {
        kill_process(Pid::from_child(&follower), Signal::STOP).unwrap();
        work();
        kill_process(Pid::from_child(&follower), Signal::CONT).unwrap();
    };
    sees_up_to(14);

    let lines = text([started(15), started(16)]);
    let (start, end) = lines.split_at(lines.len() - 30);
    append(LOG, start);
    sees_up_to(15);
    append(LOG, end);
    sees_up_to(16);

    sh("mv exec.jsonl exec.jsonl.1 && touch exec.jsonl");
    add("exec.jsonl.1", 17);
    add(LOG, 18);
    sees_up_to(18);

    unseen(&|| {
        for second in [19, 21] {
            add(LOG, second);
            sh("mv exec.jsonl.1 exec.jsonl.2 && mv exec.jsonl exec.jsonl.1");
            add(LOG, second + 1);
        }
    });
    sees_up_to(22);

    unseen(&|| {
        add(LOG, 23);
        sh("cp exec.jsonl exec.jsonl.1 && truncate -s 0 exec.jsonl");
        (24..30).for_each(|second| add(LOG, second));
    });
    sees_up_to(29);
    follower.kill().unwrap();
    follower.wait().unwrap();
    assert_eq!(fs::read_to_string("warnings").unwrap(), "");
}

pub fn follow_ends_when_its_reader_does() {
    write(LOG, [started(0)]);
    let mut command = Command::new(binary());
    command.args(["log", "--file", LOG, "-f"]).stdout(Stdio::piped());
    let mut follower = command.spawn().unwrap();
    let row = BufReader::new(follower.stdout.take().unwrap()).lines().nth(1).unwrap().unwrap();
    assert!(row.contains(DRIVER));
    assert!(follower.wait().unwrap().success());
}

pub fn a_copy_needs_no_root() {
    write(LOG, [started(0)]);
    execfs_as(STRANGER, &["log", "--file", LOG, "--summary"]).exits(0).says(DRIVER);
    chmod(LOG, 0o640);
    execfs_as(STRANGER, &["log", "--file", LOG]).exits(1).says("sudo");
}

pub fn the_log_is_found_with_no_mount_running() {
    sh("mount -t tmpfs tmpfs /var/log && mount -t tmpfs -o mode=755 tmpfs /etc");
    let found =
        |dir: &[&str]| seconds_in(&execfs(&[&["log", "--json"], dir].concat()).exits(0).stdout);
    execfs(&["log"]).exits(1).says("/var/log/execfs/plugins.jsonl");
    write("/var/log/execfs/plugins.jsonl", [started(0)]);
    assert_eq!(found(&[]), [0]);

    put("/etc/execfs/a.toml", 0o644, "source = '/a'\n");
    write("/var/log/execfs/a.jsonl", [started(1)]);
    assert_eq!(found(&[]), [1]);

    put("/etc/execfs/b.toml", 0o644, "source = '/b'\nmountpoint = '/c'\nlog = '/var/log/b'\n");
    write("/var/log/b", [started(2)]);
    assert_eq!(found(&[]), [2, 1]);
    execfs(&["suggest"]).exits(2).says("more than one").says("/var/log/b");
    assert_eq!([found(&["/a"]), found(&["/b/"]), found(&["/c"])], [[1], [2], [2]]);
}

pub fn follow_shows_a_failure_at_once_and_gathers_its_repeats() {
    let refused = |second| attempt(second, NOBODY, DRIVER, "no-permission");
    write(LOG, [refused(0)]);
    let mut command = Command::new(binary());
    command.args(["log", "--file", LOG, "-f"]).stdout(File::create("out").unwrap());
    let mut follower = command.spawn().unwrap();
    let shown = || fs::read_to_string("out").unwrap();
    wait_until("the failure", || shown().contains("remedy: Mend"));
    append(LOG, &text((1..50).map(refused).chain([started(50)])));
    wait_until("the cure", || shown().contains("started"));
    follower.kill().unwrap();
    follower.wait().unwrap();
    assert!(shown().contains("[49 more times") && shown().lines().count() == 6, "{}", shown());
}
