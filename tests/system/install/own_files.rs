//! execfs covers nothing that it needs in order to start, stop or clean up.

use std::fs;
use std::process::Command;

use crate::support::systemd::*;
use crate::support::*;

suite! {
    [] an_image_is_checked_through_its_own_symlinks;
    [Root, Systemd] neither_install_nor_a_unit_written_by_hand_covers_it;
}

fn an_image_is_checked_through_its_own_symlinks() {
    put(scratch("image/opt/bin/execfs"), 0o755, "");
    // As on Fedora CoreOS, and with a log that is reached by way of a plugin directory.
    sh("cd image; mkdir -p usr var/usrlocal/bin srv/plugins
        ln -s ../var/usrlocal usr/local; ln -s /opt/bin srv/tools
        ln -s plugins/hop srv/logs; ln -s /var/log srv/plugins/hop");
    let install = |arguments: &str| {
        execfs(&Vec::from_iter(
            ["install", "--root", "image"].into_iter().chain(arguments.split(' ')),
        ))
    };
    for (arguments, reason) in [
        ("/opt/bin", "own binary /opt/bin/execfs"),
        ("/opt", "own binary"),
        ("/srv/tools", "own binary"),
        ("/srv/plugins /opt/bin", "own binary"),
        ("/usr/local/bin", "PATH"),
        ("/var/usrlocal/bin", "PATH"),
        ("/usr/sbin", "PATH"),
        ("/usr/lib", "the system's own"),
        ("/etc/systemd", "the system's own"),
    ] {
        install(arguments).exits(2).says(reason).says("execfs doctor /").says("execfs trace /");
    }
    for (arguments, reason) in [
        ("/etc/execfs", "the configuration file"),
        ("/var/log", "the log"),
        ("/srv/plugins --log /srv/logs/exec.jsonl", "the log"),
        ("/run/execfs", "the daemon's state"),
    ] {
        install(arguments).exits(2).says(reason).says("inside the mount");
    }
    assert!(!fs::exists("image/etc").unwrap());

    for harmless in ["/opt/binaries", "/usr/local/bin/plugins", "/usr/lib/cni", "/opt/bin /run/bin"]
    {
        install(&format!("{harmless} --dry-run")).exits(0);
    }
}

fn neither_install_nor_a_unit_written_by_hand_covers_it() {
    prepare();
    for command in [&["install"][..], &["install", "--dry-run"], &["mount"]] {
        let refused = installed(&[command, &["/usr/local/bin"]].concat());
        refused.exits(2).says("own binary").says("execfs doctor /usr/local/bin");
    }
    sh("mount --make-shared /; mkdir /srv/other; mount --bind /usr/local /srv/other");
    installed(&["install", "/srv/other/bin"]).exits(2).says("own binary");
    // The unit's cleanup script would still look there for systemctl and umount.
    place_binary("/usr/bin/execfs");
    fs::remove_file(BINARY).unwrap();
    finish(Command::new("/usr/bin/execfs").args(["install", "/usr/local/bin"]))
        .exits(2)
        .says("PATH");
    assert!(!fs::exists("/etc/execfs").unwrap());

    write_three_files("/usr/local/sbin");
    systemctl(&["start", UNIT]).exits(1);
    assert!(journal().contains("on the unit's PATH, /usr/local/sbin"), "{}", journal());
    assert!(!is_mounted("/usr/local/sbin"));
}
