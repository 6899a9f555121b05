//! Readers of the formats that several protocols share. None of them knows about A2A or MCP.

pub mod compression;
pub mod event_reader;
pub mod json_scan;
pub mod jsonrpc;
pub mod paths;
pub mod protobuf;
pub mod request;
pub mod sse;
