//! Whether a command was started in a pod, and entering the pod's host if so.
//!
//! A command about the host must give the host's answer or none. In a pod it would take the
//! container's files for the host's, and under `chroot /host` it would act on a copy of the host's
//! mounts. So it joins the namespaces of the host's PID 1, or refuses to run.
//!
//! Other namespaces alone do not make a pod: under `unshare -m`, and on a node that is itself a
//! container, a command acts where it is. A pod is known by its cgroup, or by the kubelet's mounts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::sched::{CloneFlags, setns};
use nix::unistd;

use crate::model::{Error, Pid, RawName, Result, reason, word};
use crate::proc::Process;
use crate::proc::cgroup::Container;
use crate::sys::{self, mountinfo};

const INIT: Pid = Pid(1);
/// The mount namespace comes last, since joining it changes what every path means.
const NAMESPACES: [&str; 5] = ["cgroup", "ipc", "uts", "net", "mnt"];
/// An image's PATH says nothing about the host. Flatcar keeps programs in /opt/bin.
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

/// Where the command was started.
pub enum Origin {
    /// Where it acts.
    Here,
    /// In a pod, which it has left for the pod's host.
    Pod {
        /// This program's path in the pod. The host may have another file there, or none.
        binary: PathBuf,
    },
}

/// Why a pod cannot act on its host.
#[derive(Debug, thiserror::Error)]
enum Unreachable {
    #[error("it does not have the host's PID namespace")]
    OwnPidNamespace,
    #[error("it may not enter the host's namespaces: {0}")]
    NotPrivileged(String),
}

impl From<io::Error> for Unreachable {
    fn from(error: io::Error) -> Self {
        Self::NotPrivileged(reason(error))
    }
}

impl Origin {
    /// In a pod, moves this process to the host. Call it before any thread is started.
    pub fn enter_host() -> Result<Self> {
        let binary = env::current_exe().unwrap_or_default();
        let entered = match init_of_pods_host() {
            Ok(None) => return Ok(Self::Here),
            Ok(Some(init)) => enter(&init),
            Err(why) => Err(why),
        };
        entered.map(|()| Self::Pod { binary }).map_err(|why| {
            Error::usage(format!("this runs in a pod that cannot reach its host: {why}")).next(
                format!(
                    "to act on the pod itself, add --here. To act on the host, run\n    {}",
                    debug_command()
                ),
            )
        })
    }

    /// For someone who has no shell on the host, how to run the commands that a report gives.
    pub fn how_to_run_commands(&self) -> Option<String> {
        matches!(self, Self::Pod { .. }).then(|| {
            format!(
                "run the `execfs` commands above in the same way as this one. For the others, open a \
                 root shell on the node:\n  {} --image=busybox -- nsenter -t 1 -m /bin/sh -l",
                debug_this_node()
            )
        })
    }
}

/// PID 1, if we are in a pod and it is the host's. `None` if we are not in a pod.
fn init_of_pods_host() -> Result<Option<Process>, Unreachable> {
    // With `hidepid`, only root sees PID 1.
    let init = Process::open(INIT).ok();
    let cgroups = match &init {
        Some(init) => Cgroups::as_seen_by(init)?,
        None => Cgroups::read(),
    };
    let (own, of_init) = (Container::parse(&cgroups.own), Container::parse(&cgroups.init));
    let is_in_other_pod_than_init = match &own.pod_uid {
        Some(_) => own.pod_uid != of_init.pod_uid,
        // Under `cgroupsPerQOS: false` a pod has no cgroup, and only its containers have one.
        None => {
            own.id.is_some()
                && of_init.id.is_none()
                && env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        }
    };
    if is_in_other_pod_than_init && !is_outside_namespace(&cgroups.own) {
        return init.map(Some).ok_or(io::Error::from(io::ErrorKind::PermissionDenied).into());
    }
    // A node that is itself a pod has booted a system of its own.
    let is_node = init.is_some_and(|init| init.read("comm").is_ok_and(|name| name == b"systemd\n"));
    let is_in_pod = own.pod_uid.is_some() || kubelet_mount().is_some();
    if is_in_pod && !is_node { Err(Unreachable::OwnPidNamespace) } else { Ok(None) }
}

