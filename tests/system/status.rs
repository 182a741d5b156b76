//! `execfs status`, its metrics, their timer and the alert rules.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::runner::e2e;
use crate::support::consumer::*;
use crate::support::*;

suite! {
    [Root]
    shows_the_policy_and_the_counters,
    says_what_a_missing_feature_costs,
    shows_how_each_consumer_stands,
    fails_for_a_stalled_or_dead_mount,
    fails_for_a_mount_that_was_unmounted_from_outside,
    fails_when_there_is_no_mount,
    covers_every_mount_or_the_one_named,
    a_mount_that_is_only_staged_does_not_count,
    leaves_out_the_consumers_of_another_mount_of_the_source,
    tells_any_user_the_health,
    callers_cannot_add_series;
    [Root, Tool("promtool")] promtool_accepts_the_metrics;
    [Tool("promtool")] the_alerts_tolerate_an_install;
    [Root, Systemd] the_timer_writes_the_metrics;
}

fn serve(options: &[&str]) -> Mount {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    Mount::in_place(options)
}

#[track_caller]
fn only_mount(exit_status: i32) -> Value {
    let mounts = execfs(&["status", "--json"]).exits(exit_status).json()["mounts"].clone();
    assert_eq!(mounts.as_array().unwrap().len(), 1, "{mounts:#}");
    mounts[0].clone()
}

#[track_caller]
fn is_down(health: &str) {
    assert_eq!(only_mount(1)["health"], health);
    let state = format!("state=\"{health}\"}} 1\n");
    execfs(&["status", "--prometheus"]).exits(1).says("\nexecfs_up 0\n").says(&state);
}

fn shows_the_policy_and_the_counters() {
    let mount = serve(&[]);
    execfs(&["status"])
        .exits(0)
        .says(&format!("{}: serving", absolute("source")))
        .says("default: uid 65534 may execute */*")
        .says("none since the daemon started");

    assert_eq!(exec_as(NOBODY, mount.path(DRIVER)), Ok(true));
    mount.wait_for(1, "exec");
    for _ in 0..2 {
        exec_as(STRANGER, mount.path(DRIVER)).unwrap_err();
    }
    mount.wait_for(3, "exec");
    execfs(&["status"])
        .exits(0)
        .says("1 started, 2 failed, 0 unknown")
        .says("nodeagent~uds/uds as uid 1234: no-permission");
    let daemon = &only_mount(0)["daemon"];
    assert_eq!(daemon["pid"], mount.daemon.id());
    assert_eq!(daemon["counters"]["outcomes"], json!({"started": 1, "failed": 2}));
    execfs(&["status", "--prometheus"])
        .exits(0)
        .says("\nexecfs_up 1\n")
        .says("outcome=\"failed\"} 2\n")
        .says("cause=\"no-permission\"} 2\n")
        .says("cause=\"noexec\"} 0\n");
}

fn says_what_a_missing_feature_costs() {
    let _mount = serve(&["--no-passthrough"]);
    execfs(&["status"]).exits(0).says("passthrough: file contents go through the daemon");
    assert_eq!(only_mount(0)["daemon"]["missing_features"][0]["feature"], "passthrough");
    execfs(&["status", "--prometheus"]).says("feature=\"passthrough\"} 0\n");
}

fn shows_how_each_consumer_stands() {
    fs::create_dir("source").unwrap();
    let bypassing = StandIn::manager("source");
    let first = serve(&[]);
    let dead = StandIn::manager("source");
    first.stop();
    let _second = serve(&[]);
    let attached = StandIn::manager("source");

    let mount = only_mount(0);
    let hold = |it: &Value| (it["pid"].to_string(), it["hold"].as_str().unwrap().to_owned());
    let holds: Vec<_> = mount["consumers"].as_array().unwrap().iter().map(hold).collect();
    let expected = [(&bypassing, "bypassing"), (&dead, "dead"), (&attached, "attached")];
    assert_eq!(holds, expected.map(|(consumer, hold)| (consumer.pid(), hold.to_owned())));
    execfs(&["status"]).says("bypassing the mount").says("holding a dead mount");
    execfs(&["status", "--prometheus"]).says("hold=\"dead\"} 1\n");
}

fn fails_for_a_stalled_or_dead_mount() {
    let mut mount = serve(&[]);
    let _manager = StandIn::manager("source");
    mount.signal(Signal::STOP);
    is_down("stalled");
    mount.signal(Signal::CONT);
    only_mount(0);
    mount.end(Signal::KILL);
    is_down("dead");
    execfs(&["status", "source"]).exits(1).says("execfs unmount");
}

fn fails_for_a_mount_that_was_unmounted_from_outside() {
    let mut mount = serve(&[]);
    let manager = StandIn::manager("source");
    sh("umount source");
    is_down("unmounted");
    drop(manager);
    wait_for("the daemon to exit", || mount.daemon.try_wait().unwrap());
    execfs(&["status", "--prometheus"]).exits(1).says("\nexecfs_up 0\n");
}

fn fails_when_there_is_no_mount() {
    execfs(&["status"]).exits(1).says("there is no execfs mount on this host");
    assert_eq!(execfs(&["status", "--json"]).exits(1).json(), json!({"mounts": []}));
    execfs(&["status", "/nowhere", "--prometheus"]).exits(1).says("\nexecfs_up 0\n");
}

