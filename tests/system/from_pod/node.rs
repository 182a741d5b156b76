//! The image and the DaemonSet, as someone with no shell on the node uses them.

use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::runner::e2e;
use crate::support::node::*;
use crate::support::*;

suite! {
    [Node, Tool("strip")] with_kubectl_alone;
}

const IMAGE: &str = concat!("localhost/execfs:", env!("CARGO_PKG_VERSION"));
const DOCTOR_POD: [&str; 2] =
    ["--namespace=kube-system", "--selector=app.kubernetes.io/name=execfs-doctor"];
const NETWORK: &str = "/etc/cni/net.d/10-node.conflist";
const IPAM: &str = "/opt/cni/bin/host-local";
const PROVIDER: &str = "/opt/providers/cloud";

fn with_kubectl_alone() {
    prepare_the_node();
    the_daemonset_starts_with_no_pod_network();

    fs::rename(IPAM, "/opt/cni/away").unwrap();
    turns_unready("missing-plugin", IPAM);
    the_manual_shows_this();
    fs::rename("/opt/cni/away", IPAM).unwrap();
    turns_ready();

    chmod(PROVIDER, 0o644);
    turns_unready("not-executable", PROVIDER);
    chmod(PROVIDER, 0o755);
    turns_ready();

    let driver = install_driver("disk", 1);
    turns_unready("no-permission", driver.to_str().unwrap());
    a_broken_node_does_not_stall_a_rollout();
    from_the_error_to_a_grant();
    turns_ready();
    the_pod_gives_the_hosts_answer();

    debug_execfs("uninstall").exits(0).says("is uninstalled");
    assert!(!is_mounted(PLUGINS));
}

fn prepare_the_node() {
    write_provider_file();
    put(PROVIDER, 0o755, program());
    let flags = "--image-credential-provider-bin-dir=/opt/providers \
                 --image-credential-provider-config=/etc/providers.json";
    put("/etc/default/kubelet", 0o644, format!("KUBELET_ARGS=\"{flags}\"\n"));
    sh(&format!(
        "mv {NETWORK} /etc/cni/away; systemctl restart kubelet
         systemd-run --quiet /opt/kube/kube-scheduler --kubeconfig=$KUBECONFIG --secure-port=0 --leader-elect=false
         strip -o execfs {}; {} image.tar execfs; ctr -n k8s.io images import --local image.tar",
        binary().display(),
        e2e("../../systemd/image").display(),
    ));
}

/// With `EXECFS_SHIPPED_PERIODS`, the manifest is applied as it is, and this test takes minutes.
fn the_daemonset_starts_with_no_pod_network() {
    sh(&format!("cp -r {} shipped", e2e("../../kubernetes").display()));
    let container = "/spec/template/spec/containers/0";
    let faster = json!([
        {"op": "replace", "path": format!("{container}/readinessProbe/periodSeconds"), "value": 1},
        {"op": "replace", "path": format!("{container}/args/2"), "value": "--interval=1"},
    ]);
    let patch = json!({"target": {"kind": "DaemonSet"}, "patch": faster.to_string()});
    let patches = Vec::from_iter(env::var_os("EXECFS_SHIPPED_PERIODS").is_none().then_some(patch));
    put(
        "kustomization.yaml",
        0o644,
        json!({"resources": ["shipped"], "patches": patches}).to_string(),
    );

    eventually("the node's trouble", || kubectl(&["get", "nodes"]).stdout.contains("NotReady"));
    kubectl(&["apply", "--validate=false", "--kustomize=."]).exits(0);
    turns_unready("no-network", "/etc/cni/net.d");
    assert_eq!(doctor_pod()["spec"]["containers"][0]["image"], IMAGE);
    // containerd does not notice a file that is moved in.
    fs::copy("/etc/cni/away", NETWORK).unwrap();
    turns_ready();
}

fn the_manual_shows_this() {
    let commands = [
        "kubectl -n kube-system get pods -l app.kubernetes.io/name=execfs-doctor -o wide",
        "kubectl -n kube-system get events --field-selector reason=Unhealthy",
    ];
    let wrong = commands.map(|command| manual::differences(command, &["docs/fleet.md"])).concat();
    assert!(wrong.is_empty(), "{wrong}");
}

fn doctor_pod() -> Value {
    kubectl(&[&["get", "pods", "--output=json"], &DOCTOR_POD[..]].concat()).json()["items"][0]
        .take()
}

fn doctor_log() -> String {
    kubectl(&[&["logs", "--tail=-1"], &DOCTOR_POD[..]].concat()).stdout
}

fn is_ready() -> bool {
    doctor_pod()["status"]["containerStatuses"][0]["ready"] == true
}

