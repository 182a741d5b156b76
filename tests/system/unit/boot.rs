//! What starts before what.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;

use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Root, Systemd]
        the_kubelet_waits_for_a_slow_disk_and_the_mount,
        so_it_does_with_the_three_files_alone,
        the_kubelet_starts_though_execfs_fails,
        a_missing_plugin_directory_is_made,
        the_three_files_give_the_mount_that_install_gives;
}

/// Starts, from nothing, a kubelet that runs the driver as nobody at once. `parent` is a slow
/// mount that no target waits for, and `parent/volumeplugins` is the plugin directory.
fn boot_with_a_slow_disk(times: usize, parent: &str, install: impl FnOnce(&str)) {
    fs::create_dir("disk").unwrap();
    fs::rename(prepare(), "disk/volumeplugins").unwrap();
    let (disk, plugins) = (scratch("disk"), format!("{parent}/volumeplugins"));
    let mount = format!("{}.mount", parent[1..].replace('/', "-"));
    write_unit(
        "slow.service",
        "[Unit]\nStartLimitIntervalSec=0\n[Service]\nType=oneshot\nExecStart=sleep 0.3",
    );
    let waits = "DefaultDependencies=no\nStartLimitIntervalSec=0\nRequires=slow.service\nAfter=slow.service";
    let binds = format!("What={}\nWhere={parent}\nOptions=bind", disk.display());
    write_unit(&mount, &format!("[Unit]\n{waits}\n[Mount]\n{binds}\n"));
    let runs = format!("Type=oneshot\nUser=nobody\nExecStart={plugins}/{DRIVER} init");
    write_unit("kubelet.service", &format!("[Unit]\nStartLimitIntervalSec=0\n[Service]\n{runs}\n"));
    systemctl(&["start", &mount]).exits(0);
    install(&plugins);

    for _ in 0..times {
        systemctl(&["stop", UNIT]).exits(0);
        systemctl(&["stop", &mount]).exits(0);
        assert!(!fs::exists(format!("{plugins}/{DRIVER}")).unwrap());
        systemctl(&["start", "kubelet.service"]).exits(0);
    }
}

fn the_kubelet_waits_for_a_slow_disk_and_the_mount() {
    boot_with_a_slow_disk(20, "/srv/slow", |plugins| _ = installed(&["install", plugins]).exits(0));
}

fn so_it_does_with_the_three_files_alone() {
    boot_with_a_slow_disk(20, "/var/lib/kubelet", |plugins| write_three_files(plugins));
}

fn the_kubelet_starts_though_execfs_fails() {
    write_unit("kubelet.service", "[Service]\nType=oneshot\nExecStart=touch /run/kubelet-ran");
    write_three_files(prepare());
    for sabotage in [|| put(CONFIG, 0o644, "[[grant"), || fs::remove_file(BINARY).unwrap()] {
        sabotage();
        systemctl(&["start", "kubelet.service"]).exits(0);
        fs::remove_file("/run/kubelet-ran").unwrap();
        wait_for_state("failed");
    }
    assert!(journal().contains(&format!("{CONFIG}:1")), "{}", journal());
}

fn a_missing_plugin_directory_is_made() {
    let plugins = scratch("kubernetes/kubelet-plugins/volume/exec");
    write_three_files(&plugins);
    systemctl(&["start", UNIT]).exits(0);
    assert_eq!(fs::metadata(&plugins).unwrap().mode() & 0o7777, 0o755);
    put(plugins.join(DRIVER), 0o550, SCRIPT);
    assert_eq!(exec_as(NOBODY, plugins.join(DRIVER)), Ok(true));
}

fn the_three_files_give_the_mount_that_install_gives() {
    let view = || {
        let driver = scratch("source").join(DRIVER);
        assert_eq!(exec_as(NOBODY, &driver), Ok(true));
        assert_eq!(exec_as(STRANGER, &driver), Err(Errno::ACCESS));
        let mut acl = [0; 64];
        as_user(NOBODY, || rustix::fs::getxattr(&driver, "system.posix_acl_access", &mut acl))
            .unwrap();
        let wanters = sh("cd /etc/systemd/system; ls */execfs@plugins.service");
        (sh("findmnt -n -t fuse.execfs; ls -lR source"), acl, wanters)
    };
    let source = serve();
    let by_install = view();
    installed(&["uninstall"]).exits(0);

    write_three_files(source);
    // Where Flatcar has it.
    sh(&format!("mkdir -p /opt/bin; mv {BINARY} /opt/bin"));
    systemctl(&["start", "multi-user.target"]).exits(0);
    wait_for_state("active");
    assert_eq!(view(), by_install);
}
