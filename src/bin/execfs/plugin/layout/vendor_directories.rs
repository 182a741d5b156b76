//! The plugin directory as Kubernetes reads it: each driver is `<vendor>~<name>/<name>`.

use std::path::{Path, PathBuf};

use super::{ExpectedPlugin, Listed, ListedKind};
use crate::model::{Cause, RawName, word};
use crate::plugin::Defect;

pub fn drivers(listing: &[Listed]) -> Vec<ExpectedPlugin> {
    let driver = |dir: &Listed| {
        let name = RawName::from_bytes(dir.name.as_bytes().rsplit(|&byte| byte == b'~').next()?);
        // In a closed directory, the prediction of the exec says what is wrong.
        let is_installed = matches!(dir.kind, ListedKind::ClosedDirectory)
            || contents(dir)?.iter().any(|file| file.name == name);
        Some(ExpectedPlugin { path: dir.name.as_path().join(name.as_path()), is_installed })
    };
    visible(listing).filter_map(driver).collect()
}

/// Files at the top, with no driver's directory beside them, may be plugins of another kind.
pub fn is_for_drivers(listing: &[Listed]) -> bool {
    let is_driver = |driver: &ExpectedPlugin| {
        driver.is_installed || driver.path.to_string_lossy().contains('~')
    };
    visible(listing).all(|file| contents(file).is_some()) || drivers(listing).iter().any(is_driver)
}

pub fn stray_files(top: &Path, listing: &[Listed]) -> Vec<(PathBuf, Defect)> {
    // If not, something else may run these files.
    let has_drivers = is_for_drivers(listing);
    let stray = |file: &Listed| {
        let (what, advice) = match file.kind {
            ListedKind::Directory(_) | ListedKind::ClosedDirectory => return None,
            ListedKind::Symlink => (
                "a symlink, which Kubernetes skips when it starts",
                "If it stands for a driver, put a real directory in its place.",
            ),
            ListedKind::Program => (
                "a program outside any driver's directory, so Kubernetes never runs it",
                "If it is a driver, install it as VENDOR~NAME/NAME.",
            ),
            ListedKind::Other => (
                "no driver's directory, and once it changes Kubernetes logs an error for it at \
                 every volume look-up",
                "If it is needed, keep a copy elsewhere.",
            ),
        };
        let path = top.join(file.name.as_path());
        let hidden =
            top.join(RawName::from_bytes(&[b".", file.name.as_bytes()].concat()).as_path());
        let detail = format!("{} is {what}.", file.name.shell());
        if !has_drivers && !matches!(file.kind, ListedKind::Other) {
            let advice = format!("{advice} If it is a plugin of another kind, give doctor --kind.");
            return Some((path, Defect::new(Cause::StrayFile, detail, advice)));
        }
        let advice = format!(
            "{advice} Then remove it; this keeps it under a dot-name, which is ignored. Do not use \
             mv: Kubernetes would probe the old name at every volume look-up."
        );
        let command = format!("ln -PT {0} {1} && rm {0}", word(&path), word(hidden));
        Some((path, Defect::new(Cause::StrayFile, detail, advice).with_command(command)))
    };
    visible(listing).filter_map(stray).collect()
}

pub fn missing_driver(top: &Path, listing: &[Listed], driver: &Path) -> Defect {
    let dir = driver.parent().unwrap_or(driver);
    let files = listing.iter().find(|file| file.name.as_path() == dir).and_then(contents);
    let files = files.unwrap_or_default();
    let program = visible(files).find(|file| matches!(file.kind, ListedKind::Program));
    let only = visible(files).next().filter(|_| visible(files).count() == 1);
    if let Some(Listed { name, .. }) = program.or(only).filter(|file| contents(file).is_none()) {
        let detail = format!(
            "Kubernetes runs {}, but the file in that directory is called {}.",
            word(driver),
            name.shell()
        );
        let advice = "If that is the driver, rename it, and correct its installer.";
        let from = top.join(dir).join(name.as_path());
        let command = format!("mv {} {}", word(from), word(top.join(driver)));
        return Defect::new(Cause::MisnamedDriver, detail, advice).with_command(command);
    }
    let state = match files.first() {
        None => "is empty".into(),
        Some(file) if is_hidden(file) => format!("has {} and no driver", file.name),
        Some(_) => "has no driver".into(),
    };
    let detail = format!("{} {state}: its installer has failed, or has not run yet.", word(dir));
    let advice = format!(
        "Read the log of whatever installs it; for Calico that is the flexvol-driver init \
         container. If nothing should, remove {}.",
        word(top.join(dir))
    );
    Defect::new(Cause::MissingFile, detail, advice)
}

fn contents(file: &Listed) -> Option<&[Listed]> {
    match &file.kind {
        ListedKind::Directory(contents) => Some(contents),
        _ => None,
    }
}

fn is_hidden(file: &Listed) -> bool {
    file.name.as_bytes().starts_with(b".")
}

fn visible(listing: &[Listed]) -> impl Iterator<Item = &Listed> {
    listing.iter().filter(|file| !is_hidden(file))
}
