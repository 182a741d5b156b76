//! The distribution of Kubernetes that this host runs.

use std::path::Path;
use std::{fs, io};

use super::timeout::{FILE_TIMEOUT, in_child};
use crate::plugin::{self, Kind};
use crate::sys::file;

#[derive(Debug)]
pub struct Platform {
    pub name: &'static str,
    /// The units that start its kubelet or controller manager.
    pub services: &'static [&'static str],
    marker: Marker,
}

/// A file that only this platform has.
#[derive(Debug)]
enum Marker {
    Path(&'static str),
    Words { file: &'static str, words: &'static str },
}

pub const MICROK8S_DATA: &str = "/var/snap/microk8s/current";
const KUBELET: &[&str] = &["kubelet.service"];

/// Each comes before whatever it is built on.
static PLATFORMS: [Platform; 13] = {
    const fn row(
        name: &'static str,
        services: &'static [&'static str],
        marker: Marker,
    ) -> Platform {
        Platform { name, services, marker }
    }
    const fn os(words: &'static str) -> Marker {
        Marker::Words { file: "/etc/os-release", words }
    }
    let rke2 = &["rke2-server.service", "rke2-agent.service"];
    let k3s = &["k3s.service", "k3s-agent.service"];
    let k0s = &["k0scontroller.service", "k0sworker.service"];
    let lokomotive =
        Marker::Words { file: "/etc/kubernetes/kubelet.env", words: "kinvolk/kubelet" };
    let typhoon =
        Marker::Words { file: "/etc/systemd/system/kubelet.service", words: "poseidon/kubelet" };
    [
        row("RKE2", rke2, Marker::Path("/var/lib/rancher/rke2")),
        row("k3s", k3s, Marker::Path("/var/lib/rancher/k3s")),
        row("k0s", k0s, Marker::Path("/var/lib/k0s")),
        row("MicroK8s", &[], Marker::Path(MICROK8S_DATA)),
        row("Lokomotive", KUBELET, lokomotive),
        row("Typhoon", KUBELET, typhoon),
        row("OpenShift", KUBELET, os("OPENSHIFT_VERSION=")),
        row("GKE", KUBELET, Marker::Path("/home/kubernetes/bin")),
        row("minikube", KUBELET, Marker::Path("/var/lib/minikube")),
        row("kubeadm", KUBELET, Marker::Path("/var/lib/kubelet/kubeadm-flags.env")),
        // kubeadm on Azure has this file too.
        row("AKS", KUBELET, Marker::Path("/etc/kubernetes/azure.json")),
        row("Flatcar", KUBELET, os("ID=flatcar")),
        row("CoreOS", KUBELET, os("ID=coreos")),
    ]
};

/// The platform of this host, if a marker shows it.
pub fn detect() -> io::Result<Option<&'static Platform>> {
    let index = in_child(FILE_TIMEOUT, || detect_in(Path::new("/")))?;
    Ok(index.and_then(|index| PLATFORMS.get(index)))
}

/// An index into [`PLATFORMS`].
fn detect_in(root: &Path) -> Option<usize> {
    let below = |path: &str| root.join(path.trim_start_matches('/'));
    PLATFORMS.iter().position(|platform| match platform.marker {
        Marker::Path(path) => below(path).exists(),
        Marker::Words { file, words } => {
            fs::read_to_string(below(file)).is_ok_and(|text| text.contains(words))
        }
    })
}

/// Every unit that starts a consumer on some platform. execfs's own unit comes before them all.
#[cfg(test)]
pub fn services() -> impl Iterator<Item = &'static str> {
    let all = PLATFORMS.iter().flat_map(|platform| platform.services).copied();
    all.collect::<std::collections::BTreeSet<_>>().into_iter()
}

/// The well-known plugin directories that exist, or are behind a stalled mount and so may.
pub fn existing_directories(kind: Kind) -> Vec<&'static Path> {
    let may_exist =
        |dir: &&Path| in_child(FILE_TIMEOUT, || file::open_path(dir).is_ok()).unwrap_or(true);
    let known = plugin::facts(kind).known_directories.iter();
    known.map(|known| Path::new(known.path)).filter(may_exist).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distribution_wins_over_the_system_below_it() {
        let root = tempfile::tempdir().unwrap();
        let name = || detect_in(root.path()).map(|at| PLATFORMS[at].name);
        assert_eq!(name(), None);
        fs::create_dir(root.path().join("etc")).unwrap();
        fs::write(root.path().join("etc/os-release"), "NAME=x\nID=flatcar\n").unwrap();
        assert_eq!(name(), Some("Flatcar"));
        fs::create_dir_all(root.path().join("var/lib/rancher/k3s")).unwrap();
        assert_eq!(name(), Some("k3s"));
    }
}
