//! Cgroups and records as systemd and containerd make them, seen only by this test.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{put, sh};

/// From `new` on, this process and its children are at the top of a cgroup v2 tree of their own.
pub struct Cgroups {
    /// Where that tree is, from outside.
    parent: fs::File,
    name: String,
}

impl Cgroups {
    pub fn new() -> Self {
        let name = format!("execfs-test.{}", fastrand::u64(..));
        // The namespace hides the v1 hierarchies' paths, which leaves the one of v2 to count.
        let unshare = || nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWCGROUP).unwrap();
        unshare();
        sh(&format!(
            "mkdir /run/cgroup; mount -t cgroup2 none /run/cgroup; mkdir /run/cgroup/{name}
             echo {} >/run/cgroup/{name}/cgroup.procs",
            std::process::id()
        ));
        let parent = fs::File::options().write(true).open("/run/cgroup/cgroup.procs").unwrap();
        unshare();
        sh("mount -t tmpfs -o mode=755 none /sys/fs/cgroup; mount -t tmpfs none /var/log
            mkdir /var/log/pods /var/log/containers
            grep -qv ^0:: /proc/self/cgroup && mkdir /sys/fs/cgroup/unified
            mount -t cgroup2 none $(ls -d /sys/fs/cgroup/unified || echo /sys/fs/cgroup)");
        Self { parent, name }
    }

    /// The directory of `cgroup`, which is made if it is missing.
    pub fn directory(&self, cgroup: &str) -> String {
        let directory = format!("/run/cgroup/{}/{cgroup}", self.name);
        fs::create_dir_all(&directory).unwrap();
        directory
    }

    /// The cgroup of a new container in the pod `namespace/name`, under the systemd driver.
    pub fn pod(&self, pod: &str, container: &str) -> String {
        let (uid, id) = register(pod, container);
        format!("kubepods.slice/kubepods-pod{uid}.slice/cri-containerd-{id}.scope")
    }

    pub fn cgroupfs_pod(&self, pod: &str, container: &str) -> String {
        let (uid, id) = register(pod, container);
        format!("kubepods/burstable/pod{uid}/{id}")
    }

    /// Moves this process.
    pub fn join(&self, cgroup: &str) {
        fs::write(format!("{}/cgroup.procs", self.directory(cgroup)), "0").unwrap();
    }

    /// Runs `script` as `uid` in `cgroup`.
    pub fn shell(&self, cgroup: &str, uid: u32, script: &str) -> Command {
        let mut command = Command::new("sh");
        let join = format!(
            "echo $$ >$0/cgroup.procs && exec setpriv --reuid {uid} --regid {uid} --clear-groups sh -c \"$1\""
        );
        command.args(["-c", &join, &self.directory(cgroup), script]);
        command
    }
}

/// Where containerd keeps a directory for each container, below its `state` directory.
pub const BUNDLES: &str = "io.containerd.runtime.v2.task/k8s.io";

/// A new uid for a pod, and a new id for a container.
pub fn new_ids() -> (String, String) {
    let uid = format!("{:032x}", fastrand::u128(..));
    let id = uid.repeat(2);
    (uid, id)
}

/// The `config.json` that containerd writes for a container of the pod `namespace/name`.
pub fn containerd_record(pod: &str, uid: &str, container: &str) -> serde_json::Value {
    let (namespace, name) = pod.split_once('/').unwrap();
    json!({"ociVersion": "1.2.1", "annotations": {
        "io.kubernetes.cri.container-name": container,
        "io.kubernetes.cri.sandbox-name": name,
        "io.kubernetes.cri.sandbox-namespace": namespace,
        "io.kubernetes.cri.sandbox-uid": uid,
    }})
}

/// Returns the pod's uid and the container's id.
fn register(pod: &str, container: &str) -> (String, String) {
    let (uid, id) = new_ids();
    let record = containerd_record(pod, &uid, container);
    put(format!("/run/containerd/{BUNDLES}/{id}/config.json"), 0o644, record.to_string());
    // The released daemons, which the upgrade test and the benchmark run, read only this.
    fs::create_dir(format!("/var/log/pods/{}_{uid}", pod.replace('/', "_"))).unwrap();
    (uid, id)
}

impl Drop for Cgroups {
    /// Moves what is left back up, since only an empty cgroup can be removed.
    fn drop(&mut self) {
        let top = Path::new("/run/cgroup").join(&self.name);
        let procs = sh(&format!("find {} -name cgroup.procs -exec cat {{}} +", top.display()));
        for pid in procs.lines() {
            _ = std::io::Write::write(&mut self.parent, pid.as_bytes());
        }
        _ = Command::new("find").arg(top).args(["-depth", "-type", "d", "-delete"]).status();
    }
}
