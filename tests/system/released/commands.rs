//! Flags, exit statuses, JSON fields and metrics, as a script or a dashboard relies on them.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::golden::{self, Release, check, check_output};
use crate::support::consumer::StandIn;
use crate::support::*;

suite! {
    [] every_flag_is_accepted, bad_usage_exits_2;
    [Root] a_policy_with_every_key_means_the_same, commands_on_a_mount_give_the_same;
}

const COMMANDS: &str = "mount unmount install uninstall log why doctor trace status check reload suggest demo generate courier write-stop-post";

/// Every key of the latest release. Only recording reads this.
const POLICY: &str = r#"version = 1
name = "flex"
source = "/run/test/source"
mountpoint = "/run/test/mnt"
log = "/run/test/exec.jsonl"
kind = "flexvolume"
read_only = true
allow = [4000, "4001"]
passthrough = false
caller_memory = false
context = "system_u:object_r:container_file_t:s0"

[[grant]]
name = "controller-manager"
users = [65534, "root"]
groups = [3000]
paths = ["nodeagent~uds/uds", "acme~*/[a-n]?s", "./absent/"]
access = "execute"

[[grant]]
groups = 3001
paths = "*/settings.json"
access = "read"

[[grant]]
users = [4002]
paths = ["nodeagent~uds/*"]
pods = ["kube-system/kube-controller-manager-*"]
units = "kubelet.service"
"#;

/// Each flag and each number of arguments in a command's help, as words of a command line.
fn usages(help: &str) -> Vec<String> {
    let (mut usages, mut arguments) = (Vec::new(), Vec::new());
    for line in help.lines().filter(|line| !line.starts_with("        ")).map(str::trim) {
        let words: Vec<_> = line.split([' ', ',']).filter(|word| !word.is_empty()).collect();
        if line.starts_with(['<', '[']) {
            arguments.push("x");
            usages.push(arguments.join(" "));
        }
        let flags = words.iter().take_while(|word| word.starts_with('-'));
        let value = match words.get(flags.clone().count()) {
            Some(&"<TIME>") => " yesterday",
            Some(&"<KIND>") => " cni",
            Some(word) if word.starts_with('<') => " 1",
            _ => "",
        };
        usages.extend(flags.map(|flag| format!("{flag}{value}")));
    }
    usages
}

fn run(line: &str) -> Finished {
    execfs(&line.split_whitespace().collect::<Vec<_>>())
}

fn every_flag_is_accepted() {
    if golden::is_recording() {
        let lines = COMMANDS.split(' ').chain([""]).flat_map(|command| {
            let help = run(&format!("{command} --help")).exits(0).stdout;
            usages(&help)
                .into_iter()
                .map(move |usage| format!("{command} {usage}\n").trim_start().to_owned())
        });
        golden::record("flags.txt", lines.collect::<String>());
    }
    // The words before --help are parsed, and the command does not run.
    run("status --no-such-flag --help").exits(2);
    run("status x x --help").exits(2);
    for line in golden::text("flags.txt").lines() {
        let finished = run(&format!("{line} --help"));
        assert_eq!(finished.code, Some(0), "{line}: {finished:?}");
    }
}

fn check_exits(name: &str, lines: &[&str]) {
    let exits: BTreeMap<_, _> = lines.iter().map(|line| (line, run(line).code)).collect();
    let file = format!("output/{name}.json");
    golden::record_json(&file, &json!(exits));
    let mut released = golden::json(&file);
    if Release::of_this_test() == Release::V1 {
        // That release refused this as bad usage, and it now has a meaning.
        released.as_object_mut().unwrap().remove("doctor --probe");
    }
    golden::assert_compatible(&file, &released, &json!(exits), &[]);
}

fn bad_usage_exits_2() {
    put(scratch("bad.toml"), 0o644, "[[grant");
    check_exits(
        "exits-bad-usage",
        &[
            "",
            "no-such-command",
            "mount",
            "install",
            "why",
            "check",
            "check bad.toml",
            "check absent.toml",
            "log --since never",
            "log --summary --follow",
            "status --json --prometheus",
            "install /srv/plugins --root absent",
        ],
    );
}

