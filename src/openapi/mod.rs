//! Reads an OpenAPI 3 or Swagger 2 description as skills, and makes a skill's payload into its operation's request.
//! It does no I/O.
//!
//! A description may have thousands of operations, of which few are ever called. So it is kept as compact text with
//! an index, and an operation's schemas are made from that when they are needed.

// From a file's bytes to operations.
mod description;
mod document;
mod names;
mod servers;
mod text;

// From an operation to its payload's fields and schema.
mod inputs;
mod payload_schema;
mod reserved;
mod schema;
mod shape;

// From a payload to a request, and back.
mod body;
mod path;
mod read_back;
mod request;
mod style;

pub use self::description::{Description, LeftOut, Loaded, Operation};
pub use self::text::Text;

/// The error says what is wrong with a description, or with one operation in it.
type Result<T, E = String> = std::result::Result<T, E>;

#[cfg(test)]
mod tests;
