//! The options that `mount` and `install` share.
