//! What a call means in the protocol that its agent speaks: its action, its affinity key and its outcome.
//!
//! The modules are in four groups, each of which imports only from those after it: the steps of a call, the protocols,
//! the types that the protocols implement, and the readers of wire formats.

// The steps of a call, for any protocol.
pub mod affinity;
mod client;
pub mod conventions;
mod forward;
mod inspect;
pub mod outcome;
pub mod progress;
mod recognize;
mod resolve;
mod task_finder;

// One module for each value of `app.speaks`.
pub mod a2a;
mod envelope;
mod grpc;
pub mod mcp;
mod plain_http;

// What a protocol implements and returns.
mod affinity_key;
mod dialect;
mod named_state;

// JSON, JSON-RPC, server-sent events, Protobuf, compression and paths.
mod wire;

pub use self::client::{ClientProtocol, JsonRpcCall, JsonRpcRequest};
pub use self::dialect::RequestInfo;
pub use self::forward::forward_to_agent;
pub use self::inspect::{has_idempotent_method, inspect, is_protocol_request, read_named_state};
pub use self::named_state::{NamedState, uncheckable_for_user};
pub use self::plain_http::{is_guarded_route, matching_routes};
pub use self::recognize::{Recognized, recognize};
pub use self::resolve::{ResolvedAction, resolve_action};
pub use self::task_finder::TaskFinder;
pub use self::wire::compression::decompress_response;
pub use self::wire::event_reader::EventReader;
pub use self::wire::jsonrpc::member as exact_member;
pub use self::wire::request::has_json_content_type;
pub use self::wire::{json_scan, paths, protobuf, sse};
