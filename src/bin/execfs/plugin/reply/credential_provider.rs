//! A provider's reply, judged as `pkg/credentialprovider/plugin` in Kubernetes judges it.
//!
//! The reply holds a password, so no verdict quotes any of it: not even a key.

use crate::model::Cause;
use crate::plugin::Defect;
use crate::plugin::go_json::Json;
use crate::plugin::reply::Reply;

const KIND: &str = "CredentialProviderResponse";
const API_VERSIONS: [&str; 3] = [
    "credentialprovider.kubelet.k8s.io/v1",
    "credentialprovider.kubelet.k8s.io/v1beta1",
    "credentialprovider.kubelet.k8s.io/v1alpha1",
];
const KEYS: [&str; 5] = ["kind", "apiVersion", "cacheKeyType", "cacheDuration", "auth"];
const AUTH_KEYS: [&str; 2] = ["username", "password"];

/// Whether a program that printed `output` is a provider, wherever it is and however it was called.
pub fn is_reply(output: &[u8]) -> bool {
    memchr::memmem::find(output, KIND.as_bytes()).is_some()
}

/// A request that the kubelet could have sent.
pub fn request(api_version: Option<&str>) -> String {
    let version = api_version.unwrap_or(API_VERSIONS[0]);
    let image = "registry.example/app";
    serde_json::json!({"kind": "CredentialProviderRequest", "apiVersion": version, "image": image})
        .to_string()
}

pub fn judge(reply: &Reply) -> Option<Defect> {
    // The kubelet logs the standard error of a provider that fails, and never its standard output.
    let advice = "Correct what it reports. Until then the kubelet pulls without it.";
    if let Some(failure) = (Reply { output: None, ..*reply }).failure(advice) {
        return Some(failure);
    }
    let output = String::from_utf8_lossy(reply.output?);
    let (cause, what) = match output.trim() {
        "" => (Cause::EmptyReply, "is empty".into()),
        _ => (Cause::BadReply, check(&output, reply.api_version).err()?),
    };
    let detail = format!("It exited with 0, but its reply {what}. The kubelet pulls without it.");
    let advice = format!(
        "Have it print one JSON object on stdout, with only these keys: \"kind\":\"{KIND}\", the \
         request's \"apiVersion\", \"cacheKeyType\", \"auth\" and, if it likes, \"cacheDuration\"."
    );
    Some(Defect::new(cause, detail, advice))
}

/// The error follows "its reply".
fn check(output: &str, api_version: Option<&str>) -> Result<(), String> {
    let reply = Json::parse(output).filter(|reply| reply.is_object());
    let reply = reply.ok_or("is not one JSON object with nothing before or after it")?;
    let require = |key: &str, allowed: &[&str]| match reply.field(key).and_then(Json::string) {
        Some(value) if allowed.contains(&value.as_str()) => Ok(()),
        _ => Err(format!("does not have \"{key}\" set to \"{}\"", allowed.join("\" or \""))),
    };
    require("apiVersion", api_version.as_ref().map_or(&API_VERSIONS, std::slice::from_ref))?;
    require("kind", &[KIND])?;
    check_keys(reply, &KEYS, "")?;
    require("cacheKeyType", &["Image", "Registry", "Global"])?;
    if reply.field("cacheDuration").is_some_and(|duration| !duration.is_duration()) {
        return Err("has a \"cacheDuration\" that is not a string such as \"5m\"".into());
    }
    let Some(auth) = reply.field("auth") else { return Ok(()) };
    let is_valid = |(_, entry): (_, Json)| {
        let mut values = entry.entries().map(|(_, value)| value);
        entry.is_null()
            || entry.is_object() && values.all(|text| text.is_string() || text.is_null())
    };
    if !auth.is_object() || !auth.entries().all(is_valid) {
        return Err(
            "has an \"auth\" that is not an object with, for each image, a \"username\" and \
                    a \"password\" as strings"
                .into(),
        );
    }
    auth.entries().try_for_each(|(_, entry)| check_keys(entry, &AUTH_KEYS, " in \"auth\""))
}

/// The kubelet decodes strictly: a key may not be unknown, repeated, or in another letter case.
fn check_keys(object: Json, known: &[&str], place: &str) -> Result<(), String> {
    const STRICT: &str = ", which only a kubelet before 1.32 accepts";
    let mut seen = Vec::new();
    for key in object.entries().map(|(key, _)| key.string().unwrap_or_default()) {
        match known.iter().find(|name| name.eq_ignore_ascii_case(&key)) {
            None => {
                return Err(format!("has a key{place} other than {}{STRICT}", known.join(", ")));
            }
            Some(name) if *name != key => {
                return Err(format!("has \"{key}\" for \"{name}\"{place}"));
            }
            Some(name) if seen.contains(name) => {
                return Err(format!("has \"{name}\" twice{place}{STRICT}"));
            }
            Some(name) => seen.push(name),
        }
    }
    Ok(())
}
