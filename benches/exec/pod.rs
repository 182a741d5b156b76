//! A pod's start on the node of `tests/e2e/node`, with and without execfs over its plugins.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::json;

use crate::report::{Report, Samples};
use crate::runner::{Need, e2e};
use crate::sides::time;
use crate::support::node::{PLUGINS, Pod, eventually};
use crate::support::systemd::{BINARY, installed, place_binary};
use crate::support::*;

/// The argument with which this program runs [`on_node`].
pub const ON_NODE: &str = "--on-node";
const TURNS: usize = 10;
const PER_TURN: usize = 3;
const SIGNALS: &str = "/run/started";

pub fn measure(report: &mut Report) {
    if let Some(what) = Need::Node.lacking() {
        return eprintln!("skipped: a pod's start needs {what}");
    }
    fs::copy("../go-driver", "driver").unwrap();
    fs::copy(binary(), "execfs").unwrap();
    fs::copy(env::current_exe().unwrap(), "bench").unwrap();
    finish(Command::new(e2e("node")).args(["env", "EXECFS=./execfs", "./bench", ON_NODE])).exits(0);
    report.compare("A pod's start", serde_json::from_slice(&fs::read("samples").unwrap()).unwrap());
}

pub fn on_node() {
    place_binary(BINARY);
    put(Path::new(PLUGINS).join("example~uds/uds"), 0o555, fs::read("driver").unwrap());
    for directory in [PLUGINS, "/opt/cni/bin"] {
        installed(&["install", directory]).exits(0);
    }
    fs::create_dir(SIGNALS).unwrap();
    start_pod();

    let mut samples: Samples = ["bare", "execfs"].map(|name| (name.into(), Vec::new())).into();
    let mut order = [(0, "stop"), (1, "start")];
    for _ in 0..TURNS {
        fastrand::shuffle(&mut order);
        for (side, action) in order {
            sh(&format!("systemctl {action} execfs@plugins execfs@cni; systemctl reset-failed"));
            samples[side].1.extend((0..PER_TURN).map(|_| start_pod()));
        }
    }
    sh("systemctl stop execfs@plugins execfs@cni");
    for (log, path, verb) in [("plugins", "example~uds/uds", "mount"), ("cni", "host-local", "ADD")]
    {
        let lines = log_lines(format!("/var/log/execfs/{log}.jsonl"));
        let calls = lines.iter().filter(|it| it["path"] == path && it["verb"] == verb);
        let started = calls.filter(|it| it["outcome"] == "started").count();
        assert_eq!(started, 1 + TURNS * PER_TURN, "{path} {verb}");
    }
    fs::write("samples", serde_json::to_vec(&samples).unwrap()).unwrap();
}

/// From the API server's answer to the container's first command. The pod's status would come up to
/// a second later, at the kubelet's next poll. Returns when the pod is gone again.
fn start_pod() -> Duration {
    let name = format!("pod-{}", fastrand::u32(..)).leak();
    let mut pod = Pod::with_driver(name, "uds");
    let container = &mut pod.spec["containers"][0];
    container["args"][1] = format!("touch /started/{name}; exec sleep infinity").into();
    container["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "s", "mountPath": "/started"}));
    pod.spec["volumes"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "s", "hostPath": {"path": SIGNALS}}));

    let count_pods = || fs::read_dir("/var/lib/kubelet/pods").unwrap().count();
    let (before, pod) = (count_pods(), pod.create());
    let elapsed = time(|| wait_until(pod.name, || Path::new(SIGNALS).join(pod.name).exists()));
    pod.delete();
    eventually("the pod's removal", || count_pods() == before);
    elapsed
}
