//! The kubelet's image credential providers. The reference is `pkg/credentialprovider` in Kubernetes.
//!
//! Only what every kubelet refuses is a defect here. For the rest, doctor quotes the kubelet's own
//! error. A provider's arguments and environment are secret.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files::strings;
use super::go_flags::GoFlags;
use super::rancher::Rancher;
use super::{
    ConfigFiles, Configuration, ConfiguredPlugin, ConsumerRole, PluginDirSetting, Read, Settings,
    kubelet,
};
use crate::model::{Cause, FileKind, RawName, word};
use crate::plugin::Defect;
use crate::plugin::kinds::RANCHER_PROVIDERS;

pub const DIRECTORY_FLAG: &str = "image-credential-provider-bin-dir";
const CONFIG_FLAG: &str = "image-credential-provider-config";
const RANCHER_CONFIG: &str = "/var/lib/rancher/credentialprovider/config.yaml";

pub fn settings(program: &str, flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Option<Settings>> {
    let Some(flags) = kubelet_flags(program, flags, files)? else { return Ok(None) };
    let path = |name| flags.last(&[name]).filter(|path| !path.is_empty()).map(Path::new);
    let setting = |directory: &Path| PluginDirSetting {
        role: ConsumerRole::Kubelet,
        directory: directory.to_owned(),
        configuration: Some(match path(CONFIG_FLAG) {
            Some(config) => configuration(config, files),
            None => {
                let what = format!("The kubelet has --{DIRECTORY_FLAG} and no --{CONFIG_FLAG}");
                let defect = rejected(what, "Give it both flags, or neither.");
                Configuration {
                    defects: vec![(directory.into(), defect)],
                    ..Configuration::default()
                }
            }
        }),
    };
    let directories = Vec::from_iter(path(DIRECTORY_FLAG).map(setting));
    Ok(Some(Settings { directories, is_supervisor: program == "rke2", ..Settings::default() }))
}

/// `None` if the program has no kubelet.
fn kubelet_flags(program: &str, flags: &GoFlags, files: &dyn ConfigFiles) -> Read<Option<GoFlags>> {
    let rancher = match program {
        "kubelet" => return Ok(Some(flags.clone())),
        "kubelite" => return kubelet::kubelite_flags(flags, "kubelet-args-file", files).map(Some),
        _ => Rancher::read(program, flags, files)?,
    };
    let Some(rancher) = rancher.filter(|rancher| !rancher.has("disable-agent")) else {
        return Ok(None);
    };
    let directory = rancher.value(&[DIRECTORY_FLAG]).unwrap_or(RANCHER_PROVIDERS);
    let config = rancher.value(&[CONFIG_FLAG]).unwrap_or(RANCHER_CONFIG);
    // It gives the kubelet its own two options only if both paths exist.
    let are_given = files.kind(config.as_ref()).is_some()
        && files.kind(directory.as_ref()) == Some(FileKind::Directory);
    let own = [(DIRECTORY_FLAG, directory), (CONFIG_FLAG, config)].into_iter();
    let own = own.filter(|_| are_given).map(|(name, path)| format!("--{name}={path}"));
    Ok(Some(GoFlags(own.chain(rancher.passed(&["kubelet-arg"]).0).collect())))
}

/// `path` is a file, or a directory of them.
fn configuration(path: &Path, files: &dyn ConfigFiles) -> Configuration {
    let mut configuration = Configuration::default();
    let paths = match files.kind(path) {
        Some(FileKind::Directory) => files.list_files(path, &["json", "yaml", "yml"]),
        _ => Ok(vec![path.to_owned()]),
    };
    let paths =
        paths.map_err(|unreadable| configuration.unreadable.push(unreadable)).unwrap_or_default();
    configuration.changed = files.last_change(paths.iter().map(PathBuf::as_path).chain([path]));
    for path in paths {
        let added = match files.yaml(&path) {
            Ok(Some(document)) => add_providers(&path, &document, &mut configuration),
            Ok(None) => Err("does not exist".into()),
            Err(unreadable) => {
                configuration.unreadable.push(unreadable);
                continue;
            }
        };
        if let Err(why) = added {
            let defect = rejected(format!("{} {why}", word(&path)), "Correct the file.");
            configuration.defects.push((path, defect));
        }
    }
    // The kubelet validates the files together, so one of several may name no provider.
    if configuration.is_empty() {
        let what = format!("{} has no `providers`", word(path));
        let advice = "Add one, or start the kubelet without its two credential provider flags.";
        configuration.defects.push((path.to_owned(), rejected(what, advice)));
    }
    configuration
}

/// The error quotes no value but a provider's name.
fn add_providers(
    path: &Path,
    document: &Value,
    configuration: &mut Configuration,
) -> Result<(), String> {
    // Kubernetes takes only `kind` and `apiVersion` in any letter case.
    if super::files::at(document, &["kind"]).is_none_or(|kind| kind != "CredentialProviderConfig") {
        return Err("does not have `kind: CredentialProviderConfig`".into());
    }
    for provider in document["providers"].as_array().into_iter().flatten() {
        let is_file_name =
            |name: &&str| !matches!(*name, "" | "." | "..") && !name.contains(['/', ' ']);
        let name = provider["name"].as_str().filter(is_file_name);
        let name = name.ok_or("has a provider whose `name` is not a file's name")?;
        let shown = RawName::new(name);
        if configuration.plugin(name.as_ref()).is_some() {
            return Err(format!("names {shown} a second time"));
        }
        configuration.plugins.push(ConfiguredPlugin {
            name: name.to_owned(),
            named_in: Some(path.to_owned()),
            version: provider["apiVersion"].as_str().map(String::from),
        });
        if let Some(key) = invalid_key(provider) {
            return Err(format!("has no valid `{key}` for {shown}"));
        }
        let useless = strings(provider.get("matchImages"))
            .into_iter()
            .filter_map(|pattern| useless_pattern(&shown, pattern));
        configuration.warnings.extend(useless.map(|defect| (path.to_owned(), defect)));
    }
    Ok(())
}

fn invalid_key(provider: &Value) -> Option<&'static str> {
    let version = provider["apiVersion"].as_str().unwrap_or_default();
    let version = version.strip_prefix("credentialprovider.kubelet.k8s.io/");
    let keys = [
        ("apiVersion", matches!(version, Some("v1" | "v1beta1" | "v1alpha1"))),
        ("matchImages", provider["matchImages"].as_array().is_some_and(|list| !list.is_empty())),
        ("defaultCacheDuration", provider["defaultCacheDuration"].is_string()),
    ];
    keys.into_iter().find(|(_, is_valid)| !is_valid).map(|(key, _)| key)
}

