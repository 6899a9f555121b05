//! Push notification URLs: a caller chooses one, and the agent posts to it.

mod policy;
mod screen;

pub use self::policy::PushUrlPolicy;
pub use self::screen::screen_push_urls;
