//! Serves requests that have no session from a server that needs a handshake, which the sidecar makes for them.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use super::connection::Connection;
use super::message::{ACKNOWLEDGED, INVALID_PARAMS, Line, METHOD_NOT_FOUND, Message, UNSUPPORTED_VERSION};
use super::pool::Server;
use super::probe::{self, in_background};
use super::response::{self, Client};
use super::router::{Event, RequestOptions};
use super::versions::{LISTS, STATELESS};
use crate::config::mcp::{READ, SUBSCRIPTIONS};
use crate::envelope::json;
use crate::error::{Delivered, Result};
use crate::transport::Body;

const COMPLETE: &str = r#""resultType":"complete""#;
/// Nothing is known of how long such a result lasts, or whether it is the same for others.
const COMPLETE_AND_UNCACHED: &str = r#""resultType":"complete","ttlMs":0,"cacheScope":"private""#;
const RESOURCES: &str = "resourceSubscriptions";

/// The answer to `server/discover`. It makes a client that knows both manners open a session, as it would with the
/// server itself, and only in a session can the server ask for roots, sampling or input.
pub fn decline_discovery(request: &Message) -> Response<Body> {
    let cause = "this server is older than `server/discover`; open a session with `initialize`";
    response::json(StatusCode::BAD_REQUEST, Line::error(request.id, METHOD_NOT_FOUND, cause))
}

pub async fn serve(server: &Server, request: &Message<'_>, client: Client) -> Result<Response<Body>> {
    let requested = request.meta().version.and_then(json::string);
    if requested.as_deref() != Some(STATELESS) {
        let data = json!({"supported": [STATELESS], "requested": requested});
        let error =
            json!({"code": UNSUPPORTED_VERSION, "message": "Unsupported protocol version", "data": data});
        return Ok(response::json(StatusCode::BAD_REQUEST, Line::response(request.id, "error", &error)));
    }
    let connection = &server.connection;
    let handshake = server.handshake.get_or_init(|| in_background(shake_hands(connection.clone())));
    let capabilities = handshake.clone().await.map_err(|error| error.delivered(Delivered::No))?;
    let result_members = match request.method.as_deref().unwrap_or_default() {
        SUBSCRIPTIONS => return subscribe(connection, &capabilities, request).await,
        method if method == READ || method.ends_with("/list") => COMPLETE_AND_UNCACHED,
        _ => COMPLETE,
    };
    let options = RequestOptions { takes_events: client.takes_events, result_members };
    response::respond(client, connection.request(request, options).await?).await
}

async fn shake_hands(connection: Arc<Connection>) -> Result<Arc<Value>> {
    let failed = connection.end_on_drop("did not complete the handshake");
    let mut response = probe::initialize(&connection).await?;
    if !response["result"].is_object() {
        return Err(probe::refusal(&response));
    }
    connection.send(Line::notification("notifications/initialized", json!({}))).await?;
    failed.disarm();
    Ok(response["result"]["capabilities"].take().into())
}

/// Such a server tells its one client of every change, so each subscriber's filter is applied here.
async fn subscribe(
    connection: &Arc<Connection>,
    capabilities: &Value,
    request: &Message<'_>,
) -> Result<Response<Body>> {
    let asked = request.to_value();
    let (wanted, changes) = (&asked["params"]["notifications"], connection.listen());
    if !wanted.is_object() {
        let error = Line::error(request.id, INVALID_PARAMS, "`params.notifications` is missing");
        return Ok(response::json(StatusCode::BAD_REQUEST, error));
    }
    let (mut agreed, mut methods, mut uris) = (json!({}), Vec::new(), Vec::new());
    for (capability, key, method) in LISTS {
        if wanted[key] == true && capabilities[capability]["listChanged"] == true {
            agreed[key] = true.into();
            methods.push(method);
        }
    }
    if let Some(wanted) =
        wanted[RESOURCES].as_array().filter(|_| capabilities["resources"]["subscribe"] == true)
    {
        for uri in wanted {
            if connection.ask("resources/subscribe", json!({"uri": uri})).await?["result"].is_object() {
                uris.push(uri.clone());
            }
        }
        agreed[RESOURCES] = uris.clone().into();
    }

    let meta = json!({"io.modelcontextprotocol/subscriptionId": asked["id"]});
    let acknowledgement = Line::notification(ACKNOWLEDGED, json!({"_meta": meta, "notifications": agreed}));
    let select = move |event| {
        let Event::Message(line) = event else { return None };
        let change = line.to_value();
        let (method, uri) = (change["method"].as_str()?, &change["params"]["uri"]);
        let params = match method {
            "notifications/resources/updated" if uris.contains(uri) => json!({"_meta": meta, "uri": uri}),
            _ if methods.contains(&method) => json!({"_meta": meta}),
            _ => return None,
        };
        Some(Event::Message(Line::notification(method, params)))
    };
    let changes = changes.try_filter_map(move |event| std::future::ready(Ok(select(event))));
    Ok(response::event_stream(stream::iter([Ok(Event::Message(acknowledgement))]).chain(changes)))
}