/// The kubelet matches an image's name without its tag: the host by glob, and the path by prefix.
fn useless_pattern(provider: &RawName, pattern: &str) -> Option<Defect> {
    let without_scheme = pattern.split_once("://").map_or(pattern, |(_, rest)| rest);
    // A URL may have a password before its host.
    let (host, path) =
        without_scheme.split_at(without_scheme.find('/').unwrap_or(without_scheme.len()));
    let host = host.rsplit('@').next().unwrap_or(host);
    let end = path.find(['*', ':', '@']);
    let why = match end {
        _ if without_scheme != pattern => "an image's name has no scheme",
        Some(_) if path.contains('*') => {
            "`*` works only in the host's name, and the path is a plain prefix"
        }
        Some(_) => "the kubelet matches an image without its tag or digest",
        None => return None,
    };
    let shown = word(format!("{host}{path}"));
    let better = word(format!("{host}{}", path.split_at(end.unwrap_or(path.len())).0));
    let detail = format!(
        "The pattern for {shown} in the `matchImages` of {provider} matches no image: {why}."
    );
    let advice = format!("Change the pattern to {better}, and restart the kubelet.");
    Some(Defect::new(Cause::BadConfiguration, detail, advice))
}

fn rejected(what: String, advice: &str) -> Defect {
    Defect::new(
        Cause::BadConfiguration,
        format!("{what}. The kubelet exits when it starts."),
        advice,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_a_pattern_that_matches_no_image() {
        let advice =
            |pattern| useless_pattern(&RawName::new("acme"), pattern).map(|defect| defect.advice);
        for good in ["*.dkr.ecr.*.invalid", "registry.invalid:5000/team", "registry.invalid/"] {
            assert_eq!(advice(good), None);
        }
        for (bad, better) in [
            ("registry.invalid/*", "registry.invalid/"),
            ("https://user:hunter2@registry.invalid", "registry.invalid"),
            ("registry.invalid:5000/app:1", "registry.invalid:5000/app"),
        ] {
            assert!(advice(bad).unwrap().contains(&format!(" to {better},")), "{bad}");
        }
    }
}
