//! Faults of one driver.

use std::fs;

use super::*;
use crate::support::consumer::*;

suite! {
    [Root, Tool("strace")] a_long_scan_is_no_stall;
    [Root]
    an_empty_driver_directory,
    a_misnamed_driver,
    a_stray_file,
    a_driver_with_no_execute_bit,
    counts_groups_and_capabilities,
    looks_for_an_interpreter_in_the_consumers_root,
    names_the_fault_behind_a_refusal,
    a_refusal_that_no_grant_fixes,
    agrees_with_why,
    runs_nothing_and_changes_nothing;
}

/// As with very many drivers, the scan takes longer than doctor waits for any one answer.
fn a_long_scan_is_no_stall() {
    (0..20).for_each(|number| put(format!("source/{number}~uds/uds"), 0o555, SCRIPT));
    let mut doctor = tampered("getdents64", "delay_exit=100000:when=1..40");
    finish(doctor.args(["doctor", "source"])).exits(0).says("19~uds/uds");
}

fn an_empty_driver_directory() {
    fs::create_dir_all("source/nodeagent~uds").unwrap();
    let _manager = StandIn::manager("source");
    let [finding] = finds(&[], ["missing-file"]);
    mentions(&finding, "detail", "is empty");
    mentions(&finding, "remedy", "whatever installs it");

    put("source/nodeagent~uds/.uds", 0o555, SCRIPT);
    mentions(&finds(&[], ["missing-file"])[0], "detail", "has .uds and no driver");
}

fn a_misnamed_driver() {
    put("source/it's~$(a b)/flex\nvol", 0o555, SCRIPT);
    put("source/it's~$(a b)/config", 0o644, "");
    let _manager = StandIn::manager("source");
    follow(&finds(&[], ["misnamed-driver"])[0], 1);
    assert_eq!(fs::read_to_string("source/it's~$(a b)/$(a b)").unwrap(), SCRIPT);
    is_healthy();
}

fn a_stray_file() {
    install(0o555);
    put("source/READ ME\x1b[2J", 0o644, "");
    put("source/nfs", 0o755, SCRIPT);
    sh("ln -s nodeagent~uds source/other~uds");
    let _manager = StandIn::manager("source");
    assert!(!execfs(&["doctor"]).stdout.contains('\x1b'));
    finds(&[], ["stray-file"; 3]).iter().for_each(|finding| follow(finding, 1));
    is_healthy();
}

fn a_driver_with_no_execute_bit() {
    install(0o644);
    let _manager = StandIn::manager("source");
    let [finding] = finds(&[], ["not-executable"]);
    mentions(&finding, "remedy", "No grant fixes this");
    follow(&finding, 1);
    is_healthy();
}

fn counts_groups_and_capabilities() {
    install(0o550);
    sh(&format!("chown 5:7 source/{DRIVER}"));
    let driver = absolute(&format!("source/{DRIVER}"));
    let flag = format!("--flex-volume-plugin-dir={}", absolute("source"));
    for (ids, is_allowed) in [
        ("--reuid=65534 --regid=65534 --groups=7", true),
        ("--reuid=65534 --regid=65534 --groups=8", false),
        ("--clear-groups", true),
        ("--clear-groups --bounding-set=-dac_override", false),
    ] {
        let _manager = StandIn::launch(&format!(r#"exec setpriv {ids} "$@""#), MANAGER, &[&flag]);
        let kernel = finish(Command::new("setpriv").args(ids.split(' ')).args(["env", &driver]));
        assert_eq!(kernel.code == Some(0), is_allowed, "{ids}");
        if is_allowed { is_healthy() } else { _ = finds(&[], ["no-permission"]) }
    }
}

fn looks_for_an_interpreter_in_the_consumers_root() {
    sh("cp /bin/sh shell");
    put(scratch("source").join(DRIVER), 0o555, format!("#!{}\n", absolute("shell")));
    let (_kubelet, _manager) = (StandIn::kubelet("source"), StandIn::manager("source"));
    let [finding] = finds(&[], ["missing-interpreter"]);
    assert_eq!(finding["consumer"]["name"], MANAGER);
    mentions(&finding, "remedy", "No grant fixes this");
}

fn names_the_fault_behind_a_refusal() {
    put(scratch("source").join(DRIVER), 0o550, "#!/no/such/shell\n");
    let _manager = StandIn::manager("source");
    finds(&[], ["no-permission", "missing-interpreter"]);
}

fn a_refusal_that_no_grant_fixes() {
    install(0o550);
    sh(&format!("ln source/{DRIVER} second-name"));
    let [finding] = finds(&["source"], ["no-permission"]);
    mentions(&finding, "remedy", "more than one hard link");

    put(scratch("closed/source").join(DRIVER), 0o555, SCRIPT);
    chmod("closed", 0o700);
    let [finding] = finds(&["closed/source"], ["no-search"]);
    mentions(&finding, "remedy", "outside the plugin directory");
}

fn agrees_with_why() {
    let drivers =
        [(0o555, ""), (0o555, "#!/bin/sh\r\n"), (0o551, SCRIPT), (0o550, SCRIPT), (0o444, SCRIPT)];
    fs::create_dir("source").unwrap();
    let manager = StandIn::manager("source");
    for (mode, contents) in drivers {
        put(scratch("source").join(DRIVER), mode, contents);
        let why =
            execfs(&["why", "--json", "--pid", &manager.pid(), &format!("/plugins/{DRIVER}")]);
        finds(&[], [why.exits(1).json()["cause"].as_str().unwrap()]);
    }
}

fn runs_nothing_and_changes_nothing() {
    put(scratch("source").join(DRIVER), 0o555, format!("#!/bin/sh\n: >{}\n", absolute("ran")));
    let _kubelet = StandIn::kubelet("source");
    let state = || sh("find . -printf '%p %m %T@ %C@\n'");
    let before = state();
    is_healthy();
    assert_eq!(state(), before);
}
