//! Whether a restart or a crash would drop the mount.

use crate::daemon::control::NoTakeover;
use crate::daemon::registry::RUN_DIR;
use crate::doctor::finding::{Finding, Remedy};
use crate::host::mount_status::MountStatus;
use crate::model::{Cause, RawName, word};

const SELINUX_MODULE: &str = include_str!("../../../../../systemd/execfs.cil");

/// `service` is the one that the daemon runs in.
pub fn check(mount: &MountStatus, service: Option<&str>) -> Option<Finding> {
    let why = mount.status()?.no_takeover.as_ref()?;
    // It has the daemon send its descriptors again.
    let status = format!("execfs status {}", word(&mount.mountpoint));
    let remedy = match (why, service) {
        (NoTakeover::StateNotSaved { .. }, _) => Remedy::new(format!(
            "Make room in {RUN_DIR}, and restart nothing before that. The daemon keeps trying."
        )),
        (NoTakeover::DeniedBySelinux, _) => {
            let rules = SELINUX_MODULE.lines().filter(|line| !line.starts_with(';'));
            Remedy::new("Load execfs's policy module.").with_commands([
                format!("echo {} >{RUN_DIR}/execfs.cil", word(rules.collect::<String>())),
                format!("semodule -i {RUN_DIR}/execfs.cil"),
                status,
            ])
        }
        (NoTakeover::NotStored, Some(unit)) => {
            let drop_ins = word(format!("/etc/systemd/system/{unit}.d"));
            let setting = "'[Service]' FileDescriptorStoreMax=8192";
            Remedy::new(format!("Let {} store descriptors.", RawName::new(unit))).with_commands([
                format!("mkdir -p {drop_ins}"),
                // The last drop-in wins.
                format!(r"printf '%s\n' {setting} >{drop_ins}/zz-store.conf"),
                "systemctl daemon-reload".into(),
                status,
            ])
        }
        (NoTakeover::NotStored, None) => Remedy::new("Run it with `execfs install`."),
    };
    let detail = format!("There is no takeover: {why}.");
    Some(Finding::warning(Cause::NoTakeover, detail, remedy).at(&mount.mountpoint))
}
