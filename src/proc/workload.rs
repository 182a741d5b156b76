//! The pod or the systemd unit of a process, from `/proc/PID/cgroup`.
//!
//! Grants depend on these names. Whoever is delegated a cgroup can give its children any name, so
//! only the outermost pod or unit counts, and only if root owns the cgroup above it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use super::cgroup::{self, Container};
use super::pod_logs;
use crate::model::{RawName, Uid, Workload};
use crate::sys::writable;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// Each hierarchy as `/proc/PID/cgroup` names it, and its directory on a host that has cgroup v1.
const HIERARCHIES: [(&str, &str); 3] =
    [("name=systemd", "systemd"), ("", "unified"), ("pids", "pids")];

pub fn of(proc_cgroup: &[u8]) -> Workload {
    let Container { id, pod_uid } = Container::parse(proc_cgroup);
    let mut workload = Workload { container: id, pod_uid, ..Workload::default() };
    let text = String::from_utf8_lossy(proc_cgroup);
    let Some((hierarchy, path)) = cgroup_path(&text) else { return workload };
    match outermost(path).filter(|(parent, _)| only_root_can_write(&hierarchy.join(parent))) {
        Some((_, PodOrUnit::Unit(unit))) => workload.unit = Some(RawName::new(unit)),
        Some((_, PodOrUnit::Pod(uid))) => {
            let names = pod_logs::names(&uid, workload.container.as_ref());
            (workload.pod, workload.container_name) = (names.pod, names.container);
        }
        None => {}
    }
    workload
}

/// The unit that [`of`] gives, but with no check of who named it: not for a grant.
pub fn unverified_unit(proc_cgroup: &str) -> Option<&str> {
    match outermost(cgroup_path(proc_cgroup)?.1)? {
        (_, PodOrUnit::Unit(unit)) => Some(unit),
        (_, PodOrUnit::Pod(_)) => None,
    }
}

/// The first hierarchy in which the process is not at the top, and its cgroup there.
fn cgroup_path(proc_cgroup: &str) -> Option<(PathBuf, &str)> {
    static IS_V2: LazyLock<bool> = LazyLock::new(|| {
        statfs(CGROUP_ROOT).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC)
    });
    // A host with cgroup v2 may have a v1 hierarchy somewhere else too, which says nothing.
    let hierarchies: &[_] = if *IS_V2 { &[("", "")] } else { &HIERARCHIES };
    hierarchies.iter().find_map(|&(name, directory)| {
        let mut lines =
            proc_cgroup.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (_, path) = lines.find(|&(controllers, path)| controllers == name && path != "/")?;
        Some((Path::new(CGROUP_ROOT).join(directory), path))
    })
}

#[derive(Debug, PartialEq)]
enum PodOrUnit<'a> {
    /// With its uid.
    Pod(String),
    Unit(&'a str),
}

/// The first pod or unit in `path`, and the cgroup above it.
fn outermost(path: &str) -> Option<(PathBuf, PodOrUnit<'_>)> {
    let mut parent = PathBuf::new();
    let mut names = path.split('/').filter(|name| !name.is_empty()).peekable();
    while let Some(name) = names.next() {
        // Unless it uses the kubelet's cgroup driver, containerd puts `POD.slice:cri-containerd:ID`
        // below its own service.
        let next_pod = names.peek().and_then(|next| next.split_once(":cri-containerd:"));
        if let Some(uid) = next_pod.and_then(|(slice, _)| cgroup::pod_uid(slice))
            && name.ends_with(".service")
        {
            return Some((parent.join(name), PodOrUnit::Pod(uid)));
        }
        if let Some(uid) = cgroup::pod_uid(name) {
            return Some((parent, PodOrUnit::Pod(uid)));
        }
        if name.ends_with(".service") || name.ends_with(".scope") {
            // systemd puts units only in slices, and escapes some names with an underscore.
            let is_unit = parent.iter().all(|name| name.as_encoded_bytes().ends_with(b".slice"));
            return is_unit
                .then(|| (parent, PodOrUnit::Unit(name.strip_prefix('_').unwrap_or(name))));
        }
        // Outside our cgroup namespace, or inside a container that no pod owns.
        if name == ".." || cgroup::container_id(name).is_some() {
            return None;
        }
        parent.push(name);
    }
    None
}

fn only_root_can_write(cgroup: &Path) -> bool {
    writable::by_others(fs::metadata(cgroup).ok().as_ref(), Uid::ROOT).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_outermost_name_counts() {
        let uid = "6f1c2d3e-aaaa-4bbb-8ccc-0123456789ab";
        let id = "ab".repeat(32);
        let slice = format!("kubepods-pod{}.slice", uid.replace('-', "_"));
        let pod = || Some(PodOrUnit::Pod(uid.into()));
        for (path, expected) in [
            (format!("/kubepods.slice/{slice}/cri-containerd-{id}.scope"), pod()),
            (format!("/kubelet/kubepods/burstable/pod{uid}/{id}/a.service"), pod()),
            (format!("/kubepods/pod{uid}/{id}/pod{}", "0".repeat(32)), pod()),
            (format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"), pod()),
            (format!("/system.slice/a.service/{slice}"), Some(PodOrUnit::Unit("a.service"))),
            (
                "/user.slice/user@1.service/a.service".into(),
                Some(PodOrUnit::Unit("user@1.service")),
            ),
            (format!("/docker/{id}/kubepods/pod{uid}"), None),
            ("/lxc/system.slice/a.service".into(), None),
            (format!("/../kubepods/pod{uid}"), None),
        ] {
            assert_eq!(outermost(&path).map(|(_, owner)| owner), expected, "{path}");
        }
    }
}
