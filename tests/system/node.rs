//! execfs beside a real kubelet, containerd and controller manager.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::doctor::{finds, follow_all, is_healthy, mentions};
use crate::support::node::*;
use crate::support::systemd::*;
use crate::support::*;

suite! {
    [Node] from_the_error_to_an_uninstall, other_pods_are_not_harmed;
}

const MANAGER_POD: &str = "kube-system/kube-controller-manager-node1";

#[track_caller]
fn volume_of(pod: &Pod) -> String {
    pod.run("cat /volume/version").exits(0).stdout
}

/// The story of the README.
fn from_the_error_to_an_uninstall() {
    if boot() == 2 {
        return after_the_reboot();
    }
    place_binary(BINARY);
    install_driver("disk", 1);
    let first = Pod::with_driver("first", "disk").create();
    eventually("the error", || manager_log().contains("from directory example~disk"));
    let [finding] = finds(&[], ["no-permission"]);
    after_restart(true, || follow_all(&finding));
    assert_eq!(volume_of(&first), "1");
    is_healthy();

    another_pod_with_the_uid_is_refused();

    let manager_before = manager();
    install_driver("disk", 2);
    crash();
    bad_files_are_corrected();
    assert_eq!(volume_of(&Pod::with_driver("second", "disk").create()), "2");
    // Each volume was looked up several times, and a failing probe is repeated at every look-up.
    let errors = probe_errors();
    assert_eq!(volume_of(&Pod::with_driver("third", "misnamed").create()), "3");
    assert_eq!(probe_errors(), errors);
    assert_eq!(manager(), manager_before);
    kubectl(&["delete", "pods", "--all", "--wait=false"]).exits(0);
    reboot();
}

