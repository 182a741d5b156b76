//! Running `install` again: it keeps what it is not told to change, and takes up a new binary.

use std::fs;

use rustix::io::Errno;
use serde_json::{Value, json};

use super::snapshot;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    []
        only_the_named_setting_changes,
        a_corrected_kind_keeps_a_chosen_grant_and_drops_the_default,
        an_uninstall_forgets_only_the_layout,
        an_unclear_upgrade_is_refused;
    [Root, Systemd] every_mount_gets_the_new_binary_and_keeps_its_policy;
}

const POLICY: &str = "image/etc/execfs/flex.toml";
const NARROW: &str = "grant default: uid 1234 may execute */*, only in the pod a/b";

fn in_image(arguments: &str) -> Finished {
    put(scratch("image/opt/bin/execfs"), 0o755, "");
    execfs(&Vec::from_iter(arguments.split(' ').chain(["--root", "image"])))
}

/// The settings that go, and those that come.
#[track_caller]
fn changes(arguments: &str) -> Value {
    let report = in_image(&format!("{arguments} --json")).exits(0).json();
    let change = &report["policy_changes"][0];
    json!([change["removed"], change["added"]])
}

/// With every setting off its default. /opt/cni/bin would be taken for a CNI directory.
fn install_with_every_option() {
    let first = changes(
        "install /opt/cni/bin /run/shown --name flex --kind flexvolume --allow 1234 --pod a/b \
         --log /srv/log --read-only --no-passthrough --no-caller-memory --context a:b:c:s0",
    );
    assert_eq!(first, json!([[], [NARROW]]));
}

fn only_the_named_setting_changes() {
    install_with_every_option();
    let before = snapshot("image/etc");
    for same in ["", " /opt/cni/bin", " /run/shown", " /opt/cni/bin/ /run/shown", " --name flex"] {
        let report = in_image(&format!("install{same} --json")).exits(0).json();
        assert_eq!((&report["steps"], &report["policy_changes"]), (&json!([]), &json!([])));
    }
    for (option, removed, added) in [
        ("--allow 7", NARROW, NARROW.replace("1234", "7")),
        ("--pod c/*", NARROW, NARROW.replace("a/b", "c/*")),
        ("--log /srv/other", "log: /srv/log", "log: /srv/other".into()),
        ("--context d:e:f:s0", "context: a:b:c:s0", "context: d:e:f:s0".into()),
    ] {
        let command = format!("install /opt/cni/bin {option} --dry-run");
        assert_eq!(changes(&command), json!([[removed], [added]]));
        in_image(&command).says(&format!("- {removed}\n")).says(&format!("+ {added}\n"));
    }
    assert_eq!(snapshot("image/etc"), before);

    in_image("install --allow 7").exits(0).says("+ grant default: uid 7");
    assert!(fs::read_to_string(POLICY).unwrap().contains("users = [7]\npods = [\"a/b\"]"));
}

fn a_corrected_kind_keeps_a_chosen_grant_and_drops_the_default() {
    in_image("install /srv/guessed").exits(0);
    let default = "grant default: uid 65534 may execute */*";
    let corrected = changes("install /srv/guessed --kind cni");
    assert_eq!(corrected, json!([["kind: flexvolume", default], ["kind: cni"]]));

    in_image("install /srv/chosen --name flex --allow 1234 --pod a/b").exits(0);
    let added = &changes("install /srv/chosen --kind cni")[1];
    assert_eq!(*added, json!(["kind: cni", NARROW.replace("*/*", "*")]));
}

fn an_uninstall_forgets_only_the_layout() {
    install_with_every_option();
    in_image("uninstall").exits(0);
    assert_eq!(changes("install /opt/cni/bin /run/shown --dry-run"), json!([null, null]));
    let removed = ["mountpoint: /run/shown", "read_only: true"];
    let added = ["mountpoint: /opt/cni/bin", "read_only: false"];
    assert_eq!(changes("install /opt/cni/bin"), json!([removed, added]));
}

fn an_unclear_upgrade_is_refused() {
    in_image("install").exits(2).says("nothing to upgrade");
    install_with_every_option();
    in_image("install /srv/second --kind cni").exits(0);
    sh("cp -a image/etc before");
    in_image("install --allow 7").exits(2).says("--name with one of cni, flex");
    in_image("install --name flux").exits(2).says("no policy is named flux");
    in_image("install --name cni --pod a/b").exits(2).says("--allow");
    sh("diff -r --no-dereference before image/etc");

    // To go on would leave the grant wider than the command says.
    sh(&format!("echo '# edited' >>{POLICY}"));
    in_image("install /opt/cni/bin --pod another/pod").exits(2).says("cannot narrow");
    sh(&format!("sed -i /^pods/d {POLICY}"));
    in_image("install /opt/cni/bin --pod a/b").exits(2).says("cannot narrow");

    // Nobody knows which directory a broken policy is for, so no new one may take its place.
    sh(&format!("echo 'users = [' >>{POLICY}"));
    in_image("install /opt/cni/bin --kind flexvolume").exits(2).says("flex.toml");
    assert_eq!(sh("ls image/etc/execfs"), "cni.toml\nflex.toml\n");
}

fn every_mount_gets_the_new_binary_and_keeps_its_policy() {
    let driver = prepare().join(DRIVER);
    installed(&["install", "source", "--pod", "kube-system/manager"]).exits(0);
    installed(&["install", "networks", "--kind", "cni"]).exits(0);
    let policies = snapshot("/etc/execfs");
    let replaced = || {
        let status = installed(&["status", "--json"]).exits(0).json();
        let mounts = status["mounts"].as_array().unwrap().iter();
        mounts.filter(|mount| mount["daemon"]["binary_replaced"] == true).count()
    };

    // A package unlinks the old binary. An operator may keep it under another name.
    for keep_the_old in ["true", "mv $0 $0.old"] {
        assert_eq!(replaced(), 0);
        sh(&keep_the_old.replace("$0", BINARY));
        place_binary(BINARY);
        assert_eq!(replaced(), 2);
        installed(&["status"]).says("has been replaced").says("execfs install --name cni");

        let findings = crate::doctor::findings(&[]);
        let warnings = findings.iter().filter(|finding| finding["cause"] == "replaced-binary");
        let remedies = Vec::from_iter(warnings.map(|warning| &warning["commands"][0]));
        assert_eq!(remedies, ["execfs install --name cni", "execfs install --name plugins"]);

        let restart = |unit| json!({"action": "restart", "target": unit});
        let report = installed(&["install", "--json"]).exits(0).json();
        assert_eq!(report["steps"], json!([restart("execfs@cni.service"), restart(UNIT)]));
    }
    assert_eq!(replaced(), 0);
    installed(&["install", "source"]).exits(0).says("nothing had to change");
    assert_eq!(snapshot("/etc/execfs"), policies);
    assert_eq!(exec_as(NOBODY, driver), Err(Errno::ACCESS));
}