fn covers_every_mount_or_the_one_named() {
    let _first = Mount::beside(&[]);
    fs::create_dir("/run/other").unwrap();
    let mut daemon = Command::new(binary());
    let mut daemon = daemon.args(["mount", "/run/other", "--log", "other.jsonl"]).spawn().unwrap();
    wait_until("the second mount", || execfs(&["status", "/run/other"]).code == Some(0));
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    execfs(&["status"]).exits(1).says("mnt: serving").says("/run/other: dead");
    execfs(&["status", "source"]).exits(0);
    execfs(&["status", "mnt/"]).exits(0);
}

/// As a starting daemon has it for a moment: not yet recorded, and not yet at its mount point.
fn a_mount_that_is_only_staged_does_not_count() {
    let mount = Mount::beside(&[]);
    fs::remove_file(run_directory(&mount.point).join("mount.json")).unwrap();
    sh("mount --bind mnt /run/execfs/staging/mount; umount --lazy mnt");
    execfs(&["status", "source"]).exits(1).says("there is no execfs mount");
}

fn leaves_out_the_consumers_of_another_mount_of_the_source() {
    let _first = Mount::beside(&[]);
    let _second = Mount::start_logging(Command::new(binary()), "source", "other", "2.jsonl", &[]);
    let _manager = StandIn::manager("other");
    let consumers =
        |dir| execfs(&["status", dir, "--json"]).exits(0).json()["mounts"][0]["consumers"].take();
    assert_eq!(consumers("other")[0]["hold"], "attached");
    assert_eq!(consumers("mnt"), json!([]));
}

fn tells_any_user_the_health() {
    let _mount = Mount::start("source", "above/mnt", &[]);
    execfs_as(STRANGER, &["status"]).exits(0).says("serving").says("only root may ask the daemon");
    chmod("above", 0o700);
    execfs_as(STRANGER, &["status"]).exits(1).says("Permission denied").says("sudo");
}

fn callers_cannot_add_series() {
    let mount = serve(&[]);
    let series = || {
        let page = execfs(&["status", "--prometheus"]).exits(0).stdout;
        page.lines().map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect::<Vec<_>>()
    };
    let before = series();
    for number in 0..20 {
        exec_as(STRANGER + number, mount.path(format!("no~such/{number}"))).unwrap_err();
    }
    mount.wait_for(20, "exec");
    assert_eq!(series(), before);
}

fn promtool_accepts_the_metrics() {
    let check = || {
        execfs(&["doctor", "--textfile", "page"]);
        sh("promtool check metrics <page");
        fs::read_to_string("page").unwrap()
    };
    check();
    let mut mount = Mount::start("source", "a\"b\x1b", &[]);
    let page = check();
    let rules = fs::read_to_string(e2e("../../docs/alerts.yml")).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for metric in words.filter(|word| word.starts_with("execfs_")) {
        assert!(page.contains(&format!("# TYPE {metric} ")), "the rules use {metric}");
    }
    mount.end(Signal::KILL);
    check();
}

fn the_alerts_tolerate_an_install() {
    sh(&format!("promtool check rules {}", e2e("../../docs/alerts.yml").display()));
    sh(&format!("promtool test rules {}", e2e("alerts.yml").display()));
}

fn the_timer_writes_the_metrics() {
    let units = e2e("../../systemd");
    sh(&format!(
        "cp {} /usr/local/bin; cp {}/execfs-metrics.* /etc/systemd/system
        install -d -o 65534 /var/lib/prometheus/node-exporter",
        binary().display(),
        units.display()
    ));
    assert_eq!(sh("systemd-analyze verify --man=no /etc/systemd/system/execfs-metrics.* 2>&1"), "");
    let page = || fs::read_to_string("/var/lib/prometheus/node-exporter/execfs.prom");

    let mount = serve(&[]);
    let _kubelet = StandIn::kubelet("source");
    sh("systemctl enable --now execfs-metrics.timer");
    let first = wait_for("the timer", || page().ok());
    assert!(
        first.contains("\nexecfs_up 1\n") && first.contains("hold=\"attached\"} 1\n"),
        "{first}"
    );
    assert!(first.contains("execfs_execs_total"), "{first}");

    // The unit's sandbox hides no finding from doctor.
    put("source/a~b/b", 0o644, SCRIPT);
    sh("systemctl restart execfs-metrics.service");
    let doctor =
        execfs(&["doctor", "--prometheus"]).exits(1).says("cause=\"not-executable\"").stdout;
    assert!(page().unwrap().ends_with(&doctor), "{}\n{doctor}", page().unwrap());

    // The unit of an older release lacks these capabilities.
    let _manager = StandIn::manager("source");
    sh("sed -i 's/ CAP_SETUID CAP_SETGID$//' /etc/systemd/system/execfs-metrics.service
        systemctl daemon-reload; systemctl restart execfs-metrics.service");
    assert!(page().unwrap().contains("hold=\"attached\"} 2\n"));

    mount.stop();
    sh("systemctl restart execfs-metrics.service");
    assert!(page().unwrap().contains("\nexecfs_up 0\n"));
}
