//! The files of the node's runtime and kubelet, which the tests damage and mend.

use std::path::Path;
use std::{env, fs};

use crate::support::node::*;
use crate::support::systemd::systemctl;
use crate::support::*;

pub const NETWORKS: &str = "/etc/cni/net.d";
pub const NETWORK: &str = "/etc/cni/net.d/10-node.conflist";
pub const CONTAINERD: &str = "/etc/containerd/config.toml";
pub const PROVIDERS: &str = "/etc/providers.yaml";
pub const KUBELET_ARGUMENTS: &str = "/etc/default/kubelet";
pub const SHIM: &str = "/usr/local/bin/containerd-shim-runc-v2";

pub const GOOD_NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "node",
 "plugins": [{"type": "host-local", "ipam": {"subnet": "198.51.100.0/24"}}]}"#;
pub const GOOD_PROVIDERS: &str = "\
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: acme
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: [registry.invalid]
  defaultCacheDuration: 12h
  env: [{name: REGION, value: hunter2}]
";
/// With the gate, the kubelet asks about an image that it already has, so nothing is pulled.
pub const PROVIDER_FLAGS: &str = "KUBELET_ARGS=--feature-gates=KubeletEnsureSecretPulledImages=true \
    --image-credential-provider-config=/etc/providers.yaml \
    --image-credential-provider-bin-dir=/opt/acme";

/// A CNI plugin that refuses each ADD until `/run/mended` exists.
const MESH: &str = r#"#!/bin/sh
[ $CNI_COMMAND != ADD -o -e /run/mended ] || { echo '{"code":999,"msg":"no agent"}'; exit 1; }
exec /opt/cni/bin/host-local
"#;

/// `EXECFS_CONTAINERD` names a directory with another release's programs, such as those of 1.6.
pub fn prepare() {
    put("/opt/cni/bin/mesh", 0o755, MESH);
    put(
        "/opt/acme/acme",
        0o755,
        "#!/bin/sh\necho '{\"auth\": {\"x\": {\"password\": \"hunter2\"}}}'",
    );
    // The tests restart these more often than systemd would allow.
    for unit in ["containerd", "kubelet"] {
        let file = format!("/etc/systemd/system/{unit}.service.d/limit.conf");
        put(file, 0o644, "[Unit]\nStartLimitIntervalSec=0\n");
    }
    sh(r#"systemctl daemon-reload
        echo '{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "other"},
            "handler": "other"}' | kubectl create --validate=false -f -"#);
    if let Ok(programs) = env::var("EXECFS_CONTAINERD") {
        sh(&format!(
            "install {programs}/containerd {programs}/containerd-shim-runc-v2 /usr/local/bin"
        ));
        put(CONTAINERD, 0o644, containerd_config("", None));
        after_restart(false, || _ = sh("systemctl restart containerd kubelet"));
    }
}

/// With more lines in the `cni` table, and with the table of a handler called `other`.
pub fn containerd_config(cni: &str, other: Option<&str>) -> String {
    let plugin = "plugins.'io.containerd.grpc.v1.cri'";
    let other = other.map(|table| format!("[{plugin}.containerd.runtimes.other]\n{table}\n"));
    format!(
        "version = 2
[{plugin}]
sandbox_image = 'node.invalid/pause:1'
disable_apparmor = true
restrict_oom_score_adj = true
[{plugin}.cni]
bin_dir = '/opt/cni/bin'
{cni}
[{plugin}.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'
options = {{SystemdCgroup = true}}
{}",
        other.unwrap_or_default()
    )
}

/// Leaves the file alone if it already has this text. Returns whether it has changed.
pub fn write(path: impl AsRef<Path>, text: impl AsRef<[u8]>) -> bool {
    let is_new = fs::read(&path).ok().as_deref() != Some(text.as_ref());
    if is_new {
        let draft = path.as_ref().with_file_name(".draft");
        put(&draft, 0o644, text);
        fs::rename(draft, path).unwrap();
    }
    is_new
}

/// Returns whether the kubelet stays up, once that is certain.
pub fn restart_kubelet() -> bool {
    // A restart alone does not always set the count of restarts back.
    sh("systemctl stop kubelet; systemctl reset-failed kubelet; systemctl start kubelet");
    let has_exited = || sh("systemctl show --value --property=NRestarts kubelet").trim() != "0";
    // It opens this port after it has read its providers.
    eventually("the kubelet", || has_exited() || !sh("ss -Hltn sport = :10250").is_empty());
    !has_exited()
}

/// Returns whether containerd serves CRI.
pub fn restart_containerd() -> bool {
    systemctl(&["restart", "containerd"]).code == Some(0)
        && sh("ctr plugins list id==cri | grep ' cri ' || true").trim_end().ends_with("ok")
}

/// A pod that needs a network, and is deleted when it is dropped.
pub struct NetworkPod(&'static str);

impl NetworkPod {
    pub fn create(name: &str, class: Option<&str>) -> Self {
        let mut pod = Pod::new(String::from(name).leak(), serde_json::json!({"emptyDir": {}}));
        pod.spec["runtimeClassName"] = class.into();
        Self(pod.create().name)
    }

    /// Waits until it runs, or until the kubelet has said that it cannot.
    pub fn starts(&self) -> bool {
        let selector = format!("--field-selector=involvedObject.name={}", self.0);
        let columns = "--output=custom-columns=:.reason,:.count";
        let mut has_started = false;
        eventually(self.0, || {
            let events = kubectl(&["get", "events", &selector, columns]).stdout;
            has_started = events.contains("Started");
            // The kubelet learns of a new network only every five seconds, and retries every two.
            let count =
                |line: &str| line.strip_prefix("NetworkNotReady")?.trim().parse::<u32>().ok();
            has_started
                || events.contains("FailedCreatePodSandBox")
                || events.lines().filter_map(count).any(|count| count > 5)
        });
        has_started
    }
}

impl Drop for NetworkPod {
    fn drop(&mut self) {
        kubectl(&["delete", "pod", self.0, "--force"]);
    }
}
