//! Remedies that end in a restart, for a consumer that is a service.

use std::fs;

use super::*;
use crate::support::consumer::*;
use crate::support::systemd::*;

suite! {
    [Root, Systemd] each_restart_cures_its_fault, an_uninstall_is_no_fault, k3s_has_its_settings_from_its_unit;
}

/// A controller manager with a private bind of `source/`, as a hostPath is.
fn start_manager() {
    let program = absolute(&format!("programs/{MANAGER}"));
    let (source, volume) = (absolute("source"), absolute("volume"));
    put(&program, 0o755, "#!/bin/sh\nsystemd-notify --ready\nsleep infinity\n");
    let user = setpriv(NOBODY);
    put(
        "start",
        0o755,
        format!(
            "#!/bin/sh -e\nmkdir -p {volume}; mount --bind {source} {volume}
            exec {user} {program} --flex-volume-plugin-dir={volume}\n"
        ),
    );
    let start = absolute("start");
    let service = format!("Type=notify\nNotifyAccess=all\nExecStart=unshare --mount {start}");
    // The execfs unit is ordered before this name.
    write_unit(
        "kubelet.service",
        &format!("[Unit]\nStartLimitIntervalSec=0\n[Service]\n{service}\n"),
    );
    systemctl(&["start", "kubelet"]).exits(0);
}

fn each_restart_cures_its_fault() {
    hide("source");
    sh("mount -o remount,noexec source");
    install(0o555);
    start_manager();
    sh("mount -o remount,exec source");
    follow_all(&finds(&[], ["noexec"])[0]);
    is_healthy();

    sh("umount source; systemctl restart kubelet; rmdir source");
    install(0o555);
    follow_all(&finds(&[], ["removed-directory"])[0]);
    is_healthy();

    let by_hand = Mount::in_place(&["--allow", "1234"]);
    install(0o550);
    systemctl(&["restart", "kubelet"]).exits(0);
    follow_all(&finds(&[], ["no-permission", "no-unit?"])[0]);
    finds(&[], ["no-unit?"]);
    drop(by_hand);

    install(0o555);
    execfs(&["unmount", "--force"]).exits(0);
    wait_until("the daemon to end", || execfs(&["status"]).stderr.contains("no execfs mount"));
    follow_all(&finds(&[], ["dead-mount"])[0]);
    is_healthy();

    sh(&format!("{}/execfs install source", home().display()));
    follow_all(&finds(&[], ["bypassing-mount"])[0]);
    is_healthy();

    override_service("WatchdogSec=0\nTimeoutStopSec=1");
    systemctl(&["restart", UNIT]).exits(0);
    freeze(property("MainPID").parse().unwrap());
    follow_all(&finds(&[], ["stalled-mount"; 2])[1]);
    is_healthy();
}

/// k3s replaces its arguments and its environment with a title.
fn k3s_has_its_settings_from_its_unit() {
    install(0o644);
    let (k3s, source) = (absolute("programs/k3s"), absolute("source"));
    put("title/k3s", 0o755, fs::read("/bin/cat").unwrap());
    sh("mkfifo input");
    let start =
        format!("exec -c -a '{k3s} agent' {} <>{}", absolute("title/k3s"), absolute("input"));
    put(&k3s, 0o755, format!("#!/bin/bash\n{start}\n"));
    put("k3s.yaml", 0o600, format!("kubelet-arg: [volume-plugin-dir={source}]"));
    put(
        "k3s.env",
        0o600,
        format!("K3S_TOKEN='hunter2'\nK3S_CONFIG_FILE='{}'\n", absolute("k3s.yaml")),
    );
    write_unit("k3s-agent.service", &format!("[Service]\nExecStart={k3s} agent\n"));
    for setting in [
        format!("ExecStart=\nExecStart={k3s} agent '--kubelet-arg' 'volume-plugin-dir={source}'"),
        format!("EnvironmentFile={}", absolute("k3s.env")),
    ] {
        write_unit("k3s-agent.service.d/override.conf", &format!("[Service]\n{setting}\n"));
        systemctl(&["restart", "k3s-agent"]).exits(0);
        let pid = systemctl(&["show", "--value", "--property=MainPID", "k3s-agent"]).stdout;
        let title = || fs::read_to_string(format!("/proc/{}/cmdline", pid.trim())).unwrap();
        wait_until("the title", || title() == format!("{k3s} agent\0"));
        let report = execfs(&["doctor", "--json"]).says("not-executable");
        assert!(!report.stdout.contains("hunter2"));
    }
}

fn an_uninstall_is_no_fault() {
    serve();
    start_manager();
    installed(&["uninstall"]).exits(0).says("systemctl restart kubelet.service");
    is_healthy();
    installed(&["status"]).exits(1).says("it is uninstalled");
}
