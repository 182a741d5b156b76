//! Debian's CNI plugins under containerd, and a credential provider under the kubelet.

mod random;
mod remedies;
mod settings;

use std::fs;

use serde_json::{Value, json};

use self::settings::NETWORK;
use crate::doctor::{finds, follow_all, is_healthy, mentions};
use crate::support::node::*;
use crate::support::systemd::*;
use crate::support::trace::Trace;
use crate::support::*;

suite! {
    [Node] networks_and_credentials;
}

const IPAM: &str = "/opt/cni/bin/host-local";

fn networks_and_credentials() {
    place_binary(BINARY);
    finds(&["--probe"], []);
    settings::prepare();
    random::doctor_agrees_with_the_node();
    remedies::each_cures_its_fault();
    installed(&["install", "/opt/cni/bin"]).exits(0).says("execfs@cni.service is serving");
    is_healthy();
    pods_get_addresses_while_the_daemon_is_killed();
    doctor_names_each_fault_of_a_plugin();
    a_missing_provider_stops_the_kubelet();
}

fn pod(name: &'static str) -> Pod {
    Pod::new(name, json!({"emptyDir": {}})).create()
}

fn address_of(pod: &Pod) -> String {
    kubectl(&["get", "pod", pod.name, "--output=jsonpath={.status.podIP}"]).stdout
}

fn pods_get_addresses_while_the_daemon_is_killed() {
    let daemon = || sh("systemctl show --value --property=MainPID execfs@cni");
    let pod = pod("first");
    eventually("an address", || {
        let killed = daemon();
        sh("systemctl kill --kill-whom=main --signal=KILL execfs@cni");
        wait_until("a new daemon", || {
            daemon() != killed && systemctl(&["is-active", "execfs@cni"]).code == Some(0)
        });
        address_of(&pod).starts_with("198.51.100.")
    });
    let events = kubectl(&["get", "events", "--field-selector=involvedObject.name=first"]).stdout;
    assert!(!events.contains("FailedCreatePodSandBox"), "{events}");
    let is_add = |line: &Value| line["path"] == "host-local" && line["verb"] == "ADD";
    wait_until("the ADD", || log_lines("/var/log/execfs/cni.jsonl").iter().any(is_add));
    installed(&["status"]).exits(0).says("containerd");
}

fn doctor_names_each_fault_of_a_plugin() {
    let (good, network) = (fs::read(IPAM).unwrap(), fs::read_to_string(NETWORK).unwrap());
    fs::remove_file(IPAM).unwrap();
    assert_eq!(finds(&[], ["missing-plugin"])[0]["path"], IPAM);

    let mut foreign = good.clone();
    foreign[18..20].copy_from_slice(&libc::EM_S390.to_le_bytes());
    put(IPAM, 0o755, foreign);
    finds(&[], ["wrong-architecture"]);

    let mut unlinked = good.clone();
    let name = good.windows(10).position(|bytes| bytes == b"libc.so.6\0").unwrap();
    unlinked[name + 3] = b'q';
    put(IPAM, 0o755, unlinked);
    mentions(&finds(&[], ["missing-library"])[0], "detail", "libq.so.6");

    put(IPAM, 0o755, good);
    let trace = Trace::start(&["--json"]);
    fs::write(NETWORK, network.replace("1.0.0", "0.9.0")).unwrap();
    finds(&["--probe"], ["unsupported-version"]);
    let pod = pod("second");
    let failed_add =
        || trace.calls().into_iter().find(|call| call["verb"] == "ADD" && call["status"] == 1);
    eventually("a failed ADD", || failed_add().is_some());
    let call = failed_add().unwrap();
    assert_eq!(call["cause"], "unsupported-version", "{call}");
    mentions(&call, "stdout", "incompatible CNI versions");
    trace.stop();

    fs::write(NETWORK, network).unwrap();
    kubectl(&["delete", "pod", pod.name, "--wait=false"]).exits(0);
}

fn a_missing_provider_stops_the_kubelet() {
    write_provider_file();
    put("/opt/providers/README", 0o644, "");
    let flags = "--image-credential-provider-bin-dir=/opt/providers \
                 --image-credential-provider-config /etc/providers.json";
    put("/etc/default/kubelet", 0o644, format!("KUBELET_ARGS=\"{flags}\"\n"));
    // So that it has no process when doctor looks.
    put("/etc/systemd/system/kubelet.service.d/wait.conf", 0o644, "[Service]\nRestartSec=1h\n");
    sh("systemctl daemon-reload; systemctl restart kubelet");
    let state = || sh("systemctl show --value --property=SubState kubelet");
    eventually("the kubelet's exit", || state().trim() == "auto-restart");

    let only = ["--kind", "credential-provider"];
    let is_missing = |found: &Value| {
        found["path"] == "/opt/providers/cloud" && found["consumer"]["pid"].is_null()
    };
    assert!(crate::doctor::findings(&[]).iter().any(is_missing));
    mentions(&finds(&only, ["missing-plugin", "consumer-failing"])[1], "detail", "did not exist");
    put("/opt/providers/cloud", 0o644, program());
    follow_all(&finds(&only, ["not-executable", "consumer-failing"])[0]);

    installed(&["install", "/opt/providers"]).exits(0).says("execfs@credential-providers.service");
    sh("systemctl restart kubelet");
    after_restart(false, || ());
    finds(&only, []);
}
