//! Grants that are narrowed to a pod or a unit, with real cgroups in a namespace of the test's own.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::cgroup::{BUNDLES, Cgroups, containerd_record, new_ids};
use crate::support::supervisor::Supervisor;
use crate::support::*;

suite! {
    [Root] only_the_named_pod_runs_and_reads, a_caller_cannot_earn_a_name,
        each_runtime_names_its_pods, only_what_the_runtime_sets_is_believed,
        a_closed_directory_is_narrowed_too, so_are_stat_access_and_listing,
        cgroup_v2_counts_beside_a_v1_hierarchy, a_reload_and_a_takeover_keep_the_rule,
        why_check_and_suggest_understand_it, a_bad_pattern_is_refused_with_its_line;
}

const POLICY: &str = "[[grant]]\nname = 'manager'\nusers = [65534]\npaths = ['*/*']\n\
                      pods = ['kube-system/manager-*']\nunits = ['kcm*.service']\n";

fn mount() -> Mount {
    put(scratch("source").join(DRIVER), 0o550, program());
    put("policy.toml", 0o644, POLICY);
    Mount::beside(&["--config", "policy.toml"])
}

/// Whether uid 65534 in `cgroup` can run the file, and whether it can read it.
fn access(cgroups: &Cgroups, cgroup: &str, file: &str) -> [bool; 2] {
    [format!("mnt/{file}"), format!("cat mnt/{file}")]
        .map(|script| cgroups.shell(cgroup, NOBODY, &script).output().unwrap().status.success())
}

fn only_the_named_pod_runs_and_reads() {
    let cgroups = Cgroups::new();
    let mount = mount();
    put("source/a/script", 0o550, SCRIPT);
    for (cgroup, is_allowed) in [
        (cgroups.pod("kube-system/manager-node1", "main"), true),
        (cgroups.cgroupfs_pod("kube-system/manager-node2", "main"), true),
        ("system.slice/kcm1.service".into(), true),
        (cgroups.pod("default/manager-node1", "main"), false),
        ("system.slice/other.service".into(), false),
        (String::new(), false),
    ] {
        for file in [DRIVER, "a/script"] {
            assert_eq!(access(&cgroups, &cgroup, file), [is_allowed; 2], "{cgroup} {file}");
        }
    }
    assert_eq!(exec_as(0, mount.path(DRIVER)), Ok(true));

    let lines: Vec<_> = mount.stop().into_iter().filter(|line| line["path"] == DRIVER).collect();
    let facts = |line: &Value| {
        json!([line["cause"], line["errno"], line["pod"], line["container_name"], line["unit"]])
    };
    assert_eq!(
        lines.iter().map(facts).collect::<Value>(),
        json!([
            ["ok", null, "kube-system/manager-node1", "main", null],
            ["ok", null, "kube-system/manager-node2", "main", null],
            ["ok", null, null, null, "kcm1.service"],
            ["wrong-workload", "EACCES", "default/manager-node1", "main", null],
            ["wrong-workload", "EACCES", null, null, "other.service"],
            ["wrong-workload", "EACCES", null, null, null],
            ["ok", null, null, null, null],
        ])
    );
    let detail = lines[3]["detail"].as_str().unwrap();
    assert!(detail.contains("\"manager\"") && detail.contains("default/manager-node1"), "{detail}");
}

fn a_caller_cannot_earn_a_name() {
    let cgroups = Cgroups::new();
    let _mount = mount();
    let real = cgroups.pod("kube-system/manager-node1", "main");
    let other = cgroups.pod("default/other", "main");
    for delegated in ["user.slice/user@65534.service", "delegated.slice", "delegated", &other] {
        for name in ["kcm1.service", "system.slice/kcm1.service", &real] {
            let cgroup = format!("{delegated}/{name}");
            cgroups.directory(&cgroup);
            sh(&format!("chown -R {NOBODY} {}", cgroups.directory(delegated)));
            assert_eq!(access(&cgroups, &cgroup, DRIVER), [false; 2], "{cgroup}");
        }
    }
    // A second log directory for its own uid, as a log shipper could make.
    let forger = cgroups.pod("default/forger", "main");
    let unrecorded = cgroups.pod("default/forger", "main");
    sh(&format!(
        "cd /var/log/pods; for dir in default_forger_*; do mkdir kube-system_manager-x_${{dir##*_}}; done
         rm -r /run/containerd/{BUNDLES}/$(echo {unrecorded} | grep -oE '[0-9a-f]{{64}}')"
    ));
    assert_eq!(access(&cgroups, &forger, DRIVER), [false; 2]);
    assert_eq!(access(&cgroups, &unrecorded, DRIVER), [false; 2]);
    assert_eq!(access(&cgroups, &real, DRIVER), [true; 2]);
}

const MANAGER: &str = "kube-system/manager-node1";
const CRI_O: &str = "/run/containers/storage/overlay-containers";

fn cri_o_record(pod: &str, uid: &str) -> Value {
    let (namespace, name) = pod.split_once('/').unwrap();
    json!({"annotations": {
        "io.kubernetes.container.name": "main",
        "io.kubernetes.pod.name": name,
        "io.kubernetes.pod.namespace": namespace,
        "io.kubernetes.pod.uid": uid,
    }})
}

