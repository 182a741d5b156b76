//! The outcome, errno and cause of an exec, as the log, `why` and `doctor` report them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An enum whose variants have stable names. A name from a later release is kept as `Other`.
macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        pub enum $name {
            $($variant,)*
            Other(String),
        }

        impl $name {
            /// All that this release knows.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $code,)*
                    Self::Other(code) => code,
                }
            }
        }

        impl From<String> for $name {
            fn from(code: String) -> Self {
                match code.as_str() {
                    $($code => Self::$variant,)*
                    _ => Self::Other(code),
                }
            }
        }

        impl From<$name> for String {
            fn from(code: $name) -> Self {
                code.as_str().to_owned()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                super::RawName::new(self.as_str()).fmt(f)
            }
        }
    };
}

codes!(
    /// Why a plugin does not work, for the log, `why`, doctor and trace. Each has a row in
    /// `docs/causes.md`.
    Cause {
        // Only doctor and trace see these. doctor prints its findings in this order, because one
        // often explains those after it.
        StalledMount = "stalled-mount",
        NotMounted = "not-mounted",
        StaleSource = "stale-source",
        NoFuse = "no-fuse",
        OldKernel = "old-kernel",
        NoHostPath = "no-host-path",
        RemovedDirectory = "removed-directory",
        IdmappedVolume = "idmapped-volume",
        BypassingMount = "bypassing-mount",
        ReadOnly = "read-only",
        SplitDirectories = "split-directories",
        WrongDirectory = "wrong-directory",
        UnlistableDirectory = "unlistable-directory",
        UnreadableConfiguration = "unreadable-configuration",
        BadConfiguration = "bad-configuration",
        MissingPlugin = "missing-plugin",
        UnsupportedVersion = "unsupported-version",
        NoNetwork = "no-network",
        NeedsRestart = "needs-restart",
        MisnamedDriver = "misnamed-driver",
        StrayFile = "stray-file",
        WritableDriver = "writable-driver",
        SetuidIgnored = "setuid-ignored",
        Hung = "hung",
        InitTimeout = "init-timeout",
        InitFailed = "init-failed",
        CallFailed = "call-failed",
        EmptyReply = "empty-reply",
        BadReply = "bad-reply",
        EndlessReply = "endless-reply",
        FailingCalls = "failing-calls",
        RetryStorm = "retry-storm",
        ConsumerFailing = "consumer-failing",
        StaleWatch = "stale-watch",
        HiddenNetwork = "hidden-network",
        NoTakeover = "no-takeover",
        StalePolicy = "stale-policy",
        ReplacedBinary = "replaced-binary",
        LogUnwritable = "log-unwritable",
        BlindLog = "blind-log",
        NoUnit = "no-unit",
        UnitOrder = "unit-order",
        Selinux = "selinux",
        UnverifiedConsumer = "unverified-consumer",
        NoConsumer = "no-consumer",
        UnknownKind = "unknown-kind",

        // The log has those from here on.
        Ok = "ok",
        Unknown = "unknown",
        MissingFile = "missing-file",
        MissingDirectory = "missing-directory",
        NoPermission = "no-permission",
        NoSearch = "no-search",
        NotExecutable = "not-executable",
        Noexec = "noexec",
        MissingInterpreter = "missing-interpreter",
        MissingLoader = "missing-loader",
        CrlfShebang = "crlf-shebang",
        BadFormat = "bad-format",
        WrongArchitecture = "wrong-architecture",
        Busy = "busy",
        Truncated = "truncated",
        UnreadableScript = "unreadable-script",
        NotAFile = "not-a-file",
        NotADirectory = "not-a-directory",
        NameTooLong = "name-too-long",
        SymlinkLoop = "symlink-loop",
        ProtectedSymlink = "protected-symlink",
        BadInterpreter = "bad-interpreter",
        InterpreterLoop = "interpreter-loop",
        BadLoader = "bad-loader",
        CorruptElf = "corrupt-elf",
        DeadMount = "dead-mount",
        WrongWorkload = "wrong-workload",
        MissingLibrary = "missing-library",
        LibraryVersion = "library-version",
        CpuLevel = "cpu-level",
        MissingCommand = "missing-command",
        NotStarted = "not-started",
        SecurityModule = "security-module",
        OomKilled = "oom-killed",
        TimeLimit = "time-limit",
        RefusedRead = "refused-read",
    }
);

impl Cause {
    /// Those that the log can give for an exec or an exit.
    pub fn logged() -> impl Iterator<Item = &'static Self> {
        Self::ALL.iter().skip_while(|cause| **cause != Self::Ok)
    }

    /// Whether a permission check failed, so that a grant may cure it.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::NoPermission | Self::NoSearch | Self::UnreadableScript | Self::WrongWorkload
        )
    }
}

codes!(
    /// The error that execve returns.
    ErrnoName {
        Enoent = "ENOENT",
        Eacces = "EACCES",
        Enoexec = "ENOEXEC",
        Etxtbsy = "ETXTBSY",
        Enotdir = "ENOTDIR",
        Enametoolong = "ENAMETOOLONG",
        Eloop = "ELOOP",
        Elibbad = "ELIBBAD",
        Einval = "EINVAL",
        Eio = "EIO",
        Enotconn = "ENOTCONN",
    }
);

impl From<nix::errno::Errno> for ErrnoName {
    fn from(errno: nix::errno::Errno) -> Self {
        format!("{errno:?}").into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Started,
    Failed,
    #[serde(other)]
    Unknown,
}

/// What a caller was refused, other than an exec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Read,
    List,
    Create,
    Write,
    Rename,
    Delete,
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The verdict on one exec. `why --json` prints exactly this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub outcome: Outcome,
    pub errno: Option<ErrnoName>,
    pub cause: Cause,
    pub grant: Option<String>,
    pub detail: Option<String>,
    pub remedy: Option<String>,
    /// For a refusal: whether a grant can allow it. Older logs lack this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grantable: Option<bool>,
}

/// Why a program that did start has ended badly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub cause: Cause,
    pub detail: String,
    pub remedy: String,
}

impl Diagnosis {
    /// The program starts, and nothing is known to be wrong with it.
    pub fn ok(grant: Option<String>) -> Self {
        let (outcome, cause) = (Outcome::Started, Cause::Ok);
        Self { outcome, errno: None, cause, grant, detail: None, remedy: None, grantable: None }
    }

    /// Inspection failed or ran out of time.
    pub fn unknown(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            outcome: Outcome::Unknown,
            errno: None,
            cause: Cause::Unknown,
            grant: None,
            detail: Some(detail.into()),
            remedy: Some(remedy.into()),
            grantable: None,
        }
    }
}
