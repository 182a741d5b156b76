//! Damages the networks, the runtime's settings and the providers' file at random, and mends them.
//! doctor must exit with 0 exactly when a pod starts and the kubelet stays up.
//!
//! `EXECFS_CASES` says how many rounds to run, and `EXECFS_SEED` gives the seed of the first.

use std::collections::BTreeMap;
use std::{env, fs};

use fastrand::Rng;

use super::settings::*;
use crate::support::*;

/// What a round does to one file. Some of these do no harm, and the node decides which.
#[derive(Clone, Copy, Debug)]
enum Edit {
    /// Replaces a part of the network's file.
    Network(&'static str, &'static str),
    /// Another file in the networks' directory, with the network's text after that replacement.
    OtherNetwork(&'static str, &'static str, &'static str),
    NoNetwork,
    /// Lines in containerd's `cni` table.
    Cni(&'static str),
    /// Replaces a part of containerd's file.
    Containerd(&'static str, &'static str),
    /// The table of the handler that the pod then uses.
    Handler(&'static str),
    Providers(&'static str, &'static str),
    Flags(&'static str, &'static str),
}

const EDITS: &[Edit] = &[
    Edit::Network("host-local", "absent"),
    Edit::Network("host-local", "mesh"),
    Edit::Network("\"node\"", "\"my net\""),
    Edit::Network("\"1.0.0\"", "1.0"),
    Edit::Network("1.0.0", "0.9.0"),
    Edit::Network("1.0.0", "0.4.0"),
    Edit::Network("/24", "/33"),
    Edit::Network("}]}", "}]"),
    Edit::Network("{\"cni", "\u{feff}{\"cni"),
    Edit::Network("\"type\"", "\"Type\""),
    Edit::Network("\"plugins\"", "\"Plugins\""),
    Edit::Network("\n", "\r\n"),
    Edit::OtherNetwork("05-old.conflist", "host-local", "absent"),
    Edit::OtherNetwork("05-old.conflist", "100.0", "100.128"),
    Edit::OtherNetwork("05-old.conflist", "\"node\"", "\"old\""),
    Edit::OtherNetwork("05-old.conf", "", ""),
    Edit::OtherNetwork("05-old.conflist.bak", "host-local", "absent"),
    Edit::OtherNetwork("20-new.conflist", "host-local", "absent"),
    Edit::OtherNetwork("20-new.json", "{", "["),
    Edit::NoNetwork,
    Edit::Containerd("/opt/cni/bin", "/opt/none"),
    Edit::Containerd("/opt/cni/bin", "/opt/cni/../cni/bin/"),
    Edit::Cni("bin_dirs = ['/opt/cni/bin', '/opt/more']"),
    Edit::Cni("conf_dir = '/etc/cni/none'"),
    Edit::Cni("conf_dir = 7"),
    Edit::Cni("unknown = true"),
    Edit::Containerd("version = 2", "version = 2\nx = ["),
    Edit::Containerd(
        "version = 2",
        "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']",
    ),
    Edit::Containerd("version = 2", "version = 2\nimports = ['/etc/containerd/none.d/*.toml']"),
    Edit::Containerd("pause:1'", "pause:1'\ncontainerd.default_runtime_name = 'none'"),
    Edit::Containerd("true}", "true, BinaryName = '/opt/none/runc'}"),
    Edit::Handler("runtime_type = 'io.containerd.absent.v2'"),
    Edit::Handler("runtime_type = 'io.containerd.runc.v2'\noptions = {SystemdCgroup = true}"),
    Edit::Handler("runtime_type = 'io.containerd.runc.v2'\noptions = {BinaryName = 'crun-absent'}"),
    Edit::Handler("runtime_type = 'io.containerd.runc.v2'\noptions = {BinaryName = '/bin/false'}"),
    Edit::Handler("runtime_type = 'io.containerd.runc.v2'\nruntime_path = '/bin/false'"),
    Edit::Handler("runtime_type = 'io.containerd.runc.v2'\nruntime_path = '/etc/hostname'"),
    Edit::Handler("runtime_type = 'io.containerd.runc.v2'\ncni_conf_dir = '/etc/cni/none'"),
    Edit::Providers("apiVersion: kubelet.config.k8s.io/v1\n", ""),
    Edit::Providers("12h", "1d"),
    Edit::Providers("12h", "1h30m"),
    Edit::Providers("name: acme", "name: absent"),
    Edit::Providers("env:", "environment:"),
    Edit::Providers("env:", "env: []\n  env:"),
    Edit::Providers("hunter2}]", "hunter2}"),
    Edit::Providers("registry.invalid", "'registry.invalid:*'"),
    Edit::Providers("registry.invalid", "registry.invalid/*"),
    Edit::Providers("apiVersion: kubelet", "\u{feff}---\napiVersion: kubelet"),
    Edit::Providers("\n", "\r\n"),
    Edit::Providers("defaultCacheDuration: 12h", "<<: {defaultCacheDuration: 12h}"),
    Edit::Flags("/opt/acme", "/opt/none"),
    Edit::Flags("--image-credential-provider-bin-dir=/opt/acme", ""),
    Edit::Flags("/etc/providers.yaml", "/etc/none.yaml"),
];

pub fn doctor_agrees_with_the_node() {
    let setting = |name| env::var(name).ok().map(|number| number.parse::<u64>().expect(name));
    let mut node = Node { has_runtime: true, has_kubelet: true };
    let (mut story, mut wrong_seeds) = (String::new(), Vec::new());
    let seeds =
        (setting("EXECFS_SEED").unwrap_or(0)..).take(setting("EXECFS_CASES").unwrap_or(2) as usize);
    for seed in seeds {
        let mut random = Rng::with_seed(seed);
        let count = *random.choice(&[0, 1, 1, 1, 1, 2]).unwrap();
        let edits = Vec::from_iter((0..count).map(|_| *random.choice(EDITS).unwrap()));
        let class = edits.iter().any(|edit| matches!(edit, Edit::Handler(_))).then_some("other");
        let pod = node.set(&edits).then(|| NetworkPod::create(&format!("seed-{seed}"), class));
        let works = pod.as_ref().is_some_and(NetworkPod::starts);
        let report = execfs(&["doctor"]);
        let faults = Vec::from_iter(
            report
                .stdout
                .lines()
                .filter_map(|line| line.strip_prefix("FAULT")?.split_whitespace().next()),
        );
        story += &format!("seed {seed}: {edits:?}: works: {works}, faults: {faults:?}\n");
        if report.code != Some((!works).into()) || report.stdout.contains("hunter2") {
            story += &format!("doctor is wrong:\n{}", report.stdout);
            wrong_seeds.push(seed);
        }
        // So that a long run can be watched.
        fs::write("rounds", &story).unwrap();
    }
    assert!(
        wrong_seeds.is_empty(),
        "{story}\nto see one again, set EXECFS_SEED to one of {wrong_seeds:?}"
    );
    assert!(node.set(&[]));
}

struct Node {
    has_runtime: bool,
    has_kubelet: bool,
}

impl Node {
    /// Mends the last round's edits and makes these. Returns whether both consumers then run.
    fn set(&mut self, edits: &[Edit]) -> bool {
        let mut networks = BTreeMap::from([("10-node.conflist", GOOD_NETWORK.to_owned())]);
        let (mut cni, mut handler, mut replacement) = ("", None, ("", ""));
        let (mut providers, mut flags) = (GOOD_PROVIDERS.to_owned(), PROVIDER_FLAGS.to_owned());
        for &edit in edits {
            match edit {
                Edit::Network(old, new) => {
                    _ = networks.insert("10-node.conflist", GOOD_NETWORK.replace(old, new))
                }
                Edit::OtherNetwork(name, old, new) => {
                    _ = networks.insert(name, GOOD_NETWORK.replace(old, new))
                }
                Edit::NoNetwork => networks.clear(),
                Edit::Cni(lines) => cni = lines,
                Edit::Containerd(old, new) => replacement = (old, new),
                Edit::Handler(table) => handler = Some(table),
                Edit::Providers(old, new) => providers = providers.replace(old, new),
                Edit::Flags(old, new) => flags = flags.replace(old, new),
            }
        }
        for (name, text) in &networks {
            write(format!("{NETWORKS}/{name}"), text);
        }
        for entry in fs::read_dir(NETWORKS).unwrap().map(Result::unwrap) {
            if !networks.contains_key(entry.file_name().to_str().unwrap()) {
                fs::remove_file(entry.path()).unwrap();
            }
        }
        // A kubelet that has lost its runtime takes long to try again.
        let had_runtime = self.has_runtime;
        if write(CONTAINERD, containerd_config(cni, handler).replace(replacement.0, replacement.1))
        {
            self.has_runtime = restart_containerd();
        }
        if write(PROVIDERS, providers) | write(KUBELET_ARGUMENTS, flags)
            || !had_runtime
            || !self.has_kubelet
        {
            self.has_kubelet = restart_kubelet();
        }
        self.has_runtime && self.has_kubelet
    }
}
