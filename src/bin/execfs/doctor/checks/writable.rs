//! Whoever can change a granted plugin can run code as its consumers.

use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::{GrantedFile, MountFacts};
use crate::host::mount_status::MountStatus;
use crate::model::{Cause, Gid, Mode, Perms, Uid};

pub fn check(mount: &MountStatus, facts: &MountFacts) -> Vec<Finding> {
    let Some(files) = &facts.granted_files else {
        let detail = "The source did not answer in time, so its modes were not checked.";
        let remedy = Remedy::new("Check the filesystem that holds it.");
        return vec![Finding::fault(Cause::StalledMount, detail, remedy).at(&mount.source)];
    };
    files.iter().flatten().filter_map(check_file).collect()
}

fn check_file(file: &GrantedFile) -> Option<Finding> {
    let GrantedFile { path, owner, group, .. } = file;
    let mode = Mode::new(file.mode);
    // An owner can change the mode.
    let user = [owner].into_iter().chain(&file.writing_users).find(|&&uid| uid != Uid::ROOT);
    let who = match (user, file.writing_groups.iter().find(|&&gid| gid != Gid(0))) {
        _ if mode.other().contains(Perms::WRITE) => "Any user".to_owned(),
        (Some(uid), _) => format!("Uid {uid}"),
        (None, gid) => format!("Any member of gid {}", gid?),
    };
    let what =
        if file.is_directory { "put a plugin in this directory" } else { "change this plugin" };
    let detail = format!(
        "{who} can {what} (mode {mode}, owner {owner}:{group}), and so run code as the consumers."
    );
    let remedy = Remedy::new("Let only root write it, and correct its installer.")
        .with_commands((*owner != Uid::ROOT).then(|| format!("chown root {}", path.shell())))
        .with_commands(
            mode.is_writable_by_others().then(|| format!("chmod go-w {}", path.shell())),
        );
    Some(Finding::fault(Cause::WritableDriver, detail, remedy).at(path.as_path()))
}
