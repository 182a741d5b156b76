//! The checks, on snapshots that are made by hand.

use crate::doctor::finding::Severity;
use crate::doctor::snapshot::*;
use crate::host::consumer::{Consumer, ConsumerId, VolumeSource, Watch};
use crate::host::mount_status::MountStatus;
use crate::host::mount_users::BindState;
use crate::model::{Cause, Gid, Pid, RawName, Uid};
use crate::plugin::ConsumerRole;
use crate::sys::mount::health::Health;

/// A controller manager that reads `/p`, which holds one driver with these failures.
fn host(failures: Vec<PredictedFailure>) -> Snapshot {
    let consumer = Consumer {
        label: ConsumerId {
            name: RawName::new("manager"),
            pid: Some(Pid(7)),
            uid: Uid::NOBODY,
            workload: Default::default(),
        },
        role: ConsumerRole::ControllerManager,
        configuration: None,
        directory: "/plugins".into(),
        mount: None,
        health: None,
        backing: VolumeSource::HostDir("/p".into()),
        source: Some("/p".into()),
        holds: [("/p".into(), BindState::Attached)].into(),
        watch: Watch::Directory,
        restart_command: Some("restart".into()),
        service: Some("kubelet.service".into()),
    };
    let plugins = vec![PluginFacts {
        path: RawName::new("a~b/b"),
        is_installed: true,
        changed: None,
        failures,
    }];
    let scan = DirectoryScan::Listed { listing: Vec::new(), unlistable: None, plugins };
    Snapshot {
        kernel: KernelFacts { has_fuse: true, ..KernelFacts::default() },
        running: vec![consumer.clone()],
        checked: vec![ConsumerFacts {
            consumer,
            scan,
            started: None,
            newer_settings: None,
            probe: None,
            calls: Default::default(),
            events: Vec::new(),
            waiting: Vec::new(),
        }],
        ..Snapshot::default()
    }
}

fn served_host(facts: MountFacts) -> Snapshot {
    let mut snapshot = host(Vec::new());
    snapshot.host.mounts.push(MountStatus {
        kind: Default::default(),
        source: "/p".into(),
        mountpoint: "/p".into(),
        device: None,
        record: None,
        unit: Some("execfs@p.service".into()),
        health: Health::Serving,
        daemon: None,
        saved_config: None,
    });
    let granted_files = facts.granted_files.or(Some(Ok(Vec::new())));
    snapshot.serving.insert("/p".into(), MountFacts { granted_files, ..facts });
    snapshot
}

fn failure(class: FailureClass, cause: Cause, remedy: &str) -> Vec<PredictedFailure> {
    let path = RawName::new("/p/a~b/b");
    let remedy = remedy.into();
    vec![PredictedFailure {
        class,
        cause,
        detail: String::new(),
        remedy,
        path,
        is_in_plugin_directory: true,
    }]
}

/// A warning has a `?` after its code.
fn codes(snapshot: &Snapshot) -> Vec<String> {
    let mark = |severity| if severity == Severity::Warning { "?" } else { "" };
    super::run(std::slice::from_ref(snapshot))
        .findings
        .iter()
        .map(|finding| format!("{}{}", finding.cause, mark(finding.severity)))
        .collect()
}

#[test]
fn a_missing_fuse_device_is_a_fault_only_where_a_grant_is_needed() {
    let without_fuse = |failures| Snapshot { kernel: KernelFacts::default(), ..host(failures) };
    assert_eq!(codes(&without_fuse(Vec::new())), ["no-fuse?"]);
    let refused = FailureClass::Refused { can_be_granted: true, wanted: None };
    let snapshot = without_fuse(failure(refused, Cause::NoPermission, ""));
    assert_eq!(codes(&snapshot), ["no-fuse", "no-permission"]);
    let commands = &super::run(&[snapshot]).findings[1].remedy.commands;
    assert_eq!(commands, &["execfs mount /p --allow 65534 &", "restart"]);
}

#[test]
fn a_file_name_does_not_change_the_advice() {
    let snapshot = host(failure(FailureClass::Other, Cause::NotAFile, "Replace /p/vagrant."));
    assert!(super::run(&[snapshot]).findings[0].remedy.advice.starts_with("No grant"));
}

#[test]
fn a_consumer_must_have_the_mount_and_watch_it() {
    let mut snapshot = served_host(MountFacts::default());
    assert!(codes(&snapshot).is_empty());
    snapshot.checked[0].consumer.watch = Watch::Covered;
    assert_eq!(codes(&snapshot), ["stale-watch"]);
    snapshot.checked[0].consumer.watch = Watch::Directory;
    snapshot.checked[0].consumer.holds.insert("/p".into(), BindState::Bypassing);
    assert_eq!(codes(&snapshot), ["bypassing-mount"]);
    snapshot.checked[0].consumer.label.uid = Uid::ROOT;
    assert_eq!(codes(&snapshot), ["bypassing-mount?"]);
}

#[test]
fn the_unit_must_start_before_the_consumer() {
    let before = |unit: &str| MountFacts {
        starts_before: Some(Ok(vec![unit.into()])),
        ..Default::default()
    };
    assert!(codes(&served_host(before("kubelet.service"))).is_empty());
    assert_eq!(codes(&served_host(before("other.service"))), ["unit-order?"]);
}

#[test]
fn what_could_not_be_found_out_about_a_mount_has_not_passed() {
    let list = super::run(&[served_host(MountFacts {
        granted_files: Some(Err("no answer".into())),
        starts_before: Some(Err("no answer".into())),
        stale_source: Some(Err("no answer".into())),
        privileged: Some(Err("no answer".into())),
        ..Default::default()
    })]);
    let unanswered = list.checks.iter().filter(|check| check.detail.ends_with("no answer"));
    assert_eq!(unanswered.filter(|check| !check.checked).count(), 4);
    let is_claim = |line: &String| line.contains("Only root") || line.contains("starts before");
    assert!(!list.passed.iter().any(is_claim), "{:?}", list.passed);
}

#[test]
fn only_root_may_write_a_granted_file() {
    for (mode, owner, group, is_fault) in
        [(0o775, 0, 0, false), (0o757, 0, 0, true), (0o555, 9, 0, true), (0o775, 0, 9, true)]
    {
        let file = GrantedFile {
            path: RawName::new("/p"),
            is_directory: true,
            mode,
            owner: Uid(owner),
            group: Gid(group),
            writing_users: Vec::new(),
            writing_groups: vec![Gid(group)],
        };
        let facts = MountFacts { granted_files: Some(Ok(vec![file])), ..Default::default() };
        assert_eq!(codes(&served_host(facts)) == ["writable-driver"], is_fault, "{mode:o}");
    }
}

#[test]
fn a_driver_elsewhere_is_a_fault_only_if_the_consumer_has_none() {
    let mut snapshot = host(Vec::new());
    snapshot.installed.insert("/other".into(), [RawName::new("c~d/d")].into());
    snapshot.installed.insert("/p".into(), [].into());
    assert_eq!(codes(&snapshot), ["wrong-directory"]);
    snapshot.installed.insert("/p".into(), [RawName::new("a~b/b")].into());
    assert_eq!(codes(&snapshot), ["wrong-directory?"]);
}
