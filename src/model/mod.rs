//! Plain types that every other module shares. Nothing here makes a system call.

pub mod acl;
mod caller;
mod diagnosis;
mod error;
mod ids;
mod inode;
mod mode;
mod quota;
mod raw_name;

pub use acl::Acl;
pub use caller::{Caller, Capabilities, Credentials, Requester, UserNamespace, Workload};
pub use diagnosis::{Cause, Diagnosis, ErrnoName, Explanation, Operation, Outcome};
pub use error::{Context, Error, Result, reason};
pub use ids::{Device, Gid, Pid, Uid};
pub use inode::{FileKind, InodePerms};
pub use mode::{Mode, Perms};
pub use quota::{Owner, Permit, Quota, Shares};
pub use raw_name::{RawName, word};
