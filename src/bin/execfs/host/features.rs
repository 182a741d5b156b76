//! What execfs does only on some kernels or sources, and what is lost without it.

use crate::daemon::control::Features;

pub struct Feature {
    /// As in `status --json` and the metrics.
    pub name: &'static str,
    /// The first kernel to have it, if one that execfs runs on may lack it.
    pub since: Option<(u32, u32)>,
    /// What else it takes.
    pub needs: Option<&'static str>,
    /// What happens without it.
    pub cost: &'static str,
    pub is_in: fn(&Features) -> bool,
}

pub static FEATURES: [Feature; 5] = [
    Feature {
        name: "passthrough",
        since: Some((6, 9)),
        needs: Some("a source that is not on overlayfs, and no --no-passthrough"),
        cost: "file contents go through the daemon, so an exec is a little slower",
        is_in: |features| features.passthrough,
    },
    Feature {
        name: "resend",
        since: Some((6, 9)),
        needs: None,
        cost: "a request that is in flight when the daemon crashes may fail",
        is_in: |features| features.resend,
    },
    Feature {
        name: "exit_status",
        since: None,
        needs: Some(
            "Linux 6.15, or the host's PID namespace and what `execfs install` allows on this host",
        ),
        cost: "the log does not say how a plugin ended",
        is_in: |features| features.exit_status,
    },
    Feature {
        name: "start_check",
        since: None,
        needs: Some("perf_event_open(2), which an older unit file or a container may forbid"),
        cost: "an exec that fails after the open is logged as started, with its caller's exit",
        is_in: |features| features.start_check,
    },
    Feature {
        name: "watching",
        since: None,
        needs: Some("a higher fs.inotify.max_user_watches or max_user_instances"),
        cost: "a change made straight in the source is noticed late",
        is_in: |features| features.watching,
    },
];
