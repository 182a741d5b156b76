//! The command that gives a process fresh mounts.

use std::path::Path;

use crate::host::platform::MICROK8S_DATA;
use crate::model::{Pid, RawName};
use crate::proc::cgroup::Container;
use crate::proc::{Process, workload};
use crate::sys::mountinfo::Mount;

/// RKE2 keeps its crictl off the PATH, and its socket in a place of its own.
const RKE2_CRICTL: &str = "/var/lib/rancher/rke2/bin/crictl";
const RKE2_CRICTL_CONFIG: &str = "/var/lib/rancher/rke2/agent/etc/crictl.yaml";

/// One line to paste into a root shell. For a pod it stops the container, which the kubelet then
/// starts again: `kubectl delete` on a static pod removes only its mirror, and restarts nothing.
pub fn restart_command(process: &Process) -> String {
    let search = std::env::var_os("PATH").unwrap_or_default();
    // To join an absolute path gives that path.
    let exists = |path: &Path| std::env::split_paths(&search).any(|dir| dir.join(path).exists());
    command(process.id, &cgroup_of_starter(process).unwrap_or_default(), exists)
}

/// The cgroup in which `process` was started. k0s has its kubelet move to the cgroup of a
/// containerd.service, whether or not there is such a unit.
fn cgroup_of_starter(process: &Process) -> Option<Vec<u8>> {
    let is_named = |process: &Process, name: &[u8]| {
        process.read("comm").is_ok_and(|comm| comm.trim_ascii_end() == name)
    };
    let parent = is_named(process, b"kubelet").then(|| Process::open(process.parent()?).ok());
    let k0s = parent.flatten().filter(|parent| is_named(parent, b"k0s"));
    k0s.as_ref().unwrap_or(process).read("cgroup").ok()
}

pub fn unbind_command(bind: &Mount) -> String {
    format!("umount --lazy {}", RawName::new(&bind.point).shell())
}

/// `exists` takes an absolute path, or the name of a program.
fn command(pid: Pid, cgroup: &[u8], exists: impl Fn(&Path) -> bool) -> String {
    let container = Container::parse(cgroup);
    let cgroup = String::from_utf8_lossy(cgroup);
    let Some(id) = container.id else {
        return match service_in(&cgroup) {
            Some(unit) => format!("systemctl restart {}", RawName::new(unit).shell()),
            None => format!("kill {pid}  # and start it again"),
        };
    };
    // Under the cgroupfs driver, a pod's cgroup does not name its runtime.
    let is_dockers = cgroup.contains(&format!("docker-{id}"))
        || cgroup.contains(&format!("docker/{id}"))
        || exists(&Path::new("/var/lib/docker/containers").join(id.as_path()));
    // The signal that `crictl stop` sends. ctr takes no short id.
    let kill = format!("-n k8s.io tasks kill -s KILL {id}");
    match (container.pod_uid, is_dockers) {
        (Some(_), true) => format!("docker stop {id:.13}"),
        (None, true) => format!("docker restart {id:.13}"),
        (None, false) if cgroup.contains("libpod") => format!("podman restart {id:.13}"),
        _ if exists(Path::new(RKE2_CRICTL)) => {
            format!("{RKE2_CRICTL} --config {RKE2_CRICTL_CONFIG} stop {id:.13}")
        }
        // MicroK8s has its ctr inside the snap, and its containerd has a socket of its own.
        (Some(_), false) if exists(Path::new(MICROK8S_DATA)) => format!("microk8s ctr {kill}"),
        (Some(_), false) if !exists("crictl".as_ref()) && !cgroup.contains("crio-") => {
            let has_only_k0s = !exists("ctr".as_ref()) && exists("k0s".as_ref());
            let ctr = if has_only_k0s { "k0s ctr" } else { "ctr" };
            format!("{ctr} {kill}")
        }
        _ => format!("crictl stop {id:.13}"),
    }
}

/// The system service that a process is a part of.
pub fn service(process: &Process) -> Option<String> {
    service_in(&String::from_utf8_lossy(&cgroup_of_starter(process)?)).map(String::from)
}

fn service_in(cgroup: &str) -> Option<&str> {
    workload::unverified_unit(cgroup)
        .filter(|unit| unit.ends_with(".service") && !unit.starts_with("user@"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asks_whatever_started_the_process() {
        let id = "0123456789abcdef".repeat(4);
        let pod = "kubepods/pod9e2f5c1a7b3d4e6f8a0b1c2d3e4f5a6b";
        for (cgroup, expected) in [
            (format!("0::/{pod}/{id}"), "crictl stop 0123456789abc"),
            (format!("0::/{pod}/docker-{id}.scope"), "docker stop 0123456789abc"),
            (format!("3:pids:/docker/{id}"), "docker restart 0123456789abc"),
            (format!("0::/machine.slice/libpod-{id}.scope"), "podman restart 0123456789abc"),
            ("1:cpu:/\n0::/system.slice/k3s.service".into(), "systemctl restart k3s.service"),
            ("0::/user.slice/user@1.service/a.service".into(), "kill 7  # and start it again"),
        ] {
            assert_eq!(
                command(Pid(7), cgroup.as_bytes(), |path| path == Path::new("crictl")),
                expected
            );
        }
        let with_only = |program: &str, runtime: &str| {
            command(Pid(7), format!("0::/{pod}/{runtime}-{id}.scope").as_bytes(), |path| {
                path == Path::new(program)
            })
        };
        let kill = format!("ctr -n k8s.io tasks kill -s KILL {id}");
        assert_eq!(with_only("ctr", "cri-containerd"), kill);
        assert_eq!(with_only("k0s", "cri-containerd"), format!("k0s {kill}"));
        assert_eq!(with_only(MICROK8S_DATA, "cri-containerd"), format!("microk8s {kill}"));
        assert_eq!(with_only("ctr", "crio"), "crictl stop 0123456789abc");
    }
}
