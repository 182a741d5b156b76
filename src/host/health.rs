//! Whether a mount is serving.
