//! The manual's samples are what its commands print on the real node.

use std::fs;

use crate::doctor::finds;
use crate::support::manual::differences;
use crate::support::node::*;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Node] the_samples_are_real_output;
}

const README: &str = "README.md";
const GRANT: &str = "docs/grant-a-driver.md";
const READ: &str = "docs/read-the-log.md";
const UPGRADE: &str = "docs/upgrade.md";

fn the_samples_are_real_output() {
    let mut wrong = String::new();
    let mut check = |command: &str, pages: &[&str]| wrong += &differences(command, pages);
    let driver = format!("{PLUGINS}/{DRIVER}");
    place_binary(BINARY);
    after_restart(false, || ());
    install_as_calico_does(&fs::read(compile("disk", &["-DVERSION=1"])).unwrap());
    look_up_volumes_until("the error", || manager_log().contains("directory nodeagent~uds"));

    check("execfs doctor", &[README, "docs/find-a-fault.md"]);
    check(&format!("execfs why {driver}"), &["docs/doctor.md"]);
    let [finding] = finds(&[], ["no-permission"]);
    let [install, restart] = [0, 1].map(|step| finding["commands"][step].as_str().unwrap());
    check(install, &[GRANT]);
    after_restart(true, || _ = sh(restart));
    wait_until("the first call", || {
        installed(&["log", "--json", "--user=65534"]).stdout.contains(r#""event":"exit""#)
    });
    check("execfs status", &[GRANT]);
    // The probe has the controller manager's grant, which is for its pod alone.
    finds(&["--probe"], []);

    // The controller manager's image has no shell. Its process is paused, so that no exec fails
    // before the `change` line that the summary quotes.
    let manager = sh("pidof kube-controller-manager");
    sh(&format!("kill -STOP {manager}"));
    install_as_calico_does(SCRIPT.as_bytes());
    wait_until("the change", || log_lines(LOG).iter().any(|line| line["change"] == "replaced"));
    sh(&format!("kill -CONT {manager}"));
    look_up_volumes_until("repeated failures", || {
        installed(&["log", "--user=65534", "--failed"]).stdout.contains(" times, until ")
    });
    check("execfs log --summary", &[README, READ]);
    check("execfs log --user 65534", &[READ]);

    place_binary(BINARY);
    check("execfs install", &[UPGRADE]);
    check("execfs install --allow 65534 --allow 4000 --dry-run", &[UPGRADE]);
    check("execfs uninstall", &[UPGRADE]);
    assert!(wrong.is_empty(), "{wrong}");
}

fn install_as_calico_does(driver: &[u8]) {
    let draft = format!("{PLUGINS}/nodeagent~uds/.uds");
    put(&draft, 0o550, driver);
    fs::rename(draft, format!("{PLUGINS}/{DRIVER}")).unwrap();
}

/// The controller manager probes its drivers only when it looks up a pod's volume.
fn look_up_volumes_until(what: &str, mut has_happened: impl FnMut() -> bool) {
    if kubectl(&["get", "pod/web"]).code != Some(0) {
        Pod::with_host_path("web", "/srv").create().run("true");
    }
    eventually(what, || {
        kubectl(&["annotate", "--overwrite", "pod/web", &format!("poke={}", fastrand::u64(..))]);
        has_happened()
    });
}
