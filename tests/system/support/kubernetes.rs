//! A real etcd, API server and controller manager, from `e2e/control-plane`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::{Finished, finish, scratch, wait_for};
use crate::runner::e2e;

/// The driver that `e2e/attach.yaml` asks for.
pub const DISK: &str = "example~disk/disk";
/// What the controller manager needs of that driver to attach and detach.
pub const DISK_SCRIPT: &str = r#"#!/bin/sh
case $1 in
init) echo '{"status":"Success","capabilities":{"attach":true}}' ;;
getvolumename) echo '{"status":"Success","volumeName":"vol-1"}' ;;
attach) echo '{"status":"Success","device":"/dev/example"}' ;;
isattached) echo '{"status":"Success","attached":true}' ;;
detach) echo '{"status":"Success"}' ;;
*) echo '{"status":"Not supported"}'; exit 1 ;;
esac
"#;

/// Runs until it is dropped. The controller manager is uid 65534, and has the plugin directory
/// through a private bind mount, like a hostPath.
pub struct ControlPlane {
    /// The controller manager's.
    pub pid: u32,
    log: PathBuf,
    kubeconfig: PathBuf,
    script: Child,
}

impl ControlPlane {
    /// Returns once the controller manager is ready. Version 1.34 has then probed every driver,
    /// while 1.18 waits for the first volume.
    pub fn start(plugin_directory: impl AsRef<Path>) -> Self {
        let mut script = Command::new(e2e("control-plane"))
            .arg(scratch(plugin_directory))
            .args(["sh", "-c", "printenv KCM_PID KCM_LOG KUBECONFIG && exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(script.stdout.take().unwrap()).lines();
        let mut next = || lines.next().expect("the control plane did not start").unwrap();
        Self { pid: next().parse().unwrap(), log: next().into(), kubeconfig: next().into(), script }
    }

    /// What the controller manager has logged so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// Whether the controller manager that was started is still there.
    pub fn is_running(&self) -> bool {
        fs::read_link(format!("/proc/{}/exe", self.pid)).is_ok()
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Finished {
        finish(
            Command::new("nsenter")
                .arg(format!("--net=/proc/{}/ns/net", self.script.id()))
                .arg(Path::new(&env::var_os("KUBE_BIN").unwrap()).join("kubectl"))
                .args(arguments)
                .env("KUBECONFIG", &self.kubeconfig)
                // Its cache goes there.
                .env("HOME", self.kubeconfig.parent().unwrap()),
        )
    }

    /// Creates a node, and a pod on it whose volume needs [`DISK`].
    pub fn request_volume(&self) {
        let objects = e2e("attach.yaml");
        let apply = ["apply", "--validate=false", "--filename", objects.to_str().unwrap()];
        // The API server makes the default namespace a moment after it is ready.
        wait_for("kubectl apply", || (self.kubectl(&apply).code == Some(0)).then_some(()));
    }

    /// Updates the pod. The controller manager then looks its volume up, which is when it probes
    /// the drivers for which it has had an event.
    pub fn poke(&self) {
        let mark = format!("poke={}", fastrand::u64(..));
        self.kubectl(&["annotate", "--overwrite", "pod", "flex", &mark]).exits(0);
    }

    pub fn is_attached(&self) -> bool {
        let devices = "--output=jsonpath={.status.volumesAttached[*].devicePath}";
        !self.kubectl(&["get", "node", "node1", devices]).exits(0).stdout.is_empty()
    }

    /// Pokes the pod until `check` holds.
    #[track_caller]
    pub fn poke_until(&self, what: &str, mut check: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(90);
        while !check() {
            assert!(Instant::now() < deadline, "gave up waiting for {what}:\n{}", self.log());
            self.poke();
        }
    }

    #[track_caller]
    pub fn wait_until_attached(&self) {
        self.poke_until("the volume to attach", || self.is_attached());
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        drop(self.script.stdin.take());
        // After a failure, the controller manager may be stuck on a mount.
        if !thread::panicking() {
            wait_for("the control plane to stop", || self.script.try_wait().unwrap());
        }
    }
}
