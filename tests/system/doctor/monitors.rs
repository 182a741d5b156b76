//! doctor's report in the forms that a fleet's monitors read.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::runner::e2e;
use crate::support::consumer::StandIn;
use crate::support::*;

suite! {
    [Root]
        the_brief_line_has_the_worst_fault_and_always_fits,
        neither_the_line_nor_the_metrics_quote_a_plugin,
        a_watch_prints_each_change_once,
        the_json_is_a_whole_bug_report;
    [] node_problem_detector_runs_a_command_that_exists;
}

fn doctor(options: &[&str]) -> Finished {
    execfs(&[&["doctor", "source", "--kind", "flexvolume"], options].concat())
}

fn put_driver(name: &str, mode: u32) {
    put(scratch(format!("source/a~{name}/{name}")), mode, SCRIPT);
}

fn the_brief_line_has_the_worst_fault_and_always_fits() {
    put_driver("good", 0o755);
    let _kubelet = StandIn::kubelet("source");
    assert!(doctor(&["--brief"]).exits(0).stdout.starts_with("no fault found"));

    put_driver("b", 0o644);
    let path = scratch("source/a~b/b");
    assert_eq!(
        doctor(&["--brief"]).exits(1).stdout,
        format!("not-executable {}\n", path.display())
    );

    fs::remove_dir_all("source/a~b").unwrap();
    for name in ["é".repeat(100), "x\n\x1b[2J".repeat(20)] {
        (1..=12).for_each(|number| put_driver(&format!("{name}{number}"), 0o644));
        let line = doctor(&["--brief"]).exits(1).stdout;
        assert!(line.len() <= 80 && !line.trim_end().contains(char::is_control), "{line}");
        assert!(
            line.starts_with("not-executable ...") && line.ends_with("1 (and 11 more)\n"),
            "{line}"
        );
        doctor(&[]).says("2 more with the cause not-executable").says("12 faults");
        sh("find source -mindepth 1 -delete");
    }
}

fn neither_the_line_nor_the_metrics_quote_a_plugin() {
    put(scratch("source/a~b/b"), 0o755, "#!/bin/sh\necho words-of-the-plugin; exit 3\n");
    put_driver("c", 0o644);
    put_driver("d", 0o644);
    let kubelet = StandIn::kubelet("source");
    let probe = |format| doctor(&["--probe", "--pid", &kubelet.pid(), format]).exits(1);
    probe("--json").says("words-of-the-plugin");
    assert!(!probe("--brief").stdout.contains("words"));

    let metrics = probe("--prometheus").says("\nexecfs_doctor_success 1\n").stdout;
    let faults = Vec::from_iter(metrics.lines().filter(|line| line.contains("\"fault\"")));
    let series = |cause, count| {
        format!(
            r#"execfs_doctor_findings{{severity="fault",cause="{cause}",kind="flexvolume"}} {count}"#
        )
    };
    assert!(faults.len() == 2 && faults.contains(&&*series("not-executable", 2)), "{metrics}");
    assert!(faults.contains(&&*series("init-failed", 1)), "{metrics}");

    // Neither of these is a healthy node.
    execfs_as(STRANGER, &["doctor", "--prometheus"]).says("\nexecfs_doctor_success 0\n");
    doctor(&["--prometheus", "--pid", "4194304"]).exits(2).says("\nexecfs_doctor_success 0\n");
}

fn a_watch_prints_each_change_once() {
    put_driver("b", 0o755);
    let _kubelet = StandIn::kubelet("source");
    doctor(&["--watch", "--textfile", "absent/execfs.prom"]).exits(2).says("absent/execfs.prom");

    let mut watch = Command::new(binary());
    watch.args(["doctor", "source", "--watch", "--interval=1", "--textfile", "execfs.prom"]);
    let mut watch = watch.stdout(File::create("reports").unwrap()).spawn().unwrap();
    let faults_in_each_report = || -> Vec<usize> {
        let text = fs::read_to_string("reports").unwrap();
        text.split("== ").skip(1).map(|report| report.matches("FAULT").count()).collect()
    };
    let next_metrics = || {
        _ = fs::remove_file("execfs.prom");
        wait_for("a round", || fs::read_to_string("execfs.prom").ok())
    };
    next_metrics();
    assert!(next_metrics().contains("\nexecfs_up 0\n"));

    put_driver("b", 0o644);
    wait_until("the fault", || faults_in_each_report() == [0, 1]);
    assert!(next_metrics().contains("not-executable"));
    chmod("source/a~b/b", 0o755);
    wait_until("the cure", || faults_in_each_report() == [0, 1, 0]);
    watch.kill().unwrap();
    watch.wait().unwrap();
}

fn the_json_is_a_whole_bug_report() {
    put_driver("b", 0o755);
    let _mount = Mount::start("source", "source", &[]);
    let before = jiff::Timestamp::now();
    let report = doctor(&["--json"]).json();
    let time: jiff::Timestamp = report["time"].as_str().unwrap().parse().unwrap();
    assert!(before <= time && time <= jiff::Timestamp::now());
    for (field, option) in [("host", "-n"), ("kernel", "-r"), ("architecture", "-m")] {
        assert_eq!(report[field], sh(&format!("uname {option}")).trim());
    }
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(report["version"], version);
    assert_eq!(report["daemons"], json!([{"mountpoint": scratch("source"), "version": version}]));
    assert!(report["checks"].as_array().unwrap().iter().any(|check| check["subject"] == "mounts"));
}

fn node_problem_detector_runs_a_command_that_exists() {
    let file = fs::read(e2e("../../kubernetes/node-problem-detector.json")).unwrap();
    let monitor: Value = serde_json::from_slice(&file).unwrap();
    let rule = &monitor["rules"][0];
    // It refuses a rule whose condition has no default.
    assert_eq!(rule["condition"], monitor["conditions"][0]["type"]);
    let arguments = rule["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let ran = execfs(&Vec::from_iter(arguments));
    assert!(matches!(ran.code, Some(0 | 1)) && ran.stdout.lines().count() == 1, "{ran:?}");
}
