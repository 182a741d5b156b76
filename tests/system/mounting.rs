//! `execfs mount` and `execfs unmount`, and what they say to bad input.

use crate::support::*;

suite! {
    [] an_unknown_command_is_bad_usage;
}

fn an_unknown_command_is_bad_usage() {
    execfs(&["frobnicate"]).exits(2).says("Usage");
}
