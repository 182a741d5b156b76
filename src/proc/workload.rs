//! The pod or the systemd unit of a process, from `/proc/PID/cgroup`.
//!
//! Grants depend on these names. Whoever is delegated a cgroup can give its children any name, so
//! only the outermost container, pod or unit counts, and only if root owns the cgroup above it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use super::cgroup::{self, Container};
use super::pod::{self, CgroupIds};
use crate::model::{RawName, Uid, Workload};
use crate::sys::writable;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// Each hierarchy as `/proc/PID/cgroup` names it, and its directory on a host that has cgroup v1.
const HIERARCHIES: [(&str, &str); 3] =
    [("name=systemd", "systemd"), ("", "unified"), ("pids", "pids")];

/// Costs one or two `stat` calls, once the container's names are known.
pub fn of(proc_cgroup: &[u8]) -> Workload {
    let Container { id, pod_uid } = Container::parse(proc_cgroup);
    let mut workload = Workload { container: id, pod_uid, ..Workload::default() };
    let text = String::from_utf8_lossy(proc_cgroup);
    let Some((hierarchy, path)) = cgroup_path(&text) else { return workload };
    let Outermost { ids, unit, parents } = Outermost::parse(path);
    if !parents.iter().all(|parent| only_root_can_write(&hierarchy.join(parent))) {
        return workload;
    }
    let is_container = ids.container.is_some() || ids.pod_uid.is_some();
    match is_container.then(|| pod::names(&ids)).flatten() {
        Some(names) => {
            workload.pod = Some(names.pod);
            workload.pod_uid = names.pod_uid.or(workload.pod_uid);
            workload.container_name = names.container;
        }
        None => workload.unit = unit.map(RawName::new),
    }
    workload
}

/// The unit that the path names, with no check of who named it: not for a grant.
pub fn unverified_unit(proc_cgroup: &str) -> Option<&str> {
    Outermost::parse(cgroup_path(proc_cgroup)?.1).unit
}

/// The first hierarchy in which the process is not at the top, and its cgroup there.
fn cgroup_path(proc_cgroup: &str) -> Option<(PathBuf, &str)> {
    static IS_V2: LazyLock<bool> = LazyLock::new(|| {
        statfs(CGROUP_ROOT).is_ok_and(|root| root.filesystem_type() == CGROUP2_SUPER_MAGIC)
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

/// The start of a cgroup's path, up to the first container or unit.
#[derive(Debug, Default)]
struct Outermost<'a> {
    /// A container need not be in a pod's cgroup: with `cgroupsPerQOS: false` there is none.
    ids: CgroupIds,
    /// A container's scope is a unit too, unless it is in a pod's cgroup.
    unit: Option<&'a str>,
    /// The cgroups in which those names were made.
    parents: Vec<PathBuf>,
}

impl<'a> Outermost<'a> {
    fn parse(path: &'a str) -> Self {
        let mut found = Self::default();
        let mut parent = PathBuf::new();
        let mut names = path.split('/').filter(|name| !name.is_empty()).peekable();
        // `..` leads outside our cgroup namespace.
        while let Some(name) = names.next().filter(|&name| name != "..") {
            // Unless it uses the kubelet's cgroup driver, containerd puts
            // `POD.slice:cri-containerd:ID` below its own service.
            if let Some((slice, id)) =
                names.peek().and_then(|next| next.split_once(":cri-containerd:"))
                && name.ends_with(".service")
                && found.ids.pod_uid.is_none()
            {
                found.ids.pod_uid = cgroup::pod_uid(slice);
                found.ids.container = cgroup::container_id(id).map(String::from);
                found.parents.push(parent.join(name));
                break;
            }
            let container = cgroup::container_id(name);
            let is_unit = name.ends_with(".service") || name.ends_with(".scope");
            if container.is_some() || is_unit {
                found.ids.container = container.map(String::from);
                found.ids.is_cri_o = name.starts_with("crio-");
                // systemd puts units only in slices, and escapes some names with an underscore.
                let is_in_slices =
                    parent.iter().all(|name| name.as_encoded_bytes().ends_with(b".slice"));
                found.unit = (is_unit && is_in_slices && found.ids.pod_uid.is_none())
                    .then(|| name.strip_prefix('_').unwrap_or(name));
                found.parents.push(parent);
                break;
            }
            if found.ids.pod_uid.is_some() {
                break;
            }
            found.ids.pod_uid = cgroup::pod_uid(name);
            if found.ids.pod_uid.is_some() {
                found.parents.push(parent.clone());
            }
            parent.push(name);
        }
        found
    }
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
        let other = "0".repeat(32);
        let (pod, container) = (Some(uid), Some(&*id));
        let scope = format!("docker-{id}.scope");
        for (path, expected) in [
            (format!("/kubepods.slice/{slice}/cri-containerd-{id}.scope"), (pod, container, None)),
            (
                format!("/kubelet/kubepods/burstable/pod{uid}/{id}/a.service"),
                (pod, container, None),
            ),
            (format!("/kubepods/pod{uid}/{id}/pod{other}"), (pod, container, None)),
            (format!("/kubepods/pod{uid}/pod{other}/{id}"), (pod, None, None)),
            (
                format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
                (pod, container, None),
            ),
            (format!("/k8s.io/{id}/{other}{other}"), (None, container, None)),
            (format!("/system.slice/{scope}"), (None, container, Some(&*scope))),
            (format!("/system.slice/a.service/{slice}"), (None, None, Some("a.service"))),
            (format!("/system.slice/a.service/{id}"), (None, None, Some("a.service"))),
            ("/user.slice/user@1.service/a.service".into(), (None, None, Some("user@1.service"))),
            (format!("/docker/{id}/kubepods/pod{uid}"), (None, container, None)),
            ("/lxc/system.slice/a.service".into(), (None, None, None)),
            (format!("/../kubepods/pod{uid}"), (None, None, None)),
        ] {
            let Outermost { ids, unit, .. } = Outermost::parse(&path);
            let found = (ids.pod_uid.as_deref(), ids.container.as_deref(), unit);
            assert_eq!(found, expected, "{path}");
        }
    }
}
