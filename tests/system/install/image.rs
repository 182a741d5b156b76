//! `--root`, which needs neither root nor systemd.

use std::fs;
use std::path::Path;

use super::snapshot;
use crate::support::*;

suite! {
    [] an_image_gets_the_files_and_loses_them_again, bad_input_leaves_an_image_alone;
    [Tool("systemctl")] systemctl_finds_it_enabled;
}

const PLUGINS: &str = "/var/lib/kubelet/volumeplugins";

fn in_image(arguments: &[&str]) -> Finished {
    put(scratch("image/opt/bin/execfs"), 0o755, "");
    execfs(&[arguments, &["--root", "image"]].concat())
}

fn an_image_gets_the_files_and_loses_them_again() {
    put(scratch("policy.toml"), 0o644, format!("source = '{PLUGINS}'\nallow = 1234\n"));
    let install =
        ["install", "--config", "policy.toml", "--name", "flex", "--no-passthrough", "--json"];
    assert_eq!(in_image(&install).exits(0).json()["changed"], true);
    let read = |path| fs::read_to_string(Path::new("image/etc").join(path)).unwrap();
    let config = read("execfs/flex.toml");
    assert!(
        config.contains("users = [1234]") && config.contains("passthrough = false"),
        "{config}"
    );
    assert!(read("systemd/system/execfs@.service").contains("\nExecStart=/opt/bin/execfs mount"));
    let drop_in = read("systemd/system/execfs@flex.service.d/10-mounts.conf");
    assert!(drop_in.contains(PLUGINS), "{drop_in}");
    // Whichever kernel built the image, the one that boots it may need the process connector.
    for setting in ["=CAP_NET_ADMIN\n", "=AF_NETLINK\n", "RestrictNamespaces=net\n"] {
        assert!(drop_in.contains(setting), "{drop_in}");
    }
    let link = fs::read_link("image/etc/systemd/system/kubelet.service.wants/execfs@flex.service");
    assert_eq!(link.unwrap(), Path::new("/etc/systemd/system/execfs@.service"));
    assert_eq!(sh("grep -rl $PWD image || true"), "");

    let before = snapshot("image/etc");
    assert_eq!(in_image(&install).exits(0).json()["changed"], false);
    assert_eq!(snapshot("image/etc"), before);
    in_image(&["uninstall", PLUGINS]).exits(0);
    assert_eq!(sh("find image/etc ! -type d"), "image/etc/execfs/flex.toml\n");
}

fn bad_input_leaves_an_image_alone() {
    execfs(&["install", PLUGINS, "--root", "nowhere"]).exits(2).says("not a directory");
    in_image(&["install", PLUGINS, "--name", "../x"]).exits(2).says("cannot be the name");
    in_image(&["install", "--config", "missing.toml"]).exits(2).says("missing.toml");
    chmod("image/opt", 0o777);
    in_image(&["install", PLUGINS]).exits(1).says("others can replace");
    assert_eq!(sh("ls image"), "opt\n");
}

fn systemctl_finds_it_enabled() {
    in_image(&["install", PLUGINS]).exits(0);
    assert_eq!(sh("systemctl --root $PWD/image is-enabled execfs@plugins.service"), "enabled\n");
}
