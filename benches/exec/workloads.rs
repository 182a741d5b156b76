//! What a control plane does to a plugin directory.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rustix::io::Errno;

use crate::report::{Report, Samples};
use crate::sides::{Side, in_turns, install_go_driver, run, time};
use crate::support::*;

const TURNS: usize = 100;
const PER_TURN: usize = 10;
const EXECS: usize = (TURNS + 1) * PER_TURN;

fn repeat(work: impl Fn()) -> Vec<Duration> {
    (0..PER_TURN).map(|_| time(&work)).collect()
}

/// Times the driver on each of `sides`, whose logs are then checked.
pub fn compare_execs(report: &mut Report, name: &str, sides: Vec<Side>) {
    report.compare(
        name,
        in_turns(&sides, TURNS, |side| side.as_caller(|| repeat(|| run(&side.root.join(DRIVER))))),
    );
    sides.into_iter().for_each(|side| side.check_log(EXECS));
}

pub fn go_driver(report: &mut Report) {
    install_go_driver(DRIVER);
    compare_execs(report, "Go driver", Side::all());
}

pub fn narrowed_grant(report: &mut Report) {
    let cgroups = cgroup::Cgroups::new();
    cgroups.join(&cgroups.pod("kube-system/manager-node1", "main"));
    install_go_driver(DRIVER);
    let narrowed = Side::execfs("pod-grant", &["--pod", "kube-system/manager-*"]);
    compare_execs(
        report,
        "Go driver in a pod",
        vec![Side::bare(), Side::execfs("execfs", &[]), narrowed],
    );
}

pub fn shell_driver(report: &mut Report) {
    put(scratch("source").join(DRIVER), 0o550, SCRIPT);
    compare_execs(report, "Shell driver", Side::all());
}

/// Plugins really run minutes apart, when every cached name has expired and every thread sleeps.
/// A mount gives one sample a minute, so several copies of each side wait together.
pub fn after_idleness(report: &mut Report) {
    const COPIES: usize = 7;
    const MINUTES: usize = 2;
    let top = scratch("");
    let mount_copy = |number| {
        let directory = top.with_file_name(format!("idle-{number}"));
        fs::create_dir(&directory).unwrap();
        std::env::set_current_dir(directory).unwrap();
        install_go_driver(DRIVER);
        Side::all()
    };
    let copies: Vec<_> = (0..COPIES).map(mount_copy).collect();
    let run_once = |side: &Side| side.as_caller(|| time(|| run(&side.root.join(DRIVER))));
    copies.iter().flatten().for_each(|side| _ = run_once(side));

    let mut samples: Samples = copies[0].iter().map(|side| (side.name.clone(), vec![])).collect();
    let mut order: Vec<_> = copies.iter().flat_map(|sides| sides.iter().enumerate()).collect();
    for _ in 0..MINUTES {
        sleep(Duration::from_secs(60));
        fastrand::shuffle(&mut order);
        for &(column, side) in &order {
            // No side may find a core that the one before has woken.
            sleep(Duration::from_millis(100));
            samples[column].1.push(run_once(side));
        }
    }
    report.compare("Go driver, after an idle minute", samples);
    copies.into_iter().flatten().for_each(|side| side.check_log(1 + MINUTES));
}

pub fn failures(report: &mut Report) {
    install_go_driver(DRIVER);
    let sides = Side::all();
    for (name, path, errno) in [
        ("Refused exec", DRIVER, Errno::ACCESS),
        ("Missing driver", "nodeagent~uds/absent", Errno::NOENT),
    ] {
        let fail = |side: &Side| {
            as_user(STRANGER, || {
                repeat(|| assert_eq!(exec(side.root.join(path)), Err(errno), "{}", side.name))
            })
        };
        report.compare(name, in_turns(&sides, TURNS, fail));
    }
    sides.into_iter().for_each(|side| side.check_log(2 * EXECS));
}

/// As Kubernetes does at its start: walk the tree, then run each driver's `init`.
pub fn probe(report: &mut Report) {
    const TURNS: usize = 25;
    (0..20).for_each(|number| install_go_driver(&format!("vendor~{number}/uds")));
    let list = |dir: &Path| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let probe = |root: &Path| {
        let drivers = list(root)
            .filter(|dir| dir.symlink_metadata().unwrap().is_dir())
            .flat_map(|dir| list(&dir));
        drivers
            .filter(|driver| driver.symlink_metadata().unwrap().is_file())
            .for_each(|driver| run(&driver));
    };
    let sides = Side::all();
    report.compare(
        "Probe of 20 drivers",
        in_turns(&sides, TURNS, |side| side.as_caller(|| vec![time(|| probe(&side.root))])),
    );
    sides.into_iter().for_each(|side| side.check_log((TURNS + 1) * 20));
}

pub fn many_callers(report: &mut Report) {
    const TURNS: usize = 10;
    install_go_driver(DRIVER);
    let all_at_once = |driver: &Path| {
        std::thread::scope(|scope| {
            (0..16).for_each(|_| drop(scope.spawn(|| repeat(|| run(driver)))))
        });
    };
    let sides = Side::all();
    let turn = |side: &Side| side.as_caller(|| vec![time(|| all_at_once(&side.root.join(DRIVER)))]);
    report.compare("16 callers, 160 execs", in_turns(&sides, TURNS, turn));
    sides.into_iter().for_each(|side| side.check_log((TURNS + 1) * 16 * PER_TURN));
}

/// As `cp` does it, and then Calico's chmod and rename.
pub fn install(report: &mut Report) {
    fs::create_dir_all("source/nodeagent~uds").unwrap();
    let chunk = vec![7; 128 << 10];
    let turn = |side: &Side| {
        let [draft, driver] = [".new", "uds"]
            .map(|name| side.root.join(format!("nodeagent~uds/{name}-{}", side.name)));
        let elapsed = time(|| {
            let mut file = File::create(&draft).unwrap();
            (0..50_000_000 / chunk.len()).for_each(|_| file.write_all(&chunk).unwrap());
            drop(file);
            chmod(&draft, 0o550);
            fs::rename(&draft, &driver).unwrap();
        });
        // Before it is written back, which would slow the next side's turn.
        fs::remove_file(driver).unwrap();
        vec![elapsed]
    };
    report.compare("Installing 50 MB", in_turns(&Side::all(), 25, turn));
}
