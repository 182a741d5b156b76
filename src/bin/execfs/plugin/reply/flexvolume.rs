//! A reply, judged as `pkg/volume/flexvolume` judges it.

use crate::model::Cause;
use crate::plugin::Defect;
use crate::plugin::go_json::Json;
use crate::plugin::reply::Reply;
use crate::run_as::RunStatus;

/// A key, what its value must be, and the test of that.
type Field = (&'static str, &'static str, fn(Json) -> bool);

const FIELDS: [Field; 7] = [
    ("status", "a string", |value| value.is_string()),
    ("message", "a string", |value| value.is_string()),
    ("device", "a string", |value| value.is_string()),
    ("volumeName", "a string", |value| value.is_string()),
    ("attached", "true or false", |value| value.is_bool()),
    ("volumeNewSize", "an integer", |value| value.is_i64()),
    ("capabilities", "an object", |value| value.is_object()),
];
const CAPABILITIES: [&str; 5] =
    ["attach", "selinuxRelabel", "supportsMetrics", "fsGroup", "requiresFSResize"];

enum ReplyStatus {
    Success,
    NotSupported,
    Other,
}

pub fn judge(reply: &Reply) -> Option<Defect> {
    let verb = reply.verb?;
    let is_init = verb == "init";
    let read = reply.output.map(|output| read(&String::from_utf8_lossy(output), is_init));
    let failed = if is_init { Cause::InitFailed } else { Cause::CallFailed };
    let rule = &*format!(
        "Have `{verb}` print one JSON object with \"status\":\"Success\" and nothing else, on \
         stderr either, and exit with 0."
    );
    let advice = match (reply.status, &read) {
        (RunStatus::Exited(0), Some(Ok(_))) if is_init => {
            "Correct what it reports, if anything. The status must be exactly \"Success\"."
        }
        (_, Some(Ok(ReplyStatus::Success))) => "Its reply is good, so have it exit with 0 as well.",
        (_, Some(Ok(_))) => "Correct what the driver reports in its reply.",
        (_, Some(Err((Cause::EmptyReply, _)))) | (_, None) => {
            "Look in the driver's own log, or its source, for what that status means."
        }
        _ => "Correct what it complains of.",
    };
    let (cause, what, advice) = match (reply.status, read) {
        (RunStatus::Exited(0), None | Some(Ok(ReplyStatus::Success))) => return None,
        // Whatever the exit status, Kubernetes then does the step itself.
        (RunStatus::Exited(_), Some(Ok(ReplyStatus::NotSupported))) if !is_init => return None,
        (RunStatus::Exited(0), Some(Err((cause, what)))) => (cause, what, rule),
        (RunStatus::Exited(0), _) => (failed, "gave no status of \"Success\"".into(), advice),
        (status, _) => {
            let has_exited = matches!(status, RunStatus::Exited(_));
            let defect = reply.failure(if has_exited { advice } else { rule })?;
            return Some(match defect.cause {
                Cause::CallFailed => Defect { cause: failed, ..defect },
                Cause::Hung => Defect::new(
                    Cause::InitTimeout,
                    defect.detail,
                    "Kubernetes waits for ever, and looks up no volume meanwhile. Have `init` \
                     return at once, and redirect the output of anything that it leaves running.",
                ),
                _ => defect,
            });
        }
    };
    Some(reply.missing_dependency().unwrap_or_else(|| reply.defect(cause, &what, advice)))
}

/// What a kubelet's call says of whether the controller manager must run the driver too. If a
/// driver attaches, the kubelet waits for the device before it mounts, so one `true` outweighs any
/// `false`.
pub fn call_needs_manager(verb: &str) -> Option<bool> {
    match verb {
        "mount" => Some(false),
        "init" | "unmount" | "getvolumename" => None,
        _ => Some(true),
    }
}

/// Kubernetes takes a driver to attach unless its `init` says otherwise.
pub fn attaches(output: &str) -> bool {
    let attach = || Json::parse(output)?.field("capabilities")?.field("attach");
    !attach().is_some_and(Json::is_false)
}

fn read(output: &str, is_init: bool) -> Result<ReplyStatus, (Cause, String)> {
    let bad = |what: &str| (Cause::BadReply, what.to_owned());
    if output.trim().is_empty() {
        return Err((Cause::EmptyReply, "printed nothing".into()));
    }
    let reply = Json::parse(output).filter(|value| value.is_object()).ok_or_else(|| {
        bad(match output.trim_start().find('{') {
            Some(1..) => "printed something before its JSON",
            _ => "printed something other than one JSON object",
        })
    })?;
    let mistyped = |name: &str, kind: &str| bad(&format!("gave a \"{name}\" that is not {kind}"));
    for (name, kind, fits) in FIELDS {
        if !reply.values(name).all(|value| value.is_null() || fits(value)) {
            return Err(mistyped(name, kind));
        }
    }
    // Go takes null for no value, but after `init` Kubernetes dereferences the capabilities.
    if is_init && reply.values("capabilities").last().is_some_and(Json::is_null) {
        return Err(mistyped("capabilities", "an object"));
    }
    for capabilities in reply.values("capabilities") {
        let is_wrong = |name: &&str| {
            capabilities.values(name).any(|value| !value.is_null() && !value.is_bool())
        };
        if let Some(name) = CAPABILITIES.into_iter().find(is_wrong) {
            return Err(mistyped(name, "true or false"));
        }
    }
    Ok(match reply.field("status").and_then(Json::string).as_deref() {
        Some("Success") => ReplyStatus::Success,
        Some("Not supported") => ReplyStatus::NotSupported,
        _ => ReplyStatus::Other,
    })
}
