//! Commands that are started in a pod, and in what only looks like one. The test is the host's
//! PID 1, and a pod is made of a cgroup and namespaces, as a runtime makes it.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::cgroup::Cgroups;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Root]
        a_privileged_pod_gets_the_hosts_answers,
        any_other_pod_is_refused,
        other_namespaces_alone_are_no_pod;
    [Root, Systemd] install_leaves_a_copy_of_the_binary_on_the_host;
}

const POD_UID: &str = "6f1c2d3e-aaaa-4bbb-8ccc-0123456789ab";
/// The container has none of the host's files in `source/` and `/run/execfs`, and has a file of its own.
const HIDE_THE_HOST: &str = "mount -t tmpfs none source; mount -t tmpfs none /run/execfs
    install -D /bin/true source/only/here";
const UNPRIVILEGED: &str = "setpriv --bounding-set=-sys_admin,-sys_ptrace";

fn pod_cgroup() -> String {
    format!("kubepods/pod{POD_UID}/{}", "ab".repeat(32))
}

/// Runs `script` in new `namespaces`, with `execfs` on its PATH.
fn run_in(cgroups: &Cgroups, cgroup: &str, namespaces: &str, script: &str) -> Finished {
    put("script", 0o644, script);
    let path = format!("{}:$PATH", binary().parent().unwrap().display());
    let line = format!("PATH={path} exec unshare --mount {namespaces} sh -e script");
    finish(cgroups.shell(cgroup, 0, &line).env_remove("EXECFS_HERE"))
}

fn serve_by_hand() -> Mount {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    Mount::start("source", "source", &[])
}

fn a_privileged_pod_gets_the_hosts_answers() {
    let cgroups = Cgroups::new();
    let _mount = serve_by_hand();
    exec_as(STRANGER, scratch("source").join(DRIVER)).unwrap_err();
    wait_until("the log", || execfs(&["log"]).stdout.contains(DRIVER));
    let doctor = execfs(&["doctor", "source", "--json"]).json();

    for namespaces in ["", "--cgroup --uts --ipc --net"] {
        let in_pod = |command: &str| {
            run_in(&cgroups, &pod_cgroup(), namespaces, &format!("{HIDE_THE_HOST}\n{command}"))
        };
        assert_eq!(in_pod("execfs doctor source --json").json()["findings"], doctor["findings"]);
        in_pod("execfs status").exits(0).says(": serving");
        in_pod("execfs reload").exits(0).says("1 grant");
        in_pod("execfs log").exits(0).says(DRIVER);
        in_pod("execfs suggest").exits(0).says("users = [1234]");
        in_pod(&format!("execfs why source/{DRIVER}")).exits(0);
        in_pod("execfs why source/only/here").exits(1);

        in_pod("execfs why source/only/here --here").exits(0);
        in_pod("EXECFS_HERE=1 execfs why source/only/here").exits(0);
        in_pod("echo 'allow = 7' >source/a.toml; execfs check source/a.toml").exits(0);
        in_pod(": >source/log; execfs log --file source/log").exits(0);
    }

    // A chroot has only a copy of the host's mounts.
    let chrooted = "mkdir -p host; mount --rbind / host; chroot host execfs unmount";
    run_in(&cgroups, &pod_cgroup(), "--cgroup", chrooted).exits(0);
    assert!(!is_mounted("source"));
}

