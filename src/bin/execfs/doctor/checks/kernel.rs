//! What execfs needs of the kernel.

use crate::doctor::finding::{Checklist, Finding, Remedy};
use crate::doctor::snapshot::KernelFacts;
use crate::host::features::FEATURES;
use crate::model::Cause;

const OLDEST_KERNEL: (u32, u32) = (5, 10);

/// What keeps execfs from running is a fault only on a host where it `is_needed`.
pub fn check(kernel: &KernelFacts, is_needed: bool, list: &mut Checklist) {
    let finding = (!kernel.has_fuse).then(|| no_fuse().warning_if(!is_needed));
    list.check(finding, "/dev/fuse is there".into());
    if let Some(version @ (major, minor)) = kernel.release {
        let finding = old_kernel(version).map(|finding| finding.warning_if(!is_needed));
        list.check(finding, format!("Linux {major}.{minor} has every feature that execfs uses"));
    }
    list.findings.extend(kernel.is_selinux_enforcing.then(selinux));
}

fn no_fuse() -> Finding {
    let detail = "There is no FUSE device, so execfs cannot mount.";
    let remedy = Remedy::new("Load the module. In a container, pass the device in.");
    Finding::fault(Cause::NoFuse, detail, remedy.with_commands(["modprobe fuse".into()]))
        .at("/dev/fuse")
}

fn old_kernel(version: (u32, u32)) -> Option<Finding> {
    let linux = |(major, minor)| format!("Linux {major}.{minor}");
    if version < OLDEST_KERNEL {
        let detail =
            format!("This is {}, and execfs needs {}.", linux(version), linux(OLDEST_KERNEL));
        return Some(Finding::fault(Cause::OldKernel, detail, Remedy::new("Upgrade the kernel.")));
    }
    let costs = FEATURES.iter().filter_map(|feature| {
        let since = feature.since.filter(|&since| version < since)?;
        Some(format!(" Before {}, {}.", linux(since), feature.cost))
    });
    let costs = costs.reduce(|all, next| all + &next)?;
    let remedy = Remedy::new("No action is needed. A newer kernel removes these limits.");
    Some(Finding::warning(Cause::OldKernel, format!("This is {}.{costs}", linux(version)), remedy))
}

fn selinux() -> Finding {
    let detail = "SELinux is enforcing. It was asked about each running consumer, but the log \
                  cannot see an exec that it refuses.";
    let remedy = Remedy::new(
        "Look for denials. If they name fusefs_t, give the mount a label that the consumer may \
         execute, as with `--context system_u:object_r:container_file_t:s0`.",
    );
    Finding::warning(
        Cause::Selinux,
        detail,
        remedy.with_commands(["ausearch -m avc -ts recent".into()]),
    )
}
