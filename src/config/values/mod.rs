//! Value types that several sections use.

mod addresses;
mod base_path;
mod encodings;
mod name_map;
mod quantities;
mod rules;
mod seal;
mod template;

pub use self::addresses::*;
pub use self::base_path::*;
pub use self::encodings::*;
pub use self::name_map::*;
pub use self::quantities::*;
pub use self::rules::*;
pub use self::seal::*;
pub use self::template::*;

/// A map that is looked up on each call, so a hash map. It keeps its order for printing.
pub type Table<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;