fn install_drivers() {
    put("source/nodeagent~uds/uds", 0o550, SCRIPT);
    put("source/nodeagent~uds/settings.json", 0o600, "{}");
    put("source/nodeagent~uds/readme", 0o644, "");
    put("source/acme~nfs/nfs", 0o550, SCRIPT);
    chmod("source/nodeagent~uds", 0o750);
}

fn a_policy_with_every_key_means_the_same() {
    golden::enter_neutral_host();
    install_drivers();
    golden::record("every-key.toml", POLICY);
    put(scratch("policy.toml"), 0o644, golden::read("every-key.toml"));
    // A grant no longer exposes anything, so that list is empty.
    check_output("check", &run("check policy.toml source --json"), &["reason", "exposed"]);

    // `check` shows only the grants. `install` writes the other keys out again.
    put("image/usr/bin/execfs", 0o755, "");
    run("install --config policy.toml --root image").exits(0);
    let written = fs::read_to_string("image/etc/execfs/flex.toml").unwrap();
    check("every-key-installed", &toml::from_str::<Value>(&written).unwrap(), &[]);
}

/// The type of each metric, and each series with its value. Left out are the values that depend on
/// the time or the kernel, and the version.
fn metrics(page: &str) -> Value {
    let mut metrics = json!({});
    for line in page.lines().filter(|line| !line.starts_with("# HELP")) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let Some((name, labels)) = series.trim_end_matches('}').split_once('{') else {
            metrics[series] = json!(value);
            continue;
        };
        let labels = labels.split(',').map(|label| label.split_once('=').unwrap());
        let mut sample: Value = labels.map(|(key, text)| (key, text.trim_matches('"'))).collect();
        let varies = name.ends_with("_time_seconds") || name == "execfs_feature";
        sample["="] = if varies { json!(value.parse::<f64>().is_ok()) } else { json!(value) };
        let mut samples = metrics[name].as_array().cloned().unwrap_or_default();
        samples.push(sample);
        samples.sort_by_key(|sample| {
            let labels = ["state", "hold", "feature", "outcome", "cause"];
            labels.map(|label| sample[label].to_string())
        });
        metrics[name] = json!(samples);
    }
    metrics
}

fn commands_on_a_mount_give_the_same() {
    const VARYING: &[&str] = &[
        "pid",
        "version",
        "mounted",
        "started",
        "time",
        "first",
        "last",
        "id",
        "exe",
        "container",
        "pod_uid",
        "passthrough",
        "resend",
        "exit_status",
        "watching",
        "missing_features",
    ];
    let check_json =
        |name, line: &str| check_output(name, &run(&format!("{line} --json")), VARYING);
    golden::enter_neutral_host();
    install_drivers();
    check_json("status-no-mount", "status");
    check_exits("exits-no-mount", &["status", "status --prometheus", "reload", "unmount"]);

    let mut mount = Mount::granting(&[DRIVER]);
    let manager = StandIn::manager("mnt");
    let call = |path| sh(&format!("{} env {path} init || true", consumer::setpriv(NOBODY)));
    call("mnt/nodeagent~uds/uds");
    mount.wait_for(1, "exec");
    call("mnt/acme~nfs/nfs");
    mount.wait_for(2, "exec");

    check_json("status", "status");
    check("metrics", &metrics(&run("status --prometheus").exits(0).stdout), &["version"]);
    check_json("why-ok", "why mnt/nodeagent~uds/uds");
    check_json("why-refused", "why --user 1234 --group 1234 mnt/nodeagent~uds/uds");
    check_json("why-pid", &format!("why --pid {} /plugins/acme~nfs/absent", manager.pid()));
    check_json("suggest-rehearsed", "suggest --user 65534");
    check_json("doctor", "doctor");
    check_json("reload", "reload --name plugins");
    check_exits(
        "exits-serving",
        &[
            "status",
            "doctor",
            "log",
            "log --failed",
            "log --summary",
            "suggest",
            "check policy.toml",
        ],
    );

    put(scratch("policy.toml"), 0o644, "[[grant");
    check_exits("exits-bad-policy", &["reload", "status"]);
    check_json("status-bad-policy", "status");
    mount.end(Signal::KILL);
    check_json("status-dead", "status");
    drop(manager);
    check_exits("exits-dead", &["status --prometheus", "reload", "unmount /run/test/mnt"]);
}
