//! doctor, on drivers that a real kubelet starts and that then do not work.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::doctor::{findings, finds, follow_all};
use crate::support::node::*;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Node] doctor_names_five_ways_to_break_a_driver;
}

/// A driver for the kubelet alone, which runs `commands` first. The image has no shell.
fn install_script(name: &str, commands: &str) {
    let directory = Path::new(PLUGINS).join(format!("example~{name}"));
    let script = SCRIPT.replace("\necho", &format!("\n{commands}\necho"));
    put(directory.join(".draft"), 0o555, script);
    fs::rename(directory.join(".draft"), directory.join(name)).unwrap();
}

/// Waits until plain `doctor` has just these faults for the kubelet, as `DRIVER CAUSE`.
#[track_caller]
fn kubelet_has_faults(expected: &[&str]) {
    let mut last = Vec::new();
    eventually(&format!("{expected:?}"), || {
        let mut findings = findings(&[]);
        findings.retain(|finding| {
            finding["severity"] == "fault" && finding["consumer"]["unit"] == "kubelet.service"
        });
        let name = |finding: &Value| {
            let driver = finding["path"].as_str().unwrap().rsplit('/').next().unwrap();
            format!("{driver} {}", finding["cause"].as_str().unwrap())
        };
        let mut faults = Vec::from_iter(findings.iter().map(name));
        faults.sort();
        if faults != last {
            println!("{faults:?}");
            last = faults;
        }
        last == expected
    });
}

fn doctor_names_five_ways_to_break_a_driver() {
    place_binary(BINARY);
    install_driver("disk", 1);
    installed(&["install", PLUGINS]).exits(0);
    write_unit("kubelet.service.d/memory.conf", "[Service]\nMemoryMax=400M\nOOMPolicy=continue\n");
    let [of_manager, _] = finds(&[], ["bypassing-mount", "no-permission"]);
    after_restart(true, || {
        follow_all(&of_manager);
        systemctl(&["restart", "kubelet"]).exits(0);
    });
    install_script("script", "");

    let pods = [("disk", "disk"), ("script", "script")]
        .map(|(pod, driver)| Pod::with_driver(pod, driver).create());
    pods.iter().for_each(|pod| _ = pod.run("true"));
    let [noise] = finds(&[], ["missing-interpreter?"]);
    assert_eq!(noise["consumer"]["pod"], "kube-system/kube-controller-manager-node1");

    let in_mount = |commands: &str| format!("if [ $1 = mount ]; then {commands}; fi");
    install_script("exits", &in_mount("exit 3"));
    install_script("grows", &in_mount("echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero"));
    install_script("noisy", "echo 'warning: no config'");
    sh(&format!(
        "echo 'int f(void) {{ return 0; }}' | cc -shared -fPIC -o libgone.so -xc -
         echo 'int f(void); int main(void) {{ return f(); }}' | cc -o linked -xc - -L. -lgone
         install -D linked {PLUGINS}/example~linked/linked"
    ));
    for name in ["exits", "grows"] {
        Pod::with_driver(name, name).create();
    }
    let mut faults = vec![
        "exits failing-calls",
        "grows oom-killed",
        "linked missing-library",
        "noisy retry-storm",
    ];
    kubelet_has_faults(&faults);

    // This comes last, since the kubelet then looks up no volume.
    install_script("blocks", "exec sleep infinity");
    faults.insert(0, "blocks hung");
    kubelet_has_faults(&faults);
}
