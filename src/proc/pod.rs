//! The name of a container's pod, from the files that the container runtime keeps. No API is needed.
//!
//! Grants depend on these names. A runtime's record lasts as long as its container, and only root
//! can write it. A pod's author can get annotations into that record, so each runtime is believed
//! only for the keys that it sets after it has copied those.
//!
//! The record also holds the container's environment, which the parser passes over.

use std::fs::{self, File};
use std::io::BufReader;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{RawName, Uid};
use crate::sys::{child, mountinfo, threads, writable};

/// containerd's `state` directory: its default, and those of k3s and RKE2, and of k0s.
const CONTAINERD_STATES: [&str; 3] =
    ["/run/containerd", "/run/k3s/containerd", "/run/k0s/containerd"];
const CONTAINERD_BUNDLES: &str = "io.containerd.runtime.v2.task/k8s.io";
const CRI_O_CONTAINERS: &str = "/run/containers/storage/overlay-containers";
const DOCKER_CONTAINERS: &str = "/var/lib/docker/containers";
/// Holds `NAMESPACE_POD_UID`, which the kubelet makes before it starts any container of the pod.
const POD_LOGS: &str = "/var/log/pods";
/// Holds `POD_NAMESPACE_CONTAINER-ID.log`, which the kubelet makes just after the start.
const CONTAINER_LOGS: &str = "/var/log/containers";

const DISK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a name that was not found is not searched for again.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const CAPACITY: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// What a cgroup's path says. No id is ever used again, so names that were found stay true.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CgroupIds {
    pub pod_uid: Option<String>,
    pub container: Option<String>,
    /// Podman keeps its records in CRI-O's directory, so only the cgroup tells the two apart.
    pub is_cri_o: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PodNames {
    /// `namespace/name`.
    pub pod: RawName,
    pub pod_uid: Option<RawName>,
    pub container: Option<RawName>,
}

/// The last result for each container, and its time.
type Cache = LruCache<CgroupIds, (Option<PodNames>, Instant)>;

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(|| Mutex::new(LruCache::new(CAPACITY)));
/// Reads that have timed out and not ended. While there is one, no other is started.
static STALLED: AtomicUsize = AtomicUsize::new(0);

/// `None` for a container that is in no pod, or whose record cannot be found.
pub fn names(ids: &CgroupIds) -> Option<PodNames> {
    let mut known = None;
    if let Some((names, time)) = CACHE.lock().get(ids) {
        let is_complete = |names: &PodNames| names.container.is_some() || ids.container.is_none();
        if names.as_ref().is_some_and(is_complete) || time.elapsed() < RETRY_AFTER {
            return names.clone();
        }
        known = names.clone();
    }
    let names = read_from_run(ids).or_else(|| read_from_disk_with_timeout(ids.clone())).or(known);
    CACHE.lock().put(ids.clone(), (names.clone(), Instant::now()));
    names
}

/// The usual case. /run is a tmpfs, so this cannot stall.
fn read_from_run(ids: &CgroupIds) -> Option<PodNames> {
    let id = ids.container.as_ref()?;
    if ids.is_cri_o {
        return cri_o(id);
    }
    let bundle = |state| Path::new(state).join(CONTAINERD_BUNDLES).join(id);
    CONTAINERD_STATES.into_iter().find_map(|state| containerd(&bundle(state)))
}

/// The kubelet's log directories come last, for a runtime whose records are in no known place.
fn read_from_disk(ids: &CgroupIds) -> Option<PodNames> {
    let from_record = |id: &String| docker(id).or_else(|| containerd(&mounted_bundle(id)?));
    ids.container.as_ref().and_then(from_record).or_else(|| log_directories(ids))
}

/// A command reads in a child process, so that it can still exit and fork if the disk has stalled.
/// The daemon must not fork, and uses a thread.
fn read_from_disk_with_timeout(ids: CgroupIds) -> Option<PodNames> {
    if STALLED.load(Ordering::Relaxed) > 0 {
        return None;
    }
    if child::is_single_threaded() {
        let answer = child::run_with_timeout(DISK_TIMEOUT, || read_from_disk(&ids)).ok()?;
        STALLED.fetch_add(answer.is_none().into(), Ordering::Relaxed);
        return answer?;
    }
    // With no buffer, the send fails exactly when the receiver has given up.
    let (sender, receiver) = mpsc::sync_channel(0);
    let read = move || {
        if sender.send(read_from_disk(&ids)).is_err() {
            STALLED.fetch_sub(1, Ordering::Relaxed);
        }
    };
    threads::spawn("pod-names", read).ok()?;
    let answer = receiver.recv_timeout(DISK_TIMEOUT);
    STALLED.fetch_add(answer.is_err().into(), Ordering::Relaxed);
    answer.ok()?
}

