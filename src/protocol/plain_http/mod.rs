//! `app.speaks: http`, and the HTTP routes that an agent of any protocol may also have.

mod dialect;
pub mod method_override;
pub mod template;

pub use self::dialect::{HttpDialect, guards_another_method, is_guarded_route, matching_routes};