/// `/proc/PID/cgroup` of this process and of PID 1.
struct Cgroups {
    own: Vec<u8>,
    init: Vec<u8>,
}

impl Cgroups {
    fn read() -> Self {
        let read = |pid| fs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        Self { own: read("self"), init: read("1") }
    }

    /// A cgroup namespace shows our own cgroup as `/`, which hides the name of the pod.
    fn as_seen_by(init: &Process) -> io::Result<Self> {
        let seen_here = Self::read();
        if !is_outside_namespace(&seen_here.init) {
            return Ok(seen_here);
        }
        let own_namespace = File::open("/proc/self/ns/cgroup")?;
        setns(init.file("ns/cgroup")?, CloneFlags::CLONE_NEWCGROUP)?;
        let seen_there = Self::read();
        setns(own_namespace, CloneFlags::CLONE_NEWCGROUP)?;
        Ok(seen_there)
    }
}

/// Whether a cgroup in `/proc/PID/cgroup` is outside the reader's cgroup namespace.
fn is_outside_namespace(proc_cgroup: &[u8]) -> bool {
    memchr::memmem::find(proc_cgroup, b":/..").is_some()
}

/// The source of a file that the kubelet mounts into each container, from `pods/UID/`.
fn kubelet_mount() -> Option<PathBuf> {
    let is_kubelets = |mount: &mountinfo::Mount| {
        mount.point == Path::new("/dev/termination-log")
            || mount.point == Path::new("/etc/hosts") && mount.root.ends_with("etc-hosts")
    };
    mountinfo::own().ok()?.into_iter().find(is_kubelets).map(|mount| mount.root)
}

fn enter(init: &Process) -> Result<(), Unreachable> {
    // Under `chroot /host`, /proc is the host's even if the pod has a PID namespace of its own.
    let pid_in_proc = fs::read_link("/proc/self")?;
    if pid_in_proc != Path::new(&std::process::id().to_string()) {
        return Err(Unreachable::OwnPidNamespace);
    }
    let directory = env::current_dir();
    let root = init.follow("root")?;
    let others = NAMESPACES.into_iter().filter(|kind| !init.shares_our_namespace(kind));
    let namespaces: io::Result<Vec<_>> =
        others.map(|kind| init.file(&format!("ns/{kind}"))).collect();
    for namespace in namespaces? {
        setns(namespace, CloneFlags::empty()).map_err(io::Error::from)?;
    }
    unistd::fchdir(root).and_then(|()| unistd::chroot(".")).map_err(io::Error::from)?;
    // After `chroot /host` and `cd`, a relative path keeps its meaning.
    _ = directory.and_then(env::set_current_dir);
    Ok(sys::set_search_path(HOST_PATH)?)
}

/// This command again, in a pod that can reach the host.
fn debug_command() -> String {
    let arguments: Vec<_> = env::args_os().skip(1).map(word).collect();
    let arguments = arguments.join(" ");
    let pod_uid =
        |source: PathBuf| source.iter().skip_while(|name| *name != "pods").nth(1).map(RawName::new);
    match kubelet_mount().and_then(pod_uid) {
        // A pod is told neither its node nor its image, so kubectl looks both up.
        Some(uid) => {
            let query = format!(
                "jsonpath={{range .items[?(@.metadata.uid==\"{uid}\")]}}{{.spec.nodeName}} \
                 --image={{.spec.containers[0].image}}{{end}}"
            );
            format!(
                "kubectl debug node/$(kubectl get pods -A -o {}) -it --profile=sysadmin -- execfs \
                 {arguments}",
                word(query)
            )
        }
        // Only a chroot hides the kubelet's mounts, so this binary is the host's.
        None => format!("{} --image=busybox -- chroot /host execfs {arguments}", debug_this_node()),
    }
}

/// The kubelet names its node after the host, unless it is told otherwise.
fn debug_this_node() -> String {
    let node = unistd::gethostname().unwrap_or_default().to_ascii_lowercase();
    format!("kubectl debug node/{} -it --profile=sysadmin", word(node))
}
