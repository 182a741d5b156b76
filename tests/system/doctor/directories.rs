//! Faults of the plugin directory, and of where a consumer looks for it.

use super::*;
use crate::support::consumer::*;

suite! {
    [Root]
    a_source_that_is_no_longer_the_one_served,
    drivers_in_another_well_known_directory,
    consumers_that_read_different_directories,
    a_missing_directory,
    a_read_only_filesystem,
    a_read_only_host_path_is_no_fault,
    a_noexec_filesystem,
    a_noexec_filesystem_with_execfs_in_place,
    a_directory_that_cannot_be_listed,
    a_consumer_with_no_host_path,
    with_no_driver_the_controller_manager_needs_no_directory,
    a_consumer_whose_directory_was_removed;
}

fn drivers_in_another_well_known_directory() {
    hide("/var/lib");
    hide("/usr/libexec");
    put(format!("/var/lib/kubelet/volumeplugins/{DRIVER}"), 0o555, SCRIPT);
    let default = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";
    sh(&format!("mkdir -p {default}"));
    let _kubelet = StandIn::on_host(0, "kubelet", &[]);
    let [finding] = finds(&[], ["wrong-directory"]);
    assert_eq!(finding["path"], "/var/lib/kubelet/volumeplugins");
    mentions(&finding, "detail", default);

    put(format!("{default}/{DRIVER}"), 0o555, SCRIPT);
    is_healthy();
}

fn consumers_that_read_different_directories() {
    install(0o555);
    sh("mkdir other");
    let (_kubelet, _manager) = (StandIn::kubelet("source"), StandIn::manager("other"));
    mentions(&finds(&[], ["split-directories"])[0], "remedy", &absolute("source"));
    finds(&["source"], ["split-directories"]);

    sh("cp -a source/. other");
    finds(&[], ["split-directories?"]);
}

fn a_missing_directory() {
    let _kubelet = StandIn::kubelet("no/such");
    follow(&finds(&[], ["missing-directory"])[0], 1);
    is_healthy();
}

fn a_read_only_filesystem() {
    hide("disk");
    sh("mkdir disk/empty");
    put(scratch("disk/full").join(DRIVER), 0o555, SCRIPT);
    sh("mount -o remount,ro disk");
    mentions(&finds(&["disk/missing"], ["read-only"])[0], "detail", "cannot be made");
    mentions(&finds(&["disk/empty"], ["read-only"])[0], "remedy", "--flex-volume-plugin-dir");
    finds(&["disk/full"], ["read-only?"]);
}

fn a_read_only_host_path_is_no_fault() {
    install(0o555);
    let _manager = StandIn::manager_after("mount --bind -o ro source image/plugins");
    is_healthy();
}

fn a_noexec_filesystem() {
    sh("mkdir source; mount -t tmpfs -o noexec,mode=755 tmpfs source");
    install(0o555);
    let manager = StandIn::manager("source");
    let [finding] = finds(&[], ["noexec"]);
    mentions(&finding, "remedy", "No grant fixes this");
    follow(&finding, 1);
    mentions(&finds(&[], ["noexec"])[0], "remedy", "own mount");

    drop(manager);
    let _manager = StandIn::manager("source");
    is_healthy();
}

fn a_noexec_filesystem_with_execfs_in_place() {
    sh("mkdir source; mount -t tmpfs -o noexec,mode=755 tmpfs source");
    install(0o555);
    let _mount = Mount::in_place(&[]);
    let _kubelet = StandIn::kubelet("source");
    follow(&finds(&[], ["noexec"])[0], 3);
    assert_eq!(exec_as(0, scratch("source").join(DRIVER)), Ok(true));
    is_healthy();
}

fn a_directory_that_cannot_be_listed() {
    install(0o555);
    chmod("source", 0o711);
    let _manager = StandIn::manager("source");
    mentions(&finds(&[], ["unlistable-directory"])[0], "remedy", "--allow 65534");
}

fn a_consumer_with_no_host_path() {
    install(0o555);
    let _kubelet = StandIn::kubelet("source");
    let manager = StandIn::manager_after("");
    mentions(&finds(&[], ["no-host-path"])[0], "remedy", "mounted at /plugins");
    drop(manager);

    let manager = StandIn::manager_after("rmdir image/plugins");
    finds(&[], ["no-host-path"]);
    drop(manager);

    let _with_its_own_drivers = StandIn::manager_after("cp -a source/. image/plugins");
    finds(&[], ["no-host-path?"]);
}

fn with_no_driver_the_controller_manager_needs_no_directory() {
    hide("/var/lib");
    hide("/usr/libexec");
    sh("mkdir source");
    let _kubelet = StandIn::kubelet("source");
    // As under RKE2 and kubeadm 1.36, and under k0s.
    let _contained = StandIn::manager_after("rmdir image/plugins");
    let _on_host = StandIn::on_host(NOBODY, MANAGER, &[]);
    is_healthy();
    install(0o555);
    finds(&[], ["no-host-path", "split-directories", "missing-directory"]);
}

fn a_consumer_whose_directory_was_removed() {
    install(0o555);
    let _manager = StandIn::manager("source");
    sh("rm -r source");
    install(0o555);
    finds(&[], ["removed-directory"]);
}

fn a_source_that_is_no_longer_the_one_served() {
    install(0o550);
    let _mount = Mount::beside(&[]);
    let changes = [
        "mv source old; cp -a old source",
        "mount -t tmpfs -o mode=755 tmpfs source; cp -a old/* source",
        // No grant applies on another filesystem.
        "chmod 555 old/nodeagent~uds/uds; mount --bind old/nodeagent~uds source/nodeagent~uds",
        "mount -o remount,bind,ro source/nodeagent~uds",
    ];
    for change in changes {
        sh(change);
        execfs(&["status", "mnt"]).exits(1).says("stale-source");
        let status = execfs(&["status", "mnt", "--json"]).json();
        assert!(status["mounts"][0]["stale_source"].is_string(), "{status}");
        follow_all(&finds(&["mnt"], ["stale-source"])[0]);
        wait_for_mount("mnt");
        assert_eq!(exec_as(NOBODY, scratch("mnt").join(DRIVER)), Ok(true), "{change}");
    }
}