/// doctor's remedy has narrowed the grant. `EXECFS_CASES` sets the number of execs.
fn another_pod_with_the_uid_is_refused() {
    let count = std::env::var("EXECFS_CASES").unwrap_or("300".into());
    let counter = Path::new(PLUGINS).join(".count-execs");
    put(&counter, 0o755, fs::read(compile("count-execs", &[])).unwrap());
    let mut other = Pod::with_host_path("other", PLUGINS);
    other.spec["securityContext"] = serde_json::json!({"runAsUser": NOBODY, "runAsGroup": NOBODY});
    let other = other.create();
    assert_eq!(other.run("cat /volume/example~disk/disk").code, Some(1));

    let as_manager = format!(
        "id=$(grep -oEm1 '[0-9a-f]{{64}}' /proc/{}/cgroup)
         ctr -n k8s.io tasks exec --exec-id count $id {} {count} {PLUGINS}/example~disk/disk",
        manager().unwrap(),
        counter.display(),
    );
    let as_other = format!("/volume/.count-execs {count} /volume/example~disk/disk");
    let kill = || {
        crash();
        installed(&["status"]).exits(0);
    };
    // Each new daemon must find the pods' names with no help from the kubelet's log directories.
    sh("mount -t tmpfs -o ro empty /var/log/pods");
    let (granted, refused) = meanwhile(kill, || {
        std::thread::scope(|scope| {
            let granted = scope.spawn(|| sh(&as_manager));
            let refused = other.run(&as_other).stdout;
            (granted.join().unwrap(), refused)
        })
    });
    sh("umount /var/log/pods");
    assert_eq!([granted, refused], [format!("{count} 0"), format!("0 {count}")]);
    let refusals = installed(&["log", "--json", "--cause=wrong-workload"]).exits(0).stdout;
    let is_refused = |pod: &str| refusals.contains(&format!(r#""pod":"{pod}""#));
    assert!(is_refused("default/other") && !is_refused(MANAGER_POD), "{refusals}");
    other.delete();
    fs::remove_file(counter).unwrap();
}

fn probe_errors() -> [usize; 2] {
    let kubelet = sh("journalctl --sync; journalctl --unit=kubelet");
    [kubelet, manager_log()].map(|log| log.matches("Error dynamically probing").count())
}

fn bad_files_are_corrected() {
    put(Path::new(PLUGINS).join("README"), 0o644, "");
    let misnamed = install_driver("misnamed", 3);
    fs::rename(&misnamed, misnamed.with_extension("bin")).unwrap();
    chmod(install_driver("plain", 3), 0o440);
    eventually("the errors", || {
        kubectl(&["annotate", "--overwrite", "pod/first", &format!("poke={}", fastrand::u64(..))]);
        let log = manager_log();
        ["README", "example~misnamed", "example~plain"].iter().all(|name| log.contains(name))
    });
    finds(
        &[],
        [
            "misnamed-driver",
            "misnamed-driver",
            "stray-file",
            "stray-file",
            "not-executable",
            "not-executable",
        ],
    )
    .iter()
    .step_by(2)
    .for_each(follow_all);
    is_healthy();
}

fn after_the_reboot() {
    after_restart(false, || ());
    is_healthy();
    installed(&["status"]).exits(0).says("uid 65534): attached").says("uid 0): attached");

    let planned = installed(&["uninstall", "--dry-run", "--json"]).exits(0).json();
    let report = installed(&["uninstall", "--json"]).exits(0).json();
    let [manager, kubelet] = &report["needs_restart"].as_array().unwrap()[..] else {
        panic!("{report:#}")
    };
    assert_eq!(manager["pod"], MANAGER_POD);
    assert_eq!(kubelet["unit"], "kubelet.service");
    assert_eq!(planned["needs_restart"][1]["pid"], kubelet["pid"]);
    assert_eq!(finds(&[], ["stale-watch"])[0]["commands"][0], kubelet["restart"]);

    let restart = |holder: &Value| _ = sh(holder["restart"].as_str().unwrap());
    after_restart(true, || [manager, kubelet].into_iter().for_each(restart));
    wait_for_state("inactive");
    chmod(install_driver("later", 4), 0o555);
    assert_eq!(volume_of(&Pod::with_driver("fourth", "later").create()), "4");
}

fn other_pods_are_not_harmed() {
    place_binary(BINARY);
    install_driver("disk", 1);
    a_pod_in_a_user_namespace_gets_no_mount();

    // The mount has reached the controller manager, whose watch is on the directory beneath.
    installed(&["install", PLUGINS]).exits(0).says(MANAGER_POD).says("stale inotify watch");
    installed(&["status"]).says("its inotify watch is stale");
    let [finding] = finds(&[], ["stale-watch"]);
    after_restart(true, || follow_all(&finding));
    is_healthy();

    a_stop_is_recovered_from();
}

/// Changes the controller manager's volume. The manifest is replaced by a rename.
fn edit_manifest(edit: impl FnOnce(String) -> String) {
    let file = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
    put("/etc/kubernetes/draft", 0o644, edit(fs::read_to_string(file).unwrap()));
    after_restart(true, || fs::rename("/etc/kubernetes/draft", file).unwrap());
}

fn a_pod_in_a_user_namespace_gets_no_mount() {
    let mut pod = Pod::with_host_path("mapped", PLUGINS);
    pod.spec["hostUsers"] = false.into();
    let pod = pod.create();
    pod.run("ls /volume").says("example~disk");
    installed(&["install", PLUGINS]).exits(1).says("default/mapped").says("/run/plugins");
    assert!(!fs::exists(CONFIG).unwrap());

    let [finding] = finds(&[], ["no-permission"]);
    follow_all(&finding);
    let (in_place, separate) = (format!("path: {PLUGINS}, type"), "path: /run/plugins, type");
    edit_manifest(|text| text.replace(&in_place, separate));
    is_healthy();
    installed(&["uninstall"]).exits(0);

    let by_hand = Mount::start(PLUGINS, PLUGINS, &[]);
    mentions(&finds(&[], ["idmapped-volume", "no-unit?"])[0], "detail", "default/mapped");
    by_hand.stop();

    pod.delete();
    let mount = format!("mountPath: {PLUGINS}");
    let propagated = format!("{mount}, mountPropagation: HostToContainer");
    edit_manifest(|text| text.replace(separate, &in_place).replace(&mount, &propagated));
    eventually("the pod to end", || {
        installed(&["install", PLUGINS, "--dry-run"]).code == Some(0)
            && property("ActiveState") == "inactive"
    });
}

fn a_stop_is_recovered_from() {
    after_restart(false, || _ = systemctl(&["restart", "kubelet"]).exits(0));
    let mut parent = Pod::with_host_path("parent", "/var/lib");
    parent.spec["hostUsers"] = false.into();
    let mut part = Pod::with_host_path("part", PLUGINS);
    part.spec["containers"][0]["volumeMounts"][0]["subPath"] = "example~disk".into();
    let [parent, part] = [parent, part].map(Pod::create);
    parent.run("ls /volume/kubelet").exits(0);
    part.run("ls /volume").says("disk");
    is_healthy();

    systemctl(&["stop", UNIT]).exits(0);
    let journal = journal();
    let (must, others) = journal.rsplit_once("mount a parent").expect(&journal);
    let must = must.rsplit_once("Restart these").expect(&journal).1;
    for name in [MANAGER_POD, "default/part", "systemctl restart kubelet.service"] {
        assert!(must.contains(name), "{journal}");
    }
    assert!(others.contains("default/parent") && !must.contains("default/parent"), "{journal}");

    let [of_subpath, of_manager, _, of_kubelet] =
        finds(&[], ["dead-mount", "dead-mount", "not-mounted", "stale-watch"]);
    mentions(&of_subpath, "path", "volume-subpaths");
    after_restart(true, || [of_subpath, of_manager, of_kubelet].iter().for_each(follow_all));
    eventually("the subPath", || part.run("ls /volume").stdout.contains("disk"));
    is_healthy();
    install_driver("later", 2);
    assert_eq!(volume_of(&Pod::with_driver("user", "later").create()), "2");
}
