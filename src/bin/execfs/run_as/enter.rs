//! Becoming another process: its cgroups, namespaces, root, ids and capabilities.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};

use crate::model::{Context, Credentials, Result};
use crate::sys::status_words;

/// A process's directories, and those of its cgroups and namespaces that differ from ours.
pub struct Namespaces {
    /// Each `cgroup.procs`, open for writing.
    pub cgroups: Vec<File>,
    pub namespaces: Vec<File>,
    pub user_namespace: Option<File>,
    pub root: OwnedFd,
    pub cwd: OwnedFd,
}

/// What a process may do, from `/proc/PID/status`.
#[derive(Debug, PartialEq, Eq)]
pub struct Privileges {
    /// Real, effective and saved.
    uids: [Uid; 3],
    gids: [Gid; 3],
    groups: Vec<Gid>,
    inheritable: u64,
    permitted: u64,
    effective: u64,
    bounding: u64,
    ambient: u64,
    no_new_privs: bool,
    /// A filter cannot be copied.
    pub has_seccomp: bool,
}

impl Privileges {
    pub fn parse(status: &[u8]) -> Option<Self> {
        let field = |name| status_words(status, name)?.next();
        let ids = |name| -> Option<Vec<u32>> {
            status_words(status, name)?.map(|id| id.parse().ok()).collect()
        };
        let set = |name| u64::from_str_radix(field(name)?, 16).ok();
        Some(Self {
            uids: ids("Uid:")?.first_chunk()?.map(Uid::from_raw),
            gids: ids("Gid:")?.first_chunk()?.map(Gid::from_raw),
            groups: ids("Groups:")?.into_iter().map(Gid::from_raw).collect(),
            inheritable: set("CapInh:")?,
            permitted: set("CapPrm:")?,
            effective: set("CapEff:")?,
            bounding: set("CapBnd:")?,
            ambient: set("CapAmb:")?,
            no_new_privs: field("NoNewPrivs:")? != "0",
            has_seccomp: field("Seccomp:").is_some_and(|mode| mode != "0"),
        })
    }

    /// These limits, with other ids. Only root keeps any capability.
    pub fn with_ids(self, credentials: &Credentials) -> Self {
        let uid = Uid::from_raw(credentials.uid.0);
        let keep = |set| if uid.is_root() { set } else { 0 };
        Self {
            uids: [uid; 3],
            gids: [Gid::from_raw(credentials.gid.0); 3],
            groups: credentials.groups.iter().map(|gid| Gid::from_raw(gid.0)).collect(),
            inheritable: 0,
            permitted: keep(self.permitted),
            effective: keep(self.effective),
            ambient: 0,
            ..self
        }
    }

    fn set_ids(&self) -> io::Result<()> {
        let ([uid, euid, suid], [gid, egid, sgid]) = (self.uids, self.gids);
        // The steps that follow still need root's capabilities.
        thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        unistd::setgroups(&self.groups)?;
        unistd::setresgid(gid, egid, sgid)?;
        unistd::setresuid(uid, euid, suid)?;
        Ok(thread::set_capabilities_secure_bits(CapabilitiesSecureBits::empty())?)
    }

    fn set_capabilities(&self) -> io::Result<()> {
        let members = |set: u64| {
            let each = (0..64).map(|bit| 1 << bit);
            each.filter(move |member| set & member != 0).map(CapabilitySet::from_bits_retain)
        };
        // Root regains its bounding set at exec, unless securebits that /proc does not show forbid
        // it. So take the case that gives less.
        let is_root = self.uids.iter().any(|uid| uid.is_root());
        let bounding = if is_root { self.bounding & self.permitted } else { self.bounding };
        for capability in members(!bounding) {
            match thread::remove_capability_from_bounding_set(capability) {
                // The kernel has no more capabilities.
                Err(Errno::INVAL) => break,
                result => result?,
            }
        }
        let sets = CapabilitySets {
            effective: CapabilitySet::from_bits_retain(self.effective),
            permitted: CapabilitySet::from_bits_retain(self.permitted),
            inheritable: CapabilitySet::from_bits_retain(self.inheritable & bounding),
        };
        thread::set_capabilities(None, sets)?;
        thread::clear_ambient_capability_set()?;
        members(self.ambient & bounding).try_for_each(|capability| {
            thread::configure_capability_in_ambient_set(capability, true)
        })?;
        if self.no_new_privs {
            prctl::set_no_new_privs()?;
        }
        Ok(())
    }
}

/// Makes this process, which must have one thread, like the other. This cannot be undone. Only its
/// children are in the other's PID namespace.
pub(super) fn enter(target: &Namespaces, privileges: &Privileges) -> Result<()> {
    unistd::setsid().cannot("leave the terminal")?;
    let join = |mut procs: &File| procs.write_all(b"0");
    target.cgroups.iter().try_for_each(join).cannot("join its cgroup")?;
    let join = |namespace: &File| setns(namespace, CloneFlags::empty());
    target.namespaces.iter().try_for_each(join).cannot("join its namespaces")?;
    unistd::fchdir(&target.root)
        .and_then(|()| unistd::chroot("."))
        .and_then(|()| unistd::fchdir(&target.cwd))
        .cannot("enter its root")?;
    privileges.set_ids().cannot("take its ids")?;
    target.user_namespace.iter().try_for_each(join).cannot("join its user namespace")?;
    // Our descriptors lead out of its root, so it must not be able to trace us.
    prctl::set_dumpable(false).cannot("forbid tracing")?;
    privileges.set_capabilities().cannot("take its capabilities")
}
