//! Installing on a running host.

use std::fs;
use std::process::Command;

use rustix::io::Errno;
use serde_json::json;

use super::snapshot;
use crate::support::container::Container;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Root, Systemd]
        twice_and_back_leaves_the_drivers_as_they_were,
        so_it_does_with_usr_read_only,
        a_dry_run_takes_none_of_its_steps,
        an_edited_file_is_kept,
        new_options_and_a_new_binary_are_taken_up,
        a_name_serves_one_directory,
        a_failure_is_undone,
        a_failure_restores_what_was_removed_and_stops_nothing,
        a_unit_that_hides_the_mount_is_caught,
        a_binary_that_others_can_replace_is_refused,
        what_the_mount_will_not_give_is_named_and_a_mount_on_top_is_kept,
        containers_that_came_first_are_listed;
    [Root] it_needs_root_and_systemd;
}

fn twice_and_back(binary: &str) {
    let run = |verb| finish(Command::new(binary).args([verb, "source", "--json"])).exits(0).json();
    let (driver, before) = (scratch("source").join(DRIVER), snapshot("source /etc/systemd/system"));
    assert_eq!(run("install")["changed"], true);
    assert_eq!(exec_as(NOBODY, &driver), Ok(true));
    assert!(fs::read_to_string(CONFIG).unwrap().contains("users = [65534]\npaths = [\"*/*\"]"));
    assert!(property("ExecStart").contains(&format!("path={binary} ")));
    assert_eq!(property("UnitFileState"), "enabled");

    let state = || (snapshot("/etc/execfs /etc/systemd/system"), property("MainPID"));
    let (first, again) = (state(), run("install"));
    assert_eq!((&again["changed"], &again["steps"]), (&json!(false), &json!([])));
    assert_eq!(state(), first);

    let policy = snapshot("/etc/execfs");
    assert_eq!(run("uninstall")["changed"], true);
    assert_eq!(snapshot("source /etc/systemd/system"), before);
    assert_eq!(snapshot("/etc/execfs"), policy);
    assert!(log_lines(LOG).iter().any(|line| line["event"] == "exec"));
    assert_eq!([property("LoadState"), property("ActiveState")], ["not-found", "inactive"]);
    assert_eq!(run("uninstall")["changed"], false);
}

fn twice_and_back_leaves_the_drivers_as_they_were() {
    prepare();
    twice_and_back(BINARY);
}

fn so_it_does_with_usr_read_only() {
    prepare();
    sh(&format!("mkdir -p '/opt/my bin'; mv {BINARY} '/opt/my bin'"));
    sh("mount --rbind /usr /usr; mount -o remount,bind,ro /usr");
    let default = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
    finish(Command::new("/opt/my bin/execfs").args(["install", default]))
        .exits(1)
        .says("Read-only file system")
        .says("/var/lib/kubelet/volumeplugins")
        .says("--flex-volume-plugin-dir");
    assert!(!fs::exists("/etc/execfs").unwrap());
    twice_and_back("/opt/my bin/execfs");
}

fn a_dry_run_takes_none_of_its_steps() {
    prepare();
    for command in [&["install", "source", "new/mnt"][..], &["uninstall"]] {
        let state = || (snapshot("/etc/systemd/system ."), property("MainPID"));
        let before = state();
        let planned = installed(&[command, &["--dry-run", "--json"]].concat()).exits(0).json();
        installed(&[command, &["--dry-run"]].concat()).exits(0).says("dry run").says(TEMPLATE);
        assert_eq!(state(), before);
        let taken = installed(&[command, &["--json"]].concat()).exits(0).json();
        assert_eq!(planned["steps"], taken["steps"]);
    }
}

fn an_edited_file_is_kept() {
    let driver = serve().join(DRIVER);
    sh(&format!("sed -i s/65534/1234/ {CONFIG}; echo '# mine' >>{TEMPLATE}"));
    let files = format!("{CONFIG} {TEMPLATE}");
    let edited = snapshot(&files);
    let ignored = installed(&["install", "source", "--allow", "65534", "--json"]);
    let report = ignored.exits(0).says("has been edited").json();
    assert_eq!(report["kept"], json!([CONFIG, TEMPLATE]));
    assert_eq!(
        (exec_as(STRANGER, &driver), exec_as(NOBODY, &driver)),
        (Ok(true), Err(Errno::ACCESS))
    );
    assert_eq!(installed(&["install", "--config", CONFIG, "--json"]).json()["changed"], false);
    assert_eq!(installed(&["install", "source", "--json"]).json()["warnings"], json!([]));
    installed(&["uninstall"]).exits(0);
    assert_eq!(snapshot(&files), edited);
}

fn new_options_and_a_new_binary_are_taken_up() {
    let container = Container::binding(serve());
    let again =
        || installed(&["install", "source", "--allow", "nobody,1234", "--json"]).exits(0).json();
    assert_eq!(again()["steps"][0], json!({"action": "update", "target": CONFIG}));
    assert_eq!(exec_as(STRANGER, scratch("source").join(DRIVER)), Ok(true));
    place_binary(BINARY);
    assert_eq!(again()["steps"], json!([{"action": "restart", "target": UNIT}]));
    assert_eq!(again()["changed"], false);
    assert_eq!(container.exec(DRIVER), Ok(true));
}

