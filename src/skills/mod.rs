//! Skills: what an agent can do, in one form whatever protocol it speaks.

mod listing;
mod schema;
mod search;
mod skill;

pub use self::listing::{
    CONTROL, Listing, ListingRequest, ListingResponse, MAX_LISTING, McpEndpoint, McpTransport,
};
pub use self::schema::Schema;
pub use self::search::{Hit, SearchIndex, Searchable};
pub use self::skill::{Skill, SkillSet};
