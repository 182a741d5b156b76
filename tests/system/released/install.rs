//! The files that the release's `install` wrote are still taken for its own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::golden::{self, check_output};
use crate::support::consumer::StandIn;
use crate::support::systemd::{self, installed};
use crate::support::*;

suite! {
    [Root] released_files_are_updated_and_removed;
    [Root, Systemd] a_host_install_reports_the_same;
}

const POLICY: &str = "etc/execfs/plugins.toml";
const UNIT: &str = "etc/systemd/system/execfs@.service";
const DROP_IN: &str = "etc/systemd/system/execfs@plugins.service.d/10-mounts.conf";

fn in_image(image: &str, arguments: &[&str]) -> Finished {
    execfs(&[arguments, &["--root", image, "--json"]].concat())
}

fn golden_name(file: &str) -> String {
    format!("install/{}", file.rsplit('/').next().unwrap())
}

fn restore_released_files(image: &str) {
    for file in [POLICY, UNIT, DROP_IN] {
        put(Path::new(image).join(file), 0o644, golden::read(&golden_name(file)));
    }
    for line in golden::text("install/links.txt").lines() {
        let (link, target) = line.split_once(' ').unwrap();
        let link = Path::new(image).join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(target, link).unwrap();
    }
}

fn released_files_are_updated_and_removed() {
    golden::enter_neutral_host();
    for image in ["new", "removed", "same", "updated"] {
        put(format!("{image}/usr/bin/execfs"), 0o755, "");
    }
    let install = ["install", "/srv/plugins", "/srv/shown", "--allow", "65534,4000"];
    check_output("install-image", &in_image("new", &install), &[]);
    for file in [POLICY, UNIT, DROP_IN] {
        golden::record(&golden_name(file), fs::read(Path::new("new").join(file)).unwrap());
    }
    golden::record("install/links.txt", sh(r"find new -type l -printf '%P %l\n' | sort"));

    restore_released_files("removed");
    let policy = format!("removed/{POLICY}");
    check_output("check-installed", &execfs(&["check", &policy, "--json"]), &[]);
    check_output("uninstall-image", &in_image("removed", &["uninstall"]), &[]);
    assert_eq!(sh("find removed/etc ! -type d"), format!("{policy}\n"));

    // An upgrade gives the files of a new install, so none was taken for an edited one.
    restore_released_files("same");
    in_image("same", &install).exits(0);
    sh("diff -r --no-dereference new/etc/systemd same/etc/systemd");

    // The same where every file has to change.
    restore_released_files("updated");
    sh("rm -r new/etc; for image in new updated; do mv $image/usr/bin $image/usr/sbin; done");
    let other_log = ["--log", "/srv/log/exec.jsonl"];
    in_image("new", &[&install[..], &other_log].concat()).exits(0);
    // The release's grant is kept, though this command does not name it.
    in_image("updated", &[&["install", "/srv/plugins"][..], &other_log].concat()).exits(0);
    sh("diff -r --no-dereference new/etc updated/etc");
}

fn a_host_install_reports_the_same() {
    const VARYING: &[&str] = &["pid", "program", "container", "pod_uid"];
    fs::create_dir("/run/test").unwrap();
    std::env::set_current_dir("/run/test").unwrap();
    systemd::prepare();
    let _manager = StandIn::manager("source");
    check_output(
        "install-dry-run",
        &installed(&["install", "source", "--dry-run", "--json"]),
        VARYING,
    );
    check_output("install", &installed(&["install", "source", "--json"]), VARYING);
    check_output("install-again", &installed(&["install", "source", "--json"]), VARYING);
    check_output("uninstall", &installed(&["uninstall", "--force", "--json"]), VARYING);
}
