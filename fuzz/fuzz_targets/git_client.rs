//! The Git client's pack module and the modules that it imports. A target re-exports them at its
//! crate root, where the included files expect them.

#![allow(dead_code, unused_imports, reason = "the targets call only the pack reader")]

#[path = "../../crates/git-client/src/error.rs"]
mod error;
#[path = "../../crates/git-client/src/journal_offset.rs"]
pub mod journal_offset;
#[path = "../../crates/git-client/src/pack/mod.rs"]
pub mod pack;

#[path = "../../crates/git-client/src/object"]
pub mod object {
    mod id;
    pub mod tree;

    pub use id::{ObjectId, ObjectKind};
}

pub use error::Error;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The object kinds, in the order of their type numbers.
pub const OBJECT_KINDS: [object::ObjectKind; 4] = {
    use object::ObjectKind::{Blob, Commit, Tag, Tree};
    [Commit, Tree, Blob, Tag]
};