fn a_name_serves_one_directory() {
    serve();
    installed(&["install", "other"]).exits(2).says("--name");
    installed(&["install", "source", "--name", "second"]).says("already");
    assert!(is_mounted("source") && !fs::exists("/etc/execfs/second.toml").unwrap());
    installed(&["install", "other", "--name", "second"]).exits(0);
    installed(&["uninstall"]).exits(2).says("plugins, second");
    installed(&["uninstall", "sorce"]).exits(1).says("no such mount");

    installed(&["uninstall", "other"]).exits(0);
    assert!(!is_mounted("other"));
    crash();
    assert_eq!(exec_as(NOBODY, scratch("source").join(DRIVER)), Ok(true));
    installed(&["uninstall", "--name", "plugins"]).exits(0);
    assert_eq!(sh("ls /etc/systemd/system"), "");
}

fn a_failure_is_undone() {
    prepare();
    put(scratch("file"), 0o644, "");
    let state = || snapshot("/etc/systemd/system .");
    let before = state();
    installed(&["install", "file"]).exits(2).says("Not a directory");
    installed(&["install", "source", "--allow", "no-such-user"]).exits(2).says("no-such-user");
    let failed = installed(&["install", "source", "new/mnt", "--log", "file/log"]);
    failed.exits(2).says("did not start").says("file/log").says("--log");
    assert_eq!(state(), before);
    assert!(!fs::exists("/etc/execfs").unwrap());
    assert_eq!([property("LoadState"), property("ActiveState")], ["not-found", "inactive"]);
}

fn a_failure_restores_what_was_removed_and_stops_nothing() {
    const TRANSIENT: &str = "/run/systemd/system/execfs@.service";
    let file = fs::File::open(serve().join(DRIVER)).unwrap();
    installed(&["uninstall"]).exits(0);
    let transient = fs::read(TRANSIENT).unwrap();
    let daemon = property("MainPID");
    put(scratch("file"), 0o644, "");
    let install = || installed(&["install", "source", "--log", "file/log"]);
    install().exits(1).says("still serving");
    assert_eq!(property("MainPID"), daemon);

    drop(file);
    wait_for_state("inactive");
    install().exits(2).says("did not start");
    assert_eq!(fs::read(TRANSIENT).unwrap(), transient);

    let in_the_way = format!("/etc/systemd/system/kubelet.service.wants/{UNIT}");
    put(&in_the_way, 0o644, "mine");
    install().exits(1).says("File exists");
    assert_eq!(sh("find /etc/systemd/system ! -type d"), format!("{in_the_way}\n"));
}

fn a_unit_that_hides_the_mount_is_caught() {
    prepare();
    override_service("PrivateTmp=no\nProtectHome=yes");
    installed(&["install", "source"]).exits(1).says("is unmounted");
    assert_eq!(property("ActiveState"), "inactive");
}

fn a_binary_that_others_can_replace_is_refused() {
    prepare();
    place_binary("/opt/a/b/execfs");
    for (weaken, why) in [
        ("chmod 775 /opt/a/b/execfs", "/opt/a/b/execfs has mode 0775"),
        ("chmod 777 /opt/a/b", "/opt/a/b has mode 0777"),
        ("chmod 1777 /opt/a", "/opt/a has mode 1777"),
        ("chown 1234 /opt/a", "/opt/a belongs to uid 1234"),
    ] {
        sh(&format!("chmod -R a-t,go=rx /opt/a; {weaken}"));
        finish(Command::new("/opt/a/b/execfs").args(["install", "source"]))
            .exits(1)
            .says(why)
            .says("install -D");
    }
    assert!(!fs::exists(TEMPLATE).unwrap());
}

fn containers_that_came_first_are_listed() {
    let early = Container::binding(prepare());
    let pid = early.pid();
    installed(&["install", "source"]).exits(0).says(&format!("sleep (pid {pid})"));
    let _late = Container::binding("source");
    let report = installed(&["install", "source", "--json"]).exits(0).json();
    let [holder] = &report["needs_restart"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!((&holder["pid"], &holder["hold"]), (&json!(pid), &json!("bypassing")));
    assert!(holder["restart"].is_string());
    assert_eq!(early.exec(DRIVER), Err(Errno::ACCESS));
}

fn it_needs_root_and_systemd() {
    let copy = scratch("execfs");
    place_binary(&copy);
    for verb in ["install", "uninstall"] {
        let run = || finish(Command::new(&copy).args([verb, "source"]));
        as_user(STRANGER, run).exits(1).says("sudo");
        run().exits(1).says("systemd is not running");
    }
}

fn what_the_mount_will_not_give_is_named_and_a_mount_on_top_is_kept() {
    prepare();
    put("source/a~b/b", 0o4755, program());
    put("source/a~b/settings", 0o644, "");
    sh("chmod 700 source/a~b; mkdir source/c~d; mount -t tmpfs tmpfs source/c~d");
    let run = |verb| finish(Command::new(BINARY).args([verb, "source"]));
    let first = run("install").exits(0).says("a~b/b runs without its setuid");
    let first = first.says("c~d: another filesystem is mounted there");
    assert!(!first.stderr.contains("settings"), "{first:?}");
    run("install").exits(0).says("access = \"read\"").says("a~b/settings");
    run("doctor").says("setuid-ignored");

    sh("mkdir source/.state; mount -t tmpfs tmpfs source/.state; touch source/.state/kept");
    run("uninstall").exits(1).says(".state, and would be unmounted too");
    sh(&format!("systemctl stop {UNIT}; test -e source/.state/kept"));
    run("uninstall").exits(0);
}
