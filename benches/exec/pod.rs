//! A pod's start on the node of `tests/e2e/node`, with and without execfs over its plugins.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::json;

use crate::report::{Report, Samples};
use crate::runner::{Need, e2e};
use crate::sides::time;
use crate::support::node::{PLUGINS, Pod, eventually, kubectl};
use crate::support::systemd::{BINARY, place_binary};
use crate::support::*;

/// The argument with which this program runs [`on_node`].
pub const ON_NODE: &str = "--on-node";
const TURNS: usize = 100;
const TURNS_PER_REMOVAL: usize = 10;
const SIGNALS: &str = "/run/started";

pub fn measure(report: &mut Report) {
    if let Some(what) = Need::Node.lacking() {
        return eprintln!("skipped: a pod's start needs {what}");
    }
    fs::copy("../go-driver", "driver").unwrap();
    fs::copy(binary(), "execfs").unwrap();
    fs::copy(env::current_exe().unwrap(), "bench").unwrap();
    finish(Command::new(e2e("node")).args(["env", "EXECFS=./execfs", "./bench", ON_NODE])).exits(0);
    let samples: Samples = serde_json::from_slice(&fs::read("samples").unwrap()).unwrap();
    let turns = samples[0].1.iter().zip(&samples[1].1);
    let mut added: Vec<_> =
        turns.map(|(bare, ours)| ours.as_secs_f64() - bare.as_secs_f64()).collect();
    added.sort_by(f64::total_cmp);
    report.figure("Added to a pod's start, median of the turns", added[TURNS / 2] * 1000.0, "ms");
    report.compare("A pod's start", samples);
}

/// The sides take turns pod by pod, since the node's speed drifts by more than execfs costs.
pub fn on_node() {
    place_binary(BINARY);
    put(Path::new(PLUGINS).join("example~uds/uds"), 0o555, fs::read("driver").unwrap());
    let for_directories =
        |script: &str| sh(&format!("for dir in {PLUGINS} /opt/cni/bin; do {script}; done"));
    for_directories(
        "mkdir -p /run/bare$dir; mount --bind --make-private $dir /run/bare$dir; execfs install $dir",
    );
    let start_bare_pod = || {
        for_directories("mount --bind --make-private /run/bare$dir $dir");
        let elapsed = start_pod();
        for_directories("umount --lazy $dir");
        elapsed
    };
    fs::create_dir(SIGNALS).unwrap();
    let count_pods = || fs::read_dir("/var/lib/kubelet/pods").unwrap().count();
    let static_pods = count_pods();

    let mut samples: Samples = ["bare", "execfs"].map(|name| (name.into(), Vec::new())).into();
    let mut order: [(usize, &dyn Fn() -> Duration); 2] = [(0, &start_bare_pod), (1, &start_pod)];
    for turn in 1..=TURNS {
        fastrand::shuffle(&mut order);
        order.iter().for_each(|&(side, start)| samples[side].1.push(start()));
        if turn % TURNS_PER_REMOVAL == 0 {
            kubectl(&["delete", "pods", "--all"]).exits(0);
            eventually("the pods' removal", || count_pods() == static_pods);
        }
    }
    sh("systemctl stop execfs@plugins execfs@cni");
    for (log, path, verb) in [("plugins", "example~uds/uds", "mount"), ("cni", "host-local", "ADD")]
    {
        let lines = log_lines(format!("/var/log/execfs/{log}.jsonl"));
        let calls = lines.iter().filter(|line| line["path"] == path && line["verb"] == verb);
        let started = calls.filter(|line| line["outcome"] == "started").count();
        assert_eq!(started, TURNS, "{path} {verb}");
    }
    fs::write("samples", serde_json::to_vec(&samples).unwrap()).unwrap();
}

/// From the API server's answer to the container's first command. The pod's status would come up to
/// a second later, at the kubelet's next poll.
fn start_pod() -> Duration {
    let name: &str = format!("pod-{}", fastrand::u32(..)).leak();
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

    pod.create();
    time(|| wait_until(name, || Path::new(SIGNALS).join(name).exists()))
}
