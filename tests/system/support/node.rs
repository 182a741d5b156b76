//! The real node of `e2e/node`, for tests that need `Node`. They run inside it, as root.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::{Value, json};

use super::{Finished, chmod, compile, finish, put, sh};

/// The plugin directory of the kubelet, and the controller manager's hostPath.
pub const PLUGINS: &str = "/var/lib/kubelet/volumeplugins";

/// 1, and then 2 after [`reboot`].
pub fn boot() -> u32 {
    env::var("NODE_BOOT").unwrap().parse().unwrap()
}

/// Shuts the node down in order, boots it, and runs the test again from its start.
pub fn reboot() -> ! {
    std::process::exit(133)
}

/// Polls slowly, since most checks start a large program.
#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !check() {
        let events = || kubectl(&["get", "events", "--all-namespaces"]).stdout;
        assert!(Instant::now() < deadline, "gave up waiting for {what}:\n{}", events());
        thread::sleep(Duration::from_millis(250));
    }
}

pub fn kubectl(arguments: &[&str]) -> Finished {
    finish(Command::new("kubectl").args(arguments))
}

/// Builds `fixtures/disk.c`, and installs it as Calico does: mode 0550, by a rename.
/// Its name in a pod is `example/NAME`.
pub fn install_driver(name: &str, version: u32) -> PathBuf {
    let directory = Path::new(PLUGINS).join(format!("example~{name}"));
    let draft = directory.join(".draft");
    put(&draft, 0o600, fs::read(compile("disk", &[&format!("-DVERSION={version}")])).unwrap());
    chmod(&draft, 0o550);
    fs::rename(draft, directory.join(name)).unwrap();
    directory.join(name)
}

/// Writes `/etc/providers.json`, which names one credential provider, `cloud`.
pub fn write_provider_file() {
    let provider = json!({
        "name": "cloud",
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": ["registry.invalid"],
        "defaultCacheDuration": "1h",
    });
    let version = "kubelet.config.k8s.io/v1";
    let file =
        json!({"apiVersion": version, "kind": "CredentialProviderConfig", "providers": [provider]});
    put("/etc/providers.json", 0o600, file.to_string());
}

/// The controller manager's pid, while it runs.
pub fn manager() -> Option<u32> {
    finish(Command::new("pgrep").args(["-u65534", "kube-controller"])).stdout.trim().parse().ok()
}

/// What every run of the controller manager has logged.
pub fn manager_log() -> String {
    sh("cat /var/log/pods/kube-system_kube-controller-manager-*/*/*.log")
}

/// Calls `restart`, and waits until the kubelet and the controller manager each have a watch.
/// With `is_manager_new`, the controller manager must be another process than before.
#[track_caller]
pub fn after_restart(is_manager_new: bool, restart: impl FnOnce()) {
    let old = manager().filter(|_| is_manager_new);
    restart();
    let is_watching = |pid: &str| {
        let script = format!("grep -qs '^inotify.* mask:fc6 ' /proc/{}/fdinfo/*", pid.trim());
        finish(Command::new("sh").args(["-c", &script])).code == Some(0)
    };
    eventually("the controller manager", || {
        manager().is_some_and(|pid| Some(pid) != old && is_watching(&pid.to_string()))
    });
    // It opens this port once its volume plugins are set up.
    eventually("the kubelet", || !sh("ss -Hltn sport = :10250").is_empty());
}

/// A pod in `default`, whose container `main` is busybox and sleeps. Change `spec` as needed.
pub struct Pod {
    pub name: &'static str,
    pub spec: Value,
}

impl Pod {
    /// With `volume`, such as `{"hostPath": …}`, at `/volume`.
    pub fn new(name: &'static str, mut volume: Value) -> Self {
        volume["name"] = name.into();
        let spec = json!({
            "nodeName": "node1",
            "terminationGracePeriodSeconds": 0,
            "volumes": [volume],
            "containers": [{
                "name": "main",
                "image": "node.invalid/busybox:1",
                "imagePullPolicy": "Never",
                "args": ["-c", "exec sleep infinity"],
                "volumeMounts": [{"name": name, "mountPath": "/volume"}],
            }],
        });
        Self { name, spec }
    }

    pub fn with_host_path(name: &'static str, path: &str) -> Self {
        Self::new(name, json!({"hostPath": {"path": path}}))
    }

    pub fn with_driver(name: &'static str, driver: &str) -> Self {
        Self::new(name, json!({"flexVolume": {"driver": format!("example/{driver}")}}))
    }

    pub fn create(self) -> Self {
        let metadata = json!({"name": self.name});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec});
        put("pod.json", 0o644, pod.to_string());
        // The API server makes the default namespace a moment after it is ready.
        let create = ["create", "--validate=false", "--filename=pod.json"];
        eventually("kubectl create", || kubectl(&create).code == Some(0));
        self
    }

    /// Waits until the container runs, and returns the output of a shell script in it.
    #[track_caller]
    pub fn run(&self, script: &str) -> Finished {
        let exec = |script| kubectl(&["exec", self.name, "--", "sh", "-c", script]);
        eventually(self.name, || exec("true").code == Some(0));
        exec(script)
    }

    /// Its container may go on for a moment.
    pub fn delete(self) {
        kubectl(&["delete", "pod", self.name]).exits(0);
    }
}