fn any_other_pod_is_refused() {
    let cgroups = Cgroups::new();
    let _mount = serve_by_hand();
    let hosts_file = format!("pods/{POD_UID}/etc-hosts");
    put(&hosts_file, 0o644, "");
    put(scratch("image/usr/bin/execfs"), 0o755, "");
    let own_pids = "--pid --fork --mount-proc";
    for (namespaces, prefix, reason) in [
        ("", UNPRIVILEGED, "may not enter"),
        ("--cgroup", UNPRIVILEGED, "may not enter"),
        (own_pids, "", "PID namespace"),
        (&format!("--cgroup {own_pids}"), "", "PID namespace"),
        // With the host's /proc, as under `chroot /host`.
        ("--pid --fork", "", "PID namespace"),
    ] {
        let in_pod = |command: &str| {
            let script = format!("mount --bind {hosts_file} /etc/hosts; {prefix} execfs {command}");
            run_in(&cgroups, &pod_cgroup(), namespaces, &script)
        };
        for command in [
            "doctor",
            "doctor --watch",
            "why /bin/true",
            "trace",
            "status",
            "log",
            "suggest",
            "reload",
            "unmount",
            "install source",
            "uninstall",
        ] {
            let refused = in_pod(command).exits(2).says(reason).says("--here").says(POD_UID);
            refused.says("kubectl debug node/").says(&format!("=sysadmin -- execfs {command}\n"));
        }
        in_pod("doctor --prometheus").exits(2).says("\nexecfs_doctor_success 0\n");
        in_pod("why /bin/true --here").exits(0);
        in_pod("install /srv/plugins --root image --dry-run").exits(0);
    }
    assert!(is_mounted("source"));
}

fn other_namespaces_alone_are_no_pod() {
    let cgroups = Cgroups::new();
    let _mount = serve_by_hand();
    let script = format!("{HIDE_THE_HOST}\nexecfs why source/only/here");
    let container = format!("docker/{}", "cd".repeat(32));
    for cgroup in ["system.slice/a.service", &container] {
        for namespaces in ["", "--cgroup", "--cgroup --pid --fork --mount-proc"] {
            run_in(&cgroups, cgroup, namespaces, &script).exits(0);
        }
    }
    let with_variable = format!("export KUBERNETES_SERVICE_HOST=127.0.0.1; {script}");
    run_in(&cgroups, "system.slice/a.service", "", &with_variable).exits(0);
    // That is all there is to tell a pod by, under `cgroupsPerQOS: false` and `chroot /host`.
    run_in(&cgroups, &container, "", &with_variable).exits(1);

    // A node that is itself a pod: its PID 1 is systemd.
    let as_node = format!("printf systemd >/proc/1/comm; {script}; true");
    run_in(&cgroups, &pod_cgroup(), "--pid --fork --mount-proc", &as_node).exits(0);
}

fn install_leaves_a_copy_of_the_binary_on_the_host() {
    let driver = prepare().join(DRIVER);
    fs::remove_file(BINARY).unwrap();
    let cgroup = format!("/sys/fs/cgroup/{}", pod_cgroup());
    fs::create_dir_all(&cgroup).unwrap();
    // Each image has a binary of its own, at a path that the host does not have.
    let from_image = |version: &str, arguments: &str| {
        let script = format!(
            "mount -t tmpfs none /mnt; install {} /mnt; printf {version} >>/mnt/execfs
             echo 0 >{cgroup}/cgroup.procs; exec /mnt/execfs {arguments} --json",
            binary().display()
        );
        finish(Command::new("unshare").args(["--mount", "sh", "-ec", &script]))
    };
    let version_at = |path| char::from(fs::read(path).unwrap().pop().unwrap());

    from_image("1", "install source --dry-run").exits(0).says(BINARY);
    assert!(!fs::exists(BINARY).unwrap());
    from_image("1", "install source").exits(0);
    assert_eq!(exec_as(NOBODY, &driver), Ok(true));
    assert_eq!(from_image("1", "install").exits(0).json()["steps"], json!([]));

    put(scratch("file"), 0o644, "");
    from_image("2", "install networks --kind cni --log file/log").exits(2);
    assert_eq!(version_at(BINARY), '1');

    sh("mount --rbind /usr /usr; mount -o remount,bind,ro /usr");
    from_image("2", "install").exits(0);
    assert_eq!(version_at("/opt/bin/execfs"), '2');
    assert!(property("ExecStart").contains("path=/opt/bin/execfs "));
    crash();
    assert_eq!(exec_as(NOBODY, &driver), Ok(true));

    from_image("2", "uninstall").exits(0);
    assert!(!is_mounted("source"));
}