/// With no log directory, and whatever the kubelet's settings make of the cgroup's path.
fn each_runtime_names_its_pods() {
    let cgroups = Cgroups::new();
    let mount = mount();
    sh("mount -t tmpfs none /var/lib");
    let containerd = containerd_record(MANAGER, "own-uid", "main");
    let bundle = |state: &str| format!("{state}/{BUNDLES}/ID/config.json");
    let cri_o = cri_o_record(MANAGER, "own-uid");
    let docker = json!({"Name": "/k8s_main_manager-node1_kube-system_own-uid_0"});
    let slice = "kubepods.slice/kubepods-podown_uid.slice";
    let cases = [
        (format!("{slice}/cri-containerd-ID.scope"), bundle("/run/containerd"), &containerd),
        ("k8s.io/ID".into(), bundle("/run/containerd"), &containerd),
        ("kubepods/podown-uid/ID".into(), bundle("/run/k3s/containerd"), &containerd),
        ("kubepods/podown-uid/ID".into(), bundle("/var/lib/elsewhere"), &containerd),
        (
            "system.slice/k0s.service/kubepods-podown_uid.slice:cri-containerd:ID".into(),
            bundle("/run/k0s/containerd"),
            &containerd,
        ),
        (format!("{slice}/crio-ID.scope"), format!("{CRI_O}/ID/userdata/config.json"), &cri_o),
        ("docker/ID".into(), "/var/lib/docker/containers/ID/config.v2.json".into(), &docker),
    ];
    for (cgroup, file, record) in &cases {
        let (_, id) = new_ids();
        let file = file.replace("ID", &id);
        put(&file, 0o644, record.to_string());
        sh(&format!("cd $(dirname {file}); mkdir rootfs; mount -t tmpfs none rootfs"));
        assert_eq!(access(&cgroups, &cgroup.replace("ID", &id), DRIVER), [true; 2], "{file}");
    }
    // A runtime whose record cannot be found has the kubelet's log directories.
    let (uid, id) = new_ids();
    sh(&format!(
        "mkdir /var/log/pods/kube-system_manager-node1_{uid}
         touch /var/log/containers/manager-node1_kube-system_main-{id}.log"
    ));
    assert_eq!(access(&cgroups, &format!("kubepods/pod{uid}/{id}"), DRIVER), [true; 2]);

    let facts =
        |line: &Value| json!([line["pod"], line["pod_uid"], line["container_name"], line["unit"]]);
    let mut expected = vec![json!([MANAGER, "own-uid", "main", null]); cases.len()];
    expected.push(json!([MANAGER, uid, "main", null]));
    assert_eq!(mount.stop().iter().map(facts).collect::<Vec<_>>(), expected);
}

fn only_what_the_runtime_sets_is_believed() {
    let cgroups = Cgroups::new();
    let _mount = mount();
    sh("mount -t tmpfs none /var/lib");
    // Each runtime can be made to copy the other's keys from a pod's annotations.
    let with = |mut record: Value, forged: Value| {
        let forged = forged["annotations"].as_object().unwrap().clone();
        record["annotations"].as_object_mut().unwrap().extend(forged);
        record
    };
    let containerd = |pod| containerd_record(pod, "uid", "main");
    let cri_o = |pod| cri_o_record(pod, "uid");
    let bundle = format!("/run/containerd/{BUNDLES}/ID/config.json");
    let storage = format!("{CRI_O}/ID/userdata/config.json");
    let labels = json!({"Name": "/web", "Config": {"Labels": cri_o(MANAGER)["annotations"]}});
    for (cgroup, file, record, command) in [
        ("k8s.io/ID", &*bundle, with(containerd("default/a"), cri_o(MANAGER)), ":"),
        ("crio/crio-ID", &storage, with(cri_o("default/a"), containerd(MANAGER)), ":"),
        ("machine.slice/libpod-ID.scope", &storage, cri_o(MANAGER), ":"),
        ("docker/ID", "/var/lib/docker/containers/ID/config.v2.json", labels, ":"),
        ("k8s.io/ID", &bundle, containerd(MANAGER), "chown 65534 config.json"),
        ("k8s.io/ID", &bundle, containerd(MANAGER), "chmod 777 ."),
        ("k8s.io/ID", &bundle, containerd(MANAGER), "truncate -s 40 config.json"),
    ] {
        let (_, id) = new_ids();
        let file = file.replace("ID", &id);
        put(&file, 0o644, record.to_string());
        sh(&format!("cd $(dirname {file}); {command}"));
        let cgroup = cgroup.replace("ID", &id);
        assert_eq!(access(&cgroups, &cgroup, DRIVER), [false; 2], "{cgroup} {command}");
    }
}

fn a_closed_directory_is_narrowed_too() {
    let cgroups = Cgroups::new();
    put("source/closed/public", 0o755, program());
    put("source/open/public", 0o755, program());
    sh("chmod 700 source/closed");
    let _mount = mount();
    assert_eq!(access(&cgroups, "kcm.service", "closed/public"), [true; 2]);
    assert_eq!(access(&cgroups, "other.service", "closed/public"), [false; 2]);
    assert_eq!(access(&cgroups, "other.service", "open/public"), [true; 2]);
}