#[track_caller]
fn turns_ready() {
    eventually("a ready pod", is_ready);
}

/// `eventually` allows two minutes.
#[track_caller]
fn turns_unready(cause: &str, path: &str) {
    let event = format!("Readiness probe failed: {cause} {path}");
    let has_event = || kubectl(&["get", "events", DOCTOR_POD[0]]).stdout.contains(&event);
    let has_report = || doctor_log().contains(&format!("FAULT    {cause}  {path}\n"));
    eventually(&event, || !is_ready() && has_event() && has_report());
}

/// A rollout waits for no pod if all may be unavailable at once, however many nodes there are.
fn a_broken_node_does_not_stall_a_rollout() {
    let daemonset = ["daemonset/execfs-doctor", DOCTOR_POD[0]];
    let query = "--output=jsonpath={.spec.updateStrategy.rollingUpdate.maxUnavailable}";
    assert_eq!(kubectl(&[&["get", query], &daemonset[..]].concat()).stdout, "100%");
    let old = doctor_pod()["metadata"]["uid"].take();
    kubectl(&[&["rollout", "restart"], &daemonset[..]].concat()).exits(0);
    eventually("a new pod", || {
        ![Value::Null, old.clone()].contains(&doctor_pod()["metadata"]["uid"])
    });
}

/// Its few capabilities hide nothing from it.
fn the_pod_gives_the_hosts_answer() {
    put(format!("{PLUGINS}/README"), 0o600, "");
    let pod = doctor_pod()["metadata"]["name"].take();
    let exec = ["exec", DOCTOR_POD[0], pod.as_str().unwrap(), "--", "execfs", "doctor", "--json"];
    let (in_pod, on_host) = (kubectl(&exec).exits(1).json(), execfs(&["doctor", "--json"]).json());
    let summary = |report: &Value| {
        let fields = |list: &str, keys: &[&str]| -> Vec<Vec<Value>> {
            let entries = report[list].as_array().unwrap().iter();
            entries.map(|entry| keys.iter().map(|&key| entry[key].clone()).collect()).collect()
        };
        (
            fields("findings", &["cause", "path", "remedy"]),
            fields("checks", &["subject", "checked"]),
        )
    };
    assert_eq!(summary(&in_pod), summary(&on_host));
    assert_eq!(in_pod["host"], "node1");
}

fn from_the_error_to_a_grant() {
    let user = Pod::with_driver("user", "disk").create();
    eventually("the error", || manager_log().contains("from directory example~disk"));

    // The default profile is not privileged. The command that it prints is pasted as it is.
    let refusal =
        debug(&format!("node/node1 --profile=general --image={IMAGE} -- execfs doctor --json"));
    let refusal = refusal.exits(2).stdout;
    let (_, options) = refusal.trim_end().split_once("kubectl debug ").expect(&refusal);
    let report = debug(&options.replace(" -it ", " ")).exits(1).json();

    let [install, restart] = &report["findings"][0]["commands"].as_array().unwrap()[..] else {
        panic!("{report:#}")
    };
    let install = install.as_str().unwrap().strip_prefix("execfs ").unwrap();
    assert!(install.ends_with(" --pod 'kube-system/kube-controller-manager-*'"), "{install}");
    let installed = debug_execfs(install).exits(0).says("copy    /usr/local/bin/execfs");
    installed.says("--profile=sysadmin --image=busybox -- nsenter -t 1 -m /bin/sh -l");
    let busybox = "node/node1 --profile=sysadmin --image=node.invalid/busybox:1";
    let restart =
        format!("{busybox} -- nsenter -t 1 -m /bin/sh -l -c '{}'", restart.as_str().unwrap());
    after_restart(true, || _ = debug(&restart).exits(0));
    assert_eq!(user.run("cat /volume/version").exits(0).stdout, "1");
}

fn debug_execfs(arguments: &str) -> Finished {
    debug(&format!("node/node1 --profile=sysadmin --image={IMAGE} -- execfs {arguments}"))
}

/// Runs the real `kubectl debug`. `--attach` can miss the output and the status of a short
/// command, so this asks for both.
fn debug(options: &str) -> Finished {
    let line = format!("kubectl debug --image-pull-policy=Never {options}");
    let created = finish(Command::new("bash").args(["-c", &line])).exits(0).stdout;
    let pod = created.split(' ').find(|word| word.starts_with("node-debugger-")).expect(&created);
    let query = "--output=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}";
    let mut code = None;
    eventually(&line, || {
        code = kubectl(&["get", "pod", pod, query]).stdout.parse().ok();
        code.is_some()
    });
    Finished { code, ..kubectl(&["logs", pod]) }
}
