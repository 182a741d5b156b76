//! The configuration of one mount: a file, the flags that override it, and the defaults.

pub mod accounts;
mod load;
mod parse;
mod settings;
mod validate;

pub use accounts::{group_id, user_id};
pub use load::{Loaded, absolute, contents, load, read};
pub use parse::parse;
pub use settings::{Config, DEFAULT_GRANT, Flags, Settings, VERSION, default_log, narrow_default};
pub use validate::{PolicyLimits, exact_path};
