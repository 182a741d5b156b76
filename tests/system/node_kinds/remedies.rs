//! Faults that only the runtime or the kubelet can tell doctor of, and the remedy for each.

use std::{env, fs};

use serde_json::Value;

use super::settings::*;
use crate::doctor::{findings, finds, follow_all, is_healthy, mentions};
use crate::support::node::*;
use crate::support::*;

pub fn each_cures_its_fault() {
    a_network_that_is_broken_or_hidden();
    a_handler_that_is_not_loaded_or_has_no_shim();
    a_runtime_that_is_frozen();
    a_provider_that_is_refused_unused_or_wrong();
    // Each of these restarts a consumer twice, which takes too long for every run.
    if env::var_os("EXECFS_CASES").is_some() {
        a_runtime_that_is_stopped_or_has_no_cri();
        a_kubelet_that_runs_with_older_settings();
        a_controller_manager_that_exits();
    }
}

/// Waits for a finding, since a consumer logs and reloads in its own time.
#[track_caller]
fn comes(cause: &str) -> Value {
    let mut found = None;
    eventually(cause, || {
        found = findings(&[]).into_iter().find(|finding| finding["cause"] == cause);
        found.is_some()
    });
    found.unwrap()
}

fn a_network_that_is_broken_or_hidden() {
    let former = format!("{NETWORKS}/05-former.conflist");
    write(&former, "{");
    let finding = comes("no-network");
    mentions(&finding, "detail", "unexpected end of JSON input");
    assert_eq!(finding["path"], former);

    write(&former, GOOD_NETWORK.replace("host-local", "mesh"));
    let pod = NetworkPod::create("refused", None);
    assert!(!pod.starts());
    let [failing, hidden] = finds(&[], ["failing-calls", "hidden-network?"]);
    assert_eq!([&failing["path"], &hidden["path"]], ["/opt/cni/bin/mesh", NETWORK]);
    mentions(&failing, "detail", "no agent");
    mentions(&hidden, "remedy", &former);

    // No file changes, so only the next pod shows the cure.
    put("/run/mended", 0o644, "");
    drop(pod);
    assert!(NetworkPod::create("admitted", None).starts());
    finds(&[], ["hidden-network?"]);
    sh(&format!("rm {former} /run/mended"));
    eventually("the reload", || findings(&[]).is_empty());
}

fn a_handler_that_is_not_loaded_or_has_no_shim() {
    let table = "runtime_type = 'io.containerd.other.v2'";
    write(CONTAINERD, containerd_config("", Some(table)));
    follow_all(&finds(&[], ["needs-restart?"])[0]);
    mentions(
        &finds(&[], ["missing-plugin"])[0],
        "detail",
        "containerd-shim-other-v2, is in none of",
    );
    put("/usr/local/sbin/containerd-shim-other-v2", 0o644, fs::read(SHIM).unwrap());
    follow_all(&finds(&[], ["not-executable"])[0]);
    is_healthy();
}

fn a_runtime_that_is_frozen() {
    freeze(sh("systemctl show --value --property=MainPID containerd").trim().parse().unwrap());
    follow_all(&finds(&[], ["hung"])[0]);
    is_healthy();
}

fn a_provider_that_is_refused_unused_or_wrong() {
    // Only the kubelet knows that it wants this line, and its error quotes the whole file.
    let providers = GOOD_PROVIDERS.replace("registry.invalid", "node.invalid, registry.invalid/*");
    write(PROVIDERS, providers.split_once('\n').unwrap().1);
    assert!(!restart_kubelet());
    let finding = comes("consumer-failing");
    mentions(&finding, "detail", "'apiVersion' is missing");
    assert!(!finding.to_string().contains("hunter2"));
    write(PROVIDERS, &providers);
    after_restart(false, || follow_all(&finding));
    mentions(&finds(&[], ["bad-configuration?"])[0], "remedy", "to registry.invalid/,");

    assert!(NetworkPod::create("anonymous", None).starts());
    let finding = comes("bad-reply");
    assert_eq!(finding["path"], "/opt/acme/acme");
    assert!(!finding.to_string().contains("hunter2"));
    let reply = serde_json::json!({
        "kind": "CredentialProviderResponse",
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "cacheKeyType": "Registry",
    });
    put("/opt/acme/acme", 0o755, format!("#!/bin/sh\ncat >/dev/null; echo '{reply}'\n"));
    write(PROVIDERS, providers.replace("/*", "/"));
    is_healthy();
}

fn a_runtime_that_is_stopped_or_has_no_cri() {
    sh("systemctl stop containerd");
    follow_all(&finds(&[], ["consumer-failing"])[0]);
    is_healthy();

    write(
        CONTAINERD,
        containerd_config("", None)
            .replace("pause:1'", "pause:1'\ncontainerd.default_runtime_name = 'none'"),
    );
    assert!(!restart_containerd());
    let finding = comes("consumer-failing");
    mentions(&finding, "detail", "no corresponding runtime configured");
    write(CONTAINERD, containerd_config("", None));
    follow_all(&finding);
    is_healthy();
}

fn a_kubelet_that_runs_with_older_settings() {
    write(KUBELET_ARGUMENTS, "");
    after_restart(false, || follow_all(&finds(&[], ["needs-restart?"])[0]));
    is_healthy();

    let unused = "/var/lib/kubelet/credential-provider";
    sh(&format!("cp -a /opt/acme {unused}"));
    mentions(&finds(&[], ["wrong-directory?"])[0], "remedy", &format!("bin-dir={unused}"));
    write(KUBELET_ARGUMENTS, PROVIDER_FLAGS.replace("/opt/acme", unused));
    assert!(restart_kubelet());
    is_healthy();

    // The same directory comes back at the end, so that the controller manager still agrees.
    for (old, new) in [("volumeplugins", "moved"), ("moved", "volumeplugins")] {
        sh(&format!("sed -i s/{old}/{new}/ /etc/kubernetes/kubelet.yaml"));
        after_restart(false, || follow_all(&finds(&[], ["needs-restart?"])[0]));
        is_healthy();
    }
}

fn a_controller_manager_that_exits() {
    let manifest = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
    let good = fs::read_to_string(manifest).unwrap();
    write(manifest, good.replace("--secure-port", "--no-such-flag"));
    mentions(&comes("consumer-failing"), "detail", "unknown flag: --no-such-flag");
    after_restart(false, || _ = write(manifest, good));
    is_healthy();
}
