//! The ids and capabilities of a calling process.

use std::ops::Range;

use super::acl::Principal;
use super::{Gid, Pid, RawName, Uid};

/// A capability set, as `/proc/PID/status` prints it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Capabilities(pub u64);

impl Capabilities {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);
    pub const DAC_OVERRIDE: Self = Self(1 << 1);
    pub const DAC_READ_SEARCH: Self = Self(1 << 2);
    pub const FSETID: Self = Self(1 << 4);
    pub const SYS_ADMIN: Self = Self(1 << 21);
    pub const SYS_RESOURCE: Self = Self(1 << 24);

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// What the kernel checks file permissions against.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Credentials {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// Those that count on the host's files: none, for a process in another user namespace.
    pub capabilities: Capabilities,
    /// Set for a process that has capabilities in another user namespace. This only explains what
    /// the kernel does, and the daemon gives nobody access because of it.
    pub user_namespace: Option<Box<UserNamespace>>,
}

/// Capabilities that count on the files whose owner and group are both mapped into a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct UserNamespace {
    pub capabilities: Capabilities,
    /// As the host numbers them.
    pub uids: Vec<Range<u64>>,
    pub gids: Vec<Range<u64>>,
}

impl UserNamespace {
    pub fn maps(&self, owner: Uid, group: Gid) -> bool {
        let has = |ids: &[Range<u64>], id: u32| ids.iter().any(|range| range.contains(&id.into()));
        has(&self.uids, owner.0) && has(&self.gids, group.0)
    }
}

impl Credentials {
    /// No supplementary groups, and the capabilities that such a user has by default.
    pub fn plain(uid: Uid, gid: Gid) -> Self {
        let capabilities = if uid == Uid::ROOT { Capabilities::ALL } else { Capabilities::NONE };
        Self { uid, gid, groups: Vec::new(), capabilities, user_namespace: None }
    }

    pub fn is(&self, principal: Principal) -> bool {
        match principal {
            Principal::User(uid) => self.uid == uid,
            Principal::Group(gid) => self.gid == gid || self.groups.contains(&gid),
        }
    }
}

/// What the kernel says about the sender of a FUSE request.
#[derive(Clone, Copy, Debug)]
pub struct Requester {
    /// The kernel's id for the request, which is the same when it is resent.
    pub request: u64,
    pub uid: Uid,
    pub gid: Gid,
    /// Unknown for a thread outside our PID namespace.
    pub thread: Option<Pid>,
}

/// A process, as the log describes it. `None` is unknown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Caller {
    pub pid: Option<Pid>,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Option<Vec<Gid>>,
    pub exe: Option<RawName>,
    #[serde(flatten)]
    pub workload: Workload,
}

/// The container, pod or systemd unit that a process is in. `None` is none, or unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Workload {
    /// The runtime's id.
    pub container: Option<RawName>,
    pub pod_uid: Option<RawName>,
    /// `namespace/name`.
    pub pod: Option<RawName>,
    pub container_name: Option<RawName>,
    pub unit: Option<RawName>,
}

impl Workload {
    /// The pod or the service, which outlasts its processes. Each login has a new scope.
    pub fn lasting_name(&self) -> Option<&RawName> {
        self.pod
            .as_ref()
            .or(self.unit.as_ref().filter(|unit| unit.as_bytes().ends_with(b".service")))
    }

    /// The length of all its names.
    pub fn bytes(&self) -> usize {
        let Self { container, pod_uid, pod, container_name, unit } = self;
        let names = [container, pod_uid, pod, container_name, unit].into_iter().flatten();
        names.map(|name| name.as_bytes().len()).sum()
    }

    /// `pod kube-system/etcd-node1, container etcd`, or `unit kubelet.service`.
    pub fn describe(&self) -> Option<String> {
        match (&self.pod, &self.container_name, &self.unit) {
            (Some(pod), Some(name), _) => Some(format!("pod {pod}, container {name}")),
            (Some(pod), None, _) => Some(format!("pod {pod}")),
            (None, _, unit) => unit.as_ref().map(|unit| format!("unit {unit}")),
        }
    }
}

impl Caller {
    /// What a FUSE request says by itself.
    pub fn anonymous(uid: Uid, gid: Gid) -> Self {
        Self { pid: None, uid, gid, groups: None, exe: None, workload: Workload::default() }
    }
}