fn so_are_stat_access_and_listing() {
    let cgroups = Cgroups::new();
    put("source/closed/driver", 0o700, program());
    chmod("source/closed", 0o700);
    let _mount = mount();
    sh("touch bound; mount --bind mnt/closed/driver bound");
    for script in
        ["ls mnt/closed", "stat mnt/closed/driver", "cd mnt/closed", "test -x bound", "./bound"]
    {
        let works = |unit| cgroups.shell(unit, NOBODY, script).output().unwrap().status.success();
        let units = ["kcm.service", "other.service", "kcm.service"];
        assert_eq!(units.map(works), [true, false, true], "{script}");
    }
    let mut describe = cgroups.shell("other.service", NOBODY, "stat -c %a bound mnt/closed");
    assert_eq!(finish(&mut describe).stdout, "700\n700\n");
}

/// On a host with both, this hides the v1 hierarchies, which /proc/PID/cgroup still lists first.
fn cgroup_v2_counts_beside_a_v1_hierarchy() {
    let cgroups = Cgroups::new();
    sh(&format!("mount --bind {} /sys/fs/cgroup", cgroups.directory("")));
    let _mount = mount();
    assert_eq!(access(&cgroups, "kcm.service", DRIVER), [true; 2]);
}

fn a_reload_and_a_takeover_keep_the_rule() {
    let cgroups = Cgroups::new();
    put(scratch("source").join(DRIVER), 0o550, program());
    put("policy.toml", 0o644, POLICY);
    let policy = scratch("policy.toml");
    let mut daemon = Supervisor::start(&["--config", policy.to_str().unwrap()]);
    let who_runs = || ["kcm.service", "new.service"].map(|unit| access(&cgroups, unit, DRIVER)[0]);
    assert_eq!(who_runs(), [true, false]);

    put("policy.toml", 0o644, POLICY.replace("kcm", "new"));
    execfs(&["reload"]).exits(0);
    assert_eq!(who_runs(), [false, true]);

    // The successor then has only the saved policy.
    put("policy.toml", 0o644, "broken");
    daemon.crash();
    assert_eq!(who_runs(), [false, true]);
}

fn why_check_and_suggest_understand_it() {
    let cgroups = Cgroups::new();
    let mount = mount();
    let pods = ["kube-system/manager-node1", "default/web-6d4b75cb6d-x7k2p"];
    let [manager, web] = pods.map(|pod| cgroups.pod(pod, "main"));
    let why = |cgroup: &str| {
        let mut process = cgroups.shell(cgroup, NOBODY, "exec sleep 600").spawn().unwrap();
        let pid = process.id().to_string();
        wait_until("the process", || fs::read(format!("/proc/{pid}/comm")).unwrap() == b"sleep\n");
        let path = mount.path(DRIVER);
        let verdict = execfs(&["why", "--json", "--pid", &pid, path.to_str().unwrap()]).json();
        let warnings =
            execfs(&["check", "--json", "policy.toml"]).exits(0).json()["warnings"].to_string();
        process.kill().unwrap();
        process.wait().unwrap();
        (verdict["cause"].clone(), warnings.contains("manager-*"), warnings.contains("kcm*"))
    };
    assert_eq!(why(&manager), (json!("ok"), false, true));
    assert_eq!(why(&web), (json!("wrong-workload"), true, true));
    assert!(execfs(&["status"]).stdout.contains("pod kube-system/manager-*"));

    assert_eq!(access(&cgroups, &web, DRIVER), [false; 2]);
    mount.wait_for(1, "exec");
    let suggested = execfs(&["suggest"]).exits(0).stdout;
    assert!(suggested.contains(r#"pods = ["default/web-*"]"#), "{suggested}");
    put("policy.toml", 0o644, format!("{POLICY}{suggested}"));
    execfs(&["reload"]).exits(0);
    let replacement = cgroups.pod("default/web-7f9c8d5b4x-q2w4z", "main");
    assert_eq!(access(&cgroups, &replacement, DRIVER), [true; 2]);
    assert_eq!(access(&cgroups, "other.service", DRIVER), [false; 2]);
}

fn a_bad_pattern_is_refused_with_its_line() {
    for line in [
        "pods = ['manager']",
        "pods = ['a/b/c']",
        "pods = ['Kube/b']",
        "pods = ['a/[b']",
        "pods = []",
        "units = ['kubelet']",
        "units = ['system.slice/a.service']",
        "units = [1]",
    ] {
        put("policy.toml", 0o644, format!("[[grant]]\nusers = 1\npaths = '*'\n{line}\n"));
        let error = execfs(&["check", "policy.toml"]).exits(2).stderr;
        assert!(error.contains("policy.toml:4:") && error.contains("next:"), "{line}: {error}");
    }
    let mut mount = Command::new(binary());
    finish(mount.args(["mount", ".", "--pod", "manager"])).exits(2);
}
