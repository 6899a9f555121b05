//! HTTP and TLS: bodies, servers, clients and their pools.

pub mod body;
mod call;
mod connections;
pub mod greeting;
pub mod headers;
pub mod http1;
pub mod http2;
pub mod kubernetes;
pub mod outside;
mod server;
mod service;
mod settings;
mod single_request;
mod socket;
pub mod tls;
pub mod web;
mod web_client;

pub use self::body::{Body, BodyBuffer, BodyObserver, ChunkBuffer};
pub use self::call::{Call, Head, json_response, response};
pub use self::connections::{Audience, ConnectionState, files, network_source};
pub use self::server::Server;
pub use self::service::{ResponseFuture, service_fn};
pub use self::single_request::send_on;
pub use self::socket::{Io, connect, connect_from};
pub use self::web_client::WebClient;