/// The part of an OCI bundle's `config.json` that is read.
#[derive(Deserialize)]
struct Bundle<T> {
    annotations: T,
}

fn containerd(bundle: &Path) -> Option<PodNames> {
    #[derive(Deserialize)]
    struct Annotations {
        #[serde(rename = "io.kubernetes.cri.sandbox-namespace")]
        namespace: String,
        #[serde(rename = "io.kubernetes.cri.sandbox-name")]
        pod: String,
        #[serde(rename = "io.kubernetes.cri.sandbox-uid")]
        uid: Option<String>,
        #[serde(rename = "io.kubernetes.cri.container-name")]
        container: Option<String>,
    }
    let Bundle { annotations: Annotations { namespace, pod, uid, container } } =
        read_record(bundle, "config.json")?;
    Some(PodNames::new(&namespace, &pod, uid.as_deref(), container.as_deref()))
}

/// Finds a bundle in any other `state` directory, such as MicroK8s's, by the mount of its root
/// filesystem. Only a FUSE mount can be made without root.
fn mounted_bundle(id: &str) -> Option<PathBuf> {
    let rootfs = Path::new(CONTAINERD_BUNDLES).join(id).join("rootfs");
    let mut mounts = mountinfo::own().ok()?.into_iter();
    let mount = mounts.find(|mount| mount.point.ends_with(&rootfs) && mount.fuse.is_none())?;
    mount.point.parent().map(Path::to_path_buf)
}

/// CRI-O copies a pod's annotations first, and the labels that the kubelet makes last.
fn cri_o(id: &str) -> Option<PodNames> {
    #[derive(Deserialize)]
    struct Annotations {
        #[serde(rename = "io.kubernetes.pod.namespace")]
        namespace: String,
        #[serde(rename = "io.kubernetes.pod.name")]
        pod: String,
        #[serde(rename = "io.kubernetes.pod.uid")]
        uid: Option<String>,
        #[serde(rename = "io.kubernetes.container.name")]
        container: Option<String>,
    }
    let Bundle { annotations: Annotations { namespace, pod, uid, container } } =
        read_record(&Path::new(CRI_O_CONTAINERS).join(id).join("userdata"), "config.json")?;
    Some(PodNames::new(&namespace, &pod, uid.as_deref(), container.as_deref()))
}

/// An image can set any label, but not the name: `/k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT`.
fn docker(id: &str) -> Option<PodNames> {
    #[derive(Deserialize)]
    struct Container {
        #[serde(rename = "Name")]
        name: String,
    }
    let Container { name } = read_record(&Path::new(DOCKER_CONTAINERS).join(id), "config.v2.json")?;
    match name.split('_').collect::<Vec<_>>()[..] {
        ["/k8s", container, pod, namespace, uid, _, ..] => {
            Some(PodNames::new(namespace, pod, Some(uid), Some(container)))
        }
        _ => None,
    }
}

fn read_record<T: DeserializeOwned>(directory: &Path, name: &str) -> Option<T> {
    let path = directory.join(name);
    let is_roots = |path: &Path| {
        writable::by_others(fs::symlink_metadata(path).ok().as_ref(), Uid::ROOT).is_none()
    };
    if !is_roots(directory) || !is_roots(&path) {
        return None;
    }
    serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()
}

fn log_directories(ids: &CgroupIds) -> Option<PodNames> {
    let uid = ids.pod_uid.as_deref()?;
    let directory = only_name_ending(POD_LOGS, &format!("_{uid}"))?;
    let (namespace, pod) = directory.split_once('_')?;
    let link = |id| only_name_ending(CONTAINER_LOGS, &format!("-{id}.log"));
    let link = ids.container.as_ref().and_then(link).unwrap_or_default();
    let container = link.strip_prefix(&format!("{pod}_{namespace}_"));
    Some(PodNames::new(namespace, pod, Some(uid), container))
}

/// The name in `directory` that ends in `suffix`, without that. If there are two, one is forged.
fn only_name_ending(directory: &str, suffix: &str) -> Option<String> {
    let entries = fs::read_dir(directory).ok()?.flatten();
    let mut names =
        entries.filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(suffix)?.into()));
    names.next().filter(|_| names.next().is_none())
}

impl PodNames {
    fn new(namespace: &str, pod: &str, uid: Option<&str>, container: Option<&str>) -> Self {
        Self {
            pod: RawName::new(format!("{namespace}/{pod}")),
            pod_uid: uid.map(RawName::new),
            container: container.map(RawName::new),
        }
    }
}
