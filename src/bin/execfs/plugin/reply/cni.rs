//! A reply, judged as `libcni` judges it.

use serde_json::Value;

use crate::model::{Cause, RawName, word};
use crate::plugin::Defect;
use crate::plugin::go_json::Json;
use crate::plugin::reply::Reply;
use crate::plugin::settings::ConfiguredPlugin;
use crate::run_as::RunStatus;

/// The specification's error code for a `cniVersion` that the plugin lacks.
const INCOMPATIBLE_VERSION: u64 = 1;

pub fn judge(reply: &Reply) -> Option<Defect> {
    let verb = reply.verb?;
    let output = reply.output.map(String::from_utf8_lossy);
    if !matches!(reply.status, RunStatus::Exited(0)) {
        let error = output.and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let defect = reply.failure("Correct what the plugin reports.")?;
        return Some(match error.and_then(|error| error["code"].as_u64()) {
            Some(INCOMPATIBLE_VERSION) => Defect::new(
                Cause::UnsupportedVersion,
                defect.detail,
                "Upgrade the plugin, or set the network's cniVersion to one that it supports.",
            ),
            _ => defect,
        });
    }
    // The runtime reads no output of the other commands.
    let output = output.filter(|_| matches!(verb, "ADD" | "VERSION"))?;
    let (cause, what) = if output.trim().is_empty() {
        (Cause::EmptyReply, "printed nothing on stdout")
    } else if !Json::parse(&output).is_some_and(Json::is_object) {
        (Cause::BadReply, "printed something other than one JSON object")
    } else if verb == "VERSION" && supported_versions(output.as_bytes()).is_none() {
        (Cause::BadReply, "did not give both \"cniVersion\" and \"supportedVersions\"")
    } else {
        return None;
    };
    Some(reply.defect(cause, what, "Have it print its result alone on stdout, and log to stderr."))
}

pub fn judge_version(output: &[u8], plugin: &ConfiguredPlugin) -> Option<Defect> {
    let wanted = plugin.version.as_ref()?;
    let supported = supported_versions(output).filter(|versions| !versions.contains(wanted))?;
    let [wanted, supported] = [wanted, &supported.join(", ")].map(RawName::new);
    let (asker, advice) = match plugin.named_in.as_ref().map(word) {
        Some(file) => {
            let advice =
                format!("Upgrade the plugin, or set cniVersion in {file} to one of those.");
            (file, advice)
        }
        None => ("The runtime".into(), "Upgrade the plugin.".into()),
    };
    let detail = format!("{asker} asks for CNI {wanted}, and it supports only {supported}.");
    Some(Defect::new(Cause::UnsupportedVersion, detail, advice))
}

fn supported_versions(output: &[u8]) -> Option<Vec<String>> {
    let reply: Value = serde_json::from_slice(output).ok()?;
    let listed = serde_json::from_value::<Vec<_>>(reply["supportedVersions"].clone()).ok();
    match (reply["cniVersion"].as_str()?, listed.filter(|versions| !versions.is_empty())) {
        ("0.2.0", None) => Some(vec!["0.1.0".into(), "0.2.0".into()]),
        (_, listed) => listed,
    }
}
