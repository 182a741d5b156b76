//! The cost of one operation, as the files and the grants multiply.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use crate::footprint;
use crate::report::{Report, Samples};
use crate::sides::{Side, in_turns, install_go_driver, time};
use crate::support::*;
use crate::workloads::compare_execs;

const SAMPLE: u32 = 500;

fn make_files(count: u32) {
    fs::create_dir_all(format!("source/{count}")).unwrap();
    (0..count).for_each(|number| drop(File::create(format!("source/{count}/{number}")).unwrap()));
}

/// The mean time of a stat of these files.
fn stat(dir: &Path, numbers: std::ops::Range<u32>) -> Duration {
    let paths: Vec<_> = numbers.clone().map(|number| dir.join(number.to_string())).collect();
    time(|| paths.iter().for_each(|path| _ = fs::metadata(path).unwrap())) / numbers.len() as u32
}

/// Every file of the directory is looked up for the first time, a sample in each turn.
fn first_stats(sides: &[Side], count: u32) -> Samples {
    let sample = SAMPLE.min(count / 20);
    let calls = std::cell::Cell::new(0);
    in_turns(sides, (count / sample - 1) as usize, |side| {
        let start = calls.replace(calls.get() + 1) / sides.len() as u32 * sample;
        vec![side.as_caller(|| stat(&side.root.join(count.to_string()), start..start + sample))]
    })
}

pub fn files(report: &mut Report) {
    let counts = [1000, 10_000, 100_000];
    counts.into_iter().for_each(make_files);
    let sides = Side::all();
    for count in counts {
        report.compare(&format!("First stat, {count} files"), first_stats(&sides, count));
    }
    let mount = sides[1].execfs.as_ref().unwrap();
    footprint::note(report, "after 111,000 files", mount);
    for count in counts {
        let again = |side: &Side| {
            let start = fastrand::u32(0..=count - SAMPLE);
            vec![side.as_caller(|| stat(&side.root.join(count.to_string()), start..start + SAMPLE))]
        };
        let before = footprint::requests(mount);
        report.compare(&format!("Repeated stat, {count} files"), in_turns(&sides, 40, again));
        report.figure(
            &format!("Requests for 20,000 repeated stats, {count} files"),
            footprint::requests(mount) - before,
            "",
        );
    }
    for count in counts {
        let list = |dir: &Path| {
            time(|| assert_eq!(fs::read_dir(dir).unwrap().count(), count as usize)) / count
        };
        let turn = |side: &Side| vec![side.as_caller(|| list(&side.root.join(count.to_string())))];
        report.compare(
            &format!("Readdir entry, {count} files"),
            in_turns(&sides, 5 + 30_000 / count as usize, turn),
        );
    }
}

pub fn grants(report: &mut Report) {
    install_go_driver(DRIVER);
    make_files(10_000);
    let with_grants = |count: usize| {
        let grant = |number| {
            let (user, path) = if number == 0 {
                (NOBODY, DRIVER.into())
            } else {
                (2000 + number as u32 % 200, format!("vendor{number}~*/driver"))
            };
            format!(
                "[[grant]]\nname = 'g{number}'\nusers = [{user}]\npaths = ['{path}']\naccess = 'execute'\n"
            )
        };
        let file = scratch(format!("{count}.toml"));
        put(&file, 0o644, (0..count).map(grant).collect::<String>());
        Side::execfs(&format!("grants={count}"), &["--config", file.to_str().unwrap()])
    };
    let sides: Vec<_> = [Side::bare()].into_iter().chain([1, 100, 1000].map(with_grants)).collect();
    report.compare("First stat", first_stats(&sides, 10_000));
    compare_execs(report, "Go driver", sides);
}
